"""The tasks that a job starts on other nodes: getting them under supervisors, and making sure that they end.

The first supervisor keeps changing a file for as long as the run is to go on. Each task's supervisor watches that file.
"""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time

from . import launchers, processes, reports
from .spec import Sandbox
from .view import View

_MAIN = "import sys; sys.path.append(sys.argv[1]); from _sandbox.task import main; main()"
_PASSED_ON = ("PYTHONUNBUFFERED", "PYTHONHASHSEED", "PARITYLAB_HASH_SEED")
"""ssh passes no variable on. The `.pth` file sets paritylab's others, but Python reads these before that."""
_BEAT_SECONDS, _LOOK_SECONDS, _SILENT_SECONDS = 1.0, 0.2, 30.0
QUEUES = ("srun", "salloc")
"""They may wait in a queue, and hold an allocation that only they give back."""


def spec_file(folder: str) -> str:
    return f"{folder}/sandbox.json"


def heartbeat_file(folder: str) -> str:
    return f"{folder}/alive"


def _last_beat(folder: str) -> str | None:
    with contextlib.suppress(OSError), open(heartbeat_file(folder)) as file:
        return file.read()
    return None


def follow_heartbeat(folder: str, abandoned: threading.Event) -> None:
    """Ends this supervisor once the run is over. If the first one was killed outright, it sets `abandoned` first."""
    last, changed = None, time.monotonic()
    while (beat := _last_beat(folder)) is not None:
        last, changed = beat, changed if beat == last else time.monotonic()
        if time.monotonic() - changed > _SILENT_SECONDS:
            print(f"paritylab: no sign of life has come for {_SILENT_SECONDS:g} s, so this task ends.", file=sys.stderr)
            abandoned.set()
            break
        time.sleep(_LOOK_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


class Nodes:
    def __init__(self, sandbox: Sandbox, view: View) -> None:
        self._sandbox, self._view = sandbox, view
        self._waiting: dict[int, str] = {}
        """The launchers that may be in a queue, by process, each with its program."""
        self.in_use = self._had_tasks = False

    def _token(self, process: int) -> str:
        return f"{reports.HOST}-{process}"

    def _begin(self, environment: dict[str, str]) -> None:
        sandbox, self.in_use = self._sandbox, True
        self._view.share()
        if sandbox.caller:
            passed_on = {name: environment[name] for name in _PASSED_ON if name in environment}
            with open(spec_file(sandbox.folder), "w") as file:
                json.dump([sandbox._replace(caller=0), reports.HOST, passed_on], file)
            open(heartbeat_file(sandbox.folder), "w").close()
            threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            for count in itertools.count():
                with contextlib.suppress(TimeoutError), open(heartbeat_file(self._sandbox.folder), "r+") as file:
                    file.write(str(count))
                time.sleep(_BEAT_SECONDS)

    def rewritten(
        self, process: int, program: str, words: list[str], variables: list[str], folder: str
    ) -> tuple[list[str], list[str]]:
        """The arguments and the environment with which `srun` or `ssh` is to run in their place."""
        if any("_sandbox.task" in word for word in words):  # a site's script has passed them on to the real program
            return words, variables
        environment = {name: value for name, _, value in (each.partition("=") for each in variables)}
        allocates = program == "srun" and "SLURM_JOB_ID" not in environment

        def wrapper(folder: str) -> list[str]:
            # If an unknown option takes `env` for its value, what is left still runs under the supervisor.
            python = ["/usr/bin/env", sys.executable, "-I", "-S", *["-B"] * sys.dont_write_bytecode, "-c", _MAIN]
            told = [self._sandbox.folder, self._token(process), str(int(allocates)), folder or "-"]
            return [*python, os.path.dirname(os.path.dirname(__file__)), *told]

        if program == "srun":
            found = launchers.srun_words(words, folder, wrapper), launchers.srun_environment(variables)
        else:
            found = launchers.ssh_words(words, wrapper), variables
        if not self.in_use:
            self._begin(environment)
        return found

    def began(self, process: int, program: str) -> None:
        """Call it once a process has begun to run another program."""
        if self._waiting.get(parent := processes.parent_of(process) if self._waiting else 0) == "salloc":
            self.exited(parent)
        if program in (*QUEUES, "ssh"):
            self._sandbox.report(launches=program, queued=self._token(process) if program in QUEUES else "")
            self._waiting[process] = program

    def exited(self, process: int) -> None:
        if self._waiting.pop(process, None):
            self._sandbox.report(left_queue=self._token(process))

    def call_off(self) -> None:
        if self.had_tasks | self.in_use and self._sandbox.caller:
            with contextlib.suppress(OSError):
                os.unlink(heartbeat_file(self._sandbox.folder))

    @property
    def had_tasks(self) -> bool:
        """Whether any task has been seen to start. A launcher without one is still in the queue."""
        self._had_tasks = self._had_tasks or self.have_tasks
        return self._had_tasks

    @property
    def have_tasks(self) -> bool:
        is_first = self.in_use and self._sandbox.caller
        return bool(is_first and reports.hosts_marked(self._sandbox.folder, reports.SUPERVISES))
