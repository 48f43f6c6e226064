"""Quantized optimizers and float8 layers in recipes."""

import pytest
import torch
from helpers import needs, where
from torch import nn

from paritylab import Recipe, compare
from paritylab.examples import plant

RECIPE = Recipe(
    model=lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16)),
    data=lambda step: torch.randn(32, 64),
    loss=lambda model, batch: (model(batch) - batch[:, :16]).square().mean(),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
)


def with_torchao(model):
    import torchao.optim

    return torchao.optim.AdamW8bit(model.parameters(), 1e-3)


def with_bitsandbytes(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), 1e-3)


@pytest.mark.parametrize("optimizer", [with_torchao, with_bitsandbytes])
def test_an_8_bit_optimizer_is_anchored(optimizer):
    needs(optimizer.__name__.removeprefix("with_"))
    reference = RECIPE.replace(optimizer=optimizer)
    assert compare(reference, reference.replace(microbatches=2), 4, device="cpu").verdict == "rounding"
    late = compare(
        reference, plant(reference, "scaled-gradient", tensor="0.weight", step=2, size=1.001), 4, device="cpu"
    )
    assert where(late) == (2, "gradient", "0.weight") and len(late.findings) == 1, late
    against_full = compare(RECIPE, reference, 4, device="cpu")
    assert against_full.ok and "only one side quantizes" in " ".join(against_full.not_checked), against_full


def test_float8_is_declared_and_judged_upcast():
    needs("torchao")

    def in_float8():
        from torchao import float8

        return float8.convert_to_float8_training(RECIPE.model(), config=float8.Float8LinearConfig(emulate=True))

    candidate = RECIPE.replace(model=in_float8, precision="fp8")
    assert (healthy := compare(RECIPE, candidate, 3, device="cpu")).ok and healthy.upcast == "fp32", healthy
    faulty = plant(candidate, "scaled-gradient", tensor="0.weight", step=1, size=1.001)
    assert where(compare(RECIPE, faulty, 3, device="cpu")) == (1, "gradient", "0.weight")
    assert compare(RECIPE, candidate, 3, device="cpu", upcast=False).reason_codes[0] == "float8"
