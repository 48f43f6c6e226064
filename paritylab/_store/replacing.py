"""Telling a recording from the one that is to take its place."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from paritylab._store import frames

_MARKER = ".to-be-replaced"


@contextlib.contextmanager
def announced(folder: Path) -> Iterator[None]:
    """The old files stay until the new run has its first step, which can take minutes."""
    marker = folder / _MARKER
    if any(folder.glob(f"*{frames.SUFFIX}")):
        marker.touch()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()


def outdated(file: Path) -> bool:
    try:
        return file.stat().st_mtime_ns < file.with_name(_MARKER).stat().st_mtime_ns
    except OSError:
        return False


class Held:
    """Files kept open, so that the system cannot give a new file the identity of one of them."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._descriptors = {file: os.open(file, os.O_RDONLY) for file in files}
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)

    @property
    def replaced(self) -> bool:
        try:
            return any(
                outdated(file) or not os.path.samestat(os.fstat(descriptor), file.stat())
                for file, descriptor in self._descriptors.items()
            )
        except FileNotFoundError:
            return True
