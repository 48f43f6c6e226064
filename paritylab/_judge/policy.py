"""The constants that decide a verdict. Each has one purpose, and stands with its reason.

A *unit* is a format's rounding unit, such as 1.2e-7 for fp32. A *changed choice* is a ReLU, max-pool or top-k that
rounding has tipped the other way, which moves a gradient far more than rounding itself does.
After changing a constant, run the scorecards on a new seed, as CONTRIBUTING.md describes.
"""

import dataclasses
import math
from dataclasses import dataclass

from paritylab._core.formats import EPSILON, is_half


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The defaults are for fp32 and fp64, where noise is rare but spiky. `_half` has what differs below fp32."""

    unit: float

    # For rule.py.
    margin: float = 8.0
    """An error departs at this multiple of its floor, which comes from few twins and can be low by chance."""
    purity: float = 30.0
    """A slope must be this multiple of the remaining error, since a changed choice in one large row nearly scales."""
    scale_margin: float = 32.0
    """A slope must also be this multiple of its own floor, which is one number and so varies more than a norm."""
    least_scale: float = 0.0
    """A slope below this size never counts."""
    most_scale: float = math.inf
    """A slope of this size counts however large the remaining error is."""

    # For floors that twins measure.
    gradient_rounding: float = 1.0
    """The least floor of a gradient, in units, since twins can miss the rounding of the result itself."""
    loss_rounding: float = 2.0
    """The least floor of the loss, in units."""
    output_rounding: float = 2.0
    """The least floor of a module's output, in units."""
    loss_margin: float = 64.0
    """The margin of a loss beside gradients. It is one number, so its twins can agree with it by chance."""
    wide_perturbation: float = 8.0
    """Confirming twins move the weights by this many units, to change every choice that other kernels might."""

    # For runs that are not anchored.
    drift_rounding: float = 1024.0
    """Their floor, in units: the rounding of long sums, magnified through the layers."""
    changed_choice: float = 0.1
    """One changed choice moves a gradient by up to this share, even at step 0."""
    noise_share: float = 1e-4
    """Each norm is padded by this share of all norms of its kind, since a gradient that is truly zero is all error."""
    drift_purity: float = 100.0
    """Drift can grow this much in one step: in unstable training, or as a pure scale where one row dominates."""

    @property
    def half(self) -> bool:
        return self.unit > EPSILON["fp32"]


def _half(unit: float) -> Policy:
    """Half-precision noise is dense, so it varies little from step to step, and hardly moves a slope."""
    rule = {"margin": 4.0, "purity": 2.0, "scale_margin": 4.0, "least_scale": 3.2 * unit}
    twins = {"gradient_rounding": 0.25, "loss_rounding": 0.25, "output_rounding": 0.5, "loss_margin": 16.0}
    drift = {"drift_rounding": 1.0, "changed_choice": 0.3, "noise_share": unit, "drift_purity": 5.0}
    return Policy(unit=unit, wide_perturbation=1.0, **rule, **twins, **drift)


POLICIES = {name: _half(unit) if is_half(name) else Policy(unit=unit) for name, unit in EPSILON.items()}
# Both optimizers get the same gradients, so no choice changes. A kernel that computes its bias correction in fp32 is
# off by 3e-5, and rounding to the nearest weight can make an update look up to twice as long as it was.
UPDATES = dataclasses.replace(POLICIES["fp32"], purity=2.0, scale_margin=8.0, least_scale=3e-4, most_scale=0.75)

# ---- Tensors
FEW_ELEMENTS = 16  # A smaller tensor has no reliable slope, and its norm varies as much as fp32 noise does.
ALL_NOISE = 0.2  # A tensor whose floor is this share of its norm is all noise, as a key bias's gradient is.
NEGLIGIBLE = 0.1  # Noise in a gradient that is below this share of a typical gradient does no harm.
DOUBTFUL_ERROR = 0.25  # A cleared error of this share of a tensor makes the verdict inconclusive.
BLIND_LIMIT = 0.9  # A limit of this share of a tensor's norm proves nothing: a missing or doubled gradient passes it.

# ---- Twins
ORDINARY_TWINS = 2  # They are perturbed in opposite directions, so one tips any choice that is on the edge.
CONFIRMING_TWINS = 8  # A suspect gets this many more, since a choice near the edge changes in only some of them.
FLOOR_LIFETIME = 100  # Floors change slowly, so they are reused for this many steps.
JUMP = 32.0  # An error that grows this much in a step gets fresh twins, even below its limit.
JUMP_MEMORY = 0.5  # The error that a jump is measured from fades by this factor a step, so one low step is no jump.
SAME_MATHS = 1e-4  # A twin with shuffled rows may be this far off, or twice as far as another, and still be a twin.
REORDERED_ERROR = 0.25  # Carried state that shuffling moves this far depends on the order of the rows,
REORDERED_JUMP = 32.0  # provided that it is also this many times as far off as in a twin without shuffling.
MICROBATCH_ROUNDING = 0.25  # Each microbatch's gradient is rounded by this many units before they are added.
VANISHED_ERROR = 0.1  # An error that shrinks to this share when both sides run in fp64 was rounding.
SKETCH_ROUNDING = 4.0  # Sketches are summed in fp32, so those of equal tensors can differ by this many units.
REPEAT_ERROR = 0.1  # A plain rerun that shows this share of the candidate's error means that the step does not repeat.
SAME_FORWARD = 1e-5  # Outputs this close had the same random numbers, and in half precision the same kernels.

# ---- Twins that are whole runs of a script, and cannot shuffle rows
# Confirming pairs go to these multiples of the wide perturbation, and their distances are divided by it again. That
# keeps a changed choice, and takes out what merely grew with the perturbation.
SCRIPT_PERTURBATIONS = (1, 4, 7)
LONE_ERROR = 32.0  # An error this many times the next largest is not the work of a changed choice.
UNREPEATABLE_ERROR = 2.0**-10  # No fp32 twin of a script that repeats itself is this far off, bar a changed choice.
UNREPEATABLE_STEPS, UNREPEATABLE_SHARE = 3, 0.25  # Changed choices do not hit all twins at so many of the steps.
SAME_LOSS_UNITS = 0.1  # Gradients at the model's output that agree this well come from losses in the same units.
SAME_FACTOR = 0.02  # A ratio of two losses equals a whole factor within this share, even in bf16.
OTHER_LOSS_JUMP = 32.0  # A change to the training does not move the loss this many times as far as the gradients,
OTHER_LOSS_ERROR = 1e-4  # and from this size on, such a loss is taken to be reported differently.
SKIPS_IN_A_ROW = 3  # A scaler that halves its scale this often in vain has met more than an overflow.
OVERFLOW_HEADROOM = 4  # A skipped step is healthy if the reference overflows at this multiple of the scale.

# ---- Upcast scripts
UPCAST_SPREAD = 16.0  # Sums that half-precision kernels keep in fp32 make an upcast error up to this much larger.
BEYOND_FP32 = 2.0**-12  # Rounding in fp32 moves no gradient this far, unless a choice changes or the loss is near zero.

# ---- Updates
SAME_SETTING = 1e-6  # Settings such as the learning rate pass through fp32 in some libraries.
CHANGE_ROUNDING = 2.0  # An update takes several operations, so its change is rounded by this many units.
DECAY_ROUNDING = 4.0  # Weight decay multiplies all elements by one factor, which is off by up to this many fp32 units.
NORM_ROUNDING = 4.0  # A global norm is off by at least this many fp32 units, whatever the number of its terms.
NOISY_UPDATE = 3e-4  # If twins move an update by more than this share, its optimizer magnifies rounding.
QUANTIZED_STATE = 2.0**-5  # Moments in 8 bits move an update by about this share, against moments in full.
UNANCHORED_STATE = 2.0  # A follower's own optimizer state gathers as much rounding as a change of this many norms.

# ---- Starting and resuming
SAME_START = 16.0  # Starting weights agree to this many units, though initialisers differ between devices and versions.
SAME_STATE = 1e-6  # Weights that agree this well are from the same step of the same run.
NEAREST_STEP = 0.3  # A run that resumed from its own checkpoint is this much nearer to one step than to any other.
RESTORED_SHARE = 0.5  # If this share of the trained parameters match, the checkpoint is the straight run's.
SAME_CHECKPOINT = 3e-4  # A checkpoint from another run of the same script has drifted by no more than this share.
OTHER_CHECKPOINT = 0.9  # One from a different script may be off by anything short of lost or doubled state.
CLOSE_MOMENTS = 0.2  # Runs whose typical moments agree this well have had much the same gradients.

# ---- Runs that are not anchored
DRIFT_GROWTH = 4.0  # An error may grow this much in a step.
MOST_UNSTABLE = 0.9  # Unstable training excuses a jump up to this share, so that a doubled gradient is still a finding.
DRIFT_MAGNIFIED = 32.0  # A gradient may be off by this multiple of the weights' drift.
DRIFT_CANCELLED = 16.0  # As a loss falls its terms cancel, but stay rounded by this many units of their first size.
ZERO_GRADIENT = 0.04  # A tensor below this share of its padded norm is truly zero, and what it holds is noise.
NOISY_ALLOWANCE = 4.0  # Such a tensor, and one of few elements, gets this multiple of the usual allowance.
LOSS_PER_DRIFT = 4.0  # The loss may move this many times as far as its first-order estimate from the drift.
LOSS_PER_GRADIENT = 10.0  # A changed choice moves the loss at most this many times as far as a typical gradient.
STATE_PER_GRADIENT = 4.0  # It moves optimizer state at most this many times as far as that state's own gradient.
CHOICES_PER_ROOT = 500.0  # The error from changed choices grows with the root of the drift, by this factor,
UNRELATED = 1.5  # up to that of an expert that gets other tokens, whose gradient is off by about the root of 2.
CHOICE_SPREAD = 8.0  # A changed choice moves some second gradient at least an eighth as far as the first.
OUTLIER_SPREAD = 8.0  # Where outliers dominate, half precision moves some gradients this much further than most.
SETTLED_GRADIENT = 0.02  # Adam turns noise into whole updates, so one is judged only if its gradient agrees this well,
UNPADDED = 0.9  # and if the gradient's own norm is this share of its padded norm.
GROSS_UPDATE = 0.9  # Such an update departs if it is off by this share, as a missing or doubled one is,
UPDATE_PURITY = 8.0  # or if its slope is this multiple of the remaining error, which Adam magnifies.

# ---- Inputs and dropout
ADDED_TOKENS = 2  # Rows that are packed or padded differently hold the same tokens, but for padding and a separator.
EVEN_WEIGHTS = 1e-4  # Weights of tokens that are this close differ only by the rounding of a division.
MASK_MARGIN = 10.0  # An output has other masks if it is this many times as far off with dropout as without,
LEAST_MASK_ERROR = 0.1  # and off by this share of the root of the rate, which is what another mask would cause.
# Dropout sees the same values on two sides if their sums of squares agree to this many roots of the unit. That is far
# above rounding, even in a deep model, and far below what dropout in another place gives.
SAME_DROPPED = 2.0
