"""What paritylab's own measures do to a comparison of jobs: turning dropout off, seeding, and stopping them early.

None of these may hide a fault or cause an alarm. So each is either judged from other evidence, or leaves a doubt.
"""

from collections.abc import Iterator, Sequence

from paritylab._core.formats import coarsest
from paritylab._core.keys import Kind
from paritylab._core.words import counted, listed
from paritylab._diagnose.dropout import dropout_doubt, dropout_findings, shares_masks
from paritylab._diagnose.finding import Finding
from paritylab._recording.taping.tape import FINISHED
from paritylab._result.log import Remarks, StepRecord
from paritylab._run.scripts.processes import JobRun
from paritylab._sandbox.ranks import CONNECT, RUN
from paritylab._sides.taped import TapedSide

_WEIGHTS = (Kind.PARAMETER.phase, Kind.BUFFER.phase)
_SAME_MASKS = (
    "All of the candidate's ranks would draw the same dropout masks, since they have one seed. That is common, but "
    "the masks then repeat within a batch."
)


def _changed_files(runs: Sequence[JobRun]) -> list[str]:
    """Those that a later run read in another state than an earlier one, since another program had changed them."""
    read = [{tuple(message["changed"]) for message in run.said("changed")} for run in runs]
    return sorted({path for later in read[1:] for path, _ in later - read[0]})


class Caveats:
    """Call `add_to` with each step's record, while both sides stand at that step; and then `closing`."""

    def __init__(self, candidate: TapedSide, reference: TapedSide, runs: Sequence[JobRun], first: Finding | None):
        """`runs` may grow. `first` was found while dropout was still on."""
        self._sides, self._runs, self._pending = (candidate, reference), runs, [first] if first else []
        self._leader = reference if candidate.leader else candidate
        self._told: set[str] = set()
        self._steps = 0
        self._dropped = self._trained = self._compiled = False

    def add_to(self, record: StepRecord) -> None:
        self._steps += 1
        self._trained = self._trained or self._changes_weights(record.step)
        self._judge_dropout(record)
        for side in self._sides:
            cuts = [rank.get("cut") for rank in side.headers if not rank.get("left_loop")]
            if action := next((cut for cut in cuts if cut in (CONNECT, RUN)), None):
                record.remarks.unchecked.append(
                    f"What the {side.label} does in step {record.step} after it was about to {action}, where it was "
                    "stopped. Ask for one step more to see it."
                )
        if record.findings and (changed := _changed_files(self._runs)):
            reason = f"another program changed {listed(changed)} during the check, so the runs read different files"
            self._withhold(record, record.findings, f"{reason}. Check again when it has finished")
        if unsure := [found for found in record.findings if self._may_come_after_the_loop(found, record.step)]:
            reason = (
                f"a job's ranks hold different values of {unsure[0].tensor} once it has left its training loop, as "
                f"they do if one rank then loads the best weights. Pass steps={record.step} to leave out the last step"
            )
            self._withhold(record, unsure, reason)
        if unsure := [found for found in record.findings if self._may_come_from_the_stop(found)]:
            action = next(rank["cut"] for side in self._sides for rank in side.headers if rank.get("cut"))
            reason = (
                f"a job was stopped in step {record.step} as it was about to {action}, and may not have finished "
                f"changing {unsure[0].tensor}. Ask for one step more or less"
            )
            self._withhold(record, unsure, reason)

    @staticmethod
    def _withhold(record: StepRecord, findings: list[Finding], reason: str) -> None:
        record.findings = [found for found in record.findings if found not in findings]
        record.remarks.doubts.append(reason)
        record.remarks.undrifted.append(reason)

    def _may_come_after_the_loop(self, found: Finding, step: int) -> bool:
        """The last step is read after the script's closing lines, which often only rank 0 runs."""
        for side in self._sides if found.phase in _WEIGHTS else ():
            after = [rank.get("late") for rank in side.headers if rank.get("left_loop")]
            if any(late is None or found.tensor in late for late in after):
                tensors = side.tape.turn(side.turns(step)[-1]).tensors
                held = [entry for key in tensors if key.name == found.tensor for entry in tensors[key]]
                copies = {(entry.key, entry.region, entry.digest) for entry in held if entry.key.kind.phase in _WEIGHTS}
                if len(copies) > len({copy[:2] for copy in copies}):
                    return True
        return False

    def _may_come_from_the_stop(self, found: Finding) -> bool:
        """If only some ranks were stopped early, they may lack what the others did after the optimizer's step."""
        ranks = [rank for side in self._sides for rank in side.headers]
        if found.phase not in _WEIGHTS or len({rank.get("cut") for rank in ranks}) == 1:
            return False
        return any(rank.get("late") is None or found.tensor in rank["late"] for rank in ranks)

    def _changes_weights(self, step: int) -> bool:
        tape = self._leader.tape
        for turn in self._leader.turns(step):
            before, after = tape.before(turn), tape.turn(turn).tensors
            for key in (key for key in after if key.kind is Kind.PARAMETER and key in before):
                if [entry.digest for entry in before[key]] != [entry.digest for entry in after[key]]:
                    return True
        return False

    def _judge_dropout(self, record: StepRecord) -> None:
        headers = [side.headers for side in self._sides]
        self._dropped |= any(rank["dropped"] for side in headers for rank in side)
        self._compiled |= any(rank.get("compiled_rates") for side in headers for rank in side)
        for found in [*dropout_findings(record.step, *headers), *self._pending]:
            if found.signature not in self._told:
                self._told.add(found.signature)
                record.findings.insert(0, found)
        self._pending = []
        compute = coarsest(*(side.declared.compute for side in self._sides))
        record.remarks.doubts += filter(None, [dropout_doubt(headers[0], headers[1], compute)])
        record.remarks.notes += [_SAME_MASKS] * (shares_masks(headers[0]) and len(headers[1]) == 1)

    def _is_warming_up(self) -> bool:
        """A schedule may begin at a learning rate of 0, so one step need not change anything."""
        first = self._leader.tape.turn(0)
        held = {name for rank in first.headers for group in rank["groups"] for name in group["names"]}
        is_first = self._steps == 1 and not self._leader.first_step
        return is_first and any(key.kind is Kind.GRADIENT and key.name in held for key in first.tensors)

    def _seeding(self) -> Iterator[Remarks]:
        unseeded = [side for side in self._sides if not side.opening[0]["seeds_itself"]]
        if unseeded:
            own = any(side.tape.ranks > 1 and not side.has_one_seed for side in unseeded)
            names = " and the ".join(side.label for side in unseeded)
            yield Remarks(notes=[f"The {names} set no seed, and got a fixed one{', another on each rank' * own}."])
        for side in unseeded:
            if side.tape.ranks > 1 and side.tape.header["version"] == 1:
                yield Remarks(unchecked=["Whether unseeded ranks would start alike: they all got the same seed."])
            elif any(rank.get("seeded_late") for rank in side.opening):
                doubt = (
                    f"the {side.label} sets no seed, and draws random numbers before paritylab can tell its ranks "
                    "apart, so they got the same ones. Seed the script, or set RANK for each process"
                )
                yield Remarks(doubts=[doubt])

    def closing(self, dropout: str, steps_wanted: int) -> Remarks:
        remarks = sum(self._seeding(), Remarks())
        if self._dropped:
            why = "as asked" if dropout == "off" else "since the sides may not draw the same masks"
            remarks.notes.append(f"Dropout was turned off on both sides, {why}.")
            remarks.unchecked.append("Dropout, which was turned off.")
            if self._compiled:
                remarks.unchecked.append("Where a compiled model applies dropout. Check it once without torch.compile.")
        if self._steps and not self._trained and self._is_warming_up():
            remarks.unchecked.append("Any update, since no parameter changed in the first step. Ask for more steps.")
        elif self._steps and not self._trained:
            remarks.doubts.append(
                f"the {self._leader.label} trains nothing: no parameter changed in {counted(self._steps, 'step')}. "
                "Check that its optimizer holds the model's parameters, and that its learning rate is not 0"
            )
        if self._steps < steps_wanted and (action := self.cut_short_before()):
            remarks.doubts.append(
                f"a job left its training loop after {counted(self._steps, 'step')}, and was stopped as it was about "
                f"to {action}. Pass steps={self._leader.first_step + self._steps} if that was its end. If it goes on "
                "to train, check each stage by itself, or leave that call out"
            )
        return remarks

    def cut_short_before(self) -> str | None:
        """What a job that had no more steps was about to do when it was stopped. It might have trained again."""
        ended = [side.tape for side in self._sides if side.tape.end == FINISHED and side.tape.steps <= self._steps]
        actions = [action for tape in ended for action in tape.stopped_before if action in (CONNECT, RUN)]
        actions += [said["ended_before"] for run in self._runs for said in run.said("ended_before") if ended]
        return next(iter(actions), None)
