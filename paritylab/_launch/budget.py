"""Refusing, before training starts, a comparison or a rerun that will not fit in memory."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from paritylab._core import ParityError, RecipeError, World
from paritylab._core.words import in_units
from paritylab._launch.placement import Placement
from paritylab.engines import FSDP1, FSDP2, DeepSpeed, FairScaleFSDP, TensorParallel
from paritylab.recipe import Recipe

# In copies of the trained parameters, under Adam. A frozen parameter counts once wherever its values are held.
_RUN = 4
"""Parameters, gradients and two moments."""
_ANCHOR = 6.5
"""A run, the parameters that its step began with, a twin's gradients, and shards in transit."""
_UNTRACED, _TRACED = (2, 0), (7, 27)
"""What a script's rerun holds, in copies of the weights and of the modules' outputs, as measured on transformers.

Tracing keeps every operator's result and gradient, of the candidate, the reference and a twin.
"""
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


def free_host_memory() -> int:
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
    free = free_host_memory()
    if world.device.type == "cuda":
        needed = share_of_rank_0(needed, [first for first, _ in placement.devices], reference_ranks)
        free = torch.cuda.mem_get_info(world.device)[0]
    if needed > free:
        raise RecipeError(
            f"This comparison needs about {needed / 2**30:.1f} GiB on {world.device} before activations, and "
            f"{free / 2**30:.1f} GiB is free. Pass drift=False, use a smaller model, or record each run on its own "
            "with `paritylab record` and compare them with `paritylab diff`."
        )


@dataclasses.dataclass
class Footprint:
    """The bytes that one step of the larger job holds, over all its ranks."""

    weights: int = 0
    activations: int = 0
    """Of the modules' outputs."""

    def add(self, reports: Sequence[dict[str, Any]]) -> None:
        for name in ("weights", "activations"):
            setattr(self, name, max(getattr(self, name), sum(report.get(name, 0) for report in reports)))

    def check_fits(self, what: str, traces: bool, widened: bool) -> None:
        """A `widened` rerun is upcast from half precision."""
        weights, activations = _TRACED if traces else _UNTRACED
        needed = (weights * self.weights + activations * self.activations) * (1 + widened)
        if needed > (free := free_host_memory()):
            raise ParityError(
                f"{what} would need about {in_units(needed)} of memory here, and {in_units(free)} is free. It copies "
                f"the weights ({in_units(self.weights)}) and the values of one step ({in_units(self.activations)} of "
                "module outputs) several times. Check the job with fewer layers or a smaller batch, and locate there."
            )
