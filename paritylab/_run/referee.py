"""The one loop: two sides take each step half by half, and an examiner judges each half."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from paritylab._core.keys import GRADIENTS, Key, Kind
from paritylab._core.words import listed
from paritylab._diagnose.finding import Finding
from paritylab._judge.policy import SAME_SETTING
from paritylab._judge.settings import differing_settings
from paritylab._judge.terms import Terms
from paritylab._measure.derived import as_the_optimizer_sees, sampled
from paritylab._measure.reading import Facts, Reading
from paritylab._measure.sums import Wanted
from paritylab._result.log import EXCESS, Sheet, StepRecord
from paritylab._result.tolerance import Tolerance, smallest_atol, stored_rtols
from paritylab._run.case import Case, Scene, worth_a_row
from paritylab._run.starts import judge_loaded, judge_start
from paritylab._sides.side import Side, Start

_IN_BACKWARD = (Kind.LOSS, *GRADIENTS, Kind.BUFFER)
_IN_UPDATE = (Kind.OPTIMIZER, Kind.PARAMETER, Kind.BUFFER, Kind.TRACKED)


class Examiner(Protocol):
    """Says where floors come from, and what has departed: `AnchoredExaminer` or `DriftExaminer`."""

    def begin(self, candidate: Start, reference: Start, terms: Terms, attributes: dict[Key, bool]) -> None: ...

    def resume(self, step: int, terms: Terms) -> None: ...

    def backward(self, scene: Scene) -> None: ...

    def update(self, scene: Scene) -> None: ...

    def close(self) -> None: ...


@dataclasses.dataclass(kw_only=True)
class Referee:
    """Call `begin`, then `step` for each step, and `close` with the last record."""

    case: Case
    reference: Side
    candidate: Side
    examiner: Examiner
    tolerance: str | Tolerance
    drift: bool = True
    """Whether the reference takes steps of its own."""
    candidates_names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each of the reference's parameters, those of a converted candidate that it is made from."""

    @property
    def terms(self) -> Terms:
        return Terms(self.reference.declared, self.candidate.declared)

    @np.errstate(all="ignore")
    def begin(self, step: int, candidate: Start, reference: Start, judged: bool = True) -> None:
        """A resumed recording does not start where the other did, and its start is not `judged` as one."""
        case = self.case
        case.shared = frozenset(candidate.shapes.keys() & reference.shapes.keys())
        for start in (candidate, reference):
            case.meter.note_non_finite(start.state)
        case.compared(step, "start", candidate.state, reference.state)
        own_case = case if judged else Case(case.meter, shared=case.shared)
        self._identical, attributes = judge_start(own_case, step, candidate, reference, self.terms)
        self.examiner.begin(candidate, reference, self.terms, attributes)
        self._wanted = Wanted(stored_rtols(self.tolerance), smallest_atol(self.tolerance))
        fixed_levels = self.drift and reference.state.in_full is None
        self._untrained = sampled(reference.state, Kind.PARAMETER) if fixed_levels else None
        self._skipped: list[int] = []
        self._without_gradients: list[int] = []
        self._only_zero_gradients = True
        self._steps = 0
        self._later: tuple[dict[str, bool], dict[str, bool]] = {}, {}
        """Of the candidate and the reference, the parameters that were not in both starts, and whether they train."""
        self._known = {key.name for start in (candidate, reference) for key in start.state.keys(Kind.PARAMETER)}

    def _scene(
        self, step: int, last: bool, candidate: Reading, reference: Reading | None, kinds: tuple[Kind, ...]
    ) -> Scene:
        terms, drift, lone = self.terms, None, []
        if terms.one_clips and Kind.GRADIENT in kinds:
            candidate, reference = as_the_optimizer_sees(candidate), reference and as_the_optimizer_sees(reference)
        self.case.compared(step, "backward" if Kind.GRADIENT in kinds else "update", candidate, reference)
        if reference is not None:
            keys = reference.keys(*kinds)
            drift = self.case.meter.begin(
                candidate, reference, [key for key in keys if key in candidate], wanted=self._wanted
            )
            owed = (Kind.GRADIENT, Kind.OPTIMIZER) if terms.same_optimizer else (Kind.GRADIENT,)
            either = [
                *(key for key in keys if key not in candidate),
                *(key for key in candidate.keys(*kinds) if key not in reference),
            ]
            lone = [key for key in either if key.kind in owed and key.name in self.case.shared]
        expected = reference.facts if reference else Facts()
        return Scene(step, last, terms, candidate, reference, drift, lone, self._identical, expected=expected)

    def _enter_drift(self, scene: Scene, hidden: tuple[Kind, ...]) -> None:
        """The drift view: both runs as they went, left to themselves."""
        self._identical, sheet = scene.identical, self.case.sheet
        if scene.drift is None or scene.reference is None:
            return
        gaps, hidden = (
            scene.drift.gaps,
            hidden + GRADIENTS * any(scene.overflows),
        )  # after an overflow they mean nothing
        shown = worth_a_row(gaps) & ~gaps.are(*hidden)
        columns: dict[str, Any] = {"drift": gaps.error, "norm": gaps.norm, "elements": gaps.count, "max_abs": gaps.peak}
        sheet.put(gaps.keys, where=shown, **columns | dict(zip(EXCESS, gaps.excess.T)))
        if self._identical:
            sheet.put(gaps.keys, where=shown, error=np.zeros(len(shown)))
        for side in (scene.candidate, scene.reference):
            alone = self.case.meter.norms(side, [key for key in scene.lone if key in side and key.kind not in hidden])
            gap = np.where(alone.norm > 0, math.inf, 0.0)
            columns = dict.fromkeys(("drift", "max_abs", *EXCESS), gap)
            sheet.put(alone.keys, norm=alone.norm, **columns)

    def _backward(self, step: int, last: bool) -> dict[Key, float]:
        """Returns the settings that differ."""
        reference = self.reference.backward(step) if self.drift else None
        scene = self._scene(step, last, self.candidate.backward(step), reference, _IN_BACKWARD)
        self.examiner.backward(scene)
        self._enter_drift(scene, hidden=(Kind.BUFFER,))
        if scene.drift:
            self.case.reference_is_finite(step, scene.drift.gaps, scene.overflows[0])
        if scene.expected.used_random and not scene.terms.same_masks:
            self.case.sheet.remarks.undrifted.append(
                "on a GPU, fp32 and half precision draw other dropout masks from one seed, so the drift says nothing"
            )
        facts = scene.candidate.facts
        overflowed = facts.skipped or (
            scene.candidate.keys(*GRADIENTS) and (facts.may_overflow or scene.expected.may_overflow)
        )
        if not (overflowed or self.case.over or self.case.sheet.has_rows(*GRADIENTS)):
            self._without_gradients.append(step)
        self._settings = scene.candidate.facts.settings, scene.expected.settings
        trained = [key.name for key in (scene.reference or scene.candidate).keys(Kind.GRADIENT)]
        settings = differing_settings(scene.candidate.facts.settings, scene.expected.settings, trained)
        gaps = np.array(list(settings.values()))
        unmeasured: dict[str, Any] = dict.fromkeys(("max_abs", *EXCESS), 0.0)  # a fixed tolerance judges tensors only
        self.case.sheet.put(list(settings), drift=gaps, error=gaps, limit=SAME_SETTING, departed=1, **unmeasured)
        return settings

    @np.errstate(all="ignore")
    def resume(self, step: int) -> None:
        if self.drift:
            self.reference.resume(step)
        self.examiner.resume(step, self.terms)
        self.candidate.resume(step, functools.partial(judge_loaded, self.case, step, self.terms))

    @np.errstate(all="ignore")  # infinite distances and zero norms are expected
    def step(self, step: int, last: bool) -> StepRecord:
        case = self.case
        self.resume(step)
        settings = self._backward(step, last)
        reference = self.reference.update(step) if self.drift else None
        scene = self._scene(step, last, self.candidate.update(step), reference, _IN_UPDATE)
        scene.settings = settings
        self.examiner.update(scene)
        self._enter_drift(scene, hidden=())
        self._note_parameters(scene)
        self._steps += 1
        self._skipped += [step] * scene.candidate.facts.skipped
        self._final = reference if last else None

        losses: dict[str, float] = {}
        for side, facts in (("reference", scene.expected), ("candidate", scene.candidate.facts)):
            losses[side] = math.nan if facts.loss is None else facts.loss
            case.sheet.remarks.doubts += [
                f"a further optimizer of the {side}, {name}, trains tensors that were not compared. Return it from the "
                "recipe's `optimizer`, in a list"
                for name in facts.other_optimizers
            ]
        for side, facts in (("reference", scene.expected), ("candidate", scene.candidate.facts)):
            losses |= {f"{side}_{name}": value for name, value in facts.metrics.items()}
        sheet, case.sheet = case.sheet, Sheet()
        findings = list(map(self._with_both_names, case.findings.take_changed()))
        record = sheet.record(step, losses, self._identical, findings)
        self._only_zero_gradients &= not record.column("norm", *GRADIENTS).any()
        return record

    def _note_parameters(self, scene: Scene) -> None:
        """A job may bring in a network at any step."""
        sides = (scene.candidate, self._settings[0]), (scene.reference or scene.anchored, self._settings[1])
        for later, (reading, settings) in zip(self._later, sides):
            for key in reading.keys(Kind.PARAMETER) if reading else ():
                if key.name not in self._known:
                    later[key.name] = key.name in settings or later.get(key.name, False)
        self.case.shared |= self._later[0].keys() & self._later[1].keys()

    def _note_lone_parameters(self) -> None:
        remarks = self.case.sheet.remarks
        for side, own in zip(("candidate", "reference"), self._later):
            lone = [name for name in own if name not in self.case.shared]
            if trained := [name for name in lone if own[name]]:
                remarks.doubts.append(f"only the {side} trains {listed(trained)}, so they were not compared")
            elif lone:
                remarks.unchecked.append(f"The parameters {listed(lone)}, which only the {side} was seen to have.")

    def _with_both_names(self, finding: Finding) -> Finding:
        for name, sources in self.candidates_names.items():
            if f"{finding.tensor}.".startswith(f"{name}.") and sources != [name]:
                return dataclasses.replace(finding, candidate_tensor=" and ".join(sources))
        return finding

    def close(self, record: StepRecord) -> None:
        """Add to the last record what only the whole run can tell."""
        self.examiner.close()
        self._note_lone_parameters()
        remarks = self.case.sheet.remarks
        for side in (self.reference, self.candidate):
            remarks.unchecked += side.unread()
        if self._without_gradients:
            remarks.doubts.append(
                f"no gradient could be compared at step {listed(list(map(str, self._without_gradients)))}. Look for a "
                "step without a backward pass, or for gradients that are kept elsewhere than in `.grad`"
            )
        elif self._only_zero_gradients and len(self._skipped) < self._steps and not self.case.over:
            remarks.doubts.append(
                "every gradient was zero, so the backward pass was not put to the test. Look for a zero_grad() between "
                "backward() and step(), or for a loss that is multiplied by 0"
            )
        if len(self._skipped) == self._steps:
            remarks.doubts.append("the candidate skipped every step for fp16 overflow. Run more steps")
        elif self._skipped:
            steps = ", ".join(map(str, self._skipped[:8])) + ", ..." * (len(self._skipped) > 8)
            remarks.unchecked.insert(
                0, f"Gradients at the steps that the candidate skipped for fp16 overflow: {steps}."
            )
        record.remarks += remarks
        if self._untrained and self._final:
            final = sampled(self._final, Kind.PARAMETER)
            keys = [
                key for key in final.keys(Kind.PARAMETER) if key in self._untrained and key.name in self._settings[1]
            ]
            gaps = self.case.meter(self._untrained, final, keys, wanted=self._wanted._replace(enough=-1.0))
            record.untrained = {
                key.name: [float(peak), *more.tolist()] for key, peak, more in zip(keys, gaps.peak, gaps.excess)
            }
