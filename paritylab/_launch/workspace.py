"""Where the runs of one comparison write, in place of the user's folders, and what is kept of that."""

import contextlib
import itertools
import os
import re
import shutil
import time
from pathlib import Path

from paritylab._core import ParityError
from paritylab._core.files import remove_tree, scratch_folder
from paritylab._sandbox import reports
from paritylab._sandbox.spec import SHARED_MEMORY, Sandbox
from paritylab._store.entries import release_files

_ROOT = re.compile(r"\d+-files(-on-(?!.*-(journal|journal\.lock|link-[0-9a-f]{16})$).+)?")
"""A private root, and not what lies beside one."""
_KEPT_RUN = re.compile(r"(\d+)-(reference|candidate|job)(-[a-z-]+)?")


class RunFiles:
    """One run's private view of the files."""

    def __init__(self, sandbox: Sandbox, kept: Path | None) -> None:
        self.sandbox, self._kept = sandbox, kept
        self._log = (kept / "output.log").open("wb", buffering=0) if kept else None

    def log(self, output: bytes) -> None:
        if self._log:
            self._log.write(output)

    def close(self, job_folder: Path) -> None:
        """Call this once the job has ended. It throws away what the job wrote, unless that is to be kept."""
        sandbox = self.sandbox
        for root in sorted(Path(sandbox.root).parent.glob(f"{Path(sandbox.root).name}*")):
            if self._kept and _ROOT.fullmatch(root.name):
                if (own := Path(f"{root}{job_folder}")).is_dir() and not own.is_symlink():
                    _move_files(own, self._kept / "files")
                is_ours = str(root) in (sandbox.root, sandbox.host_root())
                _move_files(root, self._kept / ("elsewhere" + str(root).removeprefix(sandbox.root) * (not is_ours)))
            _remove(root)
        if sandbox.memory:
            if self._kept and (own := Path(f"{sandbox.memory}{job_folder}")).is_dir() and not own.is_symlink():
                _move_files(own, self._kept / "files")
            for path in Path(sandbox.memory).parent.iterdir():
                if path.name.startswith(Path(sandbox.memory).name):
                    _remove(path)
        if self._log:
            self._log.close()


def _remove(path: Path) -> None:
    remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _move_files(source: Path, target: Path) -> None:
    """Move the files and links, but no empty folders, sockets or pipes."""
    for parent, folders, files in os.walk(source):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink() or path.is_file():
                (destination := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                Path(parent).chmod(0o700)
                shutil.move(path, destination)


class Workspace(contextlib.ExitStack):
    def __init__(self, keep_files: str | None, workdir: str | None) -> None:
        """`keep_files` is the folder that gets each run's files and log."""
        super().__init__()
        self._keep = Path(keep_files) if keep_files else None
        self._since = time.time_ns()
        try:
            Path(workdir or "").mkdir(parents=True, exist_ok=True)
            self.scratch = self.enter_context(scratch_folder(workdir))
            """Every run can write here, from any node: it holds the folders in which runs report."""
        except OSError as error:
            place = workdir or "the temporary folder"
            raise ParityError(
                f"Cannot write in {place}: {error.strerror}. Choose another `workdir` (--workdir)."
            ) from error
        self.callback(release_files)  # a network file system cannot remove a folder while a file in it is mapped
        self.tapes = self.scratch
        """Where the runs' tapes go. It is another folder if they are to outlive the comparison."""
        has_memory = os.access(SHARED_MEMORY, os.W_OK)
        self._memory = self.enter_context(scratch_folder(SHARED_MEMORY)) if has_memory else None

    def _kept_runs(self) -> list[Path]:
        return [path for path in self._keep.iterdir() if _KEPT_RUN.fullmatch(path.name)] if self._keep else []

    def _new_kept_run(self, label: str) -> Path | None:
        """A new folder for a run's files. It is numbered on from the existing ones, so that none is replaced."""
        if self._keep is None:
            return None
        try:
            self._keep.mkdir(parents=True, exist_ok=True)
            last = max((int(path.name.partition("-")[0]) for path in self._kept_runs()), default=0)
            for number in itertools.count(last + 1):
                with contextlib.suppress(FileExistsError):
                    (folder := self._keep / f"{number:02d}-{label.replace(' as a ', '-')}").mkdir()
                    break
        except OSError as error:
            raise ParityError(f"Cannot keep files in {self._keep}: {error.strerror}. Choose another folder.") from error
        return folder

    def for_run(self, label: str, status: Path, tape: Path) -> RunFiles:
        """`status` is the run's own folder in `scratch`."""
        for name in reports.FOLDERS:
            (status / name).mkdir()
        (root := self.scratch / f"{status.name}-files").mkdir()
        kept = self._new_kept_run(label)
        sandbox = Sandbox(
            folder=str(status),
            root=str(root),
            memory=str(self._memory / root.name) if self._memory else "",
            shared=[str(self.scratch), str(self.tapes), str(tape)],
            caches=[],
            hidden=list(map(str, self._kept_runs())),  # a script that looks for checkpoints must not find these
            since=self._since,
            caller=os.getpid(),
        )
        return RunFiles(sandbox, kept)
