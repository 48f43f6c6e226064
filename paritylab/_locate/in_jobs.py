"""Running two jobs again as far as one step, to fetch a tensor or to find the code at fault."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from paritylab._backends.jobs.backend import AnchoredTapes
from paritylab._backends.jobs.pairing import Alignment, Given, Pairing
from paritylab._backends.jobs.taped import TapedSide
from paritylab._backends.jobs.taped_snapshot import TapedSnapshot
from paritylab._core import EPSILON, GRADIENTS, STATE, Key, Kind, Line, ParityError, Place
from paritylab._core.upcast import Upcast
from paritylab._instrument.taping.exporting import Exported
from paritylab._instrument.taping.plan import Probe
from paritylab._instrument.tracing import job_passes
from paritylab._instrument.tracing.job_passes import JobPass
from paritylab._instrument.tracing.trace import total
from paritylab._judge.rules.inputs import same_split
from paritylab._launch.job import Answered
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.processes import JobRun
from paritylab._launch.settings import Settings
from paritylab._locate.afterwards import InLoop
from paritylab._locate.capture import Capture, Capturer, outputs_of, whole_state
from paritylab._locate.departures import Pair
from paritylab._locate.edits import Files
from paritylab._locate.in_history import InHistory
from paritylab._locate.passes import Gradient, place_in_passes
from paritylab._result import Finding
from paritylab._store.tape import Tape

Answer = Callable[["Rerun"], Any]
_WEIGHTS = (Kind.PARAMETER, Kind.BUFFER)
_OTHER_ROWS = (
    "The candidate's passes do not add up to the reference's rows, so its modules cannot be given the same inputs. "
    "Let the reference take the batch whole, or split as the candidate does, with the same padding."
)


class Traced(NamedTuple):
    in_history: Place | None
    in_writes: Place | None
    """What the writes to the tensor show. These are seen inside libraries too, and have an operator."""
    shared: set[Line]
    """The candidate's lines that the reference runs too."""
    files: Mapping[str, Files]
    """By side."""


class Rerun(JobRunner):
    """Runs both jobs up to one step. Its only event is the value of `answer(self)`."""

    def __init__(
        self,
        given: dict[str, Given],
        settings: Settings,
        step: int,
        probe: Probe,
        answer: Answer,
        upcast: Upcast | None,
        alignment: Alignment,
    ) -> None:
        super().__init__(dataclasses.replace(settings, steps=step + 1))
        self._given, self._answer, self._step, self._probe = given, answer, step, probe
        self._upcast, self._alignment = upcast, alignment
        self._key = Key(Kind(probe.key[0]), *probe.key[1:])

    def work(self) -> None:
        pairing = Pairing(self, self._given, self._probe, self._upcast, self._alignment)
        self._pair = pair = pairing.until_followed(lambda: pairing.pair(anchored=True), lambda pair: pair.finish(self))
        self._candidate, self._reference = sides = pair.aligned()
        self._backend = AnchoredTapes(*sides)
        for side in reversed(sides):
            if side.tape.steps <= self._step - side.first_step:
                failure = next((run.failure for run in self.runs[::-1] if run.failure), "")
                raise ParityError(failure or f"This time, the {side.label} ended before step {self._step}.")
            side.look_at(self._step)
        self.emit(Answered(cloudpickle.dumps(self._answer(self))))

    def _passes(self, side: TapedSide, folder: Path | None = None) -> list[list[JobPass]]:
        """A list of passes for each sub-step."""
        return [job_passes.passes_in(folder or side.tape.folders[0], substep) for substep in side.substeps(self._step)]

    def _compared(self) -> Capture:
        capturer = Capturer(self._step, self._key, with_state=False)
        if self._key.kind is Kind.START:
            capturer.capture(self._step, "start", self._candidate.start().state, self._reference.start().state)
        else:
            capturer.capture(self._step, "backward", *self._backend.snapshots(self._step, *GRADIENTS, *STATE))
        return capturer.captured

    def _matched(self) -> list[tuple[JobPass, list[JobPass]]] | None:
        """Each of the reference's passes with the candidate's over its rows, or None if one has none."""
        found = []
        for led, passes in zip(self._passes(self._candidate), self._passes(self._reference)):
            for own in job_passes.distinct(passes):
                if not (microbatches := job_passes.counterparts(own, led)):
                    return None
                job_passes.bring_to_units(own, microbatches, led)
                found.append((own, microbatches))
        return found or None

    def _batch(self, side: TapedSide) -> list[dict[str, Tensor]] | None:
        return [call for passes in self._passes(side) for each in passes for call in each.calls] or None

    def _input(self, side: TapedSide) -> Tensor | None:
        name = self._key.name.removeprefix("input.")
        chunks = [call[name] for call in self._batch(side) or () if name in call and call[name].dim()]
        return torch.cat(chunks) if len({chunk.shape[1:] for chunk in chunks}) == 1 else None

    def capture(self, least_error: float) -> Capture:
        if self._key.kind is Kind.OUTPUT:
            if not (matched := self._matched()):
                raise ParityError(_OTHER_ROWS)
            sides = [(job_passes.guide_of(own, led, self._probe.unit), own.trace) for own, led in matched]
            seen, expected = outputs_of(self._key.name, sides, least_error)  # type: ignore[arg-type]
            capture = Capture(candidate=seen, reference=expected)
        elif self._key.kind is Kind.INPUT:
            capture = Capture(candidate=self._input(self._candidate), reference=self._input(self._reference))
        else:
            capture = self._compared()
        leader = self._pair.leader
        state = TapedSnapshot(leader.state_before(leader.substeps(self._step)[0]))
        capture.state = {key.label: tensor for key, tensor in whole_state(state, _WEIGHTS).items()}
        capture.batch = self._batch(self._candidate) or self._batch(self._reference)
        return capture

    def _afterwards(self, finding: Finding) -> InLoop:
        histories = job_passes.saved(self._candidate.tape.folders[0], "writes-*")
        wrapped = any(each.averaged for passes in self._passes(self._candidate) for each in passes)
        # A tape holds only a sketch of the optimizer's state.
        return InLoop(finding, self._key, histories, self._key.kind is not Kind.OPTIMIZER, wrapped)

    def in_history(self, finding: Finding, other_commands: bool) -> Traced:
        sides, probe = (self._candidate, self._reference), self._probe
        rows = [sum(len(each["rows"]) for rank in side.headers for each in rank["inputs"]) for side in sides]
        # One process that has more or fewer rows than the other has not split the batch, but got another one.
        is_other_batch = rows[0] != rows[1] and sides[0].tape.ranks == sides[1].tape.ranks
        other_split = not (same_split(*(side.headers for side in sides)) or is_other_batch)
        secrets = frozenset(secret for each in self._given.values() for secret in getattr(each, "secrets", ()))
        facts = probe.at_start, bool(self._pair.resumed), other_split, probe.unit, other_commands, secrets
        history = InHistory(finding, self._key, *facts)
        place = history.place(*(job_passes.saved(side.tape.folders[0], "history-*") for side in sides))
        written = self._afterwards(finding).in_update(self._compared().reference) if probe.writes else None
        files = {run.label: run.code_read() for run in self.runs if isinstance(run, JobRun)}
        return Traced(place, written, history.shared, files)

    def exported(self) -> list[Exported]:
        """The reference's and the candidate's, each from its first rank that has one. Empty if a side has none."""
        found = [job_passes.saved(side.tape.folders[0], "exported-*") for side in (self._reference, self._candidate)]
        return [each[0] for each in found] if all(found) else []

    def _twins(self) -> dict[tuple[int, int, int], JobPass]:
        following, probe, reference = self._pair.following, self._probe, self._given["reference"]
        assert following is not None and not isinstance(reference, Tape)
        perturbed = dataclasses.replace(
            probe, perturbation=probe.unit / (2 if probe.unit > EPSILON["fp32"] else 1), writes=False
        )
        plan = dataclasses.replace(following.plan, folder="", probe=perturbed)
        self.wait(run := self.start("reference", reference, plan, "a twin gives the floor of each operator"))
        substeps = self._passes(self._reference, Path(run.plan.folder))
        return {(each.substep, each.rank, each.index): each for passes in substeps for each in passes}

    def in_passes(self, finding: Finding) -> Place:
        if not self._reference.leader:
            raise ParityError("locate() writes to the reference, which DeepSpeed does not allow. Use a plainer script.")
        if not (matched := self._matched()):
            return Place(step=finding.step, part="unknown", cause=_OTHER_ROWS)
        twins, pairs = self._twins(), []
        for own, microbatches in matched:
            twin = twins.get((own.substep, own.rank, own.index), own)
            pairs.append(Pair(job_passes.guide_of(own, microbatches, self._probe.unit), own.trace, twin.trace))  # type: ignore[arg-type]
        gradient = self._gradient(finding, pairs) if self._key.kind is Kind.GRADIENT else None
        place = place_in_passes(finding, pairs, gradient)
        if not any(microbatch.compiled for _, microbatches in matched for microbatch in microbatches):
            return place
        if place.part != "unknown":
            return dataclasses.replace(place, cause=f"It shows in eager mode too. {place.cause}")
        cause = "In eager mode all modules agree. To narrow down what the compiler changes, compare two recipes."
        return Place(step=finding.step, part="compiler", cause=cause)

    def _gradient(self, finding: Finding, pairs: list[Pair]) -> Gradient:
        capture, name = self._compared(), self._key.name
        by_pair = [[microbatch.gradient_of(name) for microbatch in pair.guide.microbatches] for pair in pairs]
        delivered = [total([each for each in gradients if each is not None]) for gradients in by_pair]
        whole = any(microbatch.parameters for pair in pairs for microbatch in pair.guide.microbatches)
        afterwards = self._afterwards(finding).in_gradient
        return Gradient(self._key, capture.candidate, capture.reference, delivered if whole else None, afterwards)
