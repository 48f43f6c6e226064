"""`paritylab check` and `record --tape` with real commands: python, torchrun, accelerate, DeepSpeed and Lightning."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import PATIENCE, ROOT, free_port, run, torchrun, where

import paritylab
from paritylab import Script, compare
from paritylab._cli.main import main

TRAIN, FRAMEWORK = (ROOT / "tests/scripts" / name for name in ("train.py", "train_framework.py"))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*words):
    return Script([sys.executable, *words])


def test_check_under_torchrun_exits_1_and_writes_the_report(tmp_path, capsys):
    commands = [sys.executable, TRAIN], [*torchrun(2), TRAIN, "--wrap=fsdp2", "--bug=double"]
    assert main(["check", *(shlex.join(map(str, each)) for each in commands), "--steps=8", "--html=report.html"]) == 1
    assert "Diverged at step 7, in the gradient of down.weight" in capsys.readouterr().out
    assert "down.weight" in (tmp_path / "report.html").read_text()


def test_a_job_that_is_taped_has_the_bits_of_an_unwatched_one(tmp_path):
    watched = f"{shlex.join([sys.executable, str(TRAIN), '--steps=5'])} > watched.txt"
    assert main(["record", "--tape", "golden", "--keep-files=kept", "--", "sh", "-c", watched]) == 0
    assert paritylab.load("golden").steps == 5
    assert re.match(r"bits \w+", bits := run(sys.executable, TRAIN, "--steps=5").stdout)
    assert (tmp_path / "kept/01-job/files/watched.txt").read_text() == bits


def test_a_tape_of_two_nodes_is_checked_from_another_folder(tmp_path, monkeypatch):
    agent = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    record = [sys.executable, "-m", "paritylab", "record", "--tape", "--steps=4"]
    agents = [
        subprocess.Popen(
            [*record, f"nodes/{node}", "--", sys.executable, *agent, f"--node-rank={node}", TRAIN, "--wrap=fsdp2"]
        )
        for node in range(2)
    ]
    assert [each.wait(PATIENCE) for each in agents] == [0, 0]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    moved = (tmp_path / "nodes").rename(tmp_path / "moved")
    monkeypatch.chdir(elsewhere)
    result = compare(python(TRAIN), "../moved", 4)
    assert (result.verdict, result.anchored, result.differences["ranks"]) == ("rounding", True, ("1", "2")), result
    with pytest.raises(paritylab.FormatError, match="lacks rank 1 of 2"):
        compare(python(TRAIN), moved / "0")


def test_accelerate_launch():
    launch = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", FRAMEWORK, "accelerate"]
    assert compare(python(FRAMEWORK, "accelerate"), python(*launch), 4).verdict == "identical"


def test_the_deepspeed_launcher():
    launch = [
        "-m",
        "deepspeed.launcher.runner",
        "--num_gpus=2",
        "--no_local_rank",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    candidate = Script([sys.executable, *launch, TRAIN, "--wrap=deepspeed"], env={"DS_ACCELERATOR": "cpu"})
    result = compare(python(TRAIN), candidate, 4)
    assert (result.verdict, result.differences["wrappers"][1][:15]) == ("rounding", "DeepSpeedEngine"), result


def test_lightning_which_starts_its_own_ranks():
    candidate = Script([sys.executable, FRAMEWORK, "lightning", "double"], env={"DEVICES": 2})
    assert where(compare(python(FRAMEWORK, "lightning"), candidate, 8)) == (7, "gradient", "net.0.weight")
