"""Ending a command whose training is over, before a later step such as `&& aws s3 cp` can publish anything."""

import os
from collections.abc import Collection

from . import processes

RUN, CONNECT, TRAIN = "run a program", "use the network", "import torch again"


class TrainingOver(BaseException):
    def __init__(self, code: int, action: str) -> None:
        self.code, self.action = code, action
        """The exit code to end with, and what the command was about to do."""


def marker(folder: str, process: int) -> str:
    """A process that trains makes this file, and writes the number of ranks on this machine into it."""
    return f"{folder}/trains-{process}"


class Ranks:
    """The command is not ended at once, since it may have yet to print a traceback, or its last lines through `tee`."""

    def __init__(self, folder: str, threads: Collection[int]) -> None:
        """`threads` are the job's, and are kept up to date by the caller."""
        self._folder, self._threads, self._expected = folder, threads, 1
        self._codes: list[int] = []

    def exited(self, process: int, code: int) -> None:
        """Call it before the process is reaped, since its parent goes on from then."""
        try:
            with open(marker(self._folder, process)) as file:
                self._expected = int(file.read() or 1)
        except FileNotFoundError:
            return
        os.unlink(marker(self._folder, process))
        self._codes.append(code)
        if len(self._codes) == self._expected and processes.talk_to_others(processes.among(self._threads)):
            self.about_to(CONNECT)  # sending on a connection that is already open is not traced

    def about_to(self, action: str) -> None:
        """After a failure, programs may still run: a script often shows its log with `|| tail train.log`."""
        if len(self._codes) >= self._expected and not (self.failure and action == RUN):
            raise TrainingOver(self.failure, action)

    @property
    def failure(self) -> int:
        """The exit code of the first rank that failed, which a shell script may hide; or 0."""
        return next(filter(None, self._codes), 0)
