"""The examiner of a job that has followed a tape. Either the reference or the candidate may be the follower."""

import numpy as np

from paritylab._core.gaps import Gaps
from paritylab._core.keys import GRADIENTS, STATE, Key, Kind
from paritylab._diagnose.jobs import JobDiagnosis, NoExperiments
from paritylab._judge.terms import Terms
from paritylab._recording.headers import same_masks, same_streams
from paritylab._run.anchored import alike_modules
from paritylab._run.case import Case, Scene, overflowed
from paritylab._run.scripts.followed_backward import FollowedBackward
from paritylab._run.scripts.followed_update import FollowedUpdate, origin_of, widest_turns
from paritylab._run.scripts.twins import TwinJobs
from paritylab._run.starts import judge_start
from paritylab._sides.side import Start
from paritylab._sides.taped import TapedReading, TapedSide, TapeMeter

_MOST_REMEMBERED_ROWS = 1_000_000
_SKIPS_IN_A_ROW = 3
"""After a step that it took, a scaler that halves its scale this often in vain has met more than an overflow."""


def could_draw_alike(candidate: TapedSide, reference: TapedSide) -> bool:
    terms = Terms(reference.declared, candidate.declared)
    return terms.same_masks and same_masks(candidate.headers, reference.headers)


def draws_other_numbers(candidate: TapedSide, reference: TapedSide) -> bool:
    """Whether the models draw random numbers, and cannot have drawn the same at the step that they stand at."""
    ours, theirs = candidate.headers, reference.headers
    drew = any(header["random"] or header["dropout"] for header in ours + theirs)
    return drew and not (could_draw_alike(candidate, reference) and same_streams(ours, theirs))


class FollowedExaminer:
    def __init__(
        self, case: Case, candidate: TapedSide, reference: TapedSide, twins: TwinJobs, advice: str, resumed: bool
    ) -> None:
        """`advice` is for random numbers that differ. A side that has `resumed` should have restored them."""
        self._resumed = resumed
        self.case, self._candidate, self._reference, self._twins = case, candidate, reference, twins
        self._follower, self._leader = (candidate, reference) if candidate.leader else (reference, candidate)
        self._updates = FollowedUpdate(case, twins, self._leader, self._follower)
        self._advice = advice
        self._previous: TapedReading | None = None
        self._earlier_rows: set[int] = set()
        self._skips, self._was_equal = -np.inf, False

    def begin(self, candidate: Start, reference: Start, terms: Terms, attributes: dict[Key, bool]) -> None:
        ours, theirs = reference.module_kinds, candidate.module_kinds
        self._backward = FollowedBackward(self.case, self._twins, self._follower, alike_modules(ours, theirs))
        self._batch_norms = frozenset(name for name, kind in theirs.items() if kind.startswith("BatchNorm"))
        sides = self._candidate, self._reference
        self._other_numbers = draws_other_numbers(*sides) and not (self._resumed and could_draw_alike(*sides))

    def resume(self, step: int, terms: Terms) -> None:
        """What comes into view later is replaced by the tape's too, so it is compared first."""
        if step == self._follower.first_step or self.case.over:
            return
        leader, own = self._leader, self._follower.starts(step)
        theirs = (
            {
                k: e
                for turn in leader.turns(step)[::-1]
                for k, e in leader.resolved(leader.tape.before(turn), {}).items()
            }
            if own
            else {}
        )
        if shared := [key for key in own if key in theirs]:
            starts = {self._follower: own, leader: theirs}
            both = [
                side.start_of({key: starts[side][key] for key in shared}) for side in (self._candidate, self._reference)
            ]
            judge_start(self.case, step, both[0], both[1], terms)

    def _readings(self, step: int, terms: Terms) -> tuple[TapedReading, TapedReading, TapedReading]:
        """The candidate's, the reference's, and the state that they began with."""
        turn_of, readings = widest_turns(self._follower, step), []
        for side in (self._candidate, self._reference):
            reading = side.reading(step, (*GRADIENTS, Kind.BUFFER), turn_of).with_loss()
            readings.append(reading.as_the_optimizer_sees() if terms.one_clips else reading)
        return readings[0], readings[1], origin_of(self._leader, step, readings[1], turn_of)

    def backward(self, scene: Scene) -> None:
        case, step, terms = self.case, scene.step, scene.terms
        if case.over:
            return
        candidate, base, origin = self._readings(step, terms)
        trained = candidate.facts.settings.keys() | base.facts.settings.keys()
        # Gradients that no optimizer uses may be left over from another network's pass, on one side or on both.
        idle = [
            {k for k in ours.keys(*GRADIENTS) if k not in theirs and k.name not in trained}
            for ours, theirs in ((candidate, base), (base, candidate))
        ]
        if trained and any(idle):
            candidate, base = (
                side.only([k for k in side.layout if k not in own]).with_loss()
                for side, own in zip((candidate, base), idle)
            )
        keys = [key for key in base.keys(Kind.LOSS, Kind.GRADIENT, Kind.BUFFER) if key in candidate]
        case.compared(step, "backward", candidate, base)
        gaps = case.meter(candidate, base, keys)
        if scene.reference is None:
            scene.expected = base.facts
            compared = candidate.keys(*GRADIENTS, *STATE)
            same = len(TapeMeter.equal_keys(candidate, base, compared)) == len(compared) == len(base.layout) - 1
            scene.anchored_equal = same and not self._follower.as_written and candidate.facts.loss == base.facts.loss
        overflows = (
            overflowed(candidate.facts, gaps.candidate_finite, gaps),
            overflowed(base.facts, gaps.reference_finite, gaps),
        )
        self._note_overflows(step, overflows)
        zeros = frozenset(
            key.name
            for key in candidate.keys(Kind.GRADIENT)
            if key not in base and not case.meter.nonzero(candidate, [key])
        )
        scene.candidate, scene.expected = candidate, base.facts if scene.reference is None else scene.expected
        self._updates.prepare(scene, zeros, bool(np.isfinite(gaps.rank[gaps.are(Kind.GRADIENT)]).any()))
        self._updates.note_gradients(gaps)
        if case.reference_is_finite(step, gaps, any(overflows)):
            judged = gaps.only(gaps.keys_where(~gaps.are(Kind.GRADIENT))) if any(overflows) else gaps
            self._examine(scene, judged, candidate, base, origin)
            if terms.both_clip and not any(overflows) and not case.over:
                clipped = [key for key in base.keys(Kind.CLIPPED) if key in candidate]
                own_norm = any(header["norm_taken"] for header in self._follower.headers)
                apart = 2 * gaps.overall(gaps.are(Kind.GRADIENT)) if own_norm else 0.0
                self._updates.judge_clipping(scene, case.meter(candidate, base, clipped), base, apart)
        self._previous = candidate
        if len(self._earlier_rows) < _MOST_REMEMBERED_ROWS:
            self._earlier_rows.update(r for h in self._candidate.headers for e in h["inputs"] for r in e["rows"])

    def _note_overflows(self, step: int, overflows: tuple[bool, bool]) -> None:
        remarks = self.case.sheet.remarks
        self._skips = self._skips + 1 if overflows == (True, False) else 0 if not overflows[0] else self._skips
        if self._skips == _SKIPS_IN_A_ROW:
            remarks.blind.append(
                f"from step {step + 1 - _SKIPS_IN_A_ROW} the candidate's gradients are not finite at ever smaller "
                "loss scales, while the reference's are. Compare in bf16 or fp32, where no scaler hides that"
            )
        if overflows == (False, True):
            remarks.unchecked.append("Gradients at the steps at which only the reference overflowed in fp16.")

    def _examine(
        self, scene: Scene, gaps: Gaps, candidate: TapedReading, base: TapedReading, origin: TapedReading
    ) -> None:
        step, sides = scene.step, (self._candidate, self._reference)
        for reading, side in zip((candidate, base), sides):
            reading.traces = side.traces(step) if gaps.distance.any() else []
        previous = self._previous
        seen = JobDiagnosis(
            step=step,
            candidate=candidate,
            base=base,
            origin=origin,
            previous=previous and previous.sketched_on_demand(),
            experiments=NoExperiments(),
            meter=self.case.meter,
            terms=scene.terms,
            headers=(self._candidate.headers, self._reference.headers),
            earlier_rows=self._earlier_rows,
            batch_norms=self._batch_norms,
            was_same=self._was_equal or self._backward.same_forward,
            other_streams=draws_other_numbers(*sides),
        )
        was_same, followed = self._backward.same_forward, candidate if self._candidate is self._follower else base
        ruling = self._backward.measured(gaps, seen, followed, may_run_twins=not self._other_numbers)
        if self._other_numbers and ruling.failed.any() and not seen.wrong_input:
            self.case.give_up(f"the models draw random numbers, and the two sides cannot draw the same. {self._advice}")
        if self.case.over:
            self.case.enter(ruling, np.zeros(len(gaps.keys), dtype=bool))
        else:
            self._backward.report(ruling, bool(seen.twins), was_same, seen)
        self._was_equal = not gaps.distance.any()
        if gaps.first_rank_only.any():
            unchecked = "Buffers that each rank keeps for itself were compared on the first rank only."
            self.case.sheet.remarks.unchecked.append(unchecked)

    def update(self, scene: Scene) -> None:
        if not self.case.over:
            self._updates.examine(scene, self._candidate, self._reference)

    def close(self) -> None:
        self.case.sheet.remarks.blind += self._backward.closing_doubts()
