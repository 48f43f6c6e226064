"""Recording a loop that trains on the device."""

import contextlib
import sys

import pytest
import torch
from helpers import run_from_checkout, where

from paritylab import diff, record
from paritylab.examples import mlp

# Wide enough to be stored as sketches.
RECIPE = mlp(width=64)


def train(folder, device, microbatches=1, dtype=None, edit=lambda model, step: None):
    """Returns the final parameters. Without a folder, nothing is recorded."""
    torch.manual_seed(0)
    model = RECIPE.model().to(device)
    optimizer = RECIPE.optimizer(model)
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=dtype == torch.float16)
    with record(folder, model, optimizer) if folder else contextlib.nullcontext():
        for step in range(4):
            edit(model, step)
            optimizer.zero_grad()
            for part in zip(*(tensor.to(device).chunk(microbatches) for tensor in RECIPE.data(step))):
                with torch.autocast(device, dtype, enabled=dtype is not None):
                    loss = RECIPE.loss(model, part) / microbatches
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return list(model.parameters())


def doubling(model, step):
    if step == 2:
        model.fc2.weight.register_hook(lambda gradient: 2 * gradient)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_recording_changes_no_bit_and_tells_rounding_from_a_fault(dtype, device, tmp_path):
    recorded = train(tmp_path / "reference", device, dtype=dtype)
    assert all(map(torch.equal, recorded, train(None, device, dtype=dtype)))
    train(tmp_path / "healthy", device, 2, dtype)
    healthy = diff(tmp_path / "reference", tmp_path / "healthy")
    assert healthy.ok, healthy
    train(tmp_path / "faulty", device, 2, dtype, doubling)
    assert where(diff(tmp_path / "reference", tmp_path / "faulty")) == (2, "gradient", "fc2.weight")


def test_digests_tell_equal_runs_from_those_one_bit_apart(device, tmp_path):
    def last_bit(model, step):
        if step == 3:
            model.fc2.weight.data.view(torch.int32)[5, 7] ^= 1

    for name in ("one", "two"):
        train(tmp_path / name, device)
    train(tmp_path / "nudged", device, edit=last_bit)
    assert diff(tmp_path / "one", tmp_path / "two").verdict == "identical"
    assert diff(tmp_path / "one", tmp_path / "nudged").verdict == "rounding"


SCRIPT = """
import sys, torch
from paritylab.examples import mlp

recipe = mlp(width=64)
torch.manual_seed(0)
model = recipe.model().to(sys.argv[1])
optimizer = recipe.optimizer(model)
for step in range(4):
    optimizer.zero_grad()
    recipe.loss(model, [tensor.to(sys.argv[1]) for tensor in recipe.data(step)]).backward()
    optimizer.step()
"""


@pytest.mark.gpu
def test_an_unchanged_script_on_the_gpu_agrees_with_a_loop_on_the_cpu(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run_from_checkout(
        sys.executable, "-m", "paritylab", "record", tmp_path / "gpu", "--", sys.executable, script, "cuda"
    )
    train(tmp_path / "cpu", "cpu")
    result = diff(tmp_path / "cpu", tmp_path / "gpu")
    assert result.ok, result
