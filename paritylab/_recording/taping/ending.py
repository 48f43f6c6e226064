"""Whether a rank's run is over, and how it tells the other ranks, the sandbox and paritylab."""

import os
import threading
from pathlib import Path

from paritylab._recording.recorder.facts import rank_and_size
from paritylab._recording.taping.exits import SAVE, WAIT, Exit
from paritylab._recording.taping.plan import Plan
from paritylab._recording.taping.tape import FINISHED, STOPPED
from paritylab._sandbox.ranks import marker


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", rank_and_size()[1]))


class Ending:
    """In each method, `steps` is how many the rank has taken."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.exiting = False
        """The process is exiting by itself."""
        self.cut: Exit | None = None
        """What it was about to do when it was stopped."""

    @property
    def cut_at(self) -> str | None:
        return self.cut.action if self.cut else None

    @property
    def left_loop(self) -> bool:
        return self.exiting or bool(self.cut and self.cut.after_loop)

    def _stopped_file(self, steps: int) -> Path:
        return Path(self._plan.status, f"stopped-{min(steps, self._plan.steps)}")

    def others_stopped(self, steps: int) -> bool:
        """Whether any rank may have. Those of other nodes cannot be seen."""
        on_other_nodes = _local_ranks() < rank_and_size()[1] and steps >= self._plan.steps
        return on_other_nodes or any(Path(self._plan.status).glob("stopped-*"))

    def at(self, exit: Exit, steps: int, is_whole: bool) -> str | None:
        """How the tape ends at this exit, or None if the job goes on. `is_whole`: every optimizer has stepped."""
        plan, is_whole = self._plan, is_whole or exit.after_loop
        if exit.action == WAIT:
            is_over = self._stopped_file(steps).exists()
            is_last = steps >= plan.steps and (is_whole or is_over)
        else:
            # A job with fewer steps than were asked for may save, in private, but not publish.
            is_over = exit.after_loop and exit.action != SAVE
            is_last = steps >= plan.steps and is_whole
        is_last = steps > plan.steps or (is_last and not plan.peeks)
        if steps <= plan.skip or not (is_last or is_over):
            return None
        return STOPPED if is_last else FINISHED

    def mark_as_rank(self) -> None:
        """So that the command ends when its ranks have. A script that only prepares data is not one of them."""
        Path(marker(self._plan.status, os.getpid())).write_text(str(_local_ranks()))

    def announce(self, how: str, steps: int, waits: bool) -> None:
        """A rank that `waits` does not exit by itself."""
        if waits:
            self._stopped_file(steps).touch()
        self._plan.report(end=how, waits=waits, size=rank_and_size()[1], local=_local_ranks())

    def halt(self) -> None:
        """Until the caller ends the job. Leaving could break other ranks' collectives, or run its last lines."""
        if not self.exiting:
            threading.Event().wait()
