"""The one loop, over two jobs or tapes."""

import dataclasses
from typing import Any

from paritylab._core.errors import ParityError
from paritylab._core.words import counted
from paritylab._diagnose.inputs import wrong_recorded_input
from paritylab._diagnose.jobs import for_scripts
from paritylab._recording.taping.tape import FINISHED, STOPPED, Tape
from paritylab._result.log import Log, Sheet, StepRecord
from paritylab._result.tolerance import Tolerance, smallest_atol, stored_rtols
from paritylab._result.verdict import decide
from paritylab._run.case import Case
from paritylab._run.job import SIDES, Announced, Ready, Stepped
from paritylab._run.referee import Examiner, Referee
from paritylab._run.replay import described
from paritylab._run.resuming import SAME_STATE, judge_resumed, loaded_and_saved
from paritylab._run.scripts.caveats import Caveats
from paritylab._run.scripts.followed import FollowedExaminer
from paritylab._run.scripts.jobs import Jobs, RunOptions
from paritylab._run.scripts.pairing import Asked, Given, Pair, Pairing, parameter_gap
from paritylab._run.scripts.twins import MOST_TWINS, TwinJobs
from paritylab._run.starts import check_shapes, without_lone_networks
from paritylab._run.unanchored import DriftExaminer
from paritylab._sides.taped import TapedSide, TapeMeter

_OUTSIDE = "Tensors that the jobs keep outside their modules and optimizers were judged only by their effects."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Judging:
    tolerance: str | Tolerance = "auto"
    drift: bool = False
    stop_at_first: bool = False


class ScriptComparison(Jobs):
    def __init__(self, given: dict[str, Given], asked: Asked, judging: Judging, options: RunOptions) -> None:
        super().__init__(options)
        self._given, self._asked, self._judging = given, asked, judging

    def _announcement(self) -> str:
        jobs = [side for side in SIDES if not isinstance(self._given[side], Tape)]
        if not jobs:
            return ""
        leads = "The candidate runs once. " * (len(jobs) > 1)
        again = " Both start over if dropout must be turned off, or one resumes." * (len(jobs) > 1)
        return (
            f"{leads}The {jobs[0]} runs {1 + self._judging.drift} to 4 times, or up to {MOST_TWINS + 4} to confirm a "
            f"suspect, on the other side's weights.{again} {self._fate_of_files()}"
        )

    def _fate_of_files(self) -> str:
        kept = self._options.keep_files
        return "No run changes your files: what it writes " + (f"goes to {kept}." if kept else "is thrown away.")

    def work(self) -> None:
        if told := self._announcement():
            self.emit(Announced(told))
        self._pairing, judging = Pairing(self, self._given, self._asked), self._judging
        # A follower's tensors are not its own, so a candidate that follows shows no drift.
        pair = self._pairing.pair(anchored=not (judging.drift and isinstance(self._given["reference"], Tape)))
        referee = self._referee(pair)
        first, log = pair.leader.first_step, Log(stored_rtols(judging.tolerance), smallest_atol(judging.tolerance))
        done, wanted = 0, pair.steps
        while done < wanted and self._has(pair, done) and not (judging.stop_at_first and self._diverged(log)):
            self.gate()
            for side in pair[:2]:
                side.look_at(first + done)
            record = referee.step(first + done, last=False)
            record.findings = list(map(for_scripts, record.findings))
            self._caveats.add_to(record)
            log.add(record)
            self.emit(Stepped(record, last=False))
            done += 1
        if judging.stop_at_first and self._diverged(log):
            wanted = done
        elif pair.following and pair.following.plan.peeks:
            self.wait(pair.following)
        self.end_job()
        record = self._closing(pair, referee, done, wanted)
        failure = next((run.failure for run in (pair.leading, pair.following) if run and run.failure), "")
        self.emit(Stepped(record, last=not failure or done == wanted))
        if failure and done < wanted:
            raise ParityError(failure)

    def _diverged(self, log: Log) -> bool:
        return bool(log.losses) and decide(log, self._judging.tolerance, "").name == "diverged"

    def _has(self, pair: Pair, number: int) -> bool:
        if any(number >= side.tape.steps for side in self._whole_tapes):
            return False
        turns = pair.other.turns(pair.other.first_step + number).stop
        if pair.other.leader and pair.following:
            self.wait(pair.following, lambda tape: tape.turns >= turns)
        return pair.other.tape.turns >= turns

    def _referee(self, pair: Pair) -> Referee:
        judging, anchored = self._judging, pair.other.leader is not None
        sides = {side.label: side for side in pair[:2]}
        reference, candidate = free, _ = sides["reference"], sides["candidate"]
        drift = not anchored or (judging.drift and reference is pair.other)
        if anchored and drift:
            free, _ = self._pairing.free_run("reference", pair.leader.tape.steps)
        self._whole_tapes = [side for side in {*pair[:2], free} if not side.leader]
        by_rank = reference.differing_by_rank() if reference.tape.ranks == candidate.tape.ranks > 1 else frozenset()
        for side in (reference, candidate, free):
            side.first_step = max(each.tape.header["skip"] for each in pair[:2])
            side.by_rank, side.with_optimizer = by_rank, not anchored and judging.tolerance == "auto"
        case = Case(TapeMeter())
        self._caveats = Caveats(candidate, reference, self.runs, self._pairing.dropout_finding)
        examiner: Examiner = DriftExaminer(
            case,
            None,
            lambda step: wrong_recorded_input(step, candidate.headers, reference.headers, set()),
            lambda: (candidate.headers, reference.headers),
        )
        if anchored and pair.following:
            twins = TwinJobs(self, self._given[pair.other.label], pair.following, pair.other)  # type: ignore[arg-type]
            examiner = FollowedExaminer(case, candidate, reference, twins, self._random_advice(), bool(pair.resumed))
        referee = Referee(
            case=case, reference=free, candidate=candidate, examiner=examiner, tolerance=judging.tolerance, drift=drift
        )
        self._begin(pair, referee, candidate, reference)
        self.emit(Ready(self._about(pair, referee, candidate, reference)))
        return referee

    def _random_advice(self) -> str:
        if self._pairing.without_dropout:
            return "Dropout is off, so look for another source, and turn that off in the script"
        taped = any(isinstance(side, Tape) for side in self._given.values())
        return f'{"Make the tape again with" if taped else "Pass"} dropout="off"'

    def _begin(self, pair: Pair, referee: Referee, candidate: TapedSide, reference: TapedSide) -> None:
        starts = {side: side.start() for side in (candidate, reference)}
        check_shapes(starts[candidate], starts[reference], may_convert=False)
        if self._pairing.same_start and pair.other.leader:
            starts[pair.other] = pair.other.with_same_weights(starts[pair.other])
        further = [prefix for side in starts for prefix in side.tape.networks if prefix]
        first, remarks = candidate.first_step, referee.case.sheet.remarks
        gap = parameter_gap(candidate, reference) if first else 0.0
        both = without_lone_networks(starts[candidate], starts[reference], further)
        referee.begin(first, *both, judged=gap <= SAME_STATE and not pair.resumed)
        if self._pairing.same_start and not self._asked.same_start:
            remarks.unchecked.append("The starting weights, which unseeded ranks drew from several seeds.")
        if pair.resumed:
            remarks.notes.append(
                f"The {pair.resumed} resumes at step {first - self._asked.from_step} of the other run."
            )
            loaded, saved = loaded_and_saved(*both[:: 1 if pair.resumed == "candidate" else -1])
            trained = dict.fromkeys(name for names in both[0].owners.values() for name in names)
            judge_resumed(referee.case, first, referee.terms, loaded, saved, trained)
        if first:
            state = (
                "" if gap <= SAME_STATE or pair.resumed else ", and the state that they left, in which the runs differ"
            )
            remarks.unchecked.append(f"The steps before step {first}{state}.")

    def _about(self, pair: Pair, referee: Referee, candidate: TapedSide, reference: TapedSide) -> dict[str, Any]:
        anchored, notes = pair.other.leader is not None, []
        if not anchored:
            why = "The optimizers take other turns" if self._pairing.other_turns else "Neither side followed the other"
            notes.append(f"{why}, so drift was judged, which finds only larger faults.")
        elif pair.other is candidate:
            notes.append("The candidate followed the reference's tape, so the noise floors are from its own twins.")
        if pair.following and (half := pair.following.plan.half_weights):
            notes.append(f"The reference's models ran on weights cast to {half}, as the candidate's do.")
        elif pair.following and (half := pair.following.plan.autocast):
            notes.append(f"The reference's models ran under {half} autocast, since the candidate computes in {half}.")
        if self._asked.batches == "taped" and anchored:
            notes.append(f"The {pair.other.label} was given the batches that the {pair.leader.label} drew.")
        ours, theirs = (side.as_written or side.about for side in (reference, candidate))
        return described(ours, theirs) | {
            "steps": min(pair.steps, pair.leader.tape.steps) if pair.leading is None else pair.steps,
            "anchored": anchored,
            "drift": referee.drift,
            "coarsest_format": referee.terms.coarse,
            "owners": {str(rank): names for rank, names in candidate.start().owners.items()},
            "notes": notes,
        }

    def _closing(self, pair: Pair, referee: Referee, done: int, wanted: int) -> StepRecord:
        record = Sheet().record(pair.leader.first_step + done, {}, True, [])
        referee.close(record)
        record.remarks += self._caveats.closing(self._asked.dropout, wanted)
        remarks, sides = record.remarks, pair[:2]
        remarks.unchecked += pair.other.unread() * (referee.reference not in sides) + [_OUTSIDE]
        if self._judging.drift and self._judging.tolerance != "auto":
            remarks.unchecked.append("The tolerance was not applied to the optimizer's state, which tapes only sketch.")
        if done < wanted:
            self._note_early_end(pair, record, done)
        runs = ", ".join(f"{side} {count}" for side, count in self.counts.items())
        self.emit(Ready({"environment": {"runs": runs or "none"}}))
        return record

    def _note_early_end(self, pair: Pair, record: StepRecord, done: int) -> None:
        remarks, ends = record.remarks, {side: side.tape.end for side in pair[:2]}
        short = [side for side in ends if side.tape.steps <= done and not (side.leader and ends[side] == STOPPED)]
        if all(ends[side] == FINISHED and side in short for side in ends):
            if not self._caveats.cut_short_before():
                remarks.notes.append(f"Both jobs end by themselves after {counted(done, 'step')}.")
            return
        for side in short:
            if ends[side] == STOPPED:
                remarks.doubts.append(
                    f"the {side.label}'s tape ends after {counted(done, 'step')}, and more were asked for. Make it "
                    f"again with more steps, or pass steps={side.first_step + done} to judge only those"
                )
            elif ends[side] == FINISHED and not any(ends[other] == STOPPED for other in short):
                remarks.doubts.append(
                    f"the {side.label} ends after {counted(done, 'step')}, and the other side goes on. "
                    f"Pass steps={done} to judge only those"
                )
            elif ends[side] != FINISHED:
                remarks.doubts.append(f"the {side.label} broke off after {counted(done, 'step')}")
