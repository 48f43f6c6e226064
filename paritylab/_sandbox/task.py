"""The supervisor of a task that `srun` or `ssh` has started, perhaps on another node. It joins the run's view."""

import contextlib
import glob
import json
import os
import shutil
import subprocess
import sys
import threading

from . import nodes, reports
from .spec import SHARED_MEMORY, Sandbox
from .supervisor import enter, run

_PREFIX = f"{SHARED_MEMORY}/paritylab-node-"


def _node_memory(sandbox: Sandbox) -> str:
    """The run's folder in this node's shared memory. Those of runs that are over are removed."""
    for link in glob.glob(f"{_PREFIX}*/alive"):
        if not os.path.exists(link) and os.lstat(link).st_uid == os.getuid():
            shutil.rmtree(os.path.dirname(link), ignore_errors=True)
    folder = _PREFIX + "-".join(sandbox.folder.split("/")[-2:])
    os.makedirs(folder, 0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(nodes.heartbeat_file(sandbox.folder), f"{folder}/alive")
    return folder


def _read_spec(folder: str) -> tuple[Sandbox, str, dict[str, str]]:
    try:
        with open(nodes.spec_file(folder)) as file:
            sandbox, first_host, passed_on = json.load(file)
    except OSError:
        workdir = os.path.dirname(os.path.dirname(folder))
        sys.exit(
            f"paritylab: the node {reports.HOST} does not share {workdir}, so the task was not started. Give a folder "
            "that all nodes can write to as `workdir` (--workdir)."
        )
    return Sandbox(*sandbox), first_host, passed_on


def main() -> None:
    folder, token, allocates, directory, *command = sys.argv[2:]
    sandbox, first_host, passed_on = _read_spec(folder)
    if not os.path.exists(nodes.heartbeat_file(folder)):
        sys.exit("paritylab: the run is over, so the task was not started.")
    memory, abandoned = "", threading.Event()
    if first_host != reports.HOST or not os.path.isdir(os.path.dirname(sandbox.memory)):  # Slurm may give it its own
        memory = _node_memory(sandbox) if os.access(SHARED_MEMORY, os.W_OK) else ""
        sandbox = sandbox._replace(memory=memory and f"{memory}/files")

    def begin() -> None:
        threading.Thread(target=nodes.follow_heartbeat, args=(folder, abandoned), daemon=True).start()

    def finish() -> None:
        # What an earlier step of the command has put into this node's memory stays for the training.
        is_over = reports.hosts_marked(folder, reports.TRAINS) or not os.path.exists(nodes.heartbeat_file(folder))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(reports.mark_of(folder, reports.SUPERVISES, os.getpid()))
        if memory and is_over and reports.HOST not in reports.hosts_marked(folder, reports.SUPERVISES):
            shutil.rmtree(memory, ignore_errors=True)
        if abandoned.is_set() and int(allocates):  # srun is gone, and would have given the allocation back
            subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], check=False)

    reports.mark(folder, reports.SUPERVISES)
    sandbox.report(left_queue=token, task=reports.HOST)
    is_shell_line = directory == "-"
    enter(sandbox, begin, finish, outlasts=is_shell_line)
    if is_shell_line:
        command = [os.environ.get("SHELL", "/bin/sh"), "-c", *command]
    else:
        os.chdir(directory)
    run(sandbox, command, passed_on | os.environ)
