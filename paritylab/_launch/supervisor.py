"""The process that owns one run's ranks. Whatever happens, it ends them and removes their files."""

import codecs
import contextlib
import ctypes
import mmap
import os
import signal
import struct
import sys
import tempfile
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path

from paritylab._launch.job import Answered, Failed, Job, Said, Stepped
from paritylab._launch.worker import run_rank

_POSITION = struct.Struct("Qq32s32s")
_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1


class _Board:
    """Shared memory in which each rank notes where it is. A hung rank cannot be asked."""

    def __init__(self, ranks: int) -> None:
        self._memory = mmap.mmap(-1, ranks * _POSITION.size)
        self._notes = 0

    def note(self, rank: int, side: str, step: int, phase: str) -> None:
        self._notes += 1
        _POSITION.pack_into(self._memory, rank * _POSITION.size, self._notes, step, side.encode(), phase.encode())

    def read(self) -> bytes:
        return self._memory[:]

    def position(self, rank: int) -> tuple[str, int, str]:
        _, step, side, phase = _POSITION.unpack_from(self._memory, rank * _POSITION.size)
        return side.rstrip(b"\0").decode() or "comparison", step, phase.rstrip(b"\0").decode() or "start"

    def describe(self, rank: int) -> str:
        side, step, phase = self.position(rank)
        return f"rank {rank} in the {side}'s {phase} phase at step {step}"


class _Supervisor:
    def __init__(self, job: Job, caller: Connection, scratch: Path) -> None:
        self.job, self.caller, self.scratch = job, caller, scratch
        self.board = _Board(job.placement.ranks)
        self.pids: list[int] = []
        self.channels: list[Connection] = []
        self.output, self._output_end = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def start_ranks(self) -> None:
        for rank in range(self.job.placement.ranks):
            parent_end, child_end = Pipe()
            if pid := os.fork():
                child_end.close()
                self.pids.append(pid)
                self.channels.append(parent_end)
                continue
            try:
                for inherited in (self.caller, parent_end, *self.channels):
                    inherited.close()
                self._become_rank(rank, child_end)
            finally:
                os._exit(1)

    def _become_rank(self, rank: int, channel: Connection) -> None:
        os.setsid()  # DataLoader workers join this group, and end with it
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in (1, 2):
            os.dup2(self._output_end, descriptor)
        sys.stdout = sys.stderr = os.fdopen(self._output_end, "w", buffering=1, encoding="utf-8", errors="replace")
        run_rank(self.job, rank, self.scratch, channel, lambda *position: self.board.note(rank, *position))
        self.board.note(rank, "", 0, "waiting")
        while True:  # leaving would break the other ranks' connections, and bury the first error under theirs
            signal.pause()

    def _dead_rank(self) -> Failed | None:
        for rank, pid in enumerate(self.pids):
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                how = f"exited with status {ended.si_status}"
                if ended.si_code != os.CLD_EXITED:
                    how = f"was killed by {signal.Signals(ended.si_status).name}"
                if ended.si_code != os.CLD_EXITED and ended.si_status == signal.SIGKILL:
                    how += ", most often because the machine ran out of memory. Use a smaller model or fewer ranks"
                return Failed(f"The process of {self.board.describe(rank)} {how}.")
        return None

    def _hang(self) -> Failed:
        ranks = range(len(self.pids))
        busy = [rank for rank in ranks if self.board.position(rank)[2] != "waiting"] or ranks
        stuck = "; ".join(map(self.board.describe, busy))
        return Failed(
            f"Nothing has moved for {self.job.settings.timeout:g} s. Stuck: {stuck}. "
            "Look for a collective that only some ranks call. If a step is just slow, pass a larger `timeout`."
        )

    def _relay_output(self) -> None:
        while wait([self.output], 0):
            self.caller.send(Said("output", self._decoder.decode(os.read(self.output, 1 << 16))))

    def _relay_event(self, channel: Connection) -> bool:
        """Whether the run goes on."""
        try:
            event = channel.recv()
        except (EOFError, OSError):
            event = Failed(f"The process of {self.board.describe(self.channels.index(channel))} closed its connection.")
        if isinstance(event, Failed):
            time.sleep(_POLL_SECONDS)  # the error may only be a rank noticing that another has died
            event = self._dead_rank() or event
        self._relay_output()
        self.caller.send(event)
        return not (isinstance(event, Failed | Answered) or (isinstance(event, Stepped) and event.last))

    def watch(self) -> None:
        seen, moved_at = b"", time.monotonic()
        while True:
            ready = wait([self.caller, self.output, *self.channels], _POLL_SECONDS)
            if self.caller in ready:
                self.channels[0].send(self.caller.recv())  # the end of file is the order to stop
            self._relay_output()
            if not all(self._relay_event(channel) for channel in self.channels if channel in ready):
                return
            os.kill(self.job.caller, 0)  # its forked children may keep the connection open after it
            if (now := self.board.read()) != seen or self.board.position(0)[2] == "paused":
                seen, moved_at = now, time.monotonic()
            hung = time.monotonic() - moved_at > self.job.settings.timeout
            if failed := (None if ready else self._dead_rank()) or (self._hang() if hung else None):
                self.caller.send(failed)
                return

    def end_ranks(self) -> None:
        for pid in self.pids:
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):
                    kill(pid, signal.SIGKILL)
        for pid in self.pids:
            os.waitpid(pid, 0)


def supervise(caller: Connection) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(EOFError, ConnectionError, ProcessLookupError):
        job: Job = caller.recv()
        os.environ.clear()
        os.environ.update(job.environment)
        os.chdir(job.directory)
        sys.path[:] = job.import_path
        sys.path_importer_cache.clear()
        tempfile.tempdir = None
        with tempfile.TemporaryDirectory(prefix="paritylab-") as scratch:
            supervisor = _Supervisor(job, caller, Path(scratch))
            try:
                supervisor.start_ranks()
                supervisor.watch()
            finally:
                supervisor.end_ranks()
