"""One rank's view of the job: its devices, the process groups, and messages between ranks."""

import contextlib
import datetime
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paritylab._core.torch_private import group_count, set_default_group, set_group_count

# The supervisor decides when a rank has hung, and a pause may last any time.
FOREVER = datetime.timedelta(days=30)
_GROUPS_PER_BUILD = 1000


class World:
    def __init__(
        self,
        rank: int,
        size: int,
        devices: tuple[str, str],
        scratch: Path,
        report: Callable[[str, int, str], None] = lambda side, step, phase: None,
    ) -> None:
        self.rank, self.size, self.scratch = rank, size, scratch
        self.device, self.second_device = map(torch.device, devices)
        self._report = report
        self.position = ("", 0, "start")
        self.upcast: Any = None
        """In an upcast run, the `RecipeUpcast` that surrounds the recipes' code."""
        self._everyone = dist.group.WORLD if dist.is_initialized() else None
        self._groups: dict[int, Any] = {size: self._everyone}
        # A group of our own, so that a user's stray collective cannot pair up with one of ours.
        self._messages = dist.new_group(backend="gloo", timeout=FOREVER) if size > 1 else None
        self._on_device = size > 1 and "nccl" in str(dist.get_backend())
        self._next_group = group_count()

    @classmethod
    def alone(cls) -> "World":
        """A world of one process, for tensors that were read from files. It ignores any process group."""
        world = cls.__new__(cls)
        world.rank, world.size = 0, 1
        return world

    @property
    def is_rank_0(self) -> bool:
        return self.rank == 0

    def widening(self, side: str) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the user's code. It gives the dispatch mode of an upcast run, and otherwise None."""
        return self.upcast.running(side) if self.upcast else contextlib.nullcontext()

    def report(self, side: str, step: int, phase: str) -> None:
        self.position = side, step, phase
        self._report(side, step, phase)

    def prepare_build(self, ranks: int | None) -> None:
        """Every rank calls this before any of them builds a model on the first `ranks`."""
        if self._everyone is None:
            return
        # Groups are named by a counter, which ranks that sit a build out would not advance.
        self._next_group += _GROUPS_PER_BUILD
        set_group_count(self._next_group)
        if ranks is not None and ranks not in self._groups:
            self._groups[ranks] = dist.new_group(list(range(ranks)), timeout=FOREVER)

    @contextlib.contextmanager
    def narrowed(self, ranks: int | None) -> Iterator[None]:
        """Make torch.distributed look like a job of `ranks` ranks; with None, like no distributed job at all."""
        if self._everyone is None:
            yield
            return
        set_default_group(None if ranks is None else self._groups[ranks])
        try:
            yield
        finally:
            set_default_group(self._everyone)

    def share(self, value: Any) -> Any:
        """Rank 0's `value`, on every rank."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, 0, self._messages, torch.device("cpu"))
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, pickle.dumps(value, pickle.HIGHEST_PROTOCOL), self._messages)
        return [value if rank == self.rank else pickle.loads(sent) for rank, sent in enumerate(gathered)]

    def send(self, data: Tensor, rank: int) -> None:
        if self._on_device and not data.is_cpu:
            dist.send(data.to(self.device).view(torch.uint8), rank, self._everyone)
        else:
            dist.send(data.cpu().view(torch.uint8), rank, self._messages)

    def receive(self, count: int, dtype: torch.dtype, on_host: bool, rank: int) -> Tensor:
        """A vector, on the kind of device on which the sender has it."""
        direct = self._on_device and not on_host
        data = torch.empty(count, dtype=dtype, device=self.device if direct else "cpu")
        dist.recv(data.view(torch.uint8), rank, self._everyone if direct else self._messages)
        return data if on_host else data.to(self.device, non_blocking=True)
