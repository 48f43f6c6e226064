"""The one step loop, for recipes, scripts, tapes and recordings.

Both sides take each step in two halves, the backward pass and the update. After each half the loop measures their
drift and calls the comparator, while the snapshots are still valid. Rows, findings and doubts gather in the
`ComparisonState`, and leave it once a step as a `StepRecord`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from paritylab._compare.backend import Attributes
from paritylab._compare.side import Side, Start
from paritylab._compare.starts import judge_loaded, judge_start
from paritylab._compare.state import ComparisonState, StepContext, worth_a_row
from paritylab._core import GRADIENTS, Key, Kind, listed
from paritylab._diagnose.known_causes import with_scheduler_rate
from paritylab._judge import Reason, Terms
from paritylab._judge.policy import SAME_SETTING, SAME_STATE
from paritylab._judge.rules import runs
from paritylab._judge.rules.state import differing_settings
from paritylab._measure import Facts, Snapshot
from paritylab._measure.derived import as_the_optimizer_sees, sampled
from paritylab._measure.sums import Wanted
from paritylab._result import Finding, Log, StepRecord, StepRows, Tolerance, smallest_atol, stored_rtols
from paritylab._result.log import EXCESS
from paritylab._result.verdict import decide

_RATE_STEPS = 200
_LISTED_STEPS = 8
_IN_BACKWARD = (Kind.LOSS, *GRADIENTS, Kind.BUFFER)
_IN_UPDATE = (Kind.OPTIMIZER, Kind.PARAMETER, Kind.BUFFER, Kind.TRACKED)


class Comparator(Protocol):
    """`AnchoredComparator`, or `DriftComparator` if neither side can be given the other's state."""

    def begin(self, candidate: Start, reference: Start, terms: Terms, attributes: Attributes) -> None:
        """Once, after the two starts have been compared."""

    def begin_step(self, step: int, terms: Terms) -> None:
        """Before each step: after the reference has resumed from any checkpoint, and before the candidate has."""

    def backward(self, context: StepContext) -> None:
        """After both sides' backward passes, and before either updates."""

    def update(self, context: StepContext) -> None:
        """After both sides' updates."""

    def close(self) -> None:
        """After the last step."""


@dataclasses.dataclass(kw_only=True)
class ComparisonLoop:
    """Call `begin`, then `run`, then `close`."""

    state: ComparisonState
    reference: Side
    candidate: Side
    comparator: Comparator
    tolerance: str | Tolerance = "auto"
    drift: bool = True
    """Whether the reference takes steps of its own."""
    stop_at_first: bool = False
    candidates_names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each of the reference's parameters, those of a converted candidate that it is made from."""
    review: Callable[[StepRecord], None] = lambda record: None
    """Called with each step's record before the sides move on. It may add or remove findings and remarks."""

    @property
    def terms(self) -> Terms:
        return Terms(self.reference.declared, self.candidate.declared)

    @property
    def steps_done(self) -> int:
        return len(self._steps)

    @np.errstate(all="ignore")
    def begin(self, step: int, candidate: Start, reference: Start, judged: bool = True) -> bool:
        """Returns whether the starts have the same bits. A resumed side's start is not `judged` as a start."""
        state = self.state
        state.shared = frozenset(candidate.shapes.keys() & reference.shapes.keys())
        for start in (candidate, reference):
            state.meter.note_non_finite(start.state)
        state.capture(step, "start", candidate.state, reference.state)
        own_state = state if judged else ComparisonState(state.meter, shared=state.shared)
        self._identical, attributes = judge_start(own_state, step, candidate, reference, self.terms, step > 0)
        if not judged:  # a parameter that one side lacks is never compared, wherever the run began
            state.remarks.doubts += own_state.remarks.doubts
        self.comparator.begin(candidate, reference, self.terms, attributes)
        self._wanted = Wanted(stored_rtols(self.tolerance), smallest_atol(self.tolerance))
        fixed_levels = self.drift and reference.state.in_full is None
        self._untrained = sampled(reference.state, Kind.PARAMETER) if fixed_levels else None
        self._first_step, self._steps, self.stopped = step, list[runs.StepFacts](), False
        self._final: Snapshot | None = None
        self._rates: list[list[dict[str, Any]]] = []
        """From step 0 on, the candidate's and the reference's learning rate of each parameter."""
        self._later: tuple[dict[str, bool], dict[str, bool]] = {}, {}
        """For the candidate and the reference, the parameters that were in neither start, and whether they train."""
        self._known = {key.name for start in (candidate, reference) for key in start.state.keys(Kind.PARAMETER)}
        return self._identical

    def run(self, steps: Iterable[int], last: int | None = None) -> Iterator[StepRecord]:
        """`steps` yields each step's number once both sides can take it. `last` is the final one, if that is known."""
        for step in steps:
            self.review(record := self._step(step, step == last))
            yield record
            if self.stop_at_first:
                (log := Log(*self._wanted)).add(record)
                if decide(log, self.tolerance, "").name == "diverged":
                    self.stopped = True
                    return

    @np.errstate(all="ignore")
    def begin_step(self, step: int) -> None:
        if self.drift:
            self.reference.resume(step)
        self.comparator.begin_step(step, self.terms)
        self.candidate.resume(step, functools.partial(judge_loaded, self.state, step, self.terms))

    @np.errstate(all="ignore")  # infinite distances and zero norms are expected
    def _step(self, step: int, last: bool) -> StepRecord:
        state = self.state
        self.begin_step(step)
        settings, lacks_gradients = self._backward(step, last)
        reference = self.reference.update(step) if self.drift else None
        context = self._context(step, last, self.candidate.update(step), reference, _IN_UPDATE)
        context.settings = settings
        self.comparator.update(context)
        self._enter_drift(context, hidden=())
        self._note_parameters(context)
        self._final, sides = (
            reference if last else None,
            {"reference": context.expected, "candidate": context.candidate.facts},
        )
        losses = {side: math.nan if facts.loss is None else facts.loss for side, facts in sides.items()}
        for side, facts in sides.items():
            losses |= {f"{side}_{name}": value for name, value in facts.metrics.items()}
            state.remarks.doubts += [Reason.FURTHER_OPTIMIZER(side=side, name=name) for name in facts.other_optimizers]
        rows, state.rows = state.rows, StepRows()
        findings = list(map(self._with_both_names, state.findings.take_changed()))
        record = rows.record(step, losses, self._identical, findings)
        zero_gradients = not record.column("norm", *GRADIENTS).any()
        self._steps.append(runs.StepFacts(step, lacks_gradients, zero_gradients, context.candidate.facts.skipped))
        return record

    def _backward(self, step: int, last: bool) -> tuple[dict[Key, float], bool]:
        """Returns the optimizer settings that differ, and whether gradients that should have been compared were not."""
        state, reference = self.state, self.reference.backward(step) if self.drift else None
        context = self._context(step, last, self.candidate.backward(step), reference, _IN_BACKWARD)
        self.comparator.backward(context)
        self._enter_drift(context, hidden=(Kind.BUFFER,))
        if context.drift and (doubt := runs.not_finite(step, context.drift.gaps, context.overflows[0])):
            state.give_up(doubt)
        facts, expected = context.candidate.facts, context.expected
        if expected.used_random and not context.terms.same_masks:
            state.remarks.doubts.append(Reason.DRIFT_OF_OTHER_MASKS())
        may_overflow = context.candidate.keys(*GRADIENTS) and (facts.may_overflow or expected.may_overflow)
        lacks_gradients = not (facts.skipped or may_overflow or state.over or state.rows.has_rows(*GRADIENTS))
        self._settings = facts.settings, expected.settings  # each optimizer's, by parameter
        if step == len(self._rates) < _RATE_STEPS:
            self._rates.append([{name: group.get("lr") for name, group in side.items()} for side in self._settings])
        trained = [key.name for key in (context.reference or context.candidate).keys(Kind.GRADIENT)]
        settings = differing_settings(*self._settings, trained)
        gaps = np.array(list(settings.values()))
        unmeasured: dict[str, Any] = dict.fromkeys(("max_abs", *EXCESS), 0.0)  # a fixed tolerance judges tensors only
        state.rows.put(list(settings), drift=gaps, error=gaps, limit=SAME_SETTING, departed=1, **unmeasured)
        return settings, lacks_gradients

    def _context(
        self, step: int, last: bool, candidate: Snapshot, reference: Snapshot | None, kinds: tuple[Kind, ...]
    ) -> StepContext:
        terms, drift, lone = self.terms, None, []
        if terms.one_clips and Kind.GRADIENT in kinds:
            candidate, reference = as_the_optimizer_sees(candidate), reference and as_the_optimizer_sees(reference)
        self.state.capture(step, "backward" if Kind.GRADIENT in kinds else "update", candidate, reference)
        if reference is not None:
            keys = reference.keys(*kinds)
            shared = [key for key in keys if key in candidate]
            drift = self.state.meter.begin(candidate, reference, shared, wanted=self._wanted)
            owed = (Kind.GRADIENT, Kind.OPTIMIZER) if terms.same_optimizer else (Kind.GRADIENT,)
            either = [key for key in keys + candidate.keys(*kinds) if not (key in candidate and key in reference)]
            lone = [key for key in either if key.kind in owed and key.name in self.state.shared]
        expected = reference.facts if reference else Facts()
        return StepContext(step, last, terms, candidate, reference, drift, lone, self._identical, expected=expected)

    def _enter_drift(self, context: StepContext, hidden: tuple[Kind, ...]) -> None:
        """Write the rows for how far the two free-running sides are apart."""
        self._identical, rows = context.identical, self.state.rows
        if context.drift is None or context.reference is None:
            return
        hidden += GRADIENTS * any(context.overflows)  # gradients that have overflowed mean nothing
        shown = worth_a_row(gaps := context.drift.gaps) & ~gaps.are(*hidden)
        columns: dict[str, Any] = {"drift": gaps.error, "norm": gaps.norm, "elements": gaps.count, "max_abs": gaps.peak}
        rows.put(gaps.keys, where=shown, **columns | dict(zip(EXCESS, gaps.excess.T)))
        if self._identical:
            rows.put(gaps.keys, where=shown, error=np.zeros(len(shown)))
        for side in (context.candidate, context.reference):
            alone = self.state.meter.norms(side, [k for k in context.lone if k in side and k.kind not in hidden])
            columns = dict.fromkeys(("drift", "max_abs", *EXCESS), np.where(alone.norm > 0, math.inf, 0.0))
            rows.put(alone.keys, norm=alone.norm, **columns)

    def _note_parameters(self, context: StepContext) -> None:
        """A job may bring in a new network at any step."""
        snapshots = context.candidate, context.reference or context.anchored
        for later, snapshot, settings in zip(self._later, snapshots, self._settings):
            for key in snapshot.keys(Kind.PARAMETER) if snapshot else ():
                if key.name not in self._known:
                    later[key.name] = key.name in settings or later.get(key.name, False)
        for norms, snapshot in zip(self.state.lone_buffers.values(), snapshots):
            keys = [key for key in norms if snapshot and key in snapshot]
            now = self.state.meter.norms(snapshot, keys).norm if snapshot else ()
            norms |= {
                key: math.nan for key, norm in zip(keys, now) if not math.isclose(norm, norms[key], rel_tol=SAME_STATE)
            }
        self.state.shared |= self._later[0].keys() & self._later[1].keys()

    def _with_both_names(self, finding: Finding) -> Finding:
        for name, sources in self.candidates_names.items():
            if f"{finding.tensor}.".startswith(f"{name}.") and sources != [name]:
                return dataclasses.replace(finding, candidate_tensor=" and ".join(sources))
        return finding

    def _with_scheduler_rate(self, finding: Finding) -> Finding:
        name, _, entry = finding.tensor.rpartition(".")
        rates: Any = [[step[side].get(name) for step in self._rates] for side in (0, 1)]
        is_rate = (finding.phase, entry) == (Kind.SETTING.phase, "lr") and None not in (*rates[0], *rates[1])
        return with_scheduler_rate(finding, *rates) if is_rate else finding

    def close(self) -> StepRecord:
        """A record without rows, with what only the whole run can tell."""
        self.comparator.close()
        remarks = self.state.remarks
        for side, later in zip(("candidate", "reference"), self._later):
            lone = [name for name in later if name not in self.state.shared]
            if trained := [name for name in lone if later[name]]:
                remarks.doubts.append(Reason.ONE_SIDED_TENSOR(side=side, has="trains", names=listed(trained)))
            elif lone:
                remarks.unchecked.append(f"The parameters {listed(lone)}, which only the {side} was seen to have.")
        for side, norms in self.state.lone_buffers.items():
            # A constant buffer's effects show in the gradients. One that changes is state that the other side lacks.
            if changing := listed([key.name for key, norm in norms.items() if math.isnan(norm)]):
                remarks.doubts.append(Reason.ONE_SIDED_TENSOR(side=side, has="has the buffers", names=changing))
            elif constant := listed([key.name for key in norms]):
                remarks.unchecked.append(f"The buffers {constant}, which only the {side} has, and which never changed.")
        remarks.unchecked += self.reference.unread() + self.candidate.unread()
        remarks.doubts += runs.nothing_tested(self._steps, self.state.over)
        if 0 < len(skipped := [str(each.step) for each in self._steps if each.skipped]) < self.steps_done:
            steps = listed(skipped, most=_LISTED_STEPS)
            told = f"Gradients where the candidate skipped for fp16 overflow: step{'s' * (len(skipped) > 1)} {steps}."
            remarks.unchecked.insert(0, told)
        self.state.findings.amend(self._with_scheduler_rate)
        findings = list(map(self._with_both_names, self.state.findings.take_changed()))
        record = StepRows().record(self._first_step + self.steps_done, {}, True, findings)
        record.remarks = remarks
        if self._untrained and self._final:
            final = sampled(self._final, Kind.PARAMETER)
            keys = [key for key in final.layout if key in self._untrained and key.name in self._settings[1]]
            gaps = self.state.meter(self._untrained, final, keys, wanted=self._wanted._replace(enough=-1.0))
            record.untrained = {key.name: np.r_[gaps.peak[n], gaps.excess[n]].tolist() for n, key in enumerate(keys)}
        return record
