"""The formats and kernels of a GPU. The TF32 tests are the GPU half of notebook 02."""

import pytest
import torch
from helpers import hooked, where
from torch import nn

from paritylab import Recipe, compare, sweep
from paritylab.engines import DDP, FSDP2, ZeRO
from paritylab.examples import convnet, gpt, mlp, plant


def needs_tf32(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")


def modest_loss_scale(run):
    """So that the step with the fault is not skipped for overflow."""
    if run.scaler:
        run.scaler.load_state_dict(run.scaler.state_dict() | {"scale": 1024.0})


def small_gpt(**options):
    return gpt(**{"layers": 1, "width": 32, "rows": 4, "context": 16} | options)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("reference", "engine", "tensor"),
    [
        pytest.param(small_gpt(), FSDP2(), "blocks.0.attention.value.weight", id="attention"),
        pytest.param(convnet(batchnorm=False, size=8), DDP(), "block2.conv.weight", id="convolution"),
    ],
)
def test_a_coarser_format_is_clean_until_a_planted_fault(reference, engine, tensor, precision, device):
    candidate = hooked(reference.replace(engine=engine, precision=precision), after_wrap=modest_loss_scale)
    faulty = plant(candidate, "scaled-gradient", tensor=tensor, step=3, size=1.5)
    assert where(compare(reference, faulty, 4, device=device)) == (3, "gradient", tensor)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fused_attention_repeats_bit_for_bit(precision, device):
    """On a GPU the two formats take different kernels, whose backward passes add up blocks of keys in any order."""
    recipe = small_gpt(width=256, context=1024) if device == "cuda" else small_gpt()
    recipe = recipe.replace(precision=precision)
    result = compare(recipe, recipe, 3, device=device)
    assert result.verdict == "identical", result


def test_dropout_in_bf16_against_fp32_is_no_false_alarm(device):
    """CUDA's fused dropout draws different masks for other widths of number."""
    reference = small_gpt(dropout=0.1)
    result = compare(reference, reference.replace(precision="bf16"), 4, device=device)
    assert result.ok, result


def tf32_drift(device):
    """Typical of the first step's gradients."""
    reference = mlp(width=128, rows=64)
    result = compare(reference, reference.replace(precision="tf32"), 4, device=device)
    assert result.verdict == "rounding", result
    assert any("emulated" in label for label in result.stand_ins) == (device == "cpu")
    return result.table.query("step == 0 and phase == 'gradient'").drift.median()


def test_declared_tf32_is_rounding_and_labelled_where_emulated(device):
    needs_tf32(device)
    assert 1e-5 < tf32_drift(device) < 1e-2


@pytest.mark.gpu
def test_real_tf32_drifts_about_as_far_as_its_emulation():
    """Some kernels cut off the bits that the emulation rounds, which costs a few times more."""
    needs_tf32("cuda")
    assert 1 / 3 < tf32_drift("cuda") / tf32_drift("cpu") < 10


def test_a_sweep_shows_that_tf32_opens_the_gap_and_zero_does_not(device):
    needs_tf32(device)
    # Wider than the notebook's, since cuBLAS may leave very small products in fp32.
    reference = Recipe(
        model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)),
        data=lambda step: torch.randn(64, 64),
        loss=lambda model, batch: model(batch).abs().sum(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        loss_weight="sum",
        engine=DDP(),
    )
    candidate = reference.replace(engine=ZeRO(parameters_as_bucket_view=True), second_device="2")
    cases = sweep(reference, {"precision": ["fp32", "tf32"]}, 4, candidate=candidate, device=device, progress=False)
    assert cases.table.ok.all(), cases
    fp32, tf32 = (cases.result(precision=precision) for precision in ("fp32", "tf32"))
    assert fp32.table.query("step == 0").drift.max() < 1e-5 < tf32.table.query("step == 0").drift.max()
    assert not tf32.with_tolerance("fp32").ok
