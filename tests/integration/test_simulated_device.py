"""Runs on a SIMULATED device. They find tensors on the wrong device, and prove nothing of real kernels or NCCL."""

import json
import os
import sys

import pytest
import simulated_device
import torch
from helpers import ROOT, run, where
from torch import nn
from torch.nn.utils import rnn

import paritylab
from paritylab import Recipe, Resume, compare, engines, sweep
from paritylab.examples import mlp, plant

MLP = mlp(width=8, rows=8, dropout=0.1)
ENGINES = [
    engines.Plain(),
    engines.DDP(),
    engines.ZeRO(),
    engines.FSDP1(offload=True),
    engines.FSDP2(offload=True),
    engines.TensorParallel(plan={"fc1": "colwise", "fc2": "rowwise"}),
]


@pytest.mark.parametrize("engine", ENGINES, ids=repr)
def test_a_run_is_clean_through_a_resume_and_up_to_its_fault(engine):
    base = MLP if engine.data_ranks == engine.ranks else mlp(width=8, rows=8)  # split layers draw other masks
    candidate = plant(base.replace(engine=engine, resume=Resume(at=1)), "scaled-gradient", tensor="fc2.weight", step=2)
    with simulated_device.running() as usage:
        result = compare(base.replace(microbatches=engine.data_ranks), candidate, 3)
    assert where(result) == (2, "gradient", "fc2.weight")
    assert result.environment["device"] == "sim" and simulated_device.LABEL in result.notes
    assert all(usage.per_step("kernel", rank)[2] and usage.per_step("wait", rank)[2] for rank in range(engine.ranks))


def test_a_sweep():
    with simulated_device.running():
        swept = sweep(MLP.replace(microbatches=2), {"engine": [engines.DDP(), engines.FSDP2()]}, 2, candidate=MLP)
    assert set(swept.table.verdict) <= {"identical", "rounding"}


def test_lengths_and_packed_sequences_in_a_batch():
    def data(step):
        padded, lengths = torch.randn(3, 4, 2), torch.tensor([4, 2, 1])
        return padded, lengths, rnn.pack_padded_sequence(padded, lengths, batch_first=True)

    def loss(model, batch):
        padded, lengths, packed = batch
        assert packed.batch_sizes.is_cpu and not packed.data.is_cpu
        return model(rnn.pack_padded_sequence(padded, lengths, batch_first=True).data + packed.data).square().mean()

    recipe = Recipe(model=lambda: nn.Linear(2, 1), data=data, loss=loss, optimizer=MLP.optimizer)
    with simulated_device.running():
        assert compare(recipe, recipe, 1).verdict == "identical"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    done = run(sys.executable, ROOT / "tests/scripts/on_simulated_device.py", folder, env=environment)
    return json.loads(done.stdout.splitlines()[-1]), folder


@pytest.mark.xdist_group("simulated script")
class TestInAScript:
    def test_the_device_refuses_what_cuda_refuses_and_counts(self, script):
        found, _ = script
        assert "same device" in found["mixed"] and "numpy" in found["numpy"] and not found["scalar"]
        assert (found["item"], found["foreach"]) == ({"kernel": 2, "wait": 1}, {"kernel": 1})

    def test_a_recipes_device_tensors_arrive_on_the_ranks_own_device(self, script):
        found, _ = script
        assert found["shipped from the device"] == [["cpu", [1, 1, 1]], ["sim", [1, 1, 1]]]
        assert found["shipped from the host"] == [["cpu", [1, 1, 1]]] * 2

    def test_recordings(self, script):
        _, folder = script
        assert all(paritylab.diff(folder / "plain", folder / name).verdict == "identical" for name in ("ddp", "fsdp2"))
        assert where(paritylab.diff(folder / "plain", folder / "faulty"))[0] == 2
