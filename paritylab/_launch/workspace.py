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
from paritylab._sandbox.supervisor import Sandbox

_SHARED_MEMORY = "/dev/shm"
"""Its private copy must be in memory too: DataLoader workers and NCCL pass their data through it."""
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
        for folder, root in self.sandbox.roots.items():
            if self._kept:
                if (own := Path(f"{root}{job_folder}")).is_dir() and not own.is_symlink():
                    _move_files(own, self._kept / "files")
                if folder != _SHARED_MEMORY:
                    _move_files(Path(root), self._kept / "elsewhere")
            remove_tree(Path(root))
            for link in Path(root).parent.glob(f"{Path(root).name}-link-*"):
                link.unlink()
        if self._log:
            self._log.close()


def _move_files(source: Path, target: Path) -> None:
    """Move the files and links, but no empty folders, sockets or pipes."""
    for parent, folders, files in os.walk(source):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink() or path.is_file():
                (destination := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                Path(parent).chmod(0o700)
                shutil.move(path, destination)


class Workspace(contextlib.ExitStack):
    def __init__(self, keep_files: str | None) -> None:
        """`keep_files` is the folder that gets each run's files and log."""
        super().__init__()
        self._keep = Path(keep_files) if keep_files else None
        self._since = time.time_ns()
        self.scratch = self.enter_context(scratch_folder())
        """Every run can write here: it holds the pipes on which runs report."""
        self.tapes = self.scratch
        """Where the runs' tapes go. It is another folder if they are to outlive the comparison."""
        self._roots = {"/": self.scratch}
        if os.access(_SHARED_MEMORY, os.W_OK):
            self._roots[_SHARED_MEMORY] = self.enter_context(scratch_folder(_SHARED_MEMORY))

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
        roots = {folder: root / f"{status.name}-files" for folder, root in self._roots.items()}
        for root in roots.values():
            root.mkdir()
        kept = self._new_kept_run(label)
        sandbox = Sandbox(
            roots={folder: str(root) for folder, root in roots.items()},
            shared=[str(self.scratch), str(self.tapes), str(tape)],
            caches=[],
            hidden=list(map(str, self._kept_runs())),  # a script that looks for checkpoints must not find these
            pipe=str(status / "pipe"),
            since=self._since,
        )
        return RunFiles(sandbox, kept)
