"""The runs of two scripts in wider formats: fp32 for a half-precision pair, and fp64 for a suspect in fp32.

A wider pair runs when it is first needed, which can be in the middle of judging the narrower one.
"""

import functools
import logging
import math
from typing import Any

from paritylab._backends.jobs.backend import AnchoredTapes, TwinJobs
from paritylab._backends.jobs.judging import JudgedPair
from paritylab._backends.jobs.pair import Pair
from paritylab._backends.jobs.pairing import NoUpcastRun, Pairing
from paritylab._core import ParityError
from paritylab._core.formats import is_half
from paritylab._core.gaps import Gaps
from paritylab._core.upcast import PASSES, UPDATE, Obstacle, Upcast
from paritylab._instrument.taping.plan import Rounding
from paritylab._judge.terms import Terms
from paritylab._launch.job import Ready, Restarted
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
        self._fp64: Pair | None = None
        self._call_sites: Tape | None = None
        self._reach: dict[str, float] = {}
        """How many steps each of those two was asked for. It is infinite once one has failed."""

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
        return self._fp64 is None or bool(self._what_was_widened(self._fp64)["half_casts"])

    def _in_fp32(self, steps: int) -> tuple[Log, About]:
        if self._upcast is None:
            self._pair.finish(self._jobs)
            log, about = Log(()), dict[str, Any]()

            def judge(pair: Pair) -> dict[str, Any]:
                nonlocal log
                judged = WiderRuns(self._jobs, pairing, pair, self._pair).as_it_is
                log = judged.log
                broke_off = (
                    {"not_upcast": after_failure(failure, len(log.losses))} if (failure := judged.judge()) else {}
                )
                return self._what_was_widened(pair) | broke_off

            try:
                is_fp32 = self._terms.coarse == "fp32"
                why = "a stray cast to half precision may be the cause" if is_fp32 else "small faults show only in fp32"
                pairing = self._pairing.upcast_to(to_fp32(self._terms.coarse), why)
                restart = functools.partial(self._jobs.emit, Restarted(upcast=True))
                about = pairing.until_followed(lambda: pairing.again(self._pair, steps), judge, restart)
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

    def _further(self, rerun: str, step: int) -> int:
        """How many steps that rerun must now take, to reach this step. 0 if it has reached it, or cannot run."""
        if (needed := step - self._candidate.first_step + 1) <= self._reach.get(rerun, 0):
            return 0
        self._pair.finish(self._jobs)
        self._reach[rerun] = steps = self._jobs.steps_of_rerun(needed, self._pair.steps, rerun in self._reach)
        return steps

    def _in_fp64(self, step: int) -> Pair | None:
        """Unless they belong to the declared format, half casts stay in place, so that a stray one does not vanish."""
        if not (steps := self._further("fp64", step)):
            return self._fp64
        for run in filter(None, self._fp64[2:4] if self._fp64 else ()):
            self._jobs.remove_tape(run)
        upcast = Upcast("fp64", self._pairing.upcast and self._pairing.upcast.half)
        self._fp64, self._reach["fp64"] = None, math.inf
        try:
            pairing = self._pairing.upcast_to(
                upcast, f"checking in fp64 whether the difference at step {step} is rounding"
            )
            pair = pairing.until_followed(
                lambda: pairing.again(self._pair, steps), lambda pair: pair.finish(self._jobs)
            )
        except ParityError as error:
            logger.info("Twins must settle the suspect, since the jobs cannot run in fp64: %s", error)
            return None
        if not pair.other.leader or any(obstacle.affects == PASSES for obstacle in _obstacles(pair)):
            return None
        self._jobs.emit(Ready({"upcast": "fp64"}))
        self._fp64, self._reach["fp64"] = pair, steps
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
        return AnchoredTapes(*pair.aligned()).backward_gaps(step) if may_run and (pair := self._in_fp64(step)) else None

    def _noting_call_sites(self, step: int) -> Tape | None:
        """The candidate in fp32 once more. Its first run was only read, and so has not noted them."""
        try:
            if steps := self._further("call sites", step):
                pairing = self._pairing.upcast_to(
                    Upcast("fp32", None), f"the difference at step {step} vanished in fp64"
                )
                self._call_sites = pairing.free_run("candidate", steps, leads=True)[0].tape
        except ParityError as error:
            logger.info("The candidate's path in fp32 could not be followed: %s", error)
            self._reach["call sites"] = math.inf
        return self._call_sites

    def other_path_in_fp64(self, step: int) -> bool:
        assert self._fp64 is not None
        number, tapes = step - self._candidate.first_step, (self._noting_call_sites(step), self._fp64.aligned()[0].tape)
        last = [tape.substep(tape.substeps_of(number)[-1]) for tape in tapes if tape and tape.steps > number]
        return len({tuple(rank["call_sites"] for rank in substep.headers) for substep in last}) > 1

    def repeated(self, step: int) -> tuple[Snapshot, Snapshot] | None:
        if not (again := self._repeats and self._repeats.at(step, Rounding(seed=0))):
            return None
        second, first = again.backward(step), self._candidate.twin(self._candidate.tape, step).backward(step)
        if Terms(*(side.declared for side in self._pair[:2])).one_clips:
            second, first = (each.as_the_optimizer_sees().with_loss() for each in (second, first))
        return second, first.sketched()
