"""Showing a run while it goes on, at a pace that does not slow it."""

import threading
import time
from collections.abc import Callable

from paritylab._api.diffing import FollowingRun
from paritylab._api.run import Run
from paritylab._core import counted

# Drawing takes at most this share of a core, and no more frames than the eye needs.
_DRAWING_SHARE, _FRAME_SECONDS, _IDLE_SECONDS = 0.015, 0.4, 1.0


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class Progress:
    def __init__(self, run: Run, draw: Callable[[], None], tick: Callable[[], None]) -> None:
        """`draw` is called when steps have come. `tick` is too, and at each change of state and every second."""
        self.run, self._draw, self._tick = run, draw, tick
        self._changed, self._ended, self._dropped = threading.Event(), threading.Event(), threading.Event()
        self._state = ""
        self._since: tuple[float, int] | None = None

    def begin(self) -> None:
        self.run.watch(self._watch)
        threading.Thread(target=self._loop, name="paritylab lab", daemon=True).start()

    def drop(self) -> None:
        self._dropped.set()
        self.run.stop()

    @property
    def outdated(self) -> bool:
        """Whether a recording that it followed has been made again."""
        run = self.run
        watched = run.state in ("finished", "failed") and not self._dropped.is_set()
        return watched and isinstance(run, FollowingRun) and run.replaced

    @property
    def words(self) -> str:
        run, total = self.run, self.run._about.steps
        done = run.steps_done
        shows_total = done < total or (run.done and total)
        extent = f"{done} of {counted(total, 'step')}" if shows_total else counted(done, "step")
        if isinstance(run, FollowingRun) and run.state == "finished":
            return f"Finished: {extent}. Watching for a new recording."
        # Scripts are judged in bursts between their runs, so the pace so far foretells nothing.
        if self._since and self._since[1] < done < total and run.state == "running" and not run._live.runs:
            per_step = (time.monotonic() - self._since[0]) / (done - self._since[1])
            extent += f", about {_duration(per_step * (total - done))} left"
        return f"{run.state.capitalize()}: {extent}" + f" ({run.activity})" * bool(run.activity)

    def _watch(self, run: Run) -> None:
        if run.state != self._state and not self._dropped.is_set():  # buttons answer at once; charts wait their turn
            self._state = run.state
            self._since = time.monotonic(), run.steps_done
            self._tick()
        self._changed.set()
        if run.done:
            self._ended.set()

    def _loop(self) -> None:
        while not self.run.done:
            came = self._changed.wait(_IDLE_SECONDS)
            self._changed.clear()
            began = time.thread_time()
            if came and not self.run.done:
                self._draw()
            self._tick()
            if came and (self.run.steps_done or self.run._live.runs):
                self._ended.wait(max(_FRAME_SECONDS, (time.thread_time() - began) / _DRAWING_SHARE))
        while not self._dropped.wait(_IDLE_SECONDS):  # a recording may be made again, or a file edited
            self._tick()
