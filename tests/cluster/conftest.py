import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, run, wait_until

PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "mpirun", "sshd", "ssh", "ip", "unshare", "nsenter")


class Cluster:
    def __init__(self, process, environment):
        (self.head,) = psutil.Process(process.pid).children()
        self.environment = environment

    def words(self, *command, folder):
        return ["nsenter", f"--target={self.head.pid}", "--all", "env", f"--chdir={folder}", *map(str, command)]

    def run(self, *command, folder="/", expect=0):
        return run(*self.words(*command, folder=folder), env=self.environment, expect=expect)

    def start(self, *command, folder, **options):
        return subprocess.Popen(self.words(*command, folder=folder), env=self.environment, text=True, **options)

    def queue(self):
        return self.run("squeue", "--noheader", "--format=%T").stdout.split()

    def processes(self, word):
        """Those on the head and on the nodes whose command line has this word."""
        found, on_nodes = [], set(self.head.children(recursive=True))
        namespace = lambda process: Path(f"/proc/{process.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_inside = process in on_nodes or namespace(process) == namespace(self.head)
                found += [process] * (is_inside and any(word in each for each in process.cmdline()))
        return found

    def on_nodes(self, line):
        return self.run("srun", "--nodes=2", "sh", "-c", line).stdout


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that the head and the nodes all see."""
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, shared):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if (lacking := [name for name in PROGRAMS if not shutil.which(name, path=path)]) or os.geteuid():
        why = f"It needs {', '.join(lacking)}" if lacking else "It needs root, to make namespaces"
        (pytest.fail if os.environ.get("PARITYLAB_REQUIRE_CLUSTER") else pytest.skip)(why)
    folder = tmp_path_factory.mktemp("cluster")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "TMPDIR"))}
    environment |= {"PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}
    environment |= dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    apart = ["unshare", "--mount", "--uts", "--net", "--pid", "--mount-proc", "--kill-child"]
    start = ["bash", Path(__file__).with_name("start.sh"), "head", folder, shared, ROOT, sys.prefix]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([*apart, *start], env=environment, stdout=log, stderr=log)
    try:
        wait_until(lambda: (folder / "ready").exists() or process.poll() is not None)
        assert process.poll() is None, (folder / "log").read_text()
        yield Cluster(process, environment)
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def work(shared, request):
    """A project's folder with the training script, and last week's checkpoint."""
    folder = shared / "".join(filter(str.isalnum, request.node.name))[-60:]
    (folder / "out").mkdir(parents=True)
    (folder / "out/last.pt").write_text("last week's")
    (folder / "train.log").write_text("last week's\n")
    shutil.copy(ROOT / "tests/scripts/on_cluster.py", folder / "train.py")
    return folder
