"""How ranks are set up: collectives staged through the host, several nodes, and the switches that they start with."""

import json
import os
import subprocess

import pytest
import torch
from helpers import ROOT, hooked, torchrun, where
from scripts import handwritten

from paritylab import Recipe, compare
from paritylab._launch import placement
from paritylab.engines import FSDP1, FSDP2
from paritylab.examples import plant

RECIPE = Recipe(
    model=handwritten.make_model,
    data=handwritten.make_batch,
    loss=handwritten.compute_loss,
    optimizer=handwritten.make_optimizer,
)


@pytest.mark.parametrize("engine", [FSDP1(), FSDP2(offload=True)], ids=repr)
def test_staging_changes_no_bit_and_hides_no_fault(engine, monkeypatch, tmp_path):
    def trained(backend):
        def save(run):
            if run.step == 1:
                torch.save(handwritten.final_parameters(run.wrapper), tmp_path / f"{run.rank}.pt")

        monkeypatch.setattr(placement, "HARDWARE", placement.Hardware(host_backend=backend))
        candidate = hooked(RECIPE.replace(engine=engine), after_step=save)
        candidate = plant(candidate, "scaled-gradient", tensor="2.weight", step=2, size=1.01)
        result = compare(RECIPE.replace(microbatches=2), candidate, 3, device="cpu")
        assert result.environment["backend"] == backend
        assert where(result) == (2, "gradient", "2.weight") and len(result.findings) == 1
        return torch.load(tmp_path / "0.pt")

    staged, direct = trained(placement.STAGED), trained("gloo")
    assert len(staged) == 6 and all(map(torch.equal, staged, direct))


def test_two_torchrun_agents_as_two_nodes(tmp_path):
    launch = [*torchrun(1), "--nnodes=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    script = [ROOT / "tests/scripts/two_nodes.py", tmp_path]
    agents = [subprocess.Popen([*launch, f"--node-rank={node}", *script], env=environment) for node in range(2)]
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["own GPUs"] == ["nccl", "cuda:0"]
        assert found["one GPU for both"] == [placement.STAGED, "cuda:0"]
        assert (found["verdict"], found["notes"]) == ("rounding", ["It ran on the 2 ranks of a torchrun job."])
        assert not found["left deterministic"]
        assert found["staged"] == found["direct"] and found["staged"]["sum"] == [10, 12, 14, 16]


def test_compiled_dropout_draws_the_masks_of_eager_code():
    def compiled_loss(model, batch):
        # Inductor's decompositions, which replace dropout, without its slow C++ compiler.
        return torch.compile(RECIPE.loss, backend="aot_eager_decomp_partition")(model, batch)

    result = compare(RECIPE, RECIPE.replace(loss=compiled_loss), 1, device="cpu")
    assert result.verdict == "rounding", result
