"""Real libraries on gloo: a healthy pair, a planted fault, and the same bits with and without paritylab."""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from cases.forked import forked_jobs
from helpers import PATIENCE, free_port, needs, run, torchrun

import paritylab

SCRIPTS = Path(__file__).parent / "scripts"
SLOW_TO_IMPORT = ("deepspeed", "peft", "transformers.trainer", "transformers.models.llama.modeling_llama")
SLOW_TO_IMPORT += ("trl.trainer.dpo_trainer", "trl.trainer.sft_trainer", "torch._inductor.compile_fx")


class Stack(NamedTuple):
    script: str
    reference: str
    candidate: str
    """Each side's words. A 2 starts it on two ranks."""
    found: str
    """A pattern for the first finding: its step, phase, tensor and signature."""
    library: str | None = None
    says: str = ""
    """A pattern for something that the healthy pair's result must state."""


_UNEVEN = r"0 (loss|gradient) \S+ loss weight"
_LARGER_LOSS, _SUMMED = "0 loss loss .*", r"0 gradient \S+ constant ratio"
_HEAD = "1 gradient head.weight constant ratio"
STACKS = {
    "trainer-ddp": Stack("trainer", "", "2", _UNEVEN, "transformers"),
    "trainer-fsdp2": Stack("trainer", "", "2 fsdp2", _UNEVEN, "transformers", "in wrappers: FSDP2"),
    "trainer-zero2": Stack("trainer", "", "2 zero2", _UNEVEN, "deepspeed", "in wrappers: DeepSpeedEngine"),
    "trainer-zero3": Stack("trainer", "", "2 zero3", _UNEVEN, "deepspeed", "in wrappers: DeepSpeedEngine"),
    "accelerate": Stack("accelerate", "", "launch", r"0 gradient \S+ .*", "accelerate", "in ranks: 2"),
    "lightning": Stack("lightning", "", "ddp", r"0 gradient \S+ .*", "lightning", "in ranks: 2"),
    "trl-sft": Stack("trl", "sft", "sft checkpointing", r"0 (gradient|loss) \S+ constant ratio", "trl"),
    "trl-dpo": Stack("trl", "dpo", "dpo checkpointing", r"0 (gradient|loss) \S+ constant ratio", "trl"),
    "pipeline-1f1b": Stack("pipelining", "", "2", "0 gradient embed.weight constant ratio"),
    "pipeline-interleaved": Stack("pipelining", "", "2 interleaved", "0 gradient embed.weight constant ratio"),
    "context-parallel": Stack("context_parallel", "", "2", r"0 forward layers.0\S* unknown"),
    "experts": Stack("experts", "", "2", r"0 gradient layers.0.mlp.experts.\S+ constant ratio", says="by hand"),
    "experts-stacked": Stack("experts", "stacked", "2 stacked", "0 gradient layers.0.mlp.experts constant ratio"),
    "inductor": Stack("inductor", "", "model step", r"0 forward \(model\) unknown", says="Dropout was turned off"),
    "inductor-whole-step": Stack("inductor", "", "whole", r"0 forward \(model\) unknown"),
    "torchao-8bit": Stack("torchao", "", "8bit", _LARGER_LOSS, "torchao", "only one side quantizes"),
    "torchao-offload": Stack("torchao", "", "offload", _LARGER_LOSS, "torchao"),
    "torchao-float8": Stack("torchao", "", "float8", _LARGER_LOSS, "torchao", "in precision: fp8"),
    "bitsandbytes": Stack("bitsandbytes", "", "accumulating", r"0 (loss|gradient) .*", "bitsandbytes"),
    "megatron": Stack("megatron", "", "2", _SUMMED, "megatron"),
    "megatron-distributed": Stack("megatron", "2", "2 distributed", _SUMMED, "megatron"),
    "megatron-distributed-follows": Stack("megatron", "2 distributed", "2", _SUMMED, "megatron"),
    "torchtitan": Stack("torchtitan", "", "2", r"0 optimizer head.\w+.exp_avg_sq .*", "torchtitan"),
    "zero1-offload": Stack("deepspeed", "2 zero1", "2 zero1 offload", _HEAD, "deepspeed"),
    "zero2-offload": Stack("deepspeed", "2 zero2 offload bf16", "2 zero2 bf16", _HEAD, "deepspeed"),
    "zero3-offload": Stack("deepspeed", "2 zero3 offload", "2 zero2", _HEAD, "deepspeed"),
    "zero3-bf16": Stack("deepspeed", "2 zero3 bf16", "2 zero3 offload bf16", _HEAD, "deepspeed"),
    "diffusers": Stack("diffusers", "", "foreach", r"0 parameter shadow_params.\S+ .*", "diffusers"),
}


def command(script, words, forked=False):
    words, launcher = words.split(), [sys.executable]
    if "2" in words:
        launcher = ["torchrun", "--nproc-per-node=2"] if forked else torchrun(2)
    elif "launch" in words:  # with --cpu, it would leave starting the processes to mpirun
        launcher += ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
        launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    return [*launcher, SCRIPTS / f"with_{script}.py", *words]


def compare(stack, more="", **settings):
    """Jobs start by a fork, since importing the libraries takes far longer than they train."""
    forked = stack.script not in ("accelerate", "lightning")  # these start their ranks themselves
    sides = [command(stack.script, words, forked) for words in (stack.reference, f"{stack.candidate} {more}")]
    with forked_jobs(*SLOW_TO_IMPORT) if forked else contextlib.nullcontext():
        return paritylab.compare(*map(paritylab.Script, sides), steps=3, timeout=PATIENCE, **settings)


def endings(output):
    return sorted(re.findall(r"rank \d bits \w+ graphs \d+", output))


@pytest.fixture(params=STACKS)
def stack(request, tmp_path, monkeypatch):
    needs(STACKS[request.param].library)
    monkeypatch.chdir(tmp_path)
    return STACKS[request.param]


def test_a_healthy_pair_is_clean(stack):
    result = compare(stack)
    assert result.ok and result.anchored and "not looked for" not in result.summary, result
    assert re.search(stack.says, " ".join(str(result).split())), result


def test_watching_changes_neither_bits_nor_graphs_under_the_real_launcher(stack):
    unwatched = endings(run(*command(stack.script, stack.candidate)).stdout)
    script = paritylab.Script(command(stack.script, stack.candidate))
    assert paritylab.tape(script, "tape", 3, dropout="keep", upcast=False, keep_files="kept").steps == 3
    assert unwatched and endings(Path("kept/01-job/output.log").read_text()) == unwatched


def test_a_planted_fault_is_found(stack):
    result = compare(stack, "fault", stop_at_first=True)
    assert result.verdict == "diverged", result
    first = result.first
    assert re.fullmatch(stack.found, f"{first.step} {first.phase} {first.tensor} {first.signature}"), result


def test_recordings_match_experts_that_each_rank_numbers_from_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, words in {"one": "", "two": "2"}.items():
        run(sys.executable, "-m", "paritylab", "record", name, "--", *command("experts", words))
    assert (result := paritylab.diff("one", "two")).ok, result


def test_a_compiled_model_is_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "paritylab", "record", "compiled", "--", *command("inductor", "model"))
    assert paritylab.load("compiled").steps == 3
