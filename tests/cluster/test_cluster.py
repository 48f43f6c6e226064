"""Real Slurm, Open MPI and ssh, on two nodes that share neither a temporary folder nor their processes."""

import json
import re
import shlex
import shutil
import signal
import subprocess

import pytest
from helpers import PATIENCE, ROOT, snapshot, wait_until

from paritylab._sandbox.launchers import SRUN_LONG_VALUES

pytestmark = pytest.mark.xdist_group("cluster")
ALONE, ON_TWO_NODES = "python train.py", "srun -N 2 --ntasks-per-node 1 python train.py"


def check(cluster, work, reference, candidate, *flags, expect=0):
    """Also makes sure that it leaves no trace, on any node."""
    before, workdir = snapshot(work), work.with_name(f"{work.name}-tapes")
    words = ["check", reference, candidate, "--steps=4", f"--workdir={workdir}", *flags]
    done = cluster.run("python", "-m", "paritylab", *words, folder=work, expect=expect)
    assert snapshot(work) == before and not list(workdir.iterdir())
    assert_nothing_is_left(cluster)
    return done


def assert_nothing_is_left(cluster):
    wait_until(lambda: not cluster.queue() and not cluster.processes("train.py"), seconds=60)
    assert not cluster.on_nodes("ls -d /tmp/host /dev/shm/* 2>/dev/null; true")


def test_the_manuals_example_is_clean(cluster, work):
    example = re.search(r"```sh\n(paritylab check.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    _, _, reference, candidate, *flags = shlex.split(example.replace("\\\n", ""))
    assert flags == ["--workdir", "/shared/tmp"] and "torchrun" in candidate
    assert check(cluster, work, reference, candidate).stdout.startswith("Rounding: over 4 steps")


def test_a_fault_on_two_nodes_is_found_and_located(cluster, work):
    printed = check(cluster, work, ALONE, f"{ON_TWO_NODES} fault", "--steps=3", "--locate", expect=1).stdout
    assert printed.startswith("Diverged at step 2") and "hidden = hidden * 1.01" in printed, printed


def test_mpirun_over_ssh_is_clean_also_if_the_job_ends_by_itself(cluster, work):
    candidate = f"mpirun -np 2 --host node1,node2 -x PATH -x OMP_NUM_THREADS {ALONE} short"
    printed = check(cluster, work, f"{ALONE} short", candidate).stdout
    assert printed.startswith("Rounding: over 3 steps") and "end by themselves" in printed, printed


def test_mpirun_in_an_allocation_finds_a_fault(cluster, work):
    candidate = f"salloc -N 2 mpirun -np 2 --map-by node {ALONE} fault"
    assert check(cluster, work, ALONE, candidate, "--no-upcast", "--steps=3", expect=1).stdout.startswith(
        "Diverged at step 2"
    )


def test_a_batch_script_shares_its_files_with_its_tasks_and_publishes_nothing(cluster, work):
    lines = ["set -e", "mkdir staged", "echo 1 > staged/a", "cd staged", "srun -N2 -o task-%t.log cp a b-$$", "cd .."]
    lines += ["test -s staged/b-$$", f"srun -N2 --export=PATH {ALONE} short", "./upload out"]
    (work / "job.sh").write_text("\n".join(lines))
    (work / "upload").symlink_to(shutil.which("echo"))
    kept = work.with_name("kept")
    flags = ["--steps=5", f"--keep-files={kept}", "--json", kept / "result.json"]
    check(cluster, work, f"srun -N2 {ALONE}", "salloc -N2 bash job.sh", *flags, expect=3)
    assert "cut_short" in json.loads((kept / "result.json").read_text())["reason_codes"]
    files = kept / "01-candidate"
    assert sorted((files / "files/train.log").read_text().splitlines()) == ["last week's", "rank 0", "rank 1"]
    assert "out" not in (files / "output.log").read_text().splitlines()
    assert (files / "elsewhere-on-node2/tmp/host").read_text() == "node2"


def test_a_folder_that_the_nodes_lack_is_named_and_nothing_runs(cluster, work):
    before = snapshot(work)
    done = cluster.run("python", "-m", "paritylab", "check", ALONE, ON_TWO_NODES, folder=work, expect=2)
    assert "does not share /tmp" in done.stderr and "--workdir" in done.stderr and snapshot(work) == before


def test_a_task_that_fails_ends_the_others_with_its_words(cluster, work):
    done = check(cluster, work, ALONE, f"{ON_TWO_NODES} crash", expect=2)
    assert "It exited with status 1" in done.stderr and "The second node has a problem" in done.stderr


def test_a_job_cannot_cancel_the_allocation_that_paritylab_runs_in(cluster, work):
    (work / "job.sh").write_text("scontrol show hostnames && scancel $SLURM_JOB_ID")
    line = f"python -m paritylab check '{ALONE}' 'bash job.sh' --workdir {work}-tapes; srun echo still mine"
    done = cluster.run("salloc", "-N1", "sh", "-c", line, folder=work)
    assert "scancel" in done.stderr and "still mine" in done.stdout


def started(cluster, work, *flags):
    words = ["check", ALONE, f"{ON_TWO_NODES} hang", f"--workdir={work}-tapes", f"--keep-files={work}-kept", *flags]
    as_in_a_terminal = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "preexec_fn": as_in_a_terminal}
    return cluster.start("python", "-m", "paritylab", *words, folder=work, **options)


def signal_paritylab(cluster, sent):
    (process,) = cluster.processes("--workdir")
    process.send_signal(sent)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL, "all"])
def test_the_end_of_paritylab_cancels_the_job_on_every_node(cluster, work, sent):
    before, process = snapshot(work), started(cluster, work)
    log = work.with_name(f"{work.name}-kept") / "01-candidate/output.log"
    wait_until(lambda: log.exists() and log.read_text().count("hanging") == 2, process)
    for supervisor in cluster.processes("_sandbox.supervisor") if sent == "all" else ():  # as when its machine fails
        supervisor.suspend()
        signal_paritylab(cluster, signal.SIGKILL)
        supervisor.kill()
    if sent != "all":
        signal_paritylab(cluster, sent)
    process.communicate(timeout=PATIENCE)
    wait_until(lambda: not cluster.queue() and not cluster.processes("train.py"), seconds=60)
    assert snapshot(work) == before


def test_time_in_the_queue_is_no_hang_and_an_interrupt_leaves_the_queue(cluster, work):
    blocker = cluster.start("srun", "--nodes=2", "--exclusive", "sleep", "600", folder=work)
    wait_until(lambda: cluster.queue() == ["RUNNING"], blocker)
    process = started(cluster, work, "--timeout=1")
    wait_until(lambda: "PENDING" in cluster.queue(), process)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(4)
    signal_paritylab(cluster, signal.SIGINT)
    process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    wait_until(lambda: cluster.queue() == ["RUNNING"], seconds=30)
    cluster.run("scancel", "--me")
    blocker.wait(PATIENCE)


def test_every_option_of_srun_that_takes_a_value_is_known(cluster):
    listed = set(re.findall(r"--([a-z-]+)=", cluster.run("srun", "--help").stdout))
    needs_one = lambda name: "requires an argument" in cluster.run("sh", "-c", f"srun --{name}; true").stderr
    assert len(listed) > 50 and not list(filter(needs_one, listed - SRUN_LONG_VALUES))
    assert not [name for name in listed & SRUN_LONG_VALUES if not needs_one(name)]
