"""The handle of a comparison that is under way."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from paritylab._api.code_generation import with_steps
from paritylab._api.progress import progress_bar
from paritylab._api.result import Result
from paritylab._core import RunError, counted
from paritylab._core.interrupting import interruptible
from paritylab._launch.job import Event, Failed, Ready, Restarted, Said, Stepped
from paritylab._result import About, Log, Tolerance, smallest_atol, stored_rtols
from paritylab._result.live import Live, News, Trained

_KEPT_OUTPUT = 20_000
_latest: list[Callable[[], Any]] = []
_shown_warnings: dict[Any, Any] = {}


def remember(result: Callable[[], Any]) -> None:
    _latest[:] = [result]


@contextlib.contextmanager
def keeping_latest() -> Iterator[None]:
    """Reruns within this block do not replace the result that the magics default to."""
    before = list(_latest)
    try:
        yield
    finally:
        _latest[:] = before


def latest_result() -> Any:
    """The result or sweep that the magics default to, if there is one."""
    return _latest[0]() if _latest else None


class Source(Protocol):
    def events(self) -> Iterator[Event]: ...

    def command(self, command: str) -> None: ...

    def stop(self) -> None: ...


def explained(failed: Failed) -> str:
    if not failed.frames:
        return failed.message
    stack = traceback.StackSummary.from_list([traceback.FrameSummary(*frame) for frame in failed.frames])
    return f"{failed.message}\n\nTraceback (most recent call last):\n{''.join(stack.format())}{failed.exception}"


class Run:
    """Returned by `start`. `await run` and `run.wait()` give the result."""

    def __init__(
        self, source: Source, about: About, tolerance: str | Tolerance, investigator: Any = None, kept: bool = True
    ) -> None:
        """If the run is `kept`, the magics default to its result."""
        self._source, self._about, self._tolerance, self._investigator = source, about, tolerance, investigator
        self._log = Log(stored_rtols(tolerance), smallest_atol(tolerance))
        self._reference_steps: list[bytes] = []
        self._watchers: list[Callable[[Run], object]] = []
        self._lock = threading.Lock()
        self._printed = self._announced = ""
        """Kept for the lab, which has no cell to print into."""
        self._state, self._paused, self._error = "starting", False, ""
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()
        self._activity, self._live, self._first_about = "", Live(), about
        self._final: Result | None = None
        """One object, so that what `locate` has found in it reaches a later report."""
        if kept:
            remember(lambda: self.result)
        threading.Thread(target=self._follow, name="paritylab run", daemon=True).start()

    @property
    def state(self) -> str:
        """One of "starting", "running", "paused", "finished", "stopped" and "failed"."""
        return "paused" if self._paused and not self.done else self._state

    @property
    def done(self) -> bool:
        return self._state in ("finished", "stopped", "failed")

    @property
    def steps_done(self) -> int:
        return len(self._log.losses)

    @property
    def activity(self) -> str:
        """Whether the run is upcast; for scripts, which job is running, how far it is, and why it runs."""
        return "" if self.done else self._activity

    @property
    def _status(self) -> str:
        """It has no percentage, since further runs may be needed after the last step."""
        suspect = self._live.suspect if not self._log.findings else None
        judged = f"{self.steps_done} of {counted(self._about.steps, 'step')} judged"
        own = self.activity if self._live.runs else judged + f"; {self.activity}" * bool(self.activity)
        return f"{suspect.sentence} {own}" if suspect else own

    @property
    def error(self) -> str:
        """What went wrong, if the state is "failed"."""
        return self._error

    @property
    def result(self) -> Result:
        """The steps so far. It is "inconclusive" until the run has finished or diverged."""
        with self._lock:
            result = self._final or self._so_far()
            self._final = result if self.done else None
            return result

    def _as_left(self) -> Result:
        """The steps so far, in words that stay true in a notebook that is opened later."""
        with self._lock:
            return self._so_far("had not ended when this output was saved,")

    def _so_far(self, going: str = "is still going") -> Result:
        state, log, about = self._state, self._log.frozen(), self._about
        how = {"stopped": "was stopped", "failed": "failed"}.get(state, going)
        if state == "stopped" and log.losses:
            about = dataclasses.replace(about, code=with_steps(about.code, int(log.losses[-1]["step"]) + 1))
        done, asked = len(log.losses), self._about.steps
        extent = f"{done} of {counted(asked, 'step')}" if done < asked else counted(done, "step")
        extent += f", and {len(log.upcast.losses)} of them upcast to fp32" if log.upcast else ""
        unfinished = f"the run {how} after {extent}" if state != "finished" else ""
        return Result(log, about, self._tolerance, unfinished, self._investigator)

    def watch(self, callback: Callable[["Run"], object]) -> None:
        """Call `callback(run)` now, and from a background thread after each step and at the end."""
        self._watchers.append(callback)
        callback(self)

    def pause(self) -> None:
        """Wait before the next step."""
        self._command("pause")

    def step(self) -> None:
        """Take one more step, then pause."""
        self._command("step")

    def resume(self) -> None:
        self._command("resume")

    def _command(self, command: str) -> None:
        self._paused = command != "resume"
        self._source.command(command)
        self._notify()

    def stop(self) -> None:
        """End the run at once. The finished steps stay in `result`."""
        self._end("stopped")
        self._source.stop()
        self._notify()

    def wait(self, timeout: float | None = None, *, progress: bool = False) -> Result:
        """Block until the run has ended. An interrupt stops it, and carries the finished steps as `.result`."""
        try:
            with progress_bar(progress, bar_format="{elapsed} {desc}", miniters=0) as bar, interruptible(self.stop):

                def show(run: Run) -> None:
                    bar.set_description_str(run._status, refresh=False)
                    bar.update()

                if progress:
                    self.watch(show)
                self._ended.result(timeout)
        except KeyboardInterrupt as interrupt:
            self.stop()
            interrupt.result = self.result  # type: ignore[attr-defined]
            interrupt.add_note(
                f"paritylab stopped its workers. This exception's .result has the {self.steps_done} finished steps."
            )
            raise
        if self._error:
            raise RunError(self._error, self.result)
        return self.result

    def __await__(self) -> Generator[Any, None, Result]:
        try:
            yield from asyncio.wrap_future(self._ended).__await__()
        except (asyncio.CancelledError, KeyboardInterrupt):
            self.stop()
            raise
        return self.wait()

    def __repr__(self) -> str:
        return f"<Run {self.state}, {self.steps_done} of {counted(self._about.steps, 'step')}>"

    def _end(self, state: str, error: str = "") -> None:
        with self._lock:
            if not self.done:
                self._state, self._error = state, error

    def _notify(self) -> None:
        for watcher in list(self._watchers):
            try:
                watcher(self)
            except Exception:  # a broken view must not end the run
                self._watchers.remove(watcher)
                traceback.print_exc()

    def _hear(self, kind: str, text: str) -> None:
        if kind == "output":
            self._printed = (self._printed + text)[-_KEPT_OUTPUT:]
            sys.stdout.write(text)
        elif kind == "announcement":
            self._announced = text
            print(f"\rparitylab: {text}", file=sys.stderr)
        elif kind == "activity":
            self._activity = text
            self._notify()
        elif kind == "log":
            logging.getLogger("paritylab").info("%s", text)
        else:
            with contextlib.suppress(Warning):  # a filter that raises must not end the run
                warnings.warn_explicit(text, UserWarning, "paritylab worker", 0, registry=_shown_warnings)

    def _take(self, event: Event) -> None:
        if isinstance(event, Said):
            self._hear(event.kind, event.text)
        elif isinstance(event, Failed):
            self._end("failed", explained(event))
        elif isinstance(event, Ready):
            self._about = self._about.updated(event.about)
        elif isinstance(event, News):
            with self._lock:
                self._live = self._live.with_news(event)
                self._state = "running" if self._state == "starting" and isinstance(event, Trained) else self._state
            self._notify()
        elif isinstance(event, Restarted):
            with self._lock:
                self._log.upcast, self._live = None, self._live.judged(math.inf, upcast=True)
                if not event.upcast and not self.done:
                    self._log, self._about = Log(self._log.rtols, self._log.resolution), self._first_about
        elif isinstance(event, Stepped):
            with self._lock:
                if self.done:
                    return
                log = self._log
                if event.upcast:
                    log = self._log.upcast = log.upcast or Log(stored_rtols("auto"))
                log.add(event.record, logged=True)
                self._reference_steps += [event.reference_step] if event.reference_step else []
                self._state = "finished" if event.last else "running"
                self._live = self._live.judged(event.record.step, event.upcast)
            self._notify()

    def _follow(self) -> None:
        try:
            for event in self._source.events():
                self._take(event)
            self._end("failed", "The worker processes ended without a word. The terminal's output may say why.")
        except Exception as error:
            self._source.stop()
            self._end("failed", str(error))
        finally:
            self._notify()
            self._ended.set_result(None)
