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
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from . import mounts, processes, syscalls
from .calls import Calls
from .nodes import QUEUES, Nodes
from .ranks import Ranks, TrainingOver
from .readers import Readers
from .spec import SHARED_MEMORY, Sandbox
from .tracee import CONTINUE, LISTEN, SEIZE, Tracee, ptrace
from .view import CannotKeepPrivate, View

_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
"""PTRACE_O_TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL."""
_EXEC, _SECCOMP, _GROUP_STOP, _CALL_ENDED = 4, 7, 128, signal.SIGTRAP | 0x80
_ALL_THREADS, _PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 0x40000000, 1, 36
_SIGNALS = (signal.SIGTERM, signal.SIGIO)
"""The order to end the job, and inotify's news for `Readers`."""
_TASKS_SECONDS, _CANCEL_SECONDS = 3.0, 15.0
"""As a job is ended: how long its tasks get to end by themselves, and how long Slurm then gets to cancel them."""
_NO_TRACING = (
    "paritylab keeps a job's writes private by tracing it, and this machine does not allow that ({}). It needs Linux "
    "4.17 or newer on x86_64 or aarch64, with kernel.yama.ptrace_scope at 0 or 1, and must not itself run under "
    "strace or a debugger."
)


class _Ended(BaseException):
    """The supervisor was told to end the job."""


def _events_so_far() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (event := os.waitpid(-1, os.WNOHANG | _ALL_THREADS))[0]:
            yield event


def _view_of(sandbox: Sandbox) -> View:
    local = mounts.local_folders(sandbox.root)
    roots = {folder: sandbox.host_root() if is_local else sandbox.root for folder, is_local in local.items()}
    roots |= {SHARED_MEMORY: sandbox.memory or sandbox.host_root()}
    journals = (f"{root}-journal" for root in (sandbox.memory or sandbox.host_root(), sandbox.root))
    overlay = [*((path, None) for path in sandbox.hidden), *sandbox.overlay]
    return View(roots, sandbox.root, sandbox.shared, sandbox.caches, overlay, sandbox.startup, *journals)


class _Supervisor:
    def __init__(self, sandbox: Sandbox) -> None:
        self._threads: dict[int, Tracee] = {}
        self._ranks, view = Ranks(sandbox.folder, self._threads), _view_of(sandbox)
        self._readers, self._nodes = Readers(view, self._threads, self._ranks, sandbox), Nodes(sandbox, view)
        self._calls = Calls(view, self._readers, self._ranks, self._nodes)
        if not sandbox.caller:
            view.share()

    def serve(self, job: int, outlasts: bool) -> int:
        """Until the job's first process ends, or if it `outlasts` that, its last.

        Returns the first one's exit code, or minus the signal that killed it.
        """
        self._threads[job], code = Tracee(job), None
        while code is None or (outlasts and self._threads):
            news = self._next_event()
            if news.si_code in (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED):
                self._nodes.exited(news.si_pid)
                if news.si_pid != job:
                    self._ranks.exited(news.si_pid, news.si_status * (1 if news.si_code == os.CLD_EXITED else -1))
            thread, status = os.waitpid(news.si_pid, _ALL_THREADS)
            self._go_on(thread, status)
            if thread == job and not os.WIFSTOPPED(status):
                code = os.waitstatus_to_exitcode(status)
        return code or self._ranks.failure

    def _go_on(self, thread: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
                self._resume(thread, os.WSTOPSIG(status), status >> 16)
        else:
            self._threads.pop(thread, None)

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
        if event == _EXEC:
            self._nodes.began(thread, program := processes.program_of(thread))
            self._ranks.began(thread, program)
        if event == _SECCOMP:
            self._calls.handle(self._threads[thread])
        elif sent == _CALL_ENDED:
            self._threads[thread].call_ended()
        elif event == _GROUP_STOP and sent != signal.SIGTRAP:
            ptrace(LISTEN, thread)  # it stays stopped until SIGCONT
        else:
            ptrace(CONTINUE, thread, 0, 0 if event else sent)

    def end_tasks(self) -> None:
        """Kills all but srun and salloc, which go on until they have given their allocations back."""
        self._nodes.call_off()

        def is_spared(thread: int) -> bool:
            if processes.executable_of(thread) in QUEUES:
                return True
            with contextlib.suppress(ProcessLookupError):
                os.kill(thread, signal.SIGKILL)
            return False

        began, cancelled, spared = time.monotonic(), False, set(filter(is_spared, self._threads))
        while (spared or self._nodes.have_tasks) and (waited := time.monotonic() - began) < _CANCEL_SECONDS:
            if not cancelled and (waited > _TASKS_SECONDS or not self._nodes.had_tasks):
                cancelled = True
                for process in processes.among(spared):
                    if processes.parent_of(process) not in spared:  # srun's child cancels the job if srun dies
                        os.kill(process, signal.SIGTERM)
            for thread, status in _events_so_far():
                spared.discard(thread)
                if not os.WIFSTOPPED(status) or is_spared(thread):
                    spared |= {thread} if os.WIFSTOPPED(status) else set()
                    with contextlib.suppress(TrainingOver, CannotKeepPrivate):
                        self._go_on(thread, status)
            signal.sigtimedwait([signal.SIGCHLD], 0.02)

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
    if sandbox.caller and not processes.is_alive(sandbox.caller):  # it has died too early for that signal
        os._exit(1)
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


def enter(
    sandbox: Sandbox,
    begin: Callable[[], None] = lambda: None,
    finish: Callable[[], None] = lambda: None,
    outlasts: bool = False,
) -> None:
    """Returns in a child process that has the private view. This one supervises it, and then exits as it did.

    The supervisor calls `begin` after the fork, and `finish` once the job is gone. If it `outlasts` the child, it also
    waits for the daemons that the child leaves behind.
    """
    supervisor, code, was_ended = _Supervisor(sandbox), 1, False
    try:
        if not (job := _fork_traced(sandbox)):
            return
        begin()
        code = supervisor.serve(job, outlasts)
    except TrainingOver as over:
        code = over.code
        sandbox.report(ended_before=over.action)
    except CannotKeepPrivate as reason:
        sandbox.report(stopped=str(reason))
    except _Ended:
        was_ended = True
    except Exception:
        traceback.print_exc()
    try:
        supervisor.end_tasks()
    finally:
        supervisor.kill_all()
    if code < 0:
        sandbox.report(killed_by=-code)
    if code and not sandbox.caller and not was_ended:
        sandbox.report(task_failed=code)
    finish()
    os._exit(code if code >= 0 else 128 - code)


def run(sandbox: Sandbox, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Call it in the child that `enter` has returned in."""
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        sandbox.report(cannot_run=[command[0], error.strerror], in_task=not sandbox.caller)
        os._exit(1)


def main() -> None:
    """The command and its environment come on standard input, since they may hold secrets."""
    sandbox, command, environment = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    enter(sandbox := Sandbox(*sandbox))
    run(sandbox, command, environment)
