"""Running two jobs again as far as one step, to fetch a tensor or to find the code at fault."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from paritylab._core.errors import ParityError
from paritylab._core.formats import EPSILON
from paritylab._core.keys import GRADIENTS, Key, Kind
from paritylab._diagnose.finding import Finding
from paritylab._diagnose.site import Place
from paritylab._judge.terms import Terms
from paritylab._locate import job_passes
from paritylab._locate.afterwards import InLoop
from paritylab._locate.departures import Pair
from paritylab._locate.job_passes import JobPass
from paritylab._locate.outputs import outputs_of
from paritylab._locate.passes import Gradient, place_in_passes
from paritylab._locate.transcript import total
from paritylab._recording.taping.plan import Probe
from paritylab._run.job import Answered
from paritylab._run.scripts.followed_update import widest_turns
from paritylab._run.scripts.jobs import Jobs, RunOptions
from paritylab._run.scripts.pairing import Asked, Given, Pairing
from paritylab._run.witness import Exhibit, Witness, whole_state
from paritylab._sides.taped import TapedReading, TapedSide

_WEIGHTS = (Kind.PARAMETER, Kind.BUFFER)
_OTHER_ROWS = (
    "The candidate's passes do not add up to the reference's rows, so its modules cannot be given the same inputs. "
    "Let the reference take the batch whole, or split as the candidate does, with the same padding."
)


class Rerun(Jobs):
    """Its one event is what `answer` makes of it, once both jobs have taken the step."""

    def __init__(
        self,
        given: dict[str, Given],
        asked: Asked,
        options: RunOptions,
        step: int,
        probe: Probe,
        answer: Callable[["Rerun"], Any],
    ) -> None:
        super().__init__(options)
        self._given, self._answer, self._step, self._probe = given, answer, step, probe
        self._asked = dataclasses.replace(asked, steps=step + 1, probe=probe)
        self._key = Key(Kind(probe.key[0]), *probe.key[1:])

    def work(self) -> None:
        self._pair = pair = Pairing(self, self._given, self._asked).pair(anchored=True)
        if pair.following:
            self.wait(pair.following)
        sides = {side.label: side for side in pair[:2]}
        self._reference, self._candidate = reference, candidate = sides["reference"], sides["candidate"]
        by_rank = reference.differing_by_rank() if reference.tape.ranks == candidate.tape.ranks > 1 else frozenset()
        for side in sides.values():
            side.first_step, side.by_rank = max(each.tape.header["skip"] for each in sides.values()), by_rank
            if side.tape.steps <= self._step - side.first_step:
                failure = next((run.failure for run in self.runs[::-1] if run.failure), "")
                raise ParityError(
                    failure or f"This time, the {side.label} ended before it had taken step {self._step}."
                )
            side.look_at(self._step)
        self.emit(Answered(cloudpickle.dumps(self._answer(self))))

    def _passes(self, side: TapedSide, folder: Path | None = None) -> list[list[JobPass]]:
        """By turn."""
        return [job_passes.passes_in(folder or side.tape.folders[0], turn) for turn in side.turns(self._step)]

    def _compared(self) -> Exhibit:
        step, key, sides = self._step, self._key, (self._candidate, self._reference)
        witness = Witness(step, key, with_state=False)
        if key.kind is Kind.START:
            witness.compared(step, "start", *(side.start().state for side in sides))
            return witness.exhibit
        turn_of = widest_turns(self._pair.other, step)
        readings = [side.reading(step, (*GRADIENTS, *_WEIGHTS, Kind.OPTIMIZER), turn_of).with_loss() for side in sides]
        if Terms(self._reference.declared, self._candidate.declared).one_clips:
            readings = [reading.as_the_optimizer_sees() for reading in readings]
        witness.compared(step, "backward", *readings)
        return witness.exhibit

    def _matched(self) -> list[tuple[JobPass, list[JobPass]]] | None:
        """Each of the reference's passes with the candidate's over its rows, or None if one has none."""
        found = []
        for led, passes in zip(self._passes(self._candidate), self._passes(self._reference)):
            for own in job_passes.distinct(passes):
                if not (parts := job_passes.counterparts(own, led)):
                    return None
                job_passes.bring_to_units(own, parts, led)
                found.append((own, parts))
        return found or None

    def _batch(self, side: TapedSide) -> list[dict[str, Tensor]] | None:
        return [call for passes in self._passes(side) for each in passes for call in each.calls] or None

    def _input(self, side: TapedSide) -> Tensor | None:
        name = self._key.name.removeprefix("input.")
        pieces = [call[name] for call in self._batch(side) or () if name in call and call[name].dim()]
        return torch.cat(pieces) if len({piece.shape[1:] for piece in pieces}) == 1 else None

    def exhibit(self, least_error: float) -> Exhibit:
        if self._key.kind is Kind.OUTPUT:
            if not (matched := self._matched()):
                raise ParityError(_OTHER_ROWS)
            sides = [(job_passes.guide_of(own, parts, self._probe.unit), own.transcript) for own, parts in matched]
            seen, expected = outputs_of(self._key.name, sides, least_error)  # type: ignore[arg-type]
            exhibit = Exhibit(candidate=seen, reference=expected)
        elif self._key.kind is Kind.INPUT:
            exhibit = Exhibit(candidate=self._input(self._candidate), reference=self._input(self._reference))
        else:
            exhibit = self._compared()
        leader = self._pair.leader
        state = TapedReading(leader.resolved(leader.tape.before(leader.turns(self._step)[0]), {}))
        exhibit.state = {key.label: tensor for key, tensor in whole_state(state, _WEIGHTS).items()}
        exhibit.batch = self._batch(self._candidate) or self._batch(self._reference)
        return exhibit

    def _afterwards(self, finding: Finding) -> InLoop:
        histories = job_passes.saved(self._candidate.tape.folders[0], "writes-*")
        wrapped = any(each.averaged for passes in self._passes(self._candidate) for each in passes)
        # A tape holds only a sketch of the optimizer's state.
        return InLoop(finding, self._key, histories, self._key.kind is not Kind.OPTIMIZER, wrapped)

    def in_update(self, finding: Finding) -> Place:
        return self._afterwards(finding).in_update(self._compared().reference)

    def _twins(self) -> dict[tuple[int, int, int], JobPass]:
        following, probe = self._pair.following, self._probe
        assert following is not None
        nudged = dataclasses.replace(probe, nudge=probe.unit / (2 if probe.unit > EPSILON["fp32"] else 1), writes=False)
        plan = dataclasses.replace(following.plan, folder="", probe=nudged)
        self.wait(run := self.start("reference", self._given["reference"], plan, " as a twin"))  # type: ignore[arg-type]
        turns = self._passes(self._reference, Path(run.plan.folder))
        return {(each.turn, each.rank, each.index): each for passes in turns for each in passes}

    def in_passes(self, finding: Finding) -> Place:
        if not self._reference.leader:
            raise ParityError("locate() writes to the reference, which DeepSpeed does not allow. Use a plainer script.")
        if not (matched := self._matched()):
            return Place(step=finding.step, part="unknown", cause=_OTHER_ROWS)
        twins, pairs = self._twins(), []
        for own, parts in matched:
            twin = twins.get((own.turn, own.rank, own.index), own)
            pairs.append(Pair(job_passes.guide_of(own, parts, self._probe.unit), own.transcript, twin.transcript))  # type: ignore[arg-type]
        place = place_in_passes(
            finding, pairs, self._gradient(finding, pairs) if self._key.kind is Kind.GRADIENT else None
        )
        if not any(part.compiled for _, parts in matched for part in parts):
            return place
        if place.part != "unknown":
            return dataclasses.replace(place, cause=f"It shows in eager mode too. {place.cause}")
        cause = "In eager mode no module departs. To narrow down what the compiler changes, compare two recipes."
        return Place(step=finding.step, part="compiler", cause=cause)

    def _gradient(self, finding: Finding, pairs: list[Pair]) -> Gradient:
        exhibit, name = self._compared(), self._key.name
        delivered = [
            total([each for part in pair.guide.parts if (each := part.gradient_of(name)) is not None]) for pair in pairs
        ]
        whole = any(part.parameters for pair in pairs for part in pair.guide.parts)
        afterwards = self._afterwards(finding).in_gradient
        return Gradient(self._key, exhibit.candidate, exhibit.reference, delivered if whole else None, afterwards)
