"""Finding the step of one run at which another has resumed."""

from collections.abc import Callable, Iterable

from paritylab._compare.side import Start
from paritylab._compare.starts import judge_loaded
from paritylab._compare.state import ComparisonState
from paritylab._core import Gaps, Key, Kind
from paritylab._judge import Terms, policy
from paritylab._judge.rules import state as rules
from paritylab._measure import Meter, Snapshot

_MOST_PROBED = 64
"""Tensors that are compared at each step, to find the one at which a run has resumed."""


def parameter_gaps(meter: Meter, reference: Snapshot, candidate: Snapshot, keys: list[Key] | None = None) -> Gaps:
    keys = keys or reference.keys(Kind.PARAMETER)
    return meter(candidate, reference, [key for key in keys if key in reference and key in candidate])


def overall(gaps: Gaps) -> float:
    return gaps.overall(gaps.are(Kind.PARAMETER))


def steps_taken(state: Snapshot) -> int:
    """How many steps the optimizer's counters show. 0 if it has none."""
    counters = (state.first(key) for key in state.keys(Kind.OPTIMIZER) if key.is_counter)
    return max((int(counter) for counter in counters if counter is not None), default=0)


def resumed_after(meter: Meter, before: Callable[[int], Snapshot], steps: int, start: Snapshot) -> tuple[int, bool]:
    """How many steps of the straight run lie before `start`, and whether that is from this very run's checkpoint."""
    first = before(0)
    if rules.same_state(overall(apart := parameter_gaps(meter, first, start))):
        return 0, True
    counted = steps_taken(start) - steps_taken(first)
    if 0 < counted < steps and rules.same_state(overall(parameter_gaps(meter, before(counted), start))):
        return counted, True
    moved = apart.keys_where(~rules.same_state(apart.error))
    probed = moved[:: len(moved) // _MOST_PROBED + 1]
    by_step = [parameter_gaps(meter, before(step), start, probed) for step in range(steps + 1)]
    return rules.resumed_from([gaps.error for gaps in by_step], list(map(overall, by_step)))


def loaded_and_saved(resumed: Start, straight: Start) -> tuple[Snapshot, Snapshot]:
    """The two states, without the networks and optimizers that the resumed job comes to use only later."""
    owned = {name for names in resumed.owners.values() for name in names}
    keys = [k for k in straight.state.layout if (k.name in owned if k.kind is Kind.OPTIMIZER else k in resumed.state)]
    return resumed.state, straight.state.only(keys)


def judge_resumed(
    state: ComparisonState, step: int, terms: Terms, loaded: Snapshot, saved: Snapshot, trained: Iterable[str]
) -> None:
    """The checkpoint may be the resumed script's own, and has then drifted from the straight run."""
    gaps = parameter_gaps(state.meter, saved, loaded, [Key(Kind.PARAMETER, name) for name in trained])
    keys = saved.keys(Kind.OPTIMIZER)
    moments = state.meter(loaded, saved, [key for key in keys if key in loaded and not key.is_counter])
    if rules.same_checkpoint(gaps, moments):
        judge_loaded(state, step, terms, loaded, saved, policy.SAME_CHECKPOINT)
        return
    if rules.unrelated_moments(moments):
        alive = set(state.nonzero(loaded, [key for key in keys if key in loaded]))
        keys = [key for key in keys if key not in alive]
    judge_loaded(state, step, terms, loaded, saved.only(keys), policy.OTHER_CHECKPOINT)
    state.remarks.unchecked.append(
        "Whether the resume loaded the right values, since its checkpoint is from another run. Lost optimizer state "
        "would still have been found."
    )
