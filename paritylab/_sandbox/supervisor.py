"""The process that starts a job in a private view, serves its system calls, and ends all of it.

No process of the job outlives the supervisor: the kernel kills them even if the supervisor itself gets SIGKILL.

The supervisor has no signal handlers. It blocks its signals, and takes them between two events of the job. A Python
handler would miss a signal that arrives just before a blocking call, and could interrupt the bookkeeping of threads.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import traceback
from typing import Any, NamedTuple

from . import syscalls
from .calls import Calls
from .ranks import Ranks, TrainingOver
from .readers import Readers
from .tracee import CONTINUE, LISTEN, SEIZE, Tracee, ptrace
from .view import CannotKeepPrivate, View

_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
"""PTRACE_O_TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL."""
_EXEC, _SECCOMP, _GROUP_STOP, _CALL_ENDED = 4, 7, 128, signal.SIGTRAP | 0x80
_ALL_THREADS, _PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 0x40000000, 1, 36
_SIGNALS = (signal.SIGTERM, signal.SIGIO)
"""The order to end the job, and inotify's news for `Readers`."""
_NO_TRACING = (
    "paritylab keeps a job's writes private by tracing it, and this machine does not allow that ({}). It needs Linux "
    "4.17 or newer on x86_64 or aarch64, with kernel.yama.ptrace_scope at 0 or 1, and must not itself run under "
    "strace or a debugger."
)


class Sandbox(NamedTuple):
    """What a supervisor is told. The first four are the arguments of `View`."""

    roots: dict[str, str]
    shared: list[str]
    caches: list[str]
    hidden: list[str]
    pipe: str
    """A FIFO for its messages, which are lines of JSON. Ranks put their `marker` files beside it."""
    since: int
    """A time in nanoseconds. It reports each file that the job reads, if another program has changed it since then."""
    startup: str = ""
    """A `.pth` file that shows in every site-packages folder, so that each Python runs it as it starts."""

    def report(self, **message: Any) -> None:
        with open(os.open(self.pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            os.set_blocking(pipe.fileno(), True)
            pipe.write(json.dumps(message).encode() + b"\n")


class _Ended(BaseException):
    """The supervisor was told to end the job."""


class _Supervisor:
    def __init__(self, sandbox: Sandbox) -> None:
        self._threads: dict[int, Tracee] = {}
        self._ranks = Ranks(os.path.dirname(sandbox.pipe), self._threads)
        view = View(*sandbox[:4], sandbox.startup)
        self._readers = Readers(view, self._threads, self._ranks, sandbox.report, sandbox.since)
        self._calls = Calls(view, self._readers, self._ranks)

    def serve(self, job: int) -> int:
        """Until the job's first process ends. Returns its exit code, or minus the signal that killed it."""
        self._threads[job] = Tracee(job)
        while True:
            news = self._next_event()
            if news.si_code in (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED) and news.si_pid != job:
                self._ranks.exited(news.si_pid, news.si_status * (1 if news.si_code == os.CLD_EXITED else -1))
            thread, status = os.waitpid(news.si_pid, _ALL_THREADS)
            if os.WIFSTOPPED(status):
                with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
                    self._resume(thread, os.WSTOPSIG(status), status >> 16)
                continue
            self._threads.pop(thread, None)
            if thread == job:
                return os.waitstatus_to_exitcode(status) or self._ranks.failure

    def _next_event(self) -> os.waitid_result:
        """Waits until a thread has stopped or exited. Signals that came before that are acted on first."""
        while True:
            news = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG | _ALL_THREADS)
            sent = signal.sigtimedwait(_SIGNALS, 0) if news else signal.sigwaitinfo((*_SIGNALS, signal.SIGCHLD))
            if sent and sent.si_signo == signal.SIGTERM:
                raise _Ended
            if sent and sent.si_signo == signal.SIGIO:
                self._readers.check_stale_reads()
            if news:
                return news

    def _resume(self, thread: int, sent: int, event: int) -> None:
        if event == _EXEC or thread not in self._threads:
            self._threads[thread] = Tracee(thread)
        if event == _SECCOMP:
            self._calls.handle(self._threads[thread])
        elif sent == _CALL_ENDED:
            self._threads[thread].call_ended()
        elif event == _GROUP_STOP and sent != signal.SIGTRAP:
            ptrace(LISTEN, thread)  # it stays stopped until SIGCONT
        else:
            ptrace(CONTINUE, thread, 0, 0 if event else sent)

    def kill_all(self) -> None:
        """Returns once they are gone. A process that was forked a moment ago shows itself by stopping."""
        doomed = list(self._threads)
        with contextlib.suppress(ChildProcessError):
            while True:
                for thread in doomed:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(thread, signal.SIGKILL)
                thread, status = os.waitpid(-1, _ALL_THREADS)
                doomed = [thread] * os.WIFSTOPPED(status)


def _fork_traced(sandbox: Sandbox) -> int:
    """As `os.fork`. The child goes on only once it is traced, and has the filter."""
    if syscalls.MACHINE not in syscalls.ARCHITECTURES or sys.platform != "linux":
        raise CannotKeepPrivate(_NO_TRACING.format(f"it is {sys.platform} on {syscalls.MACHINE}"))
    # SIGTERM arrives when paritylab dies, and orphans of the job become this process's children.
    for option, value in ((_PR_SET_PDEATHSIG, signal.SIGTERM), (_PR_SET_CHILD_SUBREAPER, 1)):
        syscalls.libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
    sandbox.report(started=True)  # this fails if paritylab has died already
    waiting, release = os.pipe()
    if job := os.fork():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the kernel sends none to a process that ignores it
        signal.pthread_sigmask(signal.SIG_BLOCK, (*_SIGNALS, signal.SIGCHLD))
        os.close(waiting)
        with open(release, "wb") as pipe:
            try:
                ptrace(SEIZE, job, 0, _OPTIONS)
            except OSError as error:
                raise CannotKeepPrivate(_NO_TRACING.format(f"ptrace: {error.strerror}")) from error
            pipe.write(b"!")
        return job
    os.close(release)
    if not os.read(waiting, 1):
        os._exit(1)
    os.close(waiting)
    try:
        os.setsid()  # so that a job that signals its own process group does not hit the supervisor
        syscalls.install_filter()
    except OSError as error:
        sandbox.report(stopped=_NO_TRACING.format(f"seccomp: {error.strerror}"))
        os._exit(1)
    return 0


def enter(sandbox: Sandbox) -> None:
    """Returns in a child process that has the private view. This one supervises it, and then exits as it did."""
    supervisor, code = _Supervisor(sandbox), 1
    try:
        if not (job := _fork_traced(sandbox)):
            return
        code = supervisor.serve(job)
    except TrainingOver as over:
        code = over.code
        sandbox.report(ended_before=over.action)
    except CannotKeepPrivate as reason:
        sandbox.report(stopped=str(reason))
    except _Ended:
        pass
    except Exception:
        traceback.print_exc()
    supervisor.kill_all()
    if code < 0:
        sandbox.report(killed_by=-code)
    os._exit(code if code >= 0 else 128 - code)


def main() -> None:
    """The command and its environment come on standard input, since they may hold secrets."""
    sandbox, command, environment = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    enter(sandbox := Sandbox(*sandbox))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sandbox.report(cannot_run=[command[0], error.strerror])
        os._exit(1)
