"""Making a tape to keep."""

import dataclasses
import shutil
import uuid
from pathlib import Path

from paritylab._core import ParityError, counted
from paritylab._core.formats import is_half
from paritylab._instrument.taping.plan import Plan
from paritylab._launch.commands import Launcher
from paritylab._launch.job import Said, Stepped
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.processes import RunRecord
from paritylab._launch.settings import Settings
from paritylab._result import StepRows
from paritylab._result.upcast import after_failure, to_fp32
from paritylab._store.entries import DATA
from paritylab._store.tape import UPCAST, first_header, format_in_use, index_files, seal_index
from paritylab._store.tape_index import Index

_PARTS = (DATA, "batches", UPCAST, "tensors", "turns")
"""A tape's subfolders. The last two are those of versions 1 and 2."""


class Taping(JobRunner):
    """It writes beside the folder's present tape, and replaces that only once the new one is whole."""

    keeps_tape = may_upcast = True

    def __init__(self, launcher: Launcher, folder: Path, overwrite: bool, settings: Settings) -> None:
        super().__init__(settings)
        self._launcher, self._folder = launcher, folder
        self._replaces = index_files(folder)
        if self._replaces and not overwrite:
            raise ParityError(f"{folder} already holds a tape. Choose another folder, or pass overwrite (--overwrite).")
        if any(path.parent != folder for path in self._replaces):
            raise ParityError(f"{folder} holds the tapes of several nodes. Remove them, or choose another folder.")
        if not self._replaces and folder.exists() and (folder.is_file() or _holds_other_files(folder)):
            raise ParityError(f"{folder} is neither empty nor a tape. Choose a new folder.")

    def _tape(self, plan: Plan, why: str) -> RunRecord:
        run = self.start("job", self._launcher, plan, why)
        try:
            self.wait(run)
        finally:  # the steps that a failed or interrupted job has finished stay on the tape
            self.end_job()
            for index in run.indexes:
                seal_index(index)
        return run

    def _tape_upcast(self, plan: Plan) -> None:
        """Only a whole upcast run is kept. The tape serves without one."""
        self.emit(Said("announcement", "The job uses half precision, so it runs once more, upcast to fp32."))
        failure = "It was stopped."
        try:
            failure = self._tape(plan, "it writes the tape's upcast run").failure
        finally:
            if failure:
                shutil.rmtree(plan.folder, ignore_errors=True)
        if failure:
            self.emit(Said("announcement", f"The tape cannot show small faults, because {after_failure(failure, 0)}."))

    def work(self) -> None:
        draft = self._folder / f".{uuid.uuid4().hex}.part" if self._replaces else self._folder
        try:
            plan = self.settings.plan(self.settings.steps, self.settings.from_step, self.settings.dropout != "keep")
            run = self._tape(dataclasses.replace(plan, folder=str(draft)), "it writes the tape")
            if run.failure:
                raise ParityError(run.failure)
            if (steps := run.step + 1) < plan.steps - plan.skip:
                self.emit(Said("announcement", f"The job ended early, so the tape has only {counted(steps, 'step')}."))
            if self.settings.upcast and is_half(coarse := format_in_use(first_header(run.indexes[0]))):
                self._tape_upcast(dataclasses.replace(plan, folder=str(draft / UPCAST), upcast=to_fp32(coarse)))
            if self._replaces:
                for old in [*self._replaces, *(self._folder / part for part in _PARTS)]:
                    shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
                for new in draft.iterdir():
                    new.rename(self._folder / new.name)
        finally:
            self.end_job()
            if self._replaces:
                shutil.rmtree(draft, ignore_errors=True)
            elif any(run.is_refused for run in self.runs[:1]) or not any(
                Index(each).steps for each in index_files(draft)
            ):
                _remove_empty_tape(draft)
        self.emit(Stepped(StepRows().record(0, {}, True, []), last=True))


def _holds_other_files(folder: Path) -> bool:
    """Another node may have begun to write its part."""
    return any(path.name not in _PARTS and not path.name.startswith(".") for path in folder.iterdir())


def _remove_empty_tape(folder: Path) -> None:
    for path in index_files(folder):
        path.unlink()
    for part in _PARTS:
        shutil.rmtree(folder / part, ignore_errors=True)
