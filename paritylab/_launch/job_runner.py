"""The jobs of one comparison. They run one at a time, so any model that trains can be judged."""

import atexit
import dataclasses
import logging
import queue
import shutil
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator

from paritylab._core import ParityError
from paritylab._instrument.taping.plan import Plan
from paritylab._launch.commands import Launcher
from paritylab._launch.job import Event, Failed, Gate, Said
from paritylab._launch.processes import JobRun, RunRecord
from paritylab._launch.settings import Settings
from paritylab._launch.workspace import Workspace
from paritylab._store.tape import Tape

logger = logging.getLogger("paritylab")

_POLL_SECONDS = 0.05


class Stopped(Exception):
    """The user has stopped the run."""


class JobRunner:
    """A source of events for a Run. A subclass's `work` runs in a thread, and starts jobs as it needs them."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._kept_files = settings, settings.kept_files
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._commands: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._stopped, self._gate = threading.Event(), Gate()
        self._thread = threading.Thread(target=self._run, name="paritylab jobs", daemon=True)
        self._running: JobRun | None = None
        self._activity = ""
        self.runs: list[RunRecord] = []
        self.counts: Counter[str] = Counter()
        self.emit = self._events.put

    def work(self) -> None:
        raise NotImplementedError

    def events(self) -> Iterator[Event]:
        self._thread.start()
        yield from iter(self._events.get, None)

    def command(self, command: str) -> None:
        self._commands.put(command)

    def stop(self) -> None:
        """Returns once the processes and the temporary tapes are gone."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        atexit.register(self.stop)
        try:
            with Workspace(self._kept_files) as self._workspace:
                try:
                    self.work()
                finally:
                    self.end_job()
        except Stopped:
            pass
        except Exception as error:
            frames = [] if isinstance(error, ParityError) else traceback.extract_tb(error.__traceback__)
            told = str(error) if isinstance(error, ParityError) else "The comparison failed."
            self.emit(Failed(told, [(f.filename, f.lineno or 0, f.name) for f in frames], repr(error)))
        finally:
            atexit.unregister(self.stop)
            self.emit(None)

    def end_job(self) -> None:
        if self._running:
            self._running.end()

    def remove_tapes(self) -> None:
        self.end_job()
        self._running = None
        for folder in self._workspace.scratch.glob("*-tape"):
            shutil.rmtree(folder)

    def gate(self) -> None:
        """Holds the judging back while the run is paused. A job that is under way goes on."""
        self._gate.wait(lambda: not self._commands.empty(), self._next_command)
        self._pass_time(0)

    def _next_command(self) -> str:
        while self._commands.empty():
            self._pass_time()
        return self._commands.get()

    def _pass_time(self, seconds: float = _POLL_SECONDS) -> None:
        if (run := self._running) and not run.ended:
            run.advance(seconds)
            upcast = f" upcast to {run.plan.upcast.to}" if run.plan.upcast else ""
            activity = f"{run.label}{upcast}, " + (f"step {run.plan.skip + run.step}" if run.step >= 0 else "starting")
            if activity != self._activity:
                self._activity = activity
                self.emit(Said("activity", activity))
        if self._stopped.wait(0 if run and not run.ended else seconds):
            raise Stopped

    def wait(self, run: RunRecord, enough: Callable[[Tape], bool] = lambda tape: False) -> Tape | None:
        """Returns the run's tape once that has `enough`, or once the job has ended."""
        while not run.ended and not (run.step >= 0 and (tape := run.tape) and enough(tape)):
            self._pass_time()
        return run.tape

    def start(self, side: str, launcher: Launcher, plan: Plan, why: str) -> RunRecord:
        label = side + " as a twin" * bool(plan.twin or (plan.probe and plan.probe.perturbation))
        logger.info("Starting run %d, of the %s: %s.", len(self.runs) + 1, side, why)
        self.counts[side] += 1
        self.runs.append(self._launch(label, launcher, plan))
        return self.runs[-1]

    def _launch(self, label: str, launcher: Launcher, plan: Plan) -> RunRecord:
        if self._running:
            self.wait(self._running)
        status = self._workspace.scratch / str(len(self.runs))
        folder = plan.folder or f"{self._workspace.tapes / status.name}-tape"
        plan = dataclasses.replace(plan, folder=folder, status=str(status), declared=launcher.declared)
        self._running = JobRun(label, launcher, plan, self.settings.timeout, self._workspace)
        return self._running
