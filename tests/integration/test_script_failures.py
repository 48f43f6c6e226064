"""Jobs that crash, hang, never step or run out of room, and a user who interrupts."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from cases.forked import forked_jobs
from helpers import PATIENCE, ROOT, run, wait_until

from paritylab import RunError, Script, compare

HABITS = ROOT / "tests/scripts/habits.py"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Nothing may be left in it."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "scratch").mkdir()
    with forked_jobs():
        compare(job("plain"), job("plain"), 1)  # the fork server keeps a folder of its own
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        yield folder
    assert not list(folder.glob("paritylab-*"))


def job(words):
    return Script(["python", HABITS, *words.split()])


def hanging():
    """The processes that a job has named in its log."""
    logs = "".join(path.read_text() for path in Path("kept").glob("*/output.log"))
    return [int(pid) for pair in re.findall(r"in (\d+) (\d+)\n", logs) for pid in pair]


def survivors():
    assert hanging()
    processes = (psutil.Process(pid) for pid in hanging() if psutil.pid_exists(pid))
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_crash_names_the_side_the_step_and_the_output_and_keeps_the_steps(side):
    sides = {"reference": job("plain"), "candidate": job("plain")} | {side: job("plain crash")}
    with pytest.raises(
        RunError, match=rf"(?s)The {side} failed at step 3\..*ValueError: the shard is unreadable"
    ) as caught:
        compare(**sides, steps=6)
    assert (caught.value.result.steps, caught.value.result.verdict) == (3, "inconclusive")


def test_a_hang_ends_the_job_with_all_that_it_started():
    with pytest.raises(
        RunError, match=r"(?s)candidate failed at step \d\. It has finished no step.*waiting for a lock"
    ):
        compare(job("plain"), job("plain hang"), 6, timeout=6, keep_files="kept")
    assert not survivors()


def test_a_supervisor_that_does_not_answer_is_killed():
    with pytest.raises(RunError, match=r"candidate failed at step \d\. It has finished no step"):
        compare(job("plain"), job("plain freeze"), 6, timeout=6, keep_files="kept")
    psutil.wait_procs(survivors(), 30)  # the kernel ends the job just after its supervisor
    assert not survivors()


def test_a_check_that_was_started_with_signals_ignored_still_ends_its_jobs():
    command = shlex.join([sys.executable, str(HABITS), "plain"])
    check = ["env", "--ignore-signal=TERM,CHLD", sys.executable, "-m", "paritylab", "check", command, command]
    assert "identical" in run(*check, "--steps=2", timeout=200).stdout.lower()


def test_a_job_that_never_steps_says_why():
    with pytest.raises(
        RunError, match=r"(?s)without a training step: no nn.Module was called with grad.*only evaluating"
    ):
        compare(job("plain"), job("idle"))


def test_a_disk_that_fills_keeps_the_steps():
    with pytest.raises(RunError, match=r"candidate failed at step \d\. Its tape could not be written") as caught:
        compare(job("plain"), job("plain full"), 6)
    assert caught.value.result.steps >= 2


def test_tapes_that_cannot_fit_are_refused_at_the_start(scratch):
    with pytest.raises(RunError, match=r"has room for \d+ steps"):
        compare(job("plain"), job("plain"), shutil.disk_usage(scratch).total // 1000)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_every_process_and_removes_the_tapes(sent, scratch):
    command = shlex.join([sys.executable, str(HABITS), "plain", "hang"])
    check = subprocess.Popen(
        [sys.executable, "-m", "paritylab", "check", command, command, "--keep-files=kept"],
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(hanging, check)
    assert list(scratch.glob("paritylab-*/*-tape"))
    check.send_signal(sent)
    assert check.wait(PATIENCE) == 130 and not survivors()
