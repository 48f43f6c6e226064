"""Floors of an anchored backward pass: how far the reference's own moves when only its rounding changes."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from paritylab._core.formats import EPSILON, FP16_SMALLEST
from paritylab._core.gaps import Gaps, relative
from paritylab._core.keys import CARRIED, Key, Kind
from paritylab._judge import policy
from paritylab._judge.rule import Floors
from paritylab._judge.terms import Terms


def least_floors(gaps: Gaps, terms: Terms, stored: np.ndarray, loss_scale: float) -> np.ndarray:
    """One rounding of each result. `stored` is the rounding unit of each tensor's own dtype, or 0 for integers."""
    is_gradient, compute = gaps.are(Kind.GRADIENT), policy.POLICIES[terms.compute]
    # Half-precision state is computed in fp32 and rounded once, to the nearest.
    in_store = np.where(stored > EPSILON["fp32"], stored / 2, stored)
    shares = np.where(stored > 0, np.maximum(in_store, compute.unit / 2), 0)
    shares = np.where(is_gradient, terms.policy.unit * terms.policy.gradient_rounding, shares)
    shares = np.where(gaps.are(Kind.LOSS), np.maximum(stored, compute.unit * compute.loss_rounding), shares)
    underflow = FP16_SMALLEST / 2 * np.sqrt(gaps.count) * terms.candidate.ranks / loss_scale
    return shares * gaps.norm + underflow * (is_gradient & terms.fp16)


def floors_from_half(gaps: Gaps, in_half: Gaps) -> np.ndarray:
    """An upcast script's floors without a twin: its errors in half precision, scaled down by the ratio of the units."""
    at = in_half.positions
    before = np.array([in_half.distance[at[key]] if key in at else 0.0 for key in gaps.keys])
    norms = np.array([in_half.norm[at[key]] if key in at else 0.0 for key in gaps.keys])
    # A gradient that has shrunk along with the unit is all noise, as a key bias's is.
    before = np.where(gaps.norm < EPSILON["bf16"] * norms, np.maximum(before, norms), before)
    before = np.maximum(np.nan_to_num(before, posinf=0), EPSILON["bf16"] * gaps.norm)
    return policy.UPCAST_SPREAD * EPSILON["fp32"] / EPSILON["bf16"] * before * gaps.are(Kind.GRADIENT, Kind.LOSS)


def means_the_same(twin: Gaps, yardstick: Gaps | None, unit: float) -> bool:
    """Whether a twin that may have changed the maths, as by shuffling rows, differs only by rounding."""
    is_gradient = twin.are(Kind.GRADIENT)
    usual = yardstick.overall(is_gradient) if yardstick else 0.0
    allowed = max(policy.SAME_MATHS, 2 * unit, 2 * usual)
    # State that is carried row by row comes out in another order, even at a step that it does not yet affect.
    reordered = twin.are(*CARRIED) & (twin.error > max(policy.REORDERED_ERROR, allowed))
    if yardstick:
        reordered &= twin.distance > policy.REORDERED_JUMP * yardstick.distance
    return twin.overall(is_gradient) <= allowed and not reordered.any()


def _sizes(gaps: Gaps) -> np.ndarray:
    return np.maximum(gaps.norm, gaps.typical(gaps.are(Kind.GRADIENT)))


def padded_errors(gaps: Gaps) -> np.ndarray:
    """Relative errors, in which a gradient near zero is measured by a typical one."""
    return relative(gaps.distance, np.where(gaps.are(Kind.GRADIENT), _sizes(gaps), gaps.norm))


def standing_alone(gaps: Gaps, own: Gaps, by: float) -> np.ndarray:
    """The gradient, if any, that is this many times as far off as all others, relative to its size in `own`."""
    errors = np.where(gaps.are(Kind.GRADIENT), relative(gaps.distance, _sizes(own)), 0)
    return (errors == errors.max()) & (errors > by * np.sort([0.0, *errors])[-2])


def without_changed_choices(twin: Gaps, gaps: Gaps, rules: policy.Policy) -> Gaps:
    """A changed choice in a twin moves several gradients, so it does not excuse the candidate's error in one alone."""
    unlike = standing_alone(gaps, gaps, policy.LONE_ERROR) & ~standing_alone(twin, gaps, policy.CHOICE_SPREAD)
    without_choice = rules.drift_rounding / rules.margin * rules.unit * _sizes(gaps)
    return replace(twin, distance=np.where(unlike, np.minimum(twin.distance, without_choice), twin.distance))


@dataclass
class Noise:
    """The distances of one step's twins from the anchored step."""

    gaps: Gaps
    """The candidate's own distances from the anchored step."""
    terms: Terms
    least: np.ndarray
    same_forward: bool
    twins: list[Gaps] = field(default_factory=list)
    wide: list[Gaps] = field(default_factory=list)
    """Twins that were perturbed by more than rounding, to change choices. Their floors are not reused later."""

    def allow_for_microbatches(self, norms: list[np.ndarray]) -> None:
        """Each microbatch's gradient is rounded before they are added, and may be far larger than their sum."""
        rounding = policy.MICROBATCH_ROUNDING * self.terms.policy.unit * np.sqrt(sum(norm**2 for norm in norms))
        self.least = np.maximum(self.least, rounding * self.gaps.are(Kind.GRADIENT, Kind.LOSS))

    def floors(self, *, confirmed: bool, with_wide: bool = True) -> Floors:
        gaps, rules, is_gradient = self.gaps, self.terms.policy, self.gaps.are(Kind.GRADIENT)
        noise = np.max([self.least, *(twin.distance for twin in self.twins + self.wide * with_wide)], axis=0)
        # A gradient that is all noise may be exactly zero in one kernel and not in another.
        all_noise = is_gradient & (noise >= policy.ALL_NOISE * gaps.norm)
        noise = np.maximum(noise, all_noise * rules.unit * gaps.typical(is_gradient))
        along = [self.least]
        for twin in self.twins:
            shift = np.abs(twin.slope) * twin.norm
            along.append(shift if rules.half else np.where(shift > twin.distance / 2, twin.distance, 0))
        scales = np.where(is_gradient, np.where(all_noise, noise, np.max(along, axis=0)), math.inf)
        return _completed(noise, scales, gaps, self.terms, confirmed)


def _completed(noise: np.ndarray, along: np.ndarray, gaps: Gaps, terms: Terms, confirmed: bool) -> Floors:
    is_loss = gaps.are(Kind.LOSS) & gaps.are(Kind.GRADIENT).any()
    allowance = is_loss * policy.POLICIES[terms.compute].loss_margin * noise
    return Floors(noise=noise, along=along, allowance=allowance, ceiling=0.0 if confirmed else math.inf)


class FloorCache:
    """Floors from an earlier step, rescaled. They can clear a tensor, but one that fails them needs fresh twins."""

    def __init__(self) -> None:
        self._known: dict[Key, tuple[float, float, float]] = {}
        self._errors: dict[Key, float] = {}
        self._measured_at = -math.inf

    def store(self, step: int, noise: Noise) -> None:
        floors = noise.floors(confirmed=False, with_wide=False)
        self._known |= zip(noise.gaps.keys, zip(floors.noise, np.asarray(floors.along), noise.gaps.norm))
        self._measured_at = step

    def recall(self, step: int, gaps: Gaps, terms: Terms) -> Floors | None:
        if step - self._measured_at >= policy.FLOOR_LIFETIME or not all(key in self._known for key in gaps.keys):
            return None
        noise, along, then = np.array([self._known[key] for key in gaps.keys]).T
        if ((then == 0) & (gaps.norm > 0) & gaps.are(Kind.GRADIENT)).any():
            return None  # a gradient that was zero then, as LoRA's first one is, has no floor to rescale
        growth = np.divide(gaps.norm, then, out=np.ones_like(then), where=then > 0)
        # If a tensor that was all noise has grown, it now holds a real value, and its noise need not have grown.
        growth = np.where(noise >= policy.ALL_NOISE * then, np.minimum(growth, 1), growth)
        along = np.multiply(along, growth, out=along, where=np.isfinite(along))
        return _completed(noise * growth, along, gaps, terms, confirmed=False)

    def jumped(self, gaps: Gaps) -> np.ndarray:
        """Errors that grew suddenly. A floor that a changed choice once raised must not hide them."""
        before = np.array([self._errors.get(key, math.inf) for key in gaps.keys])
        faded = np.where(np.isfinite(before), before * policy.JUMP_MEMORY, 0)
        self._errors |= zip(gaps.keys, np.maximum(gaps.error, faded))
        sizeable = gaps.count >= policy.FEW_ELEMENTS
        return sizeable & (gaps.error > policy.JUMP * np.maximum(before, EPSILON["fp32"]))
