"""The rules for two runs that are not anchored."""

from collections.abc import Collection

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps, relative
from paritylab._core.keys import GRADIENTS, LOSS, Key
from paritylab._judge import policy
from paritylab._judge.drift_floors import median, padded_norms
from paritylab._judge.reasons import Doubt, Reason
from paritylab._judge.rule import Floors, Ruling, judge
from paritylab._judge.terms import Terms


def beyond_drift(gaps: Gaps, floors: Floors, terms: Terms) -> Ruling:
    """A tensor fails if its error is beyond rounding, and beyond what the drift so far allows."""
    return judge(gaps, floors, terms.policy)


def drifted_apart(ruling: Ruling) -> bool:
    """Whether the limits have grown so wide that a typical gradient could be doubled."""
    sizes = padded_norms(gaps := ruling.gaps, EPSILON["bf16"])
    real = gaps.are(*GRADIENTS) & (gaps.norm > sizes / 2)
    return median(relative(ruling.limit, sizes)[real]) >= policy.BLIND_LIMIT


def other_masks(same_split: bool, terms: Terms) -> Doubt | None:
    """For models that draw random numbers: an error proves nothing if the two sides cannot draw the same."""
    return Reason.MASKS_BY_SPLIT() if not same_split else None if terms.same_masks else Reason.MASKS_BY_DEVICE()


def may_be_healthy(
    ruling: Ruling, failed: Collection[Key], first: Key, terms: Terms, step: int, is_first_step: bool
) -> Doubt | None:
    """A jump is no finding if most of the tensors that `failed` are within what a healthy run can show.

    It need not be all of them, since an error from a changed choice grows on its way back through the layers.
    """
    gaps = ruling.gaps
    if 2 * len(set(gaps.keys_where(ruling.suspect)).intersection(failed)) <= len(failed):
        return None
    place = "the loss" if first == LOSS else f"the {first.kind.phase} {first.label}"
    jump = {"step": step, "place": place, "error": 100 * gaps.error[gaps.positions[first]]}
    if terms.policy.half and not terms.smooth:
        return Reason.JUMP_BY_CHOICE(**jump, format=terms.coarse)
    if terms.half_compute and is_first_step:
        return Reason.JUMP_BY_ROUNDING(**jump, format=terms.compute)
    return Reason.JUMP_IN_DRIFT(**jump, cause="unstable training" if terms.smooth else "a changed ReLU or top-k choice")
