"""The twins of a job that follows. Each is one more run of the script, so it starts only when a suspect needs it."""

import dataclasses
from collections.abc import Iterator

from paritylab._core.formats import EPSILON
from paritylab._judge import policy
from paritylab._judge.terms import Terms
from paritylab._recording.taping.plan import Rounding
from paritylab._run.scripts.commands import Launcher
from paritylab._run.scripts.jobs import Jobs
from paritylab._run.scripts.processes import JobRun
from paritylab._sides.taped import TapedSide

MOST_TWINS = policy.ORDINARY_TWINS + 2 * len(policy.SCRIPT_NUDGES)


def roundings(terms: Terms, own_format: str, same_forward: bool) -> Iterator[tuple[Rounding, float]]:
    """In the order in which they are tried, each with how many times the widest usual nudge it has, or 0."""
    unit, calm = EPSILON[terms.compute], same_forward and terms.half_compute
    for seed in range(MOST_TWINS):
        sign, pair = (-1) ** seed, (seed - policy.ORDINARY_TWINS) // 2
        if pair > 0 and (calm or (terms.smooth and not terms.half_compute)):
            return  # nothing can have flipped
        if calm:
            yield Rounding(seed=seed, jitter=True), 0
        elif terms.half_compute:
            coarser = pair >= 0 and terms.compute in ("bf16", "fp16") and own_format != terms.compute
            yield Rounding(seed=seed, nudge=sign * unit, autocast=terms.compute if coarser else None), 0
        else:
            wide = policy.SCRIPT_NUDGES[pair] if pair >= 0 else 0
            yield Rounding(seed=seed, nudge=sign * unit * (wide * terms.policy.wide_nudge or 1)), wide


class TwinJobs:
    def __init__(self, jobs: Jobs, launcher: Launcher, follower: JobRun, side: TapedSide) -> None:
        self._jobs, self._launcher, self._follower, self._side = jobs, launcher, follower, side
        self._runs: dict[Rounding, JobRun] = {}
        self.failure = ""

    def _horizon(self, needed: int) -> int:
        """The first twin takes every step. Others go on past the suspect for as long as it took to reach it."""
        follower, tape = self._follower, self._jobs.wait(self._follower)
        spare = needed + int((follower.first_moved - follower.began) / follower.seconds_a_step)
        all_steps = min(tape.steps if tape else needed, follower.plan.steps - follower.plan.skip)
        return max(needed, min(needed + spare, all_steps) if self._runs else all_steps)

    def at(self, step: int, rounding: Rounding) -> TapedSide | None:
        """None if it has failed before that step."""
        side, plan = self._side, self._follower.plan
        needed, turns = step - side.first_step + 1, side.turns(step).stop
        run = self._runs.get(rounding)
        if run is None or (run.plan.steps - plan.skip < needed and not run.failure):
            steps = plan.skip + self._horizon(needed)
            plan = dataclasses.replace(
                plan, folder="", steps=steps, peeks=False, twin=rounding, autocast=plan.autocast or rounding.autocast
            )
            run = self._runs[rounding] = self._jobs.start(side.label, self._launcher, plan, " as a twin")
        tape = self._jobs.wait(run, lambda tape: tape.turns >= turns)
        if tape is None or tape.turns < turns:
            self.failure = self.failure or run.failure or f"The {run.label} ended before step {step}."
            return None
        return side.twin(tape, step)
