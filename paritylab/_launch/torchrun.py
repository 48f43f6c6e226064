"""Inside a torchrun job, a comparison runs on that job's ranks and starts no process."""

import dataclasses
import functools
import itertools
import json
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from paritylab._core import RecipeError, World
from paritylab._core.global_state import RandomStream, Switches
from paritylab._launch.job import Event, Job
from paritylab._launch.placement import STAGED, Placement, on_gpus, on_host
from paritylab._launch.worker import configured, failure, group_backend

_placements = itertools.count()


def inside_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


class Seat(NamedTuple):
    """What one rank has to run on."""

    machine: tuple[str, str | None]
    """Equal for the ranks that see the same GPUs, whichever agent started them."""
    gpus: int


@functools.cache
def _job_store() -> dist.Store:
    """The store is there before any process group, whose backend depends on the placement."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"paritylab/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _all_seats(own: Seat, size: int) -> list[Seat]:
    store, number = _job_store(), next(_placements)
    store.set(f"{number}/{os.environ['RANK']}", json.dumps(own))
    found = [json.loads(store.get(f"{number}/{rank}")) for rank in range(size)]
    return [Seat(tuple(machine), gpus) for machine, gpus in found]


def seated(seats: list[Seat], device: str) -> Placement:
    """The same on every rank: had each node decided alone, unequal nodes would choose different backends."""
    size, threads = len(seats), torch.get_num_threads()
    note = f"It ran on the {size} ranks of a torchrun job."
    if device == "cpu" or not any(seat.gpus for seat in seats):
        return on_host(size, threads, note)
    if not all(seat.gpus for seat in seats):
        return on_host(size, threads, note, "Some of the job's nodes have no GPU, so all ranks used the CPU.")
    indices = [seats[:rank].count(seat) % seat.gpus for rank, seat in enumerate(seats)]
    return on_gpus([(index, index) for index in indices], len(set(zip(seats, indices))), threads, note)


def job_placement(ranks: int, device: str, gpus: int, resumes: bool = False) -> Placement:
    """Every rank of the job calls it. `gpus` are this node's."""
    size = int(os.environ["WORLD_SIZE"])
    if ranks > size:
        raise RecipeError(f"The engines need {ranks} ranks, but this torchrun job has {size}. Set world_size={size}.")
    own = Seat((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")), gpus)
    seats = _all_seats(own, size)
    if resumes and len(hosts := {seat.machine[0] for seat in seats}) > 1:
        raise RecipeError(
            f"Resume saves to a temporary folder on one machine, but this torchrun job spans {len(hosts)}. "
            "Compare the resume in a job on one machine, or `paritylab record` the resumed run and diff it."
        )
    placement = seated(seats, device)
    if placement.backend == "nccl" and dist.is_initialized() and "nccl" not in dist.get_backend_config():
        return dataclasses.replace(placement, backend=STAGED)  # the script's own group is gloo
    return placement


class JobRanks:
    """Has the interface of `Workers`. Every rank gets every event, and so the same result."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def events(self) -> Iterator[Event]:
        job, rank = self._job, int(os.environ["RANK"])
        devices = job.placement.devices[rank]
        device = torch.device(devices[0])
        events: list[Event] = []
        # The script gets its switches and its random streams back as they were.
        with Switches().applied(), configured(job, rank), tempfile.TemporaryDirectory(prefix="paritylab-") as scratch:
            stream = RandomStream.current(device)
            if not dist.is_initialized():
                dist.init_process_group(group_backend(job.placement))
            world = World(rank, job.placement.ranks, devices, Path(scratch))
            if (of_rank_0 := world.share(world.scratch)).is_dir():  # on another machine it is not
                world.scratch = of_rank_0
            try:
                job.main(job, world, events.append, lambda step: None)
                events = world.share(events)
            except Exception as error:
                events.append(failure(error, rank, world.position))
            finally:
                stream.install(device)
        yield from events

    def command(self, command: str) -> None:
        """The job's ranks run to the end."""

    def stop(self) -> None:
        """The job's ranks run to the end."""
