"""Placement on machines whose GPUs are pretended."""

import pytest

from paritylab._launch.placement import STAGED, place
from paritylab._launch.torchrun import Seat, seated
from paritylab.engines import DDP, FSDP2
from paritylab.examples import mlp


def placed(engine, gpus, device="auto", **changes):
    return place((mlp(), mlp().replace(engine=engine, **changes)), device, gpus)


def first_devices(placement):
    return [first for first, _ in placement.devices]


def test_ranks_get_gpus_of_their_own_where_there_are_enough():
    assert (placed(FSDP2(), 2).backend, first_devices(placed(FSDP2(), 2))) == ("nccl", ["cuda:0", "cuda:1"])
    assert placed(DDP(), 4, second_device="fc2").devices == (("cuda:0", "cuda:1"), ("cuda:2", "cuda:3"))
    assert place((mlp(),), "auto", 1).backend is None


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_sharded_ranks_share_a_gpu(device):
    shared = placed(FSDP2(offload=True), 1, device)
    assert (shared.kind, shared.backend, first_devices(shared)) == ("cuda", STAGED, ["cuda:0", "cuda:0"])
    assert "2 ranks shared 1 GPU" in shared.notes[0]


def node(name, ranks, gpus, visible=None):
    return [Seat((name, visible), gpus)] * ranks


@pytest.mark.parametrize(
    ("seats", "indices", "backend"),
    [
        (node("a", 8, 8) + node("b", 8, 8), [*range(8), *range(8)], "nccl"),
        (node("a", 2, 2) + node("b", 2, 1), [0, 1, 0, 0], STAGED),
        (node("a", 2, 1) + node("b", 1, 8), [0, 0, 0], STAGED),
        (node("a", 2, 4) + node("a", 2, 4), [0, 1, 2, 3], "nccl"),
        (node("a", 1, 1, visible="0") + node("a", 1, 1, visible="1"), [0, 0], "nccl"),
    ],
)
def test_a_torchrun_rank_gets_a_gpu_of_its_own_node(seats, indices, backend):
    placement = seated(seats, "auto")
    assert (first_devices(placement), placement.backend) == ([f"cuda:{index}" for index in indices], backend)


def test_a_torchrun_job_uses_the_cpu_if_asked_or_if_a_node_has_no_gpu():
    assert seated(node("a", 2, 2), "cpu").kind == "cpu"
    mixed = seated(node("a", 1, 1) + node("b", 1, 0), "auto")
    assert mixed.kind == "cpu" and "no GPU" in mixed.notes[-1]
