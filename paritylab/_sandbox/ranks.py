"""Ending a command whose training is over, before a later step such as `&& aws s3 cp` can publish anything."""

import os
from collections.abc import Collection

from . import processes, reports

RUN, CONNECT, TRAIN = "run a program", "use the network", "import torch again"


class TrainingOver(BaseException):
    def __init__(self, code: int, action: str) -> None:
        self.code, self.action = code, action
        """The exit code to end with, and what the command was about to do."""


class Ranks:
    """The command is not ended at once, since it may have yet to print a traceback, or its last lines through `tee`."""

    def __init__(self, folder: str, threads: Collection[int]) -> None:
        """`threads` are the job's, and are kept up to date by the caller."""
        self._folder, self._threads = folder, threads
        self._launchers: set[int] = set()
        """The processes that stand for ranks on other nodes."""
        self._codes: list[int] = []
        self._gone: set[int] = set()
        self._is_over = False

    def _has(self, process: int, mark: str) -> bool:
        return process not in self._gone and os.path.exists(reports.mark_of(self._folder, mark, process))

    def began(self, process: int, program: str) -> None:
        if program in processes.NODE_LAUNCHERS and program != "salloc":  # that one runs a whole script here
            self._launchers.add(process)

    def exited(self, process: int, code: int) -> None:
        """Call it before the process is reaped, since its parent goes on from then."""
        if process in self._launchers:
            self._launchers.remove(process)
            trained = not self._launchers and bool(reports.hosts_marked(self._folder, reports.TRAINS))
        elif self._has(process, reports.JOINED):
            trained = self._has(process, reports.TRAINS)
        else:
            return
        self._gone.add(process)
        self._codes += [code] * trained
        others = [each for each in processes.among(self._threads) if each != process]
        self._is_over = bool(self._codes) and not any(self._has(each, reports.JOINED) for each in others)
        if self._is_over and processes.talk_to_others(others):
            self.about_to(CONNECT)  # sending on a connection that is already open is not traced

    def about_to(self, action: str, thread: int = 0) -> None:
        """After a failure, programs may still run: a script often shows its log with `|| tail train.log`."""
        if action == CONNECT and self._is_over and processes.is_launcher(thread):
            return  # it says goodbye to other nodes, whose ranks may still be writing
        if self._is_over and not (self.failure and action == RUN):
            raise TrainingOver(self.failure, action)

    @property
    def failure(self) -> int:
        """The exit code of the first rank that failed, which a shell script may hide; or 0."""
        return next(filter(None, self._codes), 0)
