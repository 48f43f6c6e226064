import pytest
import torch
from helpers import where
from torch import nn

from paritylab import RecipeError, Resume, RunError, compare
from paritylab.engines import (
    DDP,
    FSDP1,
    FSDP2,
    DeepSpeed,
    FairScaleFSDP,
    FairScaleOffload,
    FairScaleOSS,
    FairScaleShardedDDP,
    Plain,
    TensorParallel,
    ZeRO,
)
from paritylab.examples import mlp, plant

PLAN = {"fc1": "colwise", "fc2": "rowwise"}
MLP = mlp(width=16, rows=12).replace(
    clip_norm=0.2, scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
)


@pytest.mark.parametrize(
    "engine",
    [
        DDP(world_size=3, gradient_as_bucket_view=True, find_unused_parameters=True),
        DDP(reduce_dtype="fp16"),
        DDP(reduce_dtype="bf16"),
        ZeRO(parameters_as_bucket_view=True),
        FSDP2(world_size=4, replicas=2),
        FSDP2(reshard_after_forward=False, param_dtype="bf16"),
        FSDP2(world_size=1, param_dtype="fp16", reduce_dtype="fp32"),
        FSDP1(world_size=3),
        FSDP1(use_orig_params=True, sharding_strategy="shard_grad_op"),
        FSDP1(param_dtype="bf16"),
        TensorParallel(plan=PLAN),
        FairScaleOSS(broadcast_fp16=True),
        FairScaleShardedDDP(reduce_buffer_size=0, reduce_fp16=True),
        FairScaleFSDP(flatten_parameters=False, bucket_cap_mb=0),
        FairScaleFSDP(mixed_precision=True, fp32_reduce_scatter=True),
        FairScaleFSDP(mixed_precision=True, compute_dtype="bf16"),
        FairScaleOffload(auto_shard=True, checkpoint_activation=True, num_microbatches=3),
        DeepSpeed(stage=1),
        DeepSpeed(stage=2, offload_optimizer=True),
        DeepSpeed(stage=3, offload_optimizer=True, offload_param=True),
    ],
    ids=repr,
)
def test_options_are_clean_with_clipping_accumulation_and_a_scheduler(engine):
    result = compare(MLP, MLP.replace(engine=engine, microbatches=2), 4, device="cpu")
    assert result.verdict == "rounding", result


@pytest.mark.parametrize(
    "engine",
    [Plain(), DDP(), FSDP2(), FSDP1(offload=True), FairScaleFSDP(), FairScaleShardedDDP(reduce_buffer_size=0)],
    ids=repr,
)
def test_fp16_with_a_scaler_is_rounding(engine):
    assert compare(MLP, MLP.replace(engine=engine, precision="fp16"), 5, device="cpu").verdict == "rounding"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Plain(), ZeRO()),
        (ZeRO(), Plain()),
        (FairScaleOSS(), Plain()),
        (Plain(), FairScaleOSS(world_size=3)),
        (FSDP2(), FSDP2(world_size=3)),
        (FSDP2(), Plain()),
        (Plain(), FSDP1(use_orig_params=True)),
        (FSDP1(), None),
        (TensorParallel(plan=PLAN), None),
        (FairScaleFSDP(), None),
        (FairScaleOffload(), None),
        (DeepSpeed(stage=2), None),
    ],
    ids=repr,
)
def test_resume_is_clean(before, after):
    result = compare(MLP, MLP.replace(engine=before, resume=Resume(at=2, engine=after)), 4, device="cpu")
    splits_nothing = before.ranks == 1 and after is None
    assert result.verdict == ("identical" if splits_nothing else "rounding"), result


def test_resume_keeps_dropout_and_the_loss_scale_bit_for_bit():
    reference = mlp(dropout=0.2).replace(engine=DDP(), precision="fp16")
    assert compare(reference, reference.replace(resume=Resume(at=2)), 4, device="cpu").verdict == "identical"


def test_resume_refuses_a_checkpoint_that_cannot_move():
    with pytest.raises(RecipeError, match="only under the same engine"):
        MLP.replace(engine=DeepSpeed(), resume=Resume(at=1, engine=Plain()))


@pytest.mark.parametrize("engine", [ZeRO(), FSDP2(), TensorParallel(plan=PLAN), FairScaleOSS()], ids=repr)
def test_a_sharded_reference_is_anchored(engine):
    reference = MLP.replace(engine=engine)
    assert compare(reference, MLP, 3, device="cpu").verdict == "rounding"
    result = compare(reference, plant(MLP, "noisy-gradient", tensor="fc2.weight", step=2, size=1e-3), 3, device="cpu")
    assert where(result) == (2, "gradient", "fc2.weight")


FLATTENING = [
    FSDP1(),
    FSDP1(use_orig_params=True, param_dtype="bf16"),
    DeepSpeed(stage=0),
    DeepSpeed(stage=1),
    DeepSpeed(stage=2, offload_optimizer=True),
    DeepSpeed(stage=3),
    DeepSpeed(stage=3, offload_optimizer=True, offload_param=True),
]


@pytest.mark.parametrize("engine", FLATTENING, ids=repr)
def test_a_reference_with_flat_shards_is_anchored(engine):
    plain = MLP.replace(clip_norm=0.1, microbatches=2)
    reference = plain.replace(engine=engine)
    healthy = compare(reference, plain, 4, device="cpu")
    assert (healthy.verdict, healthy.anchored) == ("rounding", True), healthy
    faulty = compare(reference, plant(plain, "noisy-gradient", tensor="fc2.weight", step=2, size=1e-3), 4, device="cpu")
    assert where(faulty) == (2, "gradient", "fc2.weight") and len(faulty.findings) == 1, faulty


@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16"), (2, "bf16"), (3, "bf16"), (2, "fp16")])
def test_deepspeed_is_anchored_to_itself_with_offload(stage, precision):
    reference = MLP.replace(engine=DeepSpeed(stage=stage), precision=precision, clip_norm=0.1, microbatches=2)
    offloaded = reference.replace(engine=DeepSpeed(stage=stage or 1, offload_optimizer=True))
    result = compare(reference, offloaded, 4, device="cpu")
    assert result.ok and result.anchored, result
    other_decay = offloaded.replace(optimizer=lambda model: torch.optim.AdamW(model.parameters(), weight_decay=0.5))
    assert where(compare(reference, other_decay, 2, device="cpu"))[:2] == (0, "optimizer")


def test_a_reference_that_cannot_be_written_is_judged_by_drift_and_says_so():
    reference = MLP.replace(engine=FairScaleFSDP())
    healthy = compare(reference, MLP, 6, device="cpu")
    assert healthy.verdict == "rounding", healthy
    assert "Only larger faults can be found" in healthy.notes[0]
    faulty = compare(reference, plant(MLP, "scaled-gradient", tensor="fc2.weight", step=3), 6, device="cpu")
    assert where(faulty) == (3, "gradient", "fc2.weight")


def test_ranks_that_own_nothing_are_named():
    reference = MLP.replace(model=lambda: nn.Linear(16, 8))
    result = compare(reference, reference.replace(engine=ZeRO(world_size=3)), 2, device="cpu")
    assert result.verdict == "rounding"
    assert result.owners == {0: ["weight"], 1: ["bias"], 2: []}
    assert result.notes == ["Candidate ranks that own no parameter, and so update nothing: 2."]


def test_offload_explains_what_it_needs_of_the_model():
    recipe = MLP.replace(model=lambda: nn.Linear(16, 8))
    with pytest.raises(RunError, match="auto_shard=True"):
        compare(recipe, recipe.replace(engine=FairScaleOffload()), 1, device="cpu")


def test_a_wrong_master_weight_is_one_finding_although_the_next_output_shows_it_too():
    engine = DeepSpeed(stage=3, offload_optimizer=True, offload_param=True)
    result = compare(mlp().replace(microbatches=2), plant(mlp().replace(engine=engine), "extra-decay", step=3), 7)
    assert [(found.step, found.signature) for found in result.findings] == [(3, "weight decay")]
