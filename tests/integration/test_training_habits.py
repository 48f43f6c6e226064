"""Lists of optimizers, parameters outside the model, meta models, 2-D meshes and DeepSpeed's JSON, in real runs."""

import json
from dataclasses import dataclass

import pytest
import torch
from helpers import ROOT, hooked, run, torchrun, where
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import StepLR

from paritylab import Resume, RunError, compare
from paritylab.engines import DDP, FSDP1, FSDP2, FairScaleShardedDDP, TensorParallel, ZeRO
from paritylab.examples import mlp

PLAN = {"fc1": "colwise", "fc2": "rowwise"}
MLP = mlp(width=14, rows=12)  # 14 rows of weights split unevenly over 2 x 2 ranks


def two_optimizers(model):
    weights, biases = ([p for name, p in model.named_parameters() if end in name] for end in ("weight", "bias"))
    return [SGD(weights, lr=0.05, momentum=0.9), AdamW(biases, lr=3e-3)]


TWO = MLP.replace(optimizer=two_optimizers, scheduler=[lambda o: StepLR(o, 1, 0.8), None], clip_norm=0.2)


@pytest.mark.parametrize("engine", [ZeRO(), FairScaleShardedDDP(reduce_buffer_size=0)], ids=repr)
def test_a_list_of_optimizers_is_clean_with_clipping_schedules_and_a_resume(engine):
    result = compare(TWO, TWO.replace(engine=engine, resume=Resume(at=2)), 4, device="cpu")
    assert result.verdict == "rounding", result


def test_a_fault_in_the_second_optimizer_is_found():
    def raise_rate(run):
        if run.step == 1:
            run.optimizer[1].param_groups[0]["lr"] *= 2

    result = compare(TWO, hooked(TWO, after_step=raise_rate), 3, device="cpu")
    assert where(result)[:2] == (2, "optimizer") and "bias" in result.first.tensor


def test_fsdp1_says_that_it_cannot_save_unlike_optimizers():
    with pytest.raises(RunError, match="FSDP1 cannot save optimizers of different classes"):
        compare(TWO, TWO.replace(engine=FSDP1(use_orig_params=True), resume=Resume(at=1)), 2, device="cpu")


def test_a_temperature_outside_the_model_is_resumed_and_compared():
    temperature = nn.Parameter(torch.ones(1))
    recipe = MLP.replace(
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]) * temperature, batch[1]),
        optimizer=lambda model: AdamW([*model.parameters(), temperature], lr=3e-3),
    )
    assert compare(recipe, recipe.replace(resume=Resume(at=2)), 3, device="cpu").verdict == "identical"
    unreduced = compare(recipe, recipe.replace(engine=DDP()), 1, device="cpu")
    assert where(unreduced) == (0, "gradient", "outside_model.0")


def test_a_meta_model_with_a_stateless_optimizer_starts_and_resumes_like_an_eager_one():
    def on_meta():
        with torch.device("meta"):
            return MLP.model()

    reference = MLP.replace(optimizer=lambda model: SGD(model.parameters(), lr=0.1), scheduler=lambda o: StepLR(o, 1))
    result = compare(reference, reference.replace(model=on_meta, engine=FSDP2(), resume=Resume(at=1)), 3, device="cpu")
    assert result.verdict == "rounding", result


def test_tensor_parallel_under_fsdp2_is_clean_with_uneven_strided_shards():
    candidate = TWO.replace(engine=FSDP2(world_size=4, tensor_parallel=2, plan=PLAN), resume=Resume(at=1))
    result = compare(TWO, candidate, 3, device="cpu")
    assert result.verdict == "rounding", result


def test_split_and_unsplit_layers_share_one_loss_scale():
    result = compare(MLP, MLP.replace(engine=TensorParallel(plan=PLAN), precision="fp16"), 2, device="cpu")
    assert result.verdict == "rounding", result


@dataclass(frozen=True, kw_only=True)
class _Reversed(DDP):
    def data_rank(self, rank):
        return self.world_size - 1 - rank


def test_an_engine_chooses_each_ranks_part_of_the_batch():
    def loss(model, batch):
        assert torch.equal(batch[1], MLP.data(0)[1].chunk(2)[1 - torch.distributed.get_rank()])
        return MLP.loss(model, batch)

    assert compare(MLP, MLP.replace(engine=_Reversed(), loss=loss), 1, device="cpu").verdict == "rounding"


def test_deepspeed_follows_the_users_config(tmp_path):
    run(*torchrun(2), ROOT / "tests/scripts/deepspeed_configs.py", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    for name in ("auto", "bf16", "fp16 overflow", "own scheduler"):
        assert results[name]["verdict"] == "rounding", results[name]["text"]
    assert results["fp16 fault"]["first"] == [2, "gradient", "fc2.weight", pytest.approx(2, abs=0.01)]
    assert results["own optimizer"]["first"][:2] == [0, "optimizer"]
    scales = [float((tmp_path / f"scale{step}").read_text()) for step in (0, 3)]
    assert scales[0] > scales[1]  # it did overflow
