import pytest
import torch
from helpers import hooked, needs, where
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from paritylab import Recipe, Resume, compare
from paritylab.engines import DDP, FSDP1, FSDP2, DeepSpeed, FairScaleOffload, Plain, ZeRO
from paritylab.examples import convnet, gpt, mlp


@pytest.mark.parametrize(
    "change",
    [
        {"checkpoint": "blocks.*"},
        {"checkpoint": "blocks.*", "checkpoint_kind": "reentrant"},
        {"checkpoint": "blocks.*", "checkpoint_kind": "fairscale"},
        {"checkpoint": ["blocks.1"], "compile": "aot_eager"},
        {"second_device": "blocks.1"},
    ],
    ids=str,
)
def test_recomputing_compiling_and_splitting_keep_dropout_in_step(change, device):
    needs("fairscale" if change.get("checkpoint_kind") == "fairscale" else None)
    reference = gpt(width=16, context=8, dropout=0.1)
    result = compare(reference, reference.replace(**change), 3, device=device)
    assert result.ok, result


def test_sync_batchnorm_matches_the_whole_batch_and_plain_batchnorm_does_not(device):
    reference = convnet()
    candidate = reference.replace(engine=DDP(world_size=2))
    synced = compare(reference, candidate.replace(sync_batchnorm=True), 4, device=device)
    assert synced.verdict == "rounding", synced
    assert any("SyncBatchNorm" in label for label in synced.stand_ins) == (device == "cpu")
    split = compare(reference, candidate, 2, device=device)
    assert where(split) == (0, "forward", "block1.norm")
    assert split.first.signature == "batch split"


def test_the_loss_sees_original_attributes_and_a_process_group_of_its_own_side(device):
    recipe = mlp(width=16, rows=12)

    def loss(model, batch):
        assert isinstance(model, nn.Sequential) and model.head.out_features == 8
        assert next(iter(dict(model.named_parameters()))) == "fc1.weight"
        return recipe.loss(model, batch)

    def alone(run):
        assert not torch.distributed.is_initialized()

    reference = recipe.replace(loss=loss)
    candidate = reference.replace(engine=DDP(world_size=2))
    assert compare(hooked(reference, after_step=alone), candidate, 2, device=device).ok


@pytest.mark.gpu
def test_inductor_draws_the_dropout_masks_of_the_eager_run():
    needs("triton")
    reference = mlp(dropout=0.2)
    result = compare(reference, reference.replace(compile="inductor"), 3, device="cuda")
    assert result.ok, result


def test_attention_kernels_that_draw_their_own_masks_are_inconclusive_and_no_fault(device):
    def attending(kernel, rate=0.1, factor=1):
        def loss(model, batch):
            with sdpa_kernel(kernel):
                heads = model(batch).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
                mixed = nn.functional.scaled_dot_product_attention(*heads, dropout_p=rate)
            return mixed.float().square().mean() * factor

        data, optimizer = lambda step: torch.randn(4, 64, 16), lambda model: torch.optim.SGD(model.parameters(), 0.1)
        return Recipe(model=lambda: nn.Linear(16, 192), data=data, loss=loss, optimizer=optimizer)

    plain, fused = [SDPBackend.MATH], [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    result = compare(attending(plain), attending(fused), 2, device=device)
    assert result.ok if device == "cpu" else list(result.reason_codes) == ["other_random_numbers"], result
    assert (result := compare(attending(plain, 0), attending(fused, 0), 2, device=device)).ok, result
    assert where(compare(attending(fused), attending(fused, factor=2), 2, device=device))[0] == 0


def test_a_draw_that_changes_nothing_is_not_blamed_for_a_wrong_gradient(device):
    recipe = mlp()

    def loss(model, batch):
        torch.rand([])  # as LayerDrop does
        return recipe.loss(model, batch)

    def skew(module, inputs, output):
        output.register_hook(lambda gradient: gradient * torch.linspace(1, 2, output.shape[1], device=output.device))

    def spoilt():
        model = recipe.model()
        model.fc1.register_forward_hook(skew)
        return nn.Sequential(nn.Sequential(model, nn.Tanh()))

    reference = recipe.replace(loss=loss, model=lambda: nn.Sequential(nn.Sequential(recipe.model(), nn.Tanh())))
    result = compare(reference, reference.replace(model=spoilt, checkpoint="0"), 1, device=device)
    assert (result.first.phase, result.first.signature) == ("gradient", "unknown"), result


def test_the_lengths_of_packed_sequences_stay_on_the_host(device):
    def loss(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False)
        return model(packed)[1].square().mean()

    reference = Recipe(
        model=lambda: nn.GRU(4, 8),
        data=lambda step: (torch.randn(6, 5, 4), torch.randint(1, 6, (6,))),
        loss=loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    )
    result = compare(reference, reference.replace(engine=DDP()), 3, device=device)
    assert result.ok, result


def wide_mlp(device):
    """On a GPU, so wide that a gradient read before its copy has landed would show."""
    return mlp(width=1024 if device == "cuda" else 16)


@pytest.mark.parametrize("engine", [FSDP1(offload=True), FSDP2(offload=True)], ids=repr)
def test_offload_with_a_scaler_keeps_the_state_on_the_host_and_computes_on_the_device(engine, device):
    def loss(model, batch):
        outputs = model(batch[0])
        assert outputs.device.type == device
        return nn.functional.cross_entropy(outputs, batch[1])

    def on_host(run):
        parts = [part for name in run.shapes for part in (run.parameter(name), run.state(name, "exp_avg"))]
        assert {part.device.type for part in parts if part.numel()} == {"cpu"}

    reference = wide_mlp(device).replace(loss=loss)
    candidate = hooked(reference.replace(engine=engine, precision="fp16"), after_step=on_host)
    result = compare(reference, candidate, 3, device=device)
    assert result.ok, result
    assert bool(result.stand_ins) == (device == "cpu")


@pytest.mark.gpu
def test_deepspeeds_host_gradients_are_read_after_their_copy():
    needs("deepspeed")
    reference = wide_mlp("cuda")
    result = compare(reference, reference.replace(engine=DeepSpeed(stage=2, offload_optimizer=True)), 3, device="cuda")
    assert result.ok, result


@pytest.mark.parametrize("engine", [FSDP2(offload=True), FairScaleOffload(wait_for_copies=True)], ids=repr)
def test_resume_under_offload_keeps_buffers_and_bits(engine, device):
    needs(engine.library)
    reference = convnet(size=8).replace(engine=engine)
    result = compare(reference, reference.replace(resume=Resume(at=2)), 4, device=device)
    assert result.verdict == "identical", result


def test_resume_keeps_the_devices_random_stream_and_the_loss_scale(device):
    reference = mlp(dropout=0.2).replace(precision="fp16")
    result = compare(reference, reference.replace(resume=Resume(at=2)), 4, device=device)
    assert result.verdict == "identical", result


def test_state_lost_in_a_resume_under_another_engine_is_named(device):
    def forget(run):
        if run.step == 2:
            run.state("fc2.weight", "exp_avg").zero_()

    candidate = mlp().replace(engine=ZeRO(), resume=Resume(at=2, engine=Plain()))
    result = compare(mlp(), hooked(candidate, after_wrap=forget), 4, device=device)
    assert where(result) == (2, "optimizer", "fc2.weight.exp_avg")
