"""Sharing a view between supervisors. Each appends its changes to one file, and repeats those of the others."""

import contextlib
import errno
import json
import os
import signal
import time
from collections.abc import Callable
from typing import Any

Change = list[Any]
_RETRY_SECONDS = 0.002


class Journal:
    """Until it is shared, it only remembers. So a job on one machine pays nothing for it."""

    def __init__(self, path: str, repeat: Callable[[Change], None]) -> None:
        self._path, self._repeat = path, repeat
        self._unwritten: list[Change] = []
        self._read = 0
        self.is_shared = self._is_locked = False

    def share(self) -> None:
        self.is_shared = True
        self.lock()
        self.unlock()

    def catch_up(self) -> None:
        """The file is opened anew, since only then does a network file system show what other hosts have added."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._read)
            for line in file.read().splitlines(keepends=True):
                if line.endswith(b"\n"):
                    self._read += len(line)
                    self._repeat(json.loads(line))

    def lock(self) -> None:
        """By a folder, since creating one is atomic everywhere, and Lustre may have no `flock`."""
        if not self.is_shared or self._is_locked:
            return
        while not self._is_locked:
            try:
                os.mkdir(f"{self._path}.lock")
                self._is_locked = True
            except FileExistsError:
                if signal.SIGTERM in signal.sigpending():  # whoever holds it may have been killed
                    raise InterruptedError(errno.EINTR, os.strerror(errno.EINTR)) from None
                time.sleep(_RETRY_SECONDS)
        self.catch_up()

    def add(self, change: Change) -> None:
        self._unwritten.append(change)

    def unlock(self) -> None:
        """Publishes the changes that were added."""
        if self.is_shared and self._unwritten:
            self.lock()
            with open(self._path, "ab") as file:
                self._read += file.write("".join(json.dumps(change) + "\n" for change in self._unwritten).encode())
            self._unwritten = []
        if self._is_locked:
            self._is_locked = False
            os.rmdir(f"{self._path}.lock")
