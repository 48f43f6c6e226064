"""The jobs of one comparison. They run one at a time, so any model that trains can be judged."""

import atexit
import dataclasses
import errno
import logging
import queue
import shutil
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from paritylab._core import ParityError
from paritylab._core.words import in_units
from paritylab._instrument.taping.plan import Plan
from paritylab._launch import space
from paritylab._launch.commands import Launcher
from paritylab._launch.job import Event, Failed, Gate, Said
from paritylab._launch.processes import JobRun, RunRecord
from paritylab._launch.progress import JobProgress
from paritylab._launch.settings import Settings
from paritylab._launch.workspace import Workspace
from paritylab._store.entries import release_files
from paritylab._store.tape import Tape

logger = logging.getLogger("paritylab")

_POLL_SECONDS = 0.03
_WORTH_TELLING = 1e9
"""Bytes of tape from which their size is announced."""
_DISK_FULL = "The disk is full. Ask for fewer steps, or choose a folder on a larger disk with `workdir` (--workdir)."


class Stopped(Exception):
    """The user has stopped the run."""


class JobRunner:
    """A source of events for a Run. A subclass's `work` runs in a thread, and starts jobs as it needs them."""

    limits_runs = may_upcast = False
    keeps_tape = False
    """Its one job writes into a folder of the user's, and no other follows it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.from_anywhere()
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._commands: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._stopped, self._gate = threading.Event(), Gate()
        self._thread = threading.Thread(target=self._run, name="paritylab jobs", daemon=True)
        self._running: JobRun | None = None
        self._progress: JobProgress | None = None
        self._unmeasured = self._needed_again = self._foresaw_upcast = False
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
            with Workspace(self.settings.keep_files, self.settings.workdir) as self._workspace:
                try:
                    self.work()
                finally:
                    self.end_job()
        except Stopped:
            pass
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error = ParityError(_DISK_FULL)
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
        for run in self.runs:
            self.remove_tape(run)

    def remove_tape(self, run: RunRecord) -> None:
        """Unless it is to be kept."""
        release_files()
        self._running = None if run is self._running else self._running
        if (
            isinstance(run, JobRun)
            and (folder := Path(run.plan.folder)).parent == self._workspace.scratch
            and folder.exists()
        ):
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
            for event in self._progress.news() if self._progress else ():
                self.emit(event)
            if self._unmeasured and not run.failure:
                self._check_room(run)
        if self._stopped.wait(0 if run and not run.ended else seconds):
            raise Stopped

    def _check_room(self, run: JobRun) -> None:
        may_upcast = self.may_upcast and self.settings.upcast and not run.plan.upcast
        if (found := space.estimated(run, not self.keeps_tape, may_upcast)) is None:
            return
        self._unmeasured, needed = False, found.needed(run.plan.steps - run.plan.skip)
        advice = "choose a folder on a larger disk" + ", with `workdir` (--workdir)" * (not self.keeps_tape)
        was_foreseen = self._foresaw_upcast and run.plan.upcast and run.plan.upcast.to == "fp32"
        self._foresaw_upcast = found.with_upcast or (self._foresaw_upcast and not was_foreseen)
        if not run.ended and (refusal := space.refusal(run, found, advice)):
            run.is_refused = True
            run.end(refusal)
        elif not (run.plan.leader or was_foreseen):
            more = " more" * (len(self.runs) > 1)
            told = f"The tapes will take about {in_units(needed)}{more} in {Path(run.plan.folder).parent}"
            told += ", with the upcast run." if found.with_upcast else "."
            logger.info("%s", told)
            if needed >= _WORTH_TELLING:
                self.emit(Said("announcement", told))

    def wait(self, run: RunRecord, enough: Callable[[Tape], bool] = lambda tape: False) -> Tape | None:
        """Returns the run's tape once that has `enough`, or once the job has ended."""
        while not run.ended and not (run.step >= 0 and (tape := run.tape) and enough(tape)):
            self._pass_time()
        return run.tape

    def steps_of_rerun(self, needed: int, available: int, again: bool) -> int:
        """A rerun stops at the step that it is needed for. Once one has been needed `again`, all take every step."""
        self._needed_again |= again
        return max(needed, available) if self._needed_again else needed

    def start(self, side: str, launcher: Launcher, plan: Plan, why: str) -> RunRecord:
        label = side + " as a twin" * bool(plan.twin or (plan.probe and plan.probe.perturbation))
        logger.info("Starting run %d, of the %s: %s.", len(self.runs) + 1, side, why)
        self.counts[side] += 1
        self.runs.append(self._launch(label, launcher, plan))
        if isinstance(run := self.runs[-1], JobRun):
            most = self.settings.max_runs * self.limits_runs
            self._progress, self._unmeasured = JobProgress(run, side, why, self.runs[:-1], most), True
            self._pass_time(0)
        return self.runs[-1]

    def _launch(self, label: str, launcher: Launcher, plan: Plan) -> RunRecord:
        if self._running:
            self.wait(self._running)
        status = self._workspace.scratch / str(len(self.runs))
        folder = plan.folder or f"{self._workspace.tapes / status.name}-tape"
        plan = dataclasses.replace(plan, folder=folder, status=str(status), declared=launcher.declared)
        plan = dataclasses.replace(plan, is_candidate=label.startswith("candidate"))
        self._running = JobRun(label, launcher, plan, self.settings.timeout, self._workspace)
        return self._running
