"""One rank of a job of two torchrun agents. It leaves what it found in a file of its own."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from paritylab import RecipeError, Resume, compare
from paritylab._core.staging import staged_through_host
from paritylab._launch.torchrun import job_placement
from paritylab.engines import FSDP2
from paritylab.examples import mlp


def every_collective(rank):
    own, other = torch.arange(4.0) + 10 * rank, 1 - rank
    empty = lambda *sizes: [torch.zeros(size) for size in sizes]
    group = dist.new_group([0, 1])
    found = {name: own.clone() for name in ("sum", "mean", "broadcast", "reduce")}
    dist.all_reduce(found["sum"], group=group)
    dist.all_reduce(found["mean"], dist.ReduceOp.AVG, async_op=True).get_future().wait()
    dist.broadcast(found["broadcast"], 1)
    dist.reduce(found["reduce"], 0)
    dist.all_gather(found.setdefault("all_gather", empty(4, 4)), own)
    dist.gather(own, found.setdefault("gather", empty(4, 4)) if rank == 0 else None)
    dist.scatter(found.setdefault("scatter", torch.zeros(2)), list(own.chunk(2)) if rank == 0 else None)
    dist.reduce_scatter(found.setdefault("reduce_scatter", torch.zeros(2)), list(own.chunk(2)))
    dist.all_to_all_single(found.setdefault("all_to_all", torch.zeros(4)), own)
    found["functional sum"] = functional.all_reduce(own, "sum", group) + 0
    # Both receive first, which hangs if receiving blocks.
    pending = dist.irecv(found.setdefault("received", torch.zeros(4)), other), dist.isend(own, other)
    for work in pending:
        work.wait()
    dist.barrier()
    if rank:
        del found["reduce"]  # undefined on this rank
    return {name: torch.cat(value if isinstance(value, list) else [value]).tolist() for name, value in found.items()}


if __name__ == "__main__":
    rank, found = int(os.environ["RANK"]), {}
    for case, visible in {"own GPUs": str(rank), "one GPU for both": "0"}.items():
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        placement = job_placement(2, "cuda", gpus=1)
        found[case] = [placement.backend, placement.devices[rank][0]]
    with mock.patch("socket.gethostname", return_value=f"machine {rank}"), pytest.raises(RecipeError, match="spans 2"):
        compare(mlp(), mlp().replace(resume=Resume(at=1)), 2, device="cpu")
    result = compare(mlp(), mlp().replace(engine=FSDP2()), 2, device="cpu")
    found |= {"verdict": result.verdict, "notes": result.notes, "direct": every_collective(rank)}
    found["left deterministic"] = torch.are_deterministic_algorithms_enabled()
    with staged_through_host("cpu"):
        found["staged"] = every_collective(rank)
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
