"""Waiting for recordings that are not there yet, still grow, or are about to be replaced."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from paritylab._core import FormatError, counted
from paritylab._store import frames
from paritylab._store.recording import Folders, NotThereYet, Recording

_MARKER = ".to-be-replaced"
_POLL_SECONDS = 0.3
_QUIET_SECONDS = 5
"""A shorter pause in a recording's growth is not reported."""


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


class Waiter:
    def __init__(self) -> None:
        self.waiting = ""
        """What is being waited for, as a sentence."""
        self._stopped = threading.Event()
        self._held: dict[str, Held] = {}

    def stop(self) -> None:
        self._stopped.set()

    @property
    def replaced(self) -> str | None:
        """The name of a recording that has been made again since it was opened, or is about to be."""
        return next((name for name, held in list(self._held.items()) if held.replaced), None)

    def check_unreplaced(self) -> None:
        if name := self.replaced:
            raise FormatError(f"{name} was recorded again while it was being read. Compare again.") from None

    def open(self, folders: Folders) -> Recording:
        while True:
            try:
                recording = Recording(folders)
                if any(map(outdated, recording.paths)):
                    raise NotThereYet(f"{recording.name} is being recorded again, and the new run has no step yet.")
                self._held[recording.name], self.waiting = Held(recording.paths), ""
                return recording
            except (NotThereYet, FileNotFoundError) as error:
                self.waiting = str(error)
                if self._stopped.wait(_POLL_SECONDS):
                    raise

    def await_growth(self, recording: Recording) -> bool:
        """Returns after a moment, with whether to go on."""
        self.check_unreplaced()
        quiet = time.time() - max(path.stat().st_mtime for path in recording.paths)
        if quiet > _QUIET_SECONDS:
            self.waiting = (
                f"{recording.name} has {counted(recording.steps, 'step')}, and has not grown for {quiet:.0f} s. "
                "If its job was killed, stop and judge those steps."
            )
        stopped = self._stopped.wait(_POLL_SECONDS)
        self.check_unreplaced()
        return not stopped
