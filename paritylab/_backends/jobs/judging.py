"""Feeding the comparison loop from two jobs' tapes as they grow."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from paritylab._backends.jobs.backend import JobBackend, TwinJobs, could_draw_alike, draws_other_numbers
from paritylab._backends.jobs.caveats import Caveats
from paritylab._backends.jobs.following import check_followed
from paritylab._backends.jobs.pair import Pair
from paritylab._backends.jobs.pairing import Pairing
from paritylab._backends.jobs.recordings import described
from paritylab._backends.jobs.taped import TapedSide
from paritylab._backends.jobs.taped_snapshot import TapeMeter
from paritylab._compare.anchored import AnchoredComparator
from paritylab._compare.drift import DriftComparator
from paritylab._compare.loop import Comparator, ComparisonLoop
from paritylab._compare.resuming import judge_resumed, loaded_and_saved
from paritylab._compare.starts import check_shapes, without_lone_networks
from paritylab._compare.state import ComparisonState
from paritylab._core import counted, listed
from paritylab._instrument.taping.plan import Rounding
from paritylab._judge.rules.inputs import other_model_input
from paritylab._judge.rules.runs import both_finished, ended_early
from paritylab._launch.job import Ready, Stepped
from paritylab._launch.job_runner import JobRunner
from paritylab._measure.anchored import OtherRuns
from paritylab._result import StepRecord
from paritylab._result.live import Suspect
from paritylab._result.log import Log
from paritylab._store.tape import STOPPED, Tape


class JudgedPair:
    """One pair of runs, as they are or upcast. It emits each step's record."""

    def __init__(self, jobs: JobRunner, pairing: Pairing, pair: Pair, other_runs: OtherRuns) -> None:
        self._jobs, self._pairing, self._pair, self._other_runs = jobs, pairing, pair, other_runs
        self.settings = jobs.settings
        if pairing.upcast:  # only the run as it is gives the drift that users see
            self.settings = dataclasses.replace(jobs.settings, tolerance="auto", drift=False)
        self.log = Log(())
        """The findings and remarks so far, without the rows."""

    def _emit(self, record: StepRecord) -> None:
        self.log.add(record.without_rows())
        self._jobs.emit(Stepped(record, last=False, upcast=bool(self._pairing.upcast)))

    def judge(self) -> str:
        """Judge every step. Returns the message of a job that failed before its last one."""
        pair = self._pair
        loop = self._begin(pair)
        for record in loop.run(self._steps(pair)):
            self._emit(record)
        if not loop.stopped and pair.following and pair.following.plan.peeks:
            self._jobs.wait(pair.following)
        is_short = loop.steps_done < pair.steps and not loop.stopped
        self._emit(self._closing(pair, loop, is_short))
        return next((run.failure for run in (pair.leading, pair.following) if run and run.failure and is_short), "")

    def _steps(self, pair: Pair) -> Iterator[int]:
        """Yields each step once both tapes have it."""
        for number in range(min(pair.steps, *(side.tape.steps for side in self._whole_tapes))):
            substeps = pair.other.substeps(step := pair.other.first_step + number).stop
            if pair.other.leader and pair.following:
                self._jobs.wait(pair.following, lambda tape: tape.substeps >= substeps)  # noqa: B023
            if pair.other.tape.substeps < substeps:
                return
            check_followed(pair.other.leader, pair.following, substeps)
            self._jobs.gate()
            for side, other in (pair[:2], pair[1::-1]):
                side.look_at(step)
                side.leave_out_idle_copies(other)
            yield step

    def _begin(self, pair: Pair) -> ComparisonLoop:
        settings, anchored, state = self.settings, pair.other.leader is not None, ComparisonState(TapeMeter())
        state.suspect = lambda *found: self._jobs.emit(Suspect(*found, bool(self._pairing.upcast)))  # type: ignore[call-arg]
        drift = not anchored or (settings.drift and pair.other.label == "reference")
        free = self._pairing.free_run("reference", pair.leader.tape.steps)[:1] if anchored and drift else ()
        candidate, reference = pair.aligned(*free)
        self._whole_tapes = [side for side in (candidate, reference, *free) if not side.leader]
        for side in (candidate, reference, *free):
            side.with_optimizer = not anchored and settings.tolerance == "auto"
        self._caveats = Caveats(
            candidate, reference, self._jobs.runs, self._pairing.dropout_finding, settings.batches == "taped"
        )
        headers = lambda: (candidate.headers, reference.headers)
        comparator: Comparator = DriftComparator(state, None, lambda: other_model_input(*headers(), set()), headers)
        if anchored and pair.following and not isinstance(follower := self._pairing.given[pair.other.label], Tape):
            twins = TwinJobs(self._jobs, follower, pair.following, pair.other)
            random = self._random_advice(pair), self._pairing.uses_random_numbers is not False
            backend = JobBackend(candidate, reference, self._other_runs, twins, pair.as_written, *random)
            comparator = AnchoredComparator(state, backend)
        loop = ComparisonLoop(
            state=state,
            reference=next(iter(free), reference),
            candidate=candidate,
            comparator=comparator,
            tolerance=settings.tolerance,
            drift=drift,
            stop_at_first=settings.stop_at_first,
            review=self._caveats.add_to,
        )
        self._judge_starts(pair, loop, candidate, reference)
        if not self._pairing.upcast:
            self._jobs.emit(Ready(self._about(pair, loop, candidate, reference)))
        return loop

    def _random_advice(self, pair: Pair) -> str:
        """Empty if the sides draw the same random numbers, or should have, as a resumed run that is split alike."""
        if not draws_other_numbers(*pair[:2]) or (pair.resumed and could_draw_alike(*pair[:2])):
            return ""
        has_dropout = any(rank["dropout"] for side in pair[:2] for rank in side.headers)
        if not has_dropout and self._pairing.uses_random_numbers is None:
            self._pairing.uses_random_numbers = any(self._uses_random_numbers(pair, side) for side in (1, 0))
        if self._pairing.uses_random_numbers is False:
            return ""
        if self._pairing.without_dropout:
            return "Dropout is off, so look for another source, and turn that off in the script"
        taped = any(isinstance(side, Tape) for side in self._pairing.given.values())
        return f'{"Make the tape again with" if taped else "Pass"} dropout="off"'

    def _uses_random_numbers(self, pair: Pair, which: int) -> bool:
        """Whether other numbers change this side's losses. Some kernels draw even at a rate of 0."""
        side, run, launcher = pair[:2][which], pair[2:4][which], self._pairing.given[pair[:2][which].label]
        if not any(rank["random"] for rank in side.headers):
            return False
        if run is None or isinstance(launcher, Tape):
            return True
        self._jobs.wait(run)
        twins, rounding = TwinJobs(self._jobs, launcher, run, side), Rounding(seed=0, other_numbers=True)
        losses = lambda side: side and [rank["loss"] for rank in side.headers]
        steps = range(side.first_step, side.first_step + min(side.tape.steps, pair.leader.tape.steps))
        return any(losses(twins.at(step, rounding)) != losses(side.twin(side.tape, step)) for step in steps)

    def _judge_starts(self, pair: Pair, loop: ComparisonLoop, candidate: TapedSide, reference: TapedSide) -> None:
        starts = {side: side.start() for side in (candidate, reference)}
        check_shapes(starts[candidate], starts[reference], may_convert=False)
        if self._pairing.same_start and pair.other.leader:
            starts[pair.other] = pair.other.with_same_weights(starts[pair.other])
        further = [prefix for side in starts for prefix in side.tape.networks if prefix]
        first, remarks = candidate.first_step, loop.state.remarks
        both = without_lone_networks(starts[candidate], starts[reference], further)
        is_same = loop.begin(first, *both, judged=not pair.resumed)
        if self._pairing.same_start and not self.settings.same_start:
            remarks.unchecked.append("The starting weights, which unseeded ranks drew from several seeds.")
        if pair.resumed and not self._pairing.upcast:  # the checkpoint is from a run that was not upcast
            at = first - self.settings.from_step
            remarks.notes.append(f"The {pair.resumed} resumes at step {at} of the other run.")
            loaded, saved = loaded_and_saved(*both[:: 1 if pair.resumed == "candidate" else -1])
            trained = dict.fromkeys(name for names in both[0].owners.values() for name in names)
            judge_resumed(loop.state, first, loop.terms, loaded, saved, trained)
        if first:
            state = "" if is_same or pair.resumed else ", and the state that they left, in which the runs differ"
            remarks.unchecked.append(f"The steps before step {first}{state}.")

    def _about(self, pair: Pair, loop: ComparisonLoop, candidate: TapedSide, reference: TapedSide) -> dict[str, Any]:
        anchored, notes = pair.other.leader is not None, []
        if not anchored:
            reordered = self._pairing.other_substeps
            why = (
                "The optimizers step in another order"
                if reordered
                else "Neither side could be given the other's weights"
            )
            notes.append(f"{why}, so the runs were not anchored. Only larger faults can be found.")
        if pair.following and (half := pair.following.plan.half_weights):
            notes.append(f"The reference's models ran on weights cast to {half}, as the candidate's do.")
        elif pair.following and (half := pair.following.plan.autocast):
            notes.append(f"The reference's models ran under {half} autocast, since the candidate computes in {half}.")
        if side := self._pairing.placed:
            notes.append(f"The {side} splits its model by hand, so its tensors were matched by their starting values.")
        return described(*(side.as_written or side.about for side in (reference, candidate))) | {
            "steps": min(pair.steps, pair.leader.tape.steps) if pair.leading is None else pair.steps,
            "anchored": anchored,
            "drift": loop.drift,
            "coarsest_format": loop.terms.coarse,
            "owners": {str(rank): names for rank, names in candidate.start().owners.items()},
            "notes": notes,
        }

    def _closing(self, pair: Pair, loop: ComparisonLoop, is_short: bool) -> StepRecord:
        record, done = loop.close(), loop.steps_done
        reported = {(found.step, found.series) for found in self.log.findings}  # the caveats have withdrawn the others
        record.findings = [found for found in record.findings if (found.step, found.series) in reported]
        record.remarks += self._caveats.closing(self.settings.dropout, is_short)
        remarks, sides = record.remarks, pair[:2]
        remarks.unchecked += pair.other.unread() * (loop.reference not in sides)
        if ignored := sides[0].ignored | sides[1].ignored:
            remarks.unchecked.append(f"The tensors that `ignore` names: {listed(list(ignored))}.")
        if idle := [each for each in self.settings.ignore if not any(each in own for own in ignored.values())]:
            remarks.notes.append(f"No tensor is named like {listed(idle)}, so `ignore` left out nothing for that.")
        if self.settings.drift and self.settings.tolerance != "auto":
            remarks.unchecked.append("The tolerance was not applied to the optimizer's state, which tapes only sketch.")
        # A follower that paritylab has stopped at the end of the leader's tape has not run out of steps itself.
        short = [side for side in sides if side.tape.steps <= done and not (side.leader and side.tape.end == STOPPED)]
        ends = {side.label: side.tape.end for side in short if is_short}
        remarks.doubts += ended_early(ends, pair.leader.first_step, done)
        if both_finished(ends.values()) and not self._caveats.cut_short_before():
            remarks.notes.append(f"Both jobs end by themselves after {counted(done, 'step')}.")
            self._jobs.emit(Ready({} if self._pairing.upcast else {"steps": done}))
        return record
