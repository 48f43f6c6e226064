"""Making a tape to keep."""

import dataclasses
import shutil
import uuid
from pathlib import Path

from paritylab._core import ParityError, counted
from paritylab._launch.commands import Launcher
from paritylab._launch.job import Said, Stepped
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.settings import Settings
from paritylab._result import StepRows
from paritylab._store.tape import index_files, seal_index

_PARTS = ("tensors", "turns", "batches")


class Taping(JobRunner):
    """It writes beside the folder's present tape, and replaces that only once the new one is whole."""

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

    def work(self) -> None:
        draft = self._folder / f".{uuid.uuid4().hex}.part" if self._replaces else self._folder
        try:
            plan = self.settings.plan(self.settings.steps, self.settings.from_step, self.settings.dropout != "keep")
            run = self.start("job", self._launcher, dataclasses.replace(plan, folder=str(draft)), "it writes the tape")
            try:
                self.wait(run)
            finally:  # the steps that a failed or interrupted job has finished stay on the tape
                self.end_job()
                for index in run.indexes:
                    seal_index(index)
            if run.failure:
                raise ParityError(run.failure)
            if (steps := run.step + 1) < plan.steps - plan.skip:
                self.emit(Said("announcement", f"The job ended early, so the tape has only {counted(steps, 'step')}."))
            if self._replaces:
                for old in [*self._replaces, *(self._folder / part for part in _PARTS)]:
                    shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
                for new in draft.iterdir():
                    new.rename(self._folder / new.name)
        finally:
            self.end_job()
            if self._replaces:
                shutil.rmtree(draft, ignore_errors=True)
            elif not any(b'"step":' in path.read_bytes() for path in index_files(draft)):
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
