"""The rules for a run as a whole. Most return the doubts that keep its verdict from being clean."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paritylab._core.gaps import Gaps
from paritylab._core.keys import GRADIENTS, Kind
from paritylab._core.words import counted, listed
from paritylab._judge.policy import POLICIES
from paritylab._judge.reasons import Doubt, Reason
from paritylab._judge.rules.inputs import Header


class StepFacts(NamedTuple):
    """What the comparison loop notes of each step, for the rules that need the whole run."""

    step: int
    lacks_gradients: bool
    """No gradient was compared, although the step neither overflowed nor came after the judging had ended."""
    zero_gradients: bool
    skipped: bool


def nothing_tested(steps: Sequence[StepFacts], ended_early: bool) -> Iterator[Doubt]:
    """A run must have compared gradients that are not all zero, and taken at least one step."""
    all_skipped = all(step.skipped for step in steps)
    if lacking := [str(step.step) for step in steps if step.lacks_gradients]:
        yield Reason.NO_GRADIENT(steps=listed(lacking))
    elif all(step.zero_gradients for step in steps) and not (all_skipped or ended_early):
        yield Reason.ZERO_GRADIENTS()
    if all_skipped:
        yield Reason.ALL_SKIPPED()


def trains_nothing(side: str, first_step: int, steps: int, has_gradients: bool) -> Doubt | None:
    """For a job in which no parameter changed. Step 0 alone is excused, since a warm-up may begin at a rate of 0."""
    warming_up = (first_step, steps) == (0, 1) and has_gradients
    return None if warming_up else Reason.TRAINS_NOTHING(side=side, steps=counted(steps, "step"))


def not_finite(step: int, gaps: Gaps, overflowed: bool) -> Doubt | None:
    """Nothing can be compared with a reference that is NaN. Gradients that `overflowed` under a scaler do not count."""
    counts = gaps.are(Kind.LOSS) if overflowed else gaps.are(Kind.LOSS, *GRADIENTS)
    if gaps.reference_finite[counts].all():
        return None
    if not gaps.candidate_finite[counts].all():
        return Reason.BOTH_NOT_FINITE(step=step)
    key = gaps.keys_where(counts & ~gaps.reference_finite)[0]
    return Reason.REFERENCE_NOT_FINITE(step=step, place="loss" if key.kind is Kind.LOSS else f"gradient of {key.name}")


def files_changed(read: Sequence[set[tuple[str, int]]]) -> Doubt | None:
    """No finding stands if a later run read a file in another state. `read` has each run's files and their times."""
    changed = sorted({path for later in read[1:] for path, _ in later - read[0]})
    return Reason.FILES_CHANGED(files=listed(changed)) if changed else None


def not_replayed(
    step: int, side: str, ranks: Sequence[Header], other_input: bool, departs: bool, factors_vary: bool
) -> Doubt | None:
    """Under batches="taped", nothing that departs is a finding unless the follower had the leader's whole batch.

    If the leader's loss `factors_vary` from step to step, they are likely to be counts of its own tokens.
    """
    if other_input:
        why = "the rows that its model was called with do not fit this side's calls"
    elif departs and any(rank.get("not_replayed") for rank in ranks):
        why = "the targets of its loss do not fit this side's"
    elif departs and any(rank.get("own_counts") or (factors_vary and rank.get("replayed")) for rank in ranks):
        why = "the loss uses a number, such as a count of tokens, that this side took from its own batch"
    else:
        return None
    return Reason.NOT_REPLAYED(step=step, side=side, why=why)


def _changed_late(ranks: Sequence[Header], name: str) -> bool:
    return any(rank.get("late") is None or name in rank["late"] for rank in ranks)


def changed_after_loop(step: int, name: str, ranks: Sequence[Header], replicas_differ: bool) -> Doubt | None:
    """The last step is read after the script's closing lines, which often only rank 0 runs."""
    changed = _changed_late([rank for rank in ranks if rank.get("left_loop")], name)
    return Reason.CHANGED_AFTER_LOOP(step=step, name=name) if changed and replicas_differ else None


def stopped_mid_step(step: int, name: str, ranks: Sequence[Header]) -> Doubt | None:
    """If only some ranks were stopped early, they may lack what the others did after the optimizer's step."""
    cuts = list(dict.fromkeys(rank.get("cut") for rank in ranks))
    if len(cuts) > 1 and _changed_late(ranks, name):
        return Reason.STOPPED_MID_STEP(step=step, name=name, action=next(filter(None, cuts)))
    return None


def crashed_mid_step(step: int, side: str, ranks: Sequence[Header]) -> Doubt | None:
    """A job that crashed after the optimizer's step may not have got to the rest, such as updating an average."""
    has_crashed = any(rank.get("crashed") for rank in ranks)
    return Reason.JOB_BROKE_OFF(side=side, done=counted(step, "whole step")) if has_crashed else None


def ended_early(ends: dict[str, str | None], first_step: int, done: int) -> Iterator[Doubt]:
    """`ends` says how each side that ran out of steps ended. If both finished by themselves, nothing is missing."""
    for side, end in ends.items():
        if end == "stopped":
            yield Reason.TAPE_ENDS(side=side, done=counted(done, "step"), steps=first_step + done)
        elif end != "finished":
            yield Reason.JOB_BROKE_OFF(side=side, done=counted(done, "step"))
        elif "stopped" not in ends.values() and not both_finished(ends.values()):
            yield Reason.JOB_ENDS(side=side, done=counted(done, "step"), steps=done)


def both_finished(ends: Collection[str | None]) -> bool:
    return list(ends) == ["finished", "finished"]


def beyond_tolerance(needed_atol: np.ndarray, atol: float) -> np.ndarray:
    """Under a fixed tolerance, a tensor departs if torch.allclose would refuse the two free-running values."""
    return needed_atol > atol


def needed_allowance(errors: np.ndarray, floors: np.ndarray, format: str) -> np.ndarray:
    """An error that passed beyond its floor makes the verdict "within_tolerance", since it may not be rounding."""
    return errors > POLICIES[format].margin * floors
