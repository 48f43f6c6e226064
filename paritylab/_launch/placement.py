"""Which devices the ranks run on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from paritylab._core import RecipeError, counted
from paritylab.engines import DistributedEngine
from paritylab.recipe import Recipe

STAGED = "gloo, staged through the host"


@dataclass(frozen=True)
class Hardware:
    """What there is to run on. Tests replace `HARDWARE`, in order to take the paths of a machine with GPUs."""

    accelerator: str = "cuda"
    count: Callable[[], int] = torch.cuda.device_count  # asks NVML, and so does not start CUDA in the notebook
    driver: str | None = None
    """A module whose `install()` gives a worker's torch the accelerator, where that is not built in."""
    accelerator_backend: str = "nccl"
    host_backend: str = "gloo"
    notes: tuple[str, ...] = ()
    """Notes for the result of every run on the accelerator."""


HARDWARE = Hardware()


@dataclass(frozen=True)
class Placement:
    kind: str
    devices: tuple[tuple[str, str], ...]
    """Each rank's first and second device."""
    backend: str | None
    """The process group's backend. None if no engine needs a process group."""
    threads: int
    notes: tuple[str, ...] = ()
    driver: str | None = None

    @property
    def ranks(self) -> int:
        return len(self.devices)


def gpu_count() -> int:
    return HARDWARE.count()


def on_host(ranks: int, threads: int, *notes: str) -> Placement:
    return Placement("cpu", (("cpu", "cpu"),) * ranks, HARDWARE.host_backend, threads, notes)


def on_gpus(indices: list[tuple[int, int]], gpus: int, threads: int, *notes: str) -> Placement:
    """`indices` are of each rank's first and second GPU on its machine. `gpus` counts those of all machines."""
    kind, ranks = HARDWARE.accelerator, len(indices)
    devices = tuple((f"{kind}:{first}", f"{kind}:{second}") for first, second in indices)
    backend = HARDWARE.accelerator_backend
    if ranks > gpus:
        backend = STAGED
        shared = f"{ranks} ranks shared {counted(gpus, 'GPU')}"
        notes += (f"{shared}, so collectives went through the host and not over NCCL.",)
    return Placement(kind, devices, backend, threads, HARDWARE.notes + notes, HARDWARE.driver)


def place(recipes: tuple[Recipe, ...], device: str | torch.device, gpus: int) -> Placement:
    wanted = str(device).lower()
    if wanted not in ("auto", "cpu", "cuda"):
        raise RecipeError(
            f"device must be 'auto', 'cpu' or 'cuda', but got {device!r}. To choose GPUs, set CUDA_VISIBLE_DEVICES."
        )
    if wanted == "cuda" and not gpus:
        raise RecipeError("device='cuda', but torch sees no GPU. Pass device='auto', or install a CUDA build of torch.")
    engines = [engine for recipe in recipes for engine in recipe.engines]
    ranks = max(engine.ranks for engine in engines)
    threads = max(1, torch.get_num_threads() // ranks)
    split = any(recipe.second_device for recipe in recipes)
    if wanted == "cpu" or not gpus:
        placement = on_host(ranks, threads)
    elif split and gpus >= 2 * ranks:
        placement = on_gpus([(2 * rank, 2 * rank + 1) for rank in range(ranks)], gpus, threads)
    else:
        notes = ["With too few GPUs, each rank's second device was the same as its first."] if split else []
        placement = on_gpus([(rank % gpus, rank % gpus) for rank in range(ranks)], gpus, threads, *notes)
    distributed = ranks > 1 or any(isinstance(engine, DistributedEngine) for engine in engines)
    return placement if distributed else replace(placement, backend=None)
