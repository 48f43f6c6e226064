"""`paritylab record` on unchanged scripts, under python and torchrun."""

import os
import re
import subprocess
import sys

import pytest
from helpers import PATIENCE, ROOT, free_port, run, torchrun, where

import paritylab
from paritylab._cli.main import main

SCRIPTS = ROOT / "tests/scripts"
TRAIN = SCRIPTS / "train.py"


def command(ranks, *words):
    return [*(torchrun(ranks) if ranks > 1 else [sys.executable]), *map(str, words)]


def bits(output):
    return re.search(r"bits (\w+)", output)[1]


@pytest.fixture
def record(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def recorded(name, ranks, *words, flags=()):
        status = main(["record", name, *flags, "--", *command(ranks, *words)])
        output = capfd.readouterr()
        assert status == 0, output.err[-3000:]
        assert "recorder failed" not in output.err, output.err[-3000:]
        return output.out

    return recorded


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings") / "one process é"
    checkpoint = folder.with_name("step6.pt")
    done = run(sys.executable, "-m", "paritylab", "record", folder, "--", *command(1, TRAIN, "--save", checkpoint))
    return folder, bits(done.stdout), checkpoint


def test_fsdp2_under_torchrun_is_rounding_and_recording_changes_no_bit(single, record):
    recorded = record("sharded", 2, TRAIN, "--wrap=fsdp2")
    result = paritylab.diff(single[0], "sharded")
    assert (result.verdict, result.steps) == ("rounding", 20), result
    assert result.differences["wrappers"] == ("none", "FSDP2")
    assert result.losses.gap.abs().max() < 1e-5
    assert bits(recorded) == bits(run(*command(2, TRAIN, "--wrap=fsdp2")).stdout)
    assert single[1] == bits(run(*command(1, TRAIN)).stdout)


def test_doubled_gradient_is_named_and_the_command_exits_1(single, record, tmp_path):
    record("faulty", 2, TRAIN, "--wrap=fsdp2", "--bug=double")
    assert where(paritylab.diff(single[0], "faulty")) == (7, "gradient", "down.weight")
    assert main(["diff", str(single[0]), "faulty", "--html", "report.html"]) == 1
    assert "down.weight" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("wrap", ["zero", "fsdp1", "deepspeed"])
def test_wrappers_are_read_under_the_original_names(wrap, single, record):
    record("wrapped", 2, TRAIN, f"--wrap={wrap}", "--steps=6")
    result = paritylab.diff(single[0], "wrapped", steps=6)
    assert result.verdict == "rounding", result
    assert {"up.weight", "up.weight.exp_avg"} <= set(result.table.tensor)


def test_tensor_parallel_columns_add_up(record, monkeypatch):
    monkeypatch.setenv("NO_CLIP", "1")
    record("whole", 1, TRAIN, "--steps=5", "--accumulate=2")
    record("split", 2, TRAIN, "--steps=5", "--wrap=tp")
    assert paritylab.diff("whole", "split").verdict == "rounding"


def test_pipeline_stages_make_one_model(record):
    record("whole", 1, SCRIPTS / "train_pipeline.py")
    record("stages", 2, SCRIPTS / "train_pipeline.py")
    result = paritylab.diff("whole", "stages")
    assert result.verdict == "rounding", result
    assert result.owners == {0: ["0.weight", "0.bias"], 1: ["2.weight", "2.bias", "4.weight", "4.bias"]}


def test_mean_of_means_is_found(single, record):
    record("mean", 1, TRAIN, "--accumulate=4", "--bug=mean", "--steps=3")
    result = paritylab.diff(single[0], "mean")
    assert where(result) == (0, "loss", "loss")
    assert result.first.signature == "loss weight"
    assert "The candidate averages each part of the batch over its own tokens" in result.first.cause


def test_clipping_before_unscaling_is_found_and_skipped_steps_stay_aligned(record):
    record("right", 1, TRAIN, "--fp16", "--steps=10")
    record("wrong", 1, TRAIN, "--fp16", "--steps=10", "--bug=unscale")
    result = paritylab.diff("right", "wrong")
    assert result.steps == 10
    assert "skipped" in result.not_checked[0]
    assert where(result)[1:] == ("gradient", "head.bias.clipped")
    assert "unscale_" in result.first.advice


def test_scheduler_stepped_per_rank_is_found(single, record):
    record("eager", 2, TRAIN, "--wrap=ddp", "--bug=scheduler", "--steps=3")
    assert where(paritylab.diff(single[0], "eager")) == (1, "optimizer", "embed.weight.lr")


def test_resumed_run_is_aligned_and_a_reset_shuffle_is_found(single, record):
    record("resumed", 1, TRAIN, "--resume", single[2])
    healthy = paritylab.diff(single[0], "resumed")
    assert (healthy.verdict, list(healthy.losses.step)) == ("identical", list(range(6, 20))), healthy
    record("reset", 1, TRAIN, "--resume", single[2], "--bug=shuffle")
    faulty = paritylab.diff(single[0], "reset")
    assert where(faulty)[:2] == (6, "input")
    assert "earlier steps" in faulty.first.cause


def test_two_agents_record_into_separate_folders(single, tmp_path):
    agent = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    folders = [tmp_path / "nodes" / name for name in "ab"]
    recorder = [sys.executable, "-m", "paritylab", "record"]
    agents = [
        subprocess.Popen([*recorder, folder, "--", *agent, f"--node-rank={node}", TRAIN, "--wrap=fsdp2"])
        for node, folder in enumerate(folders)
    ]
    assert [agent.wait(PATIENCE) for agent in agents] == [0, 0]
    for given in (folders, tmp_path / "nodes", os.pathsep.join(map(str, folders))):
        assert paritylab.diff(single[0], given).verdict == "rounding"
    with pytest.raises(paritylab.FormatError, match="lacks rank 1 of 2"):
        paritylab.diff(single[0], folders[0])


@pytest.mark.parametrize(
    ("framework", "tensor"),
    [
        ("trainer", "base_model.model.model.layers.1.self_attn.v_proj.lora_B.default.weight"),
        ("lightning", "net.0.weight"),
    ],
)
def test_framework_jobs(framework, tensor, record):
    script = SCRIPTS / "train_framework.py"
    alone = record("alone", 1, script, framework)
    together = record("together", 2, script, framework)
    healthy = paritylab.diff("alone", "together")
    assert (healthy.verdict, healthy.steps) == ("rounding", 20), healthy
    assert f"{tensor}.clipped" in set(healthy.table.tensor)
    assert bits(alone) == bits(run(*command(1, script, framework)).stdout)
    assert bits(together) == bits(run(*command(2, script, framework)).stdout)
    record("faulty", 2, script, framework, "double")
    assert where(paritylab.diff("alone", "faulty")) == (7, "gradient", tensor)


def test_an_accelerate_loop_with_accumulation_is_aligned_on_optimizer_steps(record):
    for name, ranks in (("alone", 1), ("together", 2)):
        record(name, ranks, SCRIPTS / "train_framework.py", "accelerate")
    result = paritylab.diff("alone", "together")
    assert (result.verdict, result.steps) == ("rounding", 20), result
    assert "1.weight.clipped" in set(result.table.tensor)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("print(1)", "never imported torch"),
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()", "no optimizer stepped"),
    ],
)
def test_an_empty_recording_says_why(code, reason, tmp_path, capfd):
    assert main(["record", str(tmp_path), "--", sys.executable, "-c", code]) == 2
    assert reason in capfd.readouterr().err


def test_a_recording_is_not_overwritten_unasked(single, capfd):
    assert main(["record", str(single[0]), "--", sys.executable, "-c", "raise SystemExit(7)"]) == 2
    assert "--overwrite" in capfd.readouterr().err
    assert paritylab.load(single[0]).steps == 20


def test_compare_inside_torchrun_uses_the_jobs_ranks(tmp_path):
    flags = ["--engine=fsdp2", "--reference=plain", "--steps=3", "--device=cpu", f"--save={tmp_path / 'result'}"]
    run(*torchrun(2), "-m", "paritylab", "compare", "mlp", *flags)
    result = paritylab.load(tmp_path / "result")
    assert result.verdict == "rounding"
    assert result.notes == ["It ran on the 2 ranks of a torchrun job."]
