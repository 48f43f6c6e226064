import pytest
from torch import nn

from paritylab._launch.budget import needed_bytes, share_of_rank_0
from paritylab.engines import DDP, FSDP2
from paritylab.examples import mlp


@pytest.mark.parametrize(
    ("devices", "reference_ranks", "share"),
    [("0000", 1, 1), ("0000", 4, 1), ("0123", 1, 1), ("0123", 4, 0.25), ("0101", 4, 0.5), ("0101", 2, 0.5)],
)
def test_ranks_that_share_a_gpu_share_its_memory(devices, reference_ranks, share):
    assert share_of_rank_0(1000.0, [f"cuda:{index}" for index in devices], reference_ranks) == 1000 * share


def test_replicas_and_the_free_run_cost_memory_and_shards_and_frozen_weights_less():
    def copies(engine, drift=True, trains=True):
        model = nn.Linear(8, 8, bias=False).requires_grad_(trains)
        return needed_bytes(model, mlp(), mlp().replace(engine=engine), drift, False) / model.weight.nbytes

    assert copies(FSDP2(world_size=2)) == copies(FSDP2(world_size=8)) <= 16
    assert copies(DDP(world_size=3)) - copies(DDP(world_size=2)) == 4  # weights, gradients and two moments
    assert copies(FSDP2(), drift=False) <= 11
    assert copies(FSDP2(), trains=False) < copies(FSDP2()) / 2
