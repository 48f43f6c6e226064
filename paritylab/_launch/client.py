"""The caller's end of a run."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

from paritylab._core import ParityError, counted
from paritylab._core.memory import HUGE_PAGES
from paritylab._launch.job import Event, Job
from paritylab._launch.server import libraries

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from paritylab._launch.server import serve; serve(int(sys.argv[1]))"
)


class _Server:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0

    def ensure_started(self) -> None:
        """Returns at once; the server imports torch meanwhile."""
        if not hasattr(os, "fork"):
            raise ParityError("paritylab forks its workers, which Windows cannot do. Run it under WSL.")
        with self._lock:
            if self._process is not None and self._owner == os.getpid() and self._process.poll() is None:
                return
            self._requests, child_end = socket.socketpair()
            with child_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _BOOT, str(child_end.fileno()), json.dumps(list(map(str, sys.path)))],
                    env=HUGE_PAGES | dict(os.environ),
                    pass_fds=[child_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # interrupting the kernel must not reach it
                )
            self._owner = os.getpid()

    def connect(self) -> socket.socket:
        self.ensure_started()
        parent_end, child_end = socket.socketpair()
        with self._lock, child_end:
            socket.send_fds(self._requests, [b"r"], [child_end.fileno()])
        return parent_end


server = _Server()


class Workers:
    """One job on processes of its own."""

    def __init__(self, job: Job) -> None:
        why = "to look into one step" if job.inquiry else f"to compare {counted(job.settings.steps, 'step')}"
        logging.getLogger("paritylab").info("Starting %s, %s.", counted(job.placement.ranks, "worker"), why)
        self._job: Job | None = job
        self._socket = server.connect()
        self._channel = Connection(os.dup(self._socket.fileno()))
        with contextlib.suppress(OSError):  # a server that has died ends `events`
            self._channel.send((libraries(job.recipes.values()), job.environment))
        self._lock = threading.Lock()
        self._waiting: list[str] | None = []

    def events(self) -> Iterator[Event]:
        """Blocks between events, and ends once the ranks and their files are gone."""
        with self._socket, self._channel, contextlib.suppress(EOFError, OSError):
            self._channel.send(self._job)
            with self._lock:
                self._job, waiting, self._waiting = None, self._waiting, None
            for command in waiting or ():
                self.command(command)
            while True:
                yield self._channel.recv()

    def command(self, command: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._waiting is None:
                self._channel.send(command)
            else:
                self._waiting.append(command)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
