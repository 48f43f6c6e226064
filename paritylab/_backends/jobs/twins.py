"""The twins of a job that follows. Each is one more run of the script, so it starts only when a suspect needs it."""

import dataclasses

from paritylab._backends.jobs.taped import TapedSide
from paritylab._instrument.taping.plan import Rounding
from paritylab._launch.job_runner import JobRunner, Runnable
from paritylab._launch.processes import RunRecord


class TwinJobs:
    def __init__(self, jobs: JobRunner, launcher: Runnable, follower: RunRecord, side: TapedSide) -> None:
        self._jobs, self._launcher, self._follower, self._side = jobs, launcher, follower, side
        self._runs: dict[Rounding, RunRecord] = {}
        self.failure = ""

    def _horizon(self, needed: int) -> int:
        """The first twin takes every step. A later one goes on past the suspect for as long as it took to get there."""
        follower, tape = self._follower, self._jobs.wait(self._follower)
        spare = needed + int((follower.first_moved - follower.began) / follower.seconds_a_step)
        all_steps = min(tape.steps if tape else needed, follower.plan.steps - follower.plan.skip)
        return max(needed, min(needed + spare, all_steps) if self._runs else all_steps)

    def at(self, step: int, rounding: Rounding) -> TapedSide | None:
        """The twin with this rounding, standing at that step. None if it has failed before."""
        side, plan = self._side, self._follower.plan
        needed, substeps = step - side.first_step + 1, side.substeps(step).stop
        run = self._runs.get(rounding)
        if run is None or (run.plan.steps - plan.skip < needed and not run.failure):
            steps = plan.skip + self._horizon(needed)
            plan = dataclasses.replace(
                plan, folder="", steps=steps, peeks=False, twin=rounding, autocast=plan.autocast or rounding.autocast
            )
            run = self._runs[rounding] = self._jobs.start(
                side.label, self._launcher, plan, f"a suspect at step {step} needs a twin"
            )
        tape = self._jobs.wait(run, lambda tape: tape.substeps >= substeps)
        if tape is None or tape.substeps < substeps:
            self.failure = self.failure or run.failure or f"The {run.label} ended before step {step}."
            return None
        return side.twin(tape, step)
