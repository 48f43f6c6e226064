"""Comparing two scripts or tapes: starting their runs, and feeding the comparison loop as the tapes grow."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paritylab._backends.jobs.backend import JobBackend, TwinJobs, could_draw_alike, draws_other_numbers
from paritylab._backends.jobs.caveats import Caveats
from paritylab._backends.jobs.pairing import Given, Pair, Pairing, parameter_gap
from paritylab._backends.jobs.recordings import described
from paritylab._backends.jobs.taped import TapedSide, TapeMeter
from paritylab._compare.anchored import AnchoredComparator
from paritylab._compare.drift import DriftComparator
from paritylab._compare.loop import Comparator, ComparisonLoop
from paritylab._compare.resuming import judge_resumed, loaded_and_saved
from paritylab._compare.starts import check_shapes, without_lone_networks
from paritylab._compare.state import ComparisonState
from paritylab._compare.twins import MOST_LAZY_TWINS
from paritylab._core import ParityError, counted
from paritylab._judge.rules.inputs import other_model_input
from paritylab._judge.rules.runs import both_finished, ended_early
from paritylab._judge.rules.state import same_state
from paritylab._launch.job import SIDES, Ready, Said, Stepped
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.settings import Settings
from paritylab._result import StepRecord
from paritylab._store.tape import STOPPED, Tape

_OUTSIDE = "Tensors that the jobs keep outside their modules and optimizers were judged only by their effects."


class ScriptComparison(JobRunner):
    def __init__(self, given: dict[str, Given], settings: Settings) -> None:
        super().__init__(settings)
        self._given = given

    def _announcement(self) -> str:
        jobs = [side for side in SIDES if not isinstance(self._given[side], Tape)]
        if not jobs:
            return ""
        leads = "The candidate runs once. " * (len(jobs) > 1)
        again = " Both start over if dropout must be turned off, or one resumes." * (len(jobs) > 1)
        return (
            f"{leads}The {jobs[0]} runs {1 + self.settings.drift} to 4 times, or up to {MOST_LAZY_TWINS + 4} to "
            f"confirm a suspect, on the other side's weights.{again} {self._fate_of_files()}"
        )

    def _fate_of_files(self) -> str:
        kept = self._kept_files
        return "No run changes your files: what it writes " + (f"goes to {kept}." if kept else "is thrown away.")

    def work(self) -> None:
        if told := self._announcement():
            self.emit(Said("announcement", told))
        if not (parent := os.environ.get("PARITYLAB_KEEP_TAPES")):
            return self._compare()
        try:
            (folder := Path(parent).expanduser().resolve()).mkdir(parents=True, exist_ok=True)
            self._workspace.tapes = kept = Path(tempfile.mkdtemp(prefix="check-", dir=folder))
        except OSError as error:
            raise ParityError(
                f"Cannot keep tapes in {parent}: {error.strerror}. Change PARITYLAB_KEEP_TAPES."
            ) from error
        self.emit(Said("announcement", f"The tapes are kept in {kept}"))
        try:
            self._compare()
        finally:
            self.end_job()
            self._describe_runs(kept)

    def _describe_runs(self, kept: Path) -> None:
        """For benchmarks/rejudge.py. Messages that the judging does not need are left out, as they may quote output."""
        needed = lambda run: [each for word in ("changed", "ended_before", "cannot_follow") for each in run.said(word)]
        runs = [[run.label, run.plan.encoded(), run.step, run.failure, needed(run)] for run in self.runs]
        for side, given in self._given.items():
            for node, folder in enumerate(given.folders if isinstance(given, Tape) else ()):
                shutil.copytree(folder, kept / side / str(node) / folder.name)
        settings = dataclasses.asdict(dataclasses.replace(self.settings, device="auto", keep_files=None))
        (kept / "check.json").write_text(json.dumps({"runs": runs, "settings": settings}))

    def _compare(self) -> None:
        self._pairing, settings = Pairing(self, self._given), self.settings
        # A follower's tensors are not its own, so a candidate that follows a tape would show no drift.
        pair = self._pairing.pair(anchored=not (settings.drift and isinstance(self._given["reference"], Tape)))
        loop = self._begin(pair)
        for record in loop.run(self._steps(pair)):
            self.emit(Stepped(record, last=False))
        if not loop.stopped and pair.following and pair.following.plan.peeks:
            self.wait(pair.following)
        self.end_job()
        is_short = loop.steps_done < pair.steps and not loop.stopped
        failure = next((run.failure for run in (pair.leading, pair.following) if run and run.failure and is_short), "")
        self.emit(Stepped(self._closing(pair, loop, is_short), last=not failure))
        if failure:
            raise ParityError(failure)

    def _steps(self, pair: Pair) -> Iterator[int]:
        """Yields each step once both tapes have it."""
        for number in range(min(pair.steps, *(side.tape.steps for side in self._whole_tapes))):
            substeps = pair.other.substeps(step := pair.other.first_step + number).stop
            if pair.other.leader and pair.following:
                self.wait(pair.following, lambda tape: tape.substeps >= substeps)  # noqa: B023
            if pair.other.tape.substeps < substeps:
                return
            self.gate()
            for side in pair[:2]:
                side.look_at(step)
            yield step

    def _begin(self, pair: Pair) -> ComparisonLoop:
        settings, anchored, state = self.settings, pair.other.leader is not None, ComparisonState(TapeMeter())
        drift = not anchored or (settings.drift and pair.other.label == "reference")
        free = self._pairing.free_run("reference", pair.leader.tape.steps)[:1] if anchored and drift else ()
        candidate, reference = pair.aligned(*free)
        self._whole_tapes = [side for side in (candidate, reference, *free) if not side.leader]
        for side in (candidate, reference, *free):
            side.with_optimizer = not anchored and settings.tolerance == "auto"
        self._caveats = Caveats(candidate, reference, self.runs, self._pairing.dropout_finding)
        headers = lambda: (candidate.headers, reference.headers)
        comparator: Comparator = DriftComparator(state, None, lambda: other_model_input(*headers(), set()), headers)
        if anchored and pair.following and not isinstance(follower := self._given[pair.other.label], Tape):
            twins = TwinJobs(self, follower, pair.following, pair.other)
            comparator = AnchoredComparator(state, JobBackend(candidate, reference, twins, self._random_advice(pair)))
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
        self.emit(Ready(self._about(pair, loop, candidate, reference)))
        return loop

    def _random_advice(self, pair: Pair) -> str:
        """Empty if the sides draw the same random numbers, or should have, as a resumed run that is split alike."""
        if not draws_other_numbers(*pair[:2]) or (pair.resumed and could_draw_alike(*pair[:2])):
            return ""
        if self._pairing.without_dropout:
            return "Dropout is off, so look for another source, and turn that off in the script"
        taped = any(isinstance(side, Tape) for side in self._given.values())
        return f'{"Make the tape again with" if taped else "Pass"} dropout="off"'

    def _judge_starts(self, pair: Pair, loop: ComparisonLoop, candidate: TapedSide, reference: TapedSide) -> None:
        starts = {side: side.start() for side in (candidate, reference)}
        check_shapes(starts[candidate], starts[reference], may_convert=False)
        if self._pairing.same_start and pair.other.leader:
            starts[pair.other] = pair.other.with_same_weights(starts[pair.other])
        further = [prefix for side in starts for prefix in side.tape.networks if prefix]
        first, remarks = candidate.first_step, loop.state.remarks
        is_same = not first or bool(same_state(parameter_gap(candidate, reference)))
        both = without_lone_networks(starts[candidate], starts[reference], further)
        loop.begin(first, *both, judged=is_same and not pair.resumed)
        if self._pairing.same_start and not self.settings.same_start:
            remarks.unchecked.append("The starting weights, which unseeded ranks drew from several seeds.")
        if pair.resumed:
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
            why = "The optimizers step in another order" if reordered else "Neither side followed the other"
            notes.append(f"{why}, so drift was judged, which finds only larger faults.")
        elif pair.other is candidate:
            notes.append("The candidate followed the reference's tape, so the noise floors are from its own twins.")
        if pair.following and (half := pair.following.plan.half_weights):
            notes.append(f"The reference's models ran on weights cast to {half}, as the candidate's do.")
        elif pair.following and (half := pair.following.plan.autocast):
            notes.append(f"The reference's models ran under {half} autocast, since the candidate computes in {half}.")
        if self.settings.batches == "taped" and anchored:
            notes.append(f"The {pair.other.label} was given the batches that the {pair.leader.label} drew.")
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
        record.remarks += self._caveats.closing(self.settings.dropout, is_short)
        remarks, sides = record.remarks, pair[:2]
        remarks.unchecked += pair.other.unread() * (loop.reference not in sides) + [_OUTSIDE]
        if self.settings.drift and self.settings.tolerance != "auto":
            remarks.unchecked.append("The tolerance was not applied to the optimizer's state, which tapes only sketch.")
        # A follower that paritylab has stopped at the end of the leader's tape has not run out of steps itself.
        short = [side for side in sides if side.tape.steps <= done and not (side.leader and side.tape.end == STOPPED)]
        ends = {side.label: side.tape.end for side in short if is_short}
        remarks.doubts += ended_early(ends, pair.leader.first_step, done)
        if both_finished(ends.values()) and not self._caveats.cut_short_before():
            remarks.notes.append(f"Both jobs end by themselves after {counted(done, 'step')}.")
        runs = ", ".join(f"{side} {count}" for side, count in self.counts.items())
        self.emit(Ready({"environment": {"runs": runs or "none"}}))
        return record
