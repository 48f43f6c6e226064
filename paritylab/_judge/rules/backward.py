"""The rules for an anchored backward pass: its loss, its gradients, and the state that its forward passes change."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps
from paritylab._core.keys import CARRIED, GRADIENTS, Key, Kind
from paritylab._judge import policy
from paritylab._judge.drift_floors import median
from paritylab._judge.floors import Noise, padded_errors, standing_alone
from paritylab._judge.rule import Floors, Ruling, judge
from paritylab._judge.terms import Terms

_Found = TypeVar("_Found")

# Rules that make a finding


def beyond_floor(gaps: Gaps, floors: Floors, terms: Terms) -> Ruling:
    """A tensor fails if its error or its slope is far beyond what twins show."""
    return judge(gaps, floors, terms.policy)


def one_sided(norms: Gaps) -> list[Key]:
    """A tensor that only one side has departs, unless it is all zeros. `norms` are those of such tensors."""
    return norms.keys_where((norms.norm > 0) | ~norms.reference_finite)


def output_beyond_floor(
    distances: np.ndarray, noise: np.ndarray, norm: float, elements: int, terms: Terms
) -> tuple[float, bool] | None:
    """If a module's output departs: its limit, and whether it departs at most positions.

    `distances` and the twins' `noise` each hold two numbers: the plain distance, and that at the median position.
    """
    least = EPSILON[terms.compute] * policy.POLICIES[terms.compute].output_rounding * norm
    gaps = Gaps.of([Key(Kind.OUTPUT, "")] * 2, distance=distances, count=elements)
    ruling = judge(gaps, Floors(noise=np.maximum(noise, least)), terms.policy)
    widespread = elements >= policy.FEW_ELEMENTS and bool(ruling.departed[1])
    return (float(ruling.limit[: 1 + widespread].min()), widespread) if widespread or ruling.departed[0] else None


def output_departs_alone(widespread: bool, same_class: bool) -> bool:
    """In half precision a small forward fault can hide in the gradients' noise, so a module's output counts alone.

    It must depart at most positions, which a changed choice does not cause, in a module that both sides share.
    """
    return widespread and same_class


def stale_weights(was_same_forward: bool, same_forward: bool, try_old_weights: Callable[[], _Found]) -> _Found | None:
    """A module departs if the forward passes have stopped agreeing, and its weights of a step earlier restore that."""
    return try_old_weights() if was_same_forward and not same_forward else None


def needless_overflow(gaps: Gaps, at_larger_scale: Gaps) -> list[Key]:
    """Gradients that overflowed depart if the reference's stay finite even at a larger loss scale."""
    stays_finite = at_larger_scale.reference_finite.all()
    return gaps.keys_where(gaps.are(Kind.GRADIENT) & ~gaps.candidate_finite & stays_finite)


def anchor_missed_state(ruling: Ruling, drift: Gaps, terms: Terms) -> Ruling | None:
    """At the step where two runs first differ, their drift is an anchored error too, and must get the same ruling.

    If it does not, the anchor has missed some state, and the ruling on the drift is returned to take its place.
    """
    gaps = ruling.gaps
    counts = np.array([key in drift.positions and key.kind not in CARRIED for key in gaps.keys], dtype=bool)
    columns = {name: getattr(gaps, name).copy() for name in ("distance", "slope", "peak")}
    for name, column in columns.items():
        column[counts] = getattr(drift.only(gaps.keys_where(counts)), name)
    by_drift = judge(dataclasses.replace(gaps, **columns), ruling.floors, terms.policy)
    return None if by_drift.failed[counts].any() == ruling.failed[counts].any() else by_drift


# Rules about the loss of a script, which may go into backward() in other units than the reference's


def _is_a_split(ratio: float, splits: Sequence[int]) -> bool:
    factors = (factor for split in splits if split > 1 for factor in (split, 1 / split))
    return any(abs(ratio / factor - 1) < policy.SAME_FACTOR for factor in factors)


def loss_divided_later(gaps: Gaps, splits: Sequence[int]) -> bool:
    """Whether the loss has one of the `splits` as a factor that the gradients lack, as under a pipeline schedule."""
    gradients, loss = (1 + gaps.slope[gaps.are(kind)] for kind in (Kind.GRADIENT, Kind.LOSS))
    return bool(len(gradients) and median(gradients)) and _is_a_split(loss.sum() / median(gradients), splits)


def same_loss_units(loss_ratio: float, output_gradient_ratio: float, splits: Sequence[int]) -> bool:
    """Whether two scripts' losses can be compared, as two recipes' always can. Both ratios are candidate to reference.

    A script may scale its loss and undo that on the gradients, as one that sums over ranks does. The gradient at the
    model's output then shows the same factor, or the factor is -1 or one of the `splits`, such as the ranks.
    """
    if _is_a_split(loss_ratio, splits) or abs(loss_ratio + 1) < policy.SAME_FACTOR:
        return False
    return abs(output_gradient_ratio - 1) < min(abs(loss_ratio - 1) / 2, policy.SAME_LOSS_UNITS)


def loss_reported_differently(gaps: Gaps) -> bool:
    """Whether the losses are far further apart than the gradients, which no change to the training explains."""
    gradients, loss = gaps.error[gaps.are(*GRADIENTS)], gaps.error[gaps.are(Kind.LOSS)].sum()
    return bool(len(gradients)) and policy.OTHER_LOSS_JUMP * median(gradients) < min(loss, 1)


def loss_in_other_units(ruling: Ruling) -> tuple[Ruling, bool]:
    """A loss that is not known to be in the reference's units cannot depart alone. Also, whether to stop judging it."""
    gaps, others = ruling.gaps, ~ruling.gaps.are(Kind.LOSS)
    for_good = loss_reported_differently(gaps) and gaps.error[~others].sum() > policy.OTHER_LOSS_ERROR
    return dataclasses.replace(ruling, suspect=ruling.suspect & others, departed=ruling.departed & others), for_good


# Rules about which twins to run, and which to count


def suspects(noise: Noise) -> np.ndarray:
    """The tensors that fail against the twins so far. Further twins may yet clear them."""
    return judge(noise.gaps, noise.floors(confirmed=False), noise.terms.policy).suspect


def needs_fresh_twins(gaps: Gaps, recalled: Floors, jumped: np.ndarray, terms: Terms) -> np.ndarray:
    """The tensors that floors from an earlier step cannot clear."""
    return judge(gaps, recalled, terms.policy).suspect | (jumped & (recalled.noise < policy.ALL_NOISE * gaps.norm))


def near_their_limits(noise: Noise, suspects: np.ndarray) -> bool:
    """Whether the suspects fail so narrowly that the one twin so far may have been close by chance."""
    ruling = judge(noise.gaps, noise.floors(confirmed=True), noise.terms.policy)
    return bool((noise.gaps.distance < noise.terms.policy.margin * ruling.tightest)[suspects].all())


def beyond_any_twin(noise: Noise, suspects: np.ndarray, no_choice_seen: bool) -> bool:
    """Whether a suspect is so plainly no rounding that more twins of the reference would be wasted.

    In fp32 only a loss near zero or a changed choice makes rounding so large. A changed choice is ruled out if the
    model makes none, if the module traces show none, or if the error is a pure scale, or in at most one gradient.
    In half precision a few outliers can make noise look like a scale, so that takes more twins.
    """
    gaps, rules, floors = noise.gaps, noise.terms.policy, noise.floors(confirmed=True)
    by_scale = judge(gaps, floors, rules).by_scale
    if rules.half:
        return len(noise.twins) >= 2 * policy.ORDINARY_TWINS and bool((suspects & by_scale).any())
    large = suspects & (gaps.error * min(gaps.norm[gaps.are(Kind.LOSS)].sum(), 1) > policy.BEYOND_FP32)
    large &= floors.noise < policy.ALL_NOISE * gaps.norm
    no_choice = noise.terms.smooth or no_choice_seen or not suspects[gaps.are(Kind.GRADIENT, Kind.LOSS)].any()
    return bool((large & (no_choice | by_scale | standing_alone(gaps, gaps, policy.LONE_ERROR))).any())


# Rules that make a verdict inconclusive


def only_fp64_could_tell(noise: Noise, suspects: np.ndarray) -> bool:
    """Whether all suspects are so small, and so unlike a wrong scale, that a less accurate kernel explains them."""
    by_scale = judge(noise.gaps, noise.floors(confirmed=True), noise.terms.policy).by_scale
    return bool(((padded_errors(noise.gaps) <= policy.BEYOND_FP32) & ~by_scale)[suspects].all())


def overflowed(may_overflow: bool, finite: np.ndarray, gaps: Gaps) -> bool:
    """Gradients that are not finite under a loss scaler are an overflow, which it handles by skipping the step."""
    return may_overflow and not finite[gaps.are(*GRADIENTS)].all()


def drew_alike(output_errors: Iterable[float]) -> bool:
    """Outputs that agree show equal random numbers, as when two microbatches draw the halves of one batch's."""
    return max(output_errors, default=1.0) < policy.SAME_FORWARD


def rerun_differs(rerun_distance: float, candidate_distance: float) -> bool:
    """Whether a plain rerun of the reference shows much of an error, so that it is hidden state and not rounding."""
    return rerun_distance > policy.REPEAT_ERROR * candidate_distance


def far_from_all_twins(noise: Noise) -> bool:
    """Whether an fp32 script is far from each of its own twins at this step, and as far from the other side."""
    is_gradient = noise.gaps.are(Kind.GRADIENT)
    nearest = min(gaps.overall(is_gradient) for gaps in (noise.gaps, *noise.twins))
    return bool(noise.twins) and not noise.terms.policy.half and nearest > policy.UNREPEATABLE_ERROR


def unrepeatable(far_steps: int, steps: int) -> bool:
    """A script that is far from all its twins at many steps draws from a source that cannot be seeded."""
    return far_steps >= min(policy.UNREPEATABLE_STEPS, steps) and far_steps > steps * policy.UNREPEATABLE_SHARE


def keeps_overflowing(overflows: Sequence[tuple[bool, bool]]) -> bool:
    """Whether the candidate alone has just overflowed several times, since a step that it took.

    `overflows` says for each step so far whether the candidate overflowed, and whether the reference did.
    """
    taken = [step for step, (candidate, _) in enumerate(overflows) if not candidate]
    since = overflows[taken[-1] :] if taken else []
    return overflows[-1] == (True, False) and since.count((True, False)) == policy.SKIPS_IN_A_ROW
