"""The thresholds that decide a verdict, each with its reason. Changing one calls for a new scorecard."""

import dataclasses
import math
from dataclasses import dataclass

from paritylab._core.formats import EPSILON, is_half


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The defaults are for fp32 and fp64, where noise is rare but spiky. `_half` has what differs below fp32."""

    unit: float

    # The rule.
    margin: float = 8.0
    """An error departs at this multiple of its floor, which comes from few twins and can be low by chance."""
    steady_margin: float = 8.0
    """For a large tensor where the forward passes agree, so that nothing can have flipped."""
    purity: float = 30.0
    """A slope counts at this multiple of the error that remains. A flip in a dominant row nearly scales a gradient."""
    scale_margin: float = 32.0
    """...and at this multiple of its own floor, which is one number and so varies more than a norm."""
    least_scale: float = 0.0
    """...and from this size on."""
    most_scale: float = math.inf
    """From this size on it counts whatever error remains."""

    # Floors measured by twins.
    gradient_rounding: float = 1.0
    """The least floor of a gradient, in units: twins can miss the rounding of the result itself."""
    loss_rounding: float = 2.0
    """The same for the loss."""
    lone_loss_margin: float = 64.0
    """A loss is one number, whose twins can agree by chance. Where no gradient departs it must be this far out."""
    wide_nudge: float = 8.0
    """Confirming twins move weights by this many units, to flip every ReLU and top-k that other kernels might."""

    # Allowances where no twin can be run.
    drift_rounding: float = 1024.0
    """The floor, in units, of runs that go their own way: the rounding of long sums, magnified through the layers."""
    flip: float = 0.1
    """One flipped ReLU or top-k moves a gradient by up to this share, even at step 0."""
    noise_share: float = 1e-4
    """Tensors are padded by this share of all of their kind, since a gradient that is truly zero is all error."""
    drift_purity: float = 100.0
    """Drift can grow this much in one step: in unstable training, or as a pure scale where one row dominates."""

    @property
    def half(self) -> bool:
        return self.unit > EPSILON["fp32"]


def _half(unit: float) -> Policy:
    """Half-precision noise is dense, so it varies little from step to step, and hardly moves a slope."""
    return Policy(
        unit=unit,
        margin=4.0,
        steady_margin=2.5,
        purity=2.0,
        scale_margin=4.0,
        least_scale=3.2 * unit,
        gradient_rounding=0.25,
        loss_rounding=0.25,
        lone_loss_margin=16.0,
        wide_nudge=1.0,
        drift_rounding=1.0,
        flip=0.3,
        noise_share=unit,
        drift_purity=5.0,
    )


POLICIES = {name: _half(unit) if is_half(name) else Policy(unit=unit) for name, unit in EPSILON.items()}
# Both optimizers get the same gradients, so nothing flips. A kernel that forms its bias correction in fp32 is
# off by 3e-5, and rounding to the nearest weight alone can make a change look up to twice as long as it was.
UPDATES = dataclasses.replace(POLICIES["fp32"], purity=2.0, scale_margin=8.0, least_scale=3e-4, most_scale=0.75)

# A tensor of fewer elements has no reliable slope, and its norm varies as much as fp32 noise does.
FEW_ELEMENTS = 16
# From this size on, the norm of dense noise is steady to within a few percent.
MANY_ELEMENTS = 128

# Opposite nudges: whichever way a unit on the edge must be pushed, one of a pair pushes it.
ORDINARY_TWINS = 2
CONFIRMING_TWINS = 8
# Floors change slowly, but an error that jumps this much is looked at afresh, even below its limit.
FLOOR_LIFETIME = 100
JUMP = 32.0
# A twin that is further off than this, and than twice an unshuffled one, computed something else.
SAME_MATHS = 1e-4
# Half-precision outputs that agree this closely came from the same kernels.
SAME_FORWARD = 1e-5
# Copies of one value agree to this many units, though initialisers round differently on other devices and versions.
SAME_START = 16.0
# A skipped step is healthy if the reference overflows at this multiple of the scale, for each part of the batch.
OVERFLOW_HEADROOM = 4
# Settings pass through fp32 in some libraries.
SAME_SETTING = 1e-6

# A tensor whose floor is this share of its norm is all noise.
ALL_NOISE = 0.2
# Noise in a gradient below this share of a typical one, such as a key bias's, is harmless.
NEGLIGIBLE = 0.1
# A cleared error of this share of a tensor leaves the comparison inconclusive.
DOUBTFUL_ERROR = 0.25
# With a limit this wide, a missing or doubled gradient would pass.
BLIND_LIMIT = 0.9

# A half-precision slope that lasts counts from this many units, at these (steps, Student's t).
LASTING_SLOPE = 0.64
WINDOWS = ((10, 12.0), (20, 6.0))

# Without anchoring: an error may grow this much in a step, and a gradient this much faster than the weights drift.
DRIFT_GROWTH = 4.0
DRIFT_MAGNIFIED = 32.0
# The share of units that flip grows with the drift, and so the error that they cause with its root...
FLIPS_PER_ROOT = 500.0
# ...up to that of an expert that gets other tokens, whose unrelated gradient is off by about the root of 2.
UNRELATED = 1.5
# A flip moves some second gradient at least an eighth as far as the first, and the loss ten times as far at most.
FLIP_SPREAD = 8.0
LOSS_PER_GRADIENT = 10.0
# Where a few outliers dominate, half-precision rounding moves some gradients this much further than most.
OUTLIER_SPREAD = 8.0
# Adam turns noise into whole updates, so they are judged only where the gradients agree this well.
SETTLED_GRADIENT = 0.02

# A script's twins cannot shuffle rows or run in fp64, so its confirming pairs go to these multiples of the wide nudge.
# Their distances are divided by the multiple again, which keeps a flip and takes out what merely grew with the nudge.
SCRIPT_NUDGES = (1, 4, 7)
# Nor can they run the other side's loss, whose terms, such as logits, may be this multiple of the largest loss so far.
CANCELLED = 32.0
# With dropout on, an output has departed once it is this many times as far off as with dropout off.
MASK_MARGIN = 10.0
# Dropout sees the same values or gradients on two sides if the sums of their squares agree to this many roots of the
# rounding unit. That is far above rounding, even in a deep model, and far below what another place gives.
SAME_DROPPED = 2.0
# No further twins are run for a slope of this many floors.
SETTLED_SCALE = 12.0
# A follower keeps its own optimizer's state, whose rounding adds up as if a step changed it this many times over.
UNANCHORED_STATE = 2.0
# A flip can put one twin far off. A script that is far from all its twins at this many steps does not repeat itself.
UNREPEATABLE_STEPS = 3
