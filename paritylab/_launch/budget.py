"""Refusing, before training starts, a comparison that will not fit in memory."""

import contextlib
from pathlib import Path

import psutil
import torch
from torch import nn

from paritylab._core import RecipeError, World
from paritylab._launch.placement import Placement
from paritylab.engines import FSDP1, FSDP2, DeepSpeed, FairScaleFSDP, TensorParallel
from paritylab.recipe import Recipe

# In copies of the trained parameters, under Adam. A frozen parameter counts once wherever its values are held.
_RUN = 4
"""Parameters, gradients and two moments."""
_ANCHOR = 6.5
"""A run, the parameters that its step began with, a twin's gradients, and shards in transit."""
_SHARDING = (FSDP1, FSDP2, DeepSpeed, FairScaleFSDP, TensorParallel)


def _replicas(recipe: Recipe) -> int:
    """How many ranks hold everything."""
    return max(getattr(e, "replicas", 1) if isinstance(e, _SHARDING) else e.ranks for e in recipe.engines)


def needed_bytes(model: nn.Module, reference: Recipe, candidate: Recipe, drift: bool, converted: bool) -> float:
    """Over all ranks, without activations."""
    sizes = [(parameter.nbytes, parameter.requires_grad) for parameter in model.parameters()]
    trained, frozen = (sum(size for size, trains in sizes if trains == wanted) for wanted in (True, False))
    runs = [candidate, *[reference] * drift]
    # Clipping keeps the raw gradients beside the clipped ones.
    copies = sum(_replicas(run) * (_RUN + (run.clip_norm is not None)) for run in runs) + _replicas(reference) * _ANCHOR
    copies += bool(candidate.engine.compute_format) + _RUN * converted
    return trained * copies + frozen * (sum(map(_replicas, runs)) + 4 * _replicas(reference) + converted)


def _free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container limit
        limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
        cached = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())["file"]
        free = min(free, limit - used + int(cached))
    return free


def share_of_rank_0(needed: float, devices: list[str], reference_ranks: int) -> float:
    """What falls on the first rank's GPU, which other ranks may share. Most of it lies on the reference's ranks."""
    holders = devices[:reference_ranks]
    return needed * max(devices.count(devices[0]) / len(devices), holders.count(devices[0]) / len(holders))


def check_fits(needed: float, world: World, placement: Placement, reference_ranks: int) -> None:
    free = _free_host_memory()
    if world.device.type == "cuda":
        needed = share_of_rank_0(needed, [first for first, _ in placement.devices], reference_ranks)
        free = torch.cuda.mem_get_info(world.device)[0]
    if needed > free:
        raise RecipeError(
            f"This comparison needs about {needed / 2**30:.1f} GiB on {world.device} before activations, and "
            f"{free / 2**30:.1f} GiB is free. Pass drift=False, use a smaller model, or record each run on its own "
            "with `paritylab record` and compare them with `paritylab diff`."
        )
