"""The runs of two scripts in wider formats: fp32 for a half-precision pair, and fp64 for a suspect in fp32.

Each wider pair runs at most once, when it is first needed. That can be in the middle of judging the narrower one.
"""

import functools
import logging
from typing import Any

from paritylab._backends.jobs.backend import AnchoredTapes, TwinJobs
from paritylab._backends.jobs.judging import JudgedPair
from paritylab._backends.jobs.pairing import NoUpcastRun, Pair, Pairing
from paritylab._core import ParityError
from paritylab._core.formats import is_half
from paritylab._core.gaps import Gaps
from paritylab._core.upcast import PASSES, UPDATE, Obstacle, Upcast
from paritylab._instrument.taping.plan import Rounding
from paritylab._judge.terms import Terms
from paritylab._launch.job import Ready
from paritylab._launch.job_runner import JobRunner
from paritylab._measure.snapshot import Snapshot
from paritylab._result import About
from paritylab._result.log import Log
from paritylab._result.upcast import (
    TURNED_OFF,
    after_failure,
    is_blurred,
    steps_to_upcast,
    to_fp32,
    upcast_findings,
    what_was_widened,
)
from paritylab._store.tape import Tape

logger = logging.getLogger("paritylab")


def _noted(pair: Pair, label: str, field: str) -> list[Any]:
    """What all ranks of one side have noted by their last sub-step."""
    tape = next(side.tape for side in pair[:2] if side.label == label)
    return [each for rank in tape.substep(tape.substeps - 1).headers for each in rank.get(field, ())]


def _obstacles(pair: Pair) -> list[Obstacle]:
    return [Obstacle(*each) for side in pair[:2] for each in _noted(pair, side.label, "obstacles")]


class WiderRuns:
    """Implements `OtherRuns` for one pair. `narrower` is the pair as it is, if this one is its upcast run."""

    def __init__(self, jobs: JobRunner, pairing: Pairing, pair: Pair, narrower: Pair | None = None) -> None:
        self._jobs, self._pairing, self._pair, self._narrower = jobs, pairing, pair, narrower
        self._candidate, reference = pair.aligned()
        self._terms = Terms(reference.declared, self._candidate.declared)
        self.as_it_is = JudgedPair(jobs, pairing, pair, self)
        self._upcast: tuple[Log, About] | None = None

    def upcast_if_needed(self) -> None:
        """Call this once the run as it is has been judged."""
        settings, coarse = self._jobs.settings, self._terms.coarse
        steps = steps_to_upcast(self.as_it_is.log, coarse, settings.stop_at_first)
        if steps and not settings.upcast:
            self._jobs.emit(Ready({"not_upcast": TURNED_OFF}))
        elif steps and (is_blurred(self.as_it_is.log, coarse) or self._may_cast()):
            self._in_fp32(steps)

    def _may_cast(self) -> bool:
        """False if the run in fp64 has shown that the candidate has no half cast of its own."""
        in_fp64: Pair | None = vars(self).get("_in_fp64")
        return in_fp64 is None or bool(self._what_was_widened(in_fp64)["half_casts"])

    def _in_fp32(self, steps: int) -> tuple[Log, About]:
        if self._upcast is None:
            log, about = Log(()), dict[str, Any]()
            try:
                pairing, pair = self._pairing.again(to_fp32(self._terms.coarse), self._pair, steps)
                judged = WiderRuns(self._jobs, pairing, pair, self._pair).as_it_is
                log, failure = judged.log, judged.judge()
                about = self._what_was_widened(pair)
                about |= {"not_upcast": after_failure(failure, len(log.losses))} if failure else {}
            except NoUpcastRun as missing:
                about = {"not_upcast": str(missing)}
            except ParityError as error:
                about = {"not_upcast": after_failure(str(error), len(log.losses))}
            self._jobs.emit(Ready(about))
            self._upcast = log, About(anchored=bool(self._pair.other.leader)).updated(about)
        return self._upcast

    def _what_was_widened(self, pair: Pair) -> dict[str, Any]:
        casts, obstacles = [_noted(pair, side, "half_casts") for side in ("candidate", "reference")], _obstacles(pair)
        for side in pair[:2]:
            if is_half(side.declared.compute):
                obstacles.append(Obstacle(PASSES, f"the {side.label} still chose {side.declared.compute} when upcast"))
            # An fp32 tape stands for its own upcast run, but its optimizer may have computed in bf16, as Muon does.
            if side.tape is self._pairing.given[side.label] and "Muon" in side.about["optimizer"]:
                obstacles.append(Obstacle(UPDATE, f"the optimizer of the {side.label}'s tape computes in bf16"))
        return what_was_widened(casts[0], casts[1], obstacles)

    @functools.cached_property
    def _in_fp64(self) -> Pair | None:
        """Unless they belong to the declared format, half casts stay in place, so that a stray one does not vanish."""
        upcast = Upcast("fp64", self._pairing.upcast and self._pairing.upcast.half)
        try:
            pair = self._pairing.again(upcast, self._pair, self._pair.steps)[1]
        except ParityError as error:
            logger.info("Twins must settle the suspect, since the jobs cannot run in fp64: %s", error)
            return None
        if pair.following:
            self._jobs.wait(pair.following)
        if not pair.other.leader or any(obstacle.affects == PASSES for obstacle in _obstacles(pair)):
            return None
        self._jobs.emit(Ready({"upcast": "fp64"}))
        return pair

    @functools.cached_property
    def _repeats(self) -> TwinJobs | None:
        pair, launcher = self._pair, self._pairing.given["candidate"]
        run = pair.leading if pair.leader is self._candidate else pair.following
        return TwinJobs(self._jobs, launcher, run, self._candidate) if run and not isinstance(launcher, Tape) else None

    def in_half(self, step: int) -> Gaps | None:
        narrower = self._narrower
        is_half_pair = narrower and any(is_half(side.declared.compute) for side in narrower[:2])
        return AnchoredTapes(*narrower.aligned()).backward_gaps(step) if narrower and is_half_pair else None

    def upcast_finds_fault(self, step: int) -> bool:
        if self._pairing.upcast or not self._jobs.settings.upcast:
            return False
        return any(found.step <= step for found in upcast_findings(self.as_it_is.log, *self._in_fp32(self._pair.steps)))

    def in_fp64(self, step: int) -> Gaps | None:
        may_run = self._jobs.settings.upcast and self._terms.compute == "fp32"
        return AnchoredTapes(*pair.aligned()).backward_gaps(step) if may_run and (pair := self._in_fp64) else None

    @functools.cached_property
    def _noting_call_sites(self) -> Tape | None:
        """The candidate in fp32 once more. Its first run was only read, and so has not noted them."""
        try:
            return self._pairing.upcast_to(Upcast("fp32", None)).free_run("candidate", self._pair.steps)[0].tape
        except ParityError as error:
            logger.info("The candidate's path in fp32 could not be followed: %s", error)
            return None

    def other_path_in_fp64(self, step: int) -> bool:
        assert self._in_fp64 is not None
        number, tapes = step - self._candidate.first_step, (self._noting_call_sites, self._in_fp64.aligned()[0].tape)
        last = [tape.substep(tape.substeps_of(number)[-1]) for tape in tapes if tape and tape.steps > number]
        return len({tuple(rank["call_sites"] for rank in substep.headers) for substep in last}) > 1

    def repeated(self, step: int) -> tuple[Snapshot, Snapshot] | None:
        if not (again := self._repeats and self._repeats.at(step, Rounding(seed=0))):
            return None
        second, first = again.backward(step), self._candidate.twin(self._candidate.tape, step).backward(step)
        if Terms(*(side.declared for side in self._pair[:2])).one_clips:
            second, first = (each.as_the_optimizer_sees().with_loss() for each in (second, first))
        return second, first.sketched(second.layout)
