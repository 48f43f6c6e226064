"""Files that are written whole or not at all, and temporary folders that do not outlive a killed owner."""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from paritylab._core.errors import ParityError

_PREFIX = "paritylab-"
# With the host's name, since a lock on a network file system may not be seen from another machine.
_LOCK = f"in-use-on-{socket.gethostname()}"


def write_whole(path: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """Let `write` fill a file beside `path`, then move it there, so that a failure leaves an older file as it was."""
    target = Path(path).expanduser()
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ParityError(
            f"Cannot write {target}: {error.strerror}. Choose another path, or free some space."
        ) from error


def remove_tree(folder: Path) -> None:
    """Remove a folder and all within it, including folders that a job has made read-only."""
    for parent, folders, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in folders):
            if not inner.is_symlink():
                inner.chmod(stat.S_IRWXU)
    shutil.rmtree(folder)


def _remove_abandoned(parent: Path) -> None:
    for lock in parent.glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # this fails while its owner lives
            if lock.parent.lstat().st_uid == os.getuid() and not lock.parent.is_symlink():
                _remove_locked(lock.parent)


def _remove_locked(folder: Path) -> None:
    """The lock goes last, so that the next sweep finds what an interrupted removal has left."""
    for inner in folder.iterdir():
        if inner.is_dir() and not inner.is_symlink():
            remove_tree(inner)
    shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """A new folder in `parent`, by default the temporary folder. Those that dead processes left there are removed."""
    place = Path(parent or tempfile.gettempdir()).resolve()
    _remove_abandoned(place)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
    with (folder / "lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Lustre may have no locks, and the folder is then never swept
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "lock").rename(folder / _LOCK)
        try:
            yield folder
        finally:
            _remove_locked(folder)


def change_times(files: Iterable[str]) -> dict[str, int]:
    """When each file was last changed, in nanoseconds. One that is not there is left out."""
    times = {}
    for file in files:
        with contextlib.suppress(OSError):
            times[file] = Path(file).stat().st_mtime_ns
    return times
