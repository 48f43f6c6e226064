"""tests/cluster runs the real launchers. These are the other ways to spell their command lines."""

import shlex

import pytest

from paritylab._sandbox.launchers import check_changes_no_job, srun_environment, srun_words, ssh_words
from paritylab._sandbox.view import CannotKeepPrivate


def wrapper(folder):
    return [f"WRAP{folder}"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-N2 -n 4 python -o x", "-N 2 -n 4 WRAP/job python -o x"),
        ("--nodes 2 --gres=gpu:1 --exclusive python", "--nodes 2 --gres=gpu:1 --exclusive WRAP/job python"),
        ("-luN 2 -K1 -- python", "-l -u -N 2 -K1 WRAP/job python"),
        ("--partit gpu python", "--partit gpu WRAP/job python"),
        ("-o a.log --error=b.log --out c.log -lec.log python", "-l WRAP/job python"),
        ("--chdir sub python", "WRAP/job/sub python"),
        ("-D /other python", "WRAP/other python"),
        ("-n1 python a.py : -n2 python b.py", "-n 1 WRAP/job python a.py : -n 2 WRAP/job python b.py"),
        ("--version", "--version"),
    ],
)
def test_every_task_of_srun_is_wrapped(given, expected):
    assert srun_words(["srun", *given.split()], "/job", wrapper) == ["srun", *expected.split()]


@pytest.mark.parametrize("option", ["--task-prolog a", "--multi", "--bcast=/a", "--container-image=a", "--task-e=a"])
def test_what_slurm_would_run_or_write_by_itself_is_refused(option):
    with pytest.raises(CannotKeepPrivate, match="srun with --"):
        srun_words(["srun", *option.split(), "python"], "/job", wrapper)


def test_variables_count_like_their_options():
    assert srun_environment(["A=1", "SRUN_OUTPUT=a.log", "SLURM_TASK_PROLOG="]) == ["A=1", "SLURM_TASK_PROLOG="]
    with pytest.raises(CannotKeepPrivate, match="SLURM_TASK_PROLOG"):
        srun_environment(["SLURM_TASK_PROLOG=a"])


@pytest.mark.parametrize("options", ["node", "-x -p 22 node", "-p22 node -o A=b", "-qo A=b -- node"])
def test_the_whole_line_that_ssh_sends_is_wrapped(options):
    *before, line = ssh_words(["ssh", *options.split(), "cd a;", "python -m b"], wrapper)
    assert before == ["ssh", *options.split()] and shlex.split(line) == ["WRAP", "cd a; python -m b"]


@pytest.mark.parametrize("given", ["node", "-f node python", "-qN node", "node -s sftp"])
def test_ssh_that_cannot_be_followed_is_refused(given):
    with pytest.raises(CannotKeepPrivate):
        ssh_words(["ssh", *given.split()], wrapper)


def test_the_queue_may_be_read_and_not_changed():
    for given in ("scontrol show hostnames node[1-2]", "scontrol -o sho job 7"):
        check_changes_no_job("scontrol", given.split())
    for given in ("scancel 7", "scancel", "scontrol requeue 7", "scontrol update JobId=7", "scontrol"):
        with pytest.raises(CannotKeepPrivate, match="your real jobs"):
            check_changes_no_job(given.split()[0], given.split())
