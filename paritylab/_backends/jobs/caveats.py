"""The side effects of paritylab's changes to a job: turning dropout off, seeding, and stopping early.

None of these may hide a fault or cause an alarm. So each is either judged from other evidence, or leaves a doubt.
"""

import math
from collections.abc import Iterator, Sequence

from paritylab._backends.jobs.taped import TapedSide
from paritylab._core import Kind, coarsest, counted, listed
from paritylab._diagnose.dropout import dropout_findings
from paritylab._diagnose.jobs import for_scripts, with_stale_weights
from paritylab._judge import Reason
from paritylab._judge.rules import runs
from paritylab._judge.rules.dropout import shares_masks, wired_differently
from paritylab._judge.rules.inputs import other_model_input
from paritylab._launch.processes import RunRecord
from paritylab._result import Finding, Remarks, StepRecord
from paritylab._sandbox.ranks import CONNECT, RUN
from paritylab._store.tape import FINISHED

_WEIGHTS = (Kind.PARAMETER.phase, Kind.BUFFER.phase)
_UPDATED = (Kind.PARAMETER.phase, Kind.OPTIMIZER.phase)
_PASSES = tuple(kind.phase for kind in (Kind.INPUT, Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT))
_WARMING_UP = "The optimizer's update, since no parameter has changed yet, as during warm-up. Ask for more steps."
_SAME_MASKS = (
    "All of the candidate's ranks would draw the same dropout masks, since they have one seed. That is common, but "
    "the masks then repeat within a batch."
)


def _replicas_differ(side: TapedSide, step: int, name: str) -> bool:
    tensors = side.tape.substep(side.substeps(step)[-1]).tensors
    held = [entry for key in tensors if key.name == name and key.kind.phase in _WEIGHTS for entry in tensors[key]]
    return len({(e.key, e.region, e.digest) for e in held}) > len({(e.key, e.region) for e in held})


class Caveats:
    """Call `add_to` with each step's record, while both sides stand at that step; and then `closing`."""

    def __init__(
        self,
        candidate: TapedSide,
        reference: TapedSide,
        runs: Sequence[RunRecord],
        first: Finding | None,
        takes_batches: bool,
    ) -> None:
        """`runs` grows as twins are started. `first` is a finding that was made while dropout was still on."""
        self._sides, self._runs, self._pending = (candidate, reference), runs, [first] if first else []
        self._leader = reference if candidate.leader else candidate
        self._follower = next((side for side in self._sides if side.leader and takes_batches), None)
        """The side that is to be given the other's batches, if any."""
        self._replayed: set[str] = set()
        self._stale: list[str] = []
        self._told: set[str] = set()
        self._steps = 0
        self._dropped = self._trained = self._compiled = self._out_of_step = False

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
        record.findings = list(map(for_scripts, record.findings))
        self._name_stale_weights(record)
        self._judge_unread(record)
        self._judge_replay(record)
        ranks = [rank for side in self._sides for rank in side.headers]
        read = [{tuple(message["changed"]) for message in run.said("changed")} for run in self._runs]
        for found in list(record.findings):
            doubt = runs.files_changed(read)
            for side in self._sides if found.phase in _WEIGHTS else ():
                replicas_differ = _replicas_differ(side, record.step, found.tensor)
                doubt = doubt or runs.changed_after_loop(record.step, found.tensor, side.headers, replicas_differ)
                doubt = doubt or runs.crashed_mid_step(record.step, side.label, side.headers)
            if found.phase in _WEIGHTS:
                doubt = doubt or runs.stopped_mid_step(record.step, found.tensor, ranks)
            if doubt:  # the finding may be paritylab's own doing, and then the drift is no better evidence
                record.findings.remove(found)
                record.remarks.doubts += [doubt, doubt._replace(scope="fixed")]

    def _name_stale_weights(self, record: StepRecord) -> None:
        is_due = lambda found: self._stale and found.step == record.step and found.phase in _PASSES[1:]
        record.findings = [with_stale_weights(each, self._stale) if is_due(each) else each for each in record.findings]
        seen, expected = ([name for rank in side.headers for name in rank.get("stale", ())] for side in self._sides)
        self._stale = [] if expected else list(dict.fromkeys(seen))

    def _judge_unread(self, record: StepRecord) -> None:
        """What was not read was not anchored either, so only a gradient that both sides show can be a finding."""
        for side in self._sides:
            if names := list(dict.fromkeys(name for rank in side.headers for name in rank.get("unread", ()))):
                record.remarks.doubts.append(Reason.UNREAD(side=side.label, names=listed(names)))
                is_sound = lambda found: found.phase not in _UPDATED and math.isfinite(found.error)
                record.findings = [found for found in record.findings if is_sound(found) or found.phase == "init"]
        skips = [any(rank["skipped"] for rank in side.headers) for side in self._sides]
        follower = next((side for side in self._sides if side.leader), None)
        # DeepSpeed decides by itself whether to skip a step, and its optimizer's state then stays apart.
        self._out_of_step |= skips[0] != skips[1] and bool(follower and "DeepSpeed" in follower.about["wrappers"])
        if self._out_of_step and any(found.phase in _UPDATED for found in record.findings):
            record.findings = [found for found in record.findings if found.phase not in _UPDATED]
            record.remarks.doubts.append(Reason.ONE_SKIPPED(step=record.step))

    def _judge_replay(self, record: StepRecord) -> None:
        if (follower := self._follower) is None:
            return
        self._replayed |= {note for rank in follower.headers for note in ("replayed", "from_loader") if rank.get(note)}
        headers = [side.headers for side in self._sides]
        others = other_model_input(headers[0], headers[1], set()) or other_model_input(headers[1], headers[0], set())
        in_passes = [found for found in record.findings if found.phase in _PASSES]
        tape = self._leader.tape
        led = (rank for substep in range(tape.substeps if in_passes else 0) for rank in tape.substep(substep).headers)
        vary = len({tuple(rank.get("factors", ())) for rank in led}) > 1
        if doubt := runs.not_replayed(
            record.step, follower.label, follower.headers, bool(others), bool(in_passes), vary
        ):
            record.remarks.doubts += [doubt] * ("failed" not in self._replayed)
            self._replayed.add("failed")
        if "failed" in self._replayed:
            record.findings = [found for found in record.findings if found.phase == "init" or found.step < record.step]

    def _replay_remarks(self) -> Remarks:
        if self._follower is None or not self._replayed or "failed" in self._replayed:
            return Remarks()
        given = f"The {self._follower.label} was given the batches that the {self._leader.label} drew."
        made = "How the model's inputs and the loss's targets are made, since they were replayed."
        return Remarks(notes=[given], unchecked=[made] * ("replayed" in self._replayed))

    def _changes_weights(self, step: int) -> bool:
        tape = self._leader.tape
        for substep in self._leader.substeps(step):
            before, after = tape.before(substep), tape.substep(substep).tensors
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
        record.remarks.doubts += filter(None, [wired_differently(headers[0], headers[1], compute)])
        record.remarks.notes += [_SAME_MASKS] * (shares_masks(headers[0]) and len(headers[1]) == 1)

    def _has_gradients(self) -> bool:
        """Whether an optimizer held any parameter that got a gradient in the first sub-step."""
        first = self._leader.tape.substep(0)
        held = {name for rank in first.headers for group in rank["groups"] for name in group["names"]}
        return any(key.kind is Kind.GRADIENT and key.name in held for key in first.tensors)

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
                yield Remarks(doubts=[Reason.SEEDED_LATE(side=side.label)])

    def closing(self, dropout: str, is_short: bool) -> Remarks:
        remarks = sum(self._seeding(), self._replay_remarks())
        if self._dropped:
            why = "as asked" if dropout == "off" else "since the sides may not draw the same masks"
            remarks.notes.append(f"Dropout was turned off on both sides, {why}.")
            remarks.unchecked.append(
                "The values after dropout, which was turned off. Its rates and its use of random numbers were checked."
            )
            if self._compiled:
                remarks.unchecked.append("Where a compiled model applies dropout. Check it once without torch.compile.")
        if self._steps and not self._trained:
            doubt = runs.trains_nothing(self._leader.label, self._leader.first_step, self._steps, self._has_gradients())
            remarks += Remarks(doubts=[doubt]) if doubt else Remarks(unchecked=[_WARMING_UP])
        if is_short and (action := self.cut_short_before()):
            steps = self._leader.first_step + self._steps
            remarks.doubts.append(Reason.CUT_SHORT(done=counted(self._steps, "step"), action=action, steps=steps))
        return remarks

    def cut_short_before(self) -> str | None:
        """What a job was about to do when it was stopped after its loop, such as to connect. It might train on."""
        ended = [side.tape for side in self._sides if side.tape.end == FINISHED and side.tape.steps <= self._steps]
        actions = [action for tape in ended for action in tape.stopped_before if action in (CONNECT, RUN)]
        actions += [said["ended_before"] for run in self._runs for said in run.said("ended_before") if ended]
        return next(iter(actions), None)
