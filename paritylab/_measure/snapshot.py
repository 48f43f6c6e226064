"""What one side holds at one moment. Every rank knows where each shard lies, and keeps only its own."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paritylab._core import EPSILON, Key, Kind, Shared, World, format_of, on_every_rank
from paritylab._measure.assembly import Whole, elements, one_of_each
from paritylab._measure.trace import Trace
from paritylab._state import Region, Shard

_BATCH_BYTES = 16 * 2**20
"""Shards travel between ranks in batches of about this size, so that nothing is ever gathered as a whole."""
_KEPT_BYTES = 64 * 2**20
"""A snapshot no larger than this keeps the shards that it has received, which are needed several times a step."""


class Holding(NamedTuple):
    rank: int
    region: Region
    dtype: torch.dtype
    on_host: bool
    home: int
    """The process that has the values: the rank itself, but for what was converted or read from a file."""


@dataclass
class Facts:
    """What a snapshot holds besides tensors."""

    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    number_entries: frozenset[str] = frozenset()
    """Optimizer entries that are Python numbers."""
    quantized: frozenset[str] = frozenset()
    """Parameters whose moments are kept in 8 bits or fewer."""
    loss: float | None = None
    loss_format: str = "fp32"
    loss_scale: float = 1.0
    may_overflow: bool = False
    """A loss scaler will skip the step if the gradients are not finite."""
    skipped: bool = False
    clipped_while_scaled: bool = False
    used_random: bool = False
    mask_kernels: frozenset[str] = frozenset()
    """The fused attention kernels that drew dropout masks."""
    other_optimizers: frozenset[str] = frozenset()
    """The classes of further optimizers, which have updated tensors that are not compared."""
    metrics: dict[str, float] = field(default_factory=dict)
    call_sites: frozenset[int] = frozenset()
    """Digests of the places in the user's code that ran an operator. Only some reruns note them."""

    def absorb(self, other: "Facts") -> None:
        """Merge in the facts of a higher rank."""
        self.settings = other.settings | self.settings
        self.loss = self.loss if other.loss is None else (self.loss or 0.0) + other.loss
        sets = "number_entries", "quantized", "mask_kernels", "other_optimizers", "call_sites"
        for name in (*sets, "skipped", "used_random"):
            setattr(self, name, getattr(self, name) | getattr(other, name))


_Request = tuple[Key, Holding, int]
"""A shard, and the rank that needs it."""


class Snapshot(Shared):
    def __init__(
        self, world: World, layout: dict[Key, list[Holding]], values: dict[tuple[Key, int], Tensor], facts: Facts
    ) -> None:
        """`values` are this process's, by key and rank. They are views, valid until their side's next call."""
        super().__init__(world)
        self.layout, self.values, self.facts = layout, values, facts
        self.own_traces: list[Trace] = []
        self.in_full: Snapshot | None = None
        """Set if this snapshot holds sketches: a snapshot of the tensors that were also recorded whole."""
        self.digests: dict[Key, object] = {}
        """Digests of a recording's tensors, since equal sketches do not prove equal bits."""
        self._delivered: set[_Request] = set()

    @classmethod
    def of(cls, world: World, shards: dict[Key, Shard], facts: Facts | None = None) -> "Snapshot":
        """Build it from every rank's own shards. Ranks that take no part in a side give no facts."""
        manifest = [(key, region, values.dtype, values.is_cpu) for key, (values, region) in shards.items()]
        layout: dict[Key, list[Holding]] = {}
        merged = None
        for rank, (entries, of_rank) in enumerate(world.gather((manifest, facts))):
            for key, region, dtype, on_host in entries:
                layout.setdefault(key, []).append(Holding(rank, region, dtype, on_host, rank))
            if merged and of_rank:
                merged.absorb(of_rank)
            merged = merged or of_rank
        values = {(key, world.rank): shard.values for key, shard in shards.items()}
        return cls(world, {key: layout[key] for key in in_model_order(layout)}, values, merged or Facts())

    @classmethod
    def on_rank_0(cls, world: World, versions: dict[Key, dict[int, Tensor]], facts: Facts | None = None) -> "Snapshot":
        """Build it from whole tensors by rank, all of which this process holds."""
        values = {(key, rank): each for key, by_rank in versions.items() for rank, each in by_rank.items()}
        return cls(world, layout_on_rank_0(versions), values, facts or Facts())

    def part(self, *kinds: Kind) -> "Snapshot":
        return self.only(self.keys(*kinds))

    def only(self, keys: Iterable[Key]) -> "Snapshot":
        """A snapshot of just these keys. Use it only where one process holds all the values."""
        part = Snapshot(self.world, {key: self.layout[key] for key in keys}, self.values, self.facts)
        part.in_full = self.in_full
        part.digests = {key: self.digests[key] for key in part.layout if key in self.digests}
        return part

    def first(self, key: Key) -> Tensor | None:
        """The first shard of a tensor, which this process must hold."""
        return self.values[key, self.layout[key][0].rank] if key in self.layout else None

    def __contains__(self, key: Key) -> bool:
        return key in self.layout

    def keys(self, *kinds: Kind) -> list[Key]:
        """The keys, kind after kind. Gradients come nearest the loss first, and the rest in the model's order."""
        return [key for kind in kinds for key in self._by_kind.get(kind, ())]

    @functools.cached_property
    def _by_kind(self) -> dict[Kind, list[Key]]:
        found = defaultdict(list)
        for key in self.layout:
            found[key.kind].append(key)
        return found

    def shape(self, key: Key) -> tuple[int, ...]:
        return self.layout[key][0].region.shape

    def dtype(self, key: Key) -> torch.dtype:
        return self.layout[key][0].dtype

    def is_sharded(self, key: Key) -> bool:
        return not all(holding.region.whole for holding in self.layout[key])

    def regions(self, key: Key) -> list[tuple[int, Region]]:
        """The ranks that hold it, each with its part."""
        return [(holding.rank, holding.region) for holding in self.layout[key]]

    def is_sketch(self, key: Key) -> bool:
        """Whether a tape holds only a sketch of it."""
        return False

    def format(self, key: Key) -> str | None:
        return format_of(self.dtype(key))

    def unit(self, key: Key) -> float:
        """The rounding unit in which it is stored; 0 for integers."""
        return EPSILON.get(self.format(key) or "", 0.0)

    def _bytes(self, key: Key) -> int:
        return sum(elements(holding.region) * holding.dtype.itemsize for holding in self.layout[key])

    @functools.cached_property
    def size(self) -> int:
        """The size of all tensors in bytes, over all ranks."""
        return sum(map(self._bytes, self.layout))

    @property
    def _keeps(self) -> bool:
        return self.size <= _KEPT_BYTES

    def batches(self, keys: Sequence[Key]) -> Iterator[Sequence[Key]]:
        first, size = 0, 0
        for position, key in enumerate(keys if self.world.size > 1 and not self._keeps else ()):
            if (size := size + self._bytes(key)) >= _BATCH_BYTES:
                yield keys[first : position + 1]
                first, size = position + 1, 0
        yield keys[first:]

    def bring(self, wanted: Iterable[_Request]) -> dict[tuple[Key, int], Tensor]:
        """`values`, with the shards that this rank needs from others. All ranks call it alike."""
        world, routes = self.world, defaultdict(list)
        for entry in dict.fromkeys(wanted):
            key, holding, target = entry
            if holding.home != target and entry not in self._delivered:
                routes[holding.home, target, holding.dtype, holding.on_host].append((key, holding))
                self._delivered.update([entry] * self._keeps)
        here = self.values if not routes or self._keeps else dict(self.values)
        for (source, target, dtype, on_host), members in routes.items():
            sizes = [elements(holding.region) for _, holding in members]
            if world.rank == source and any(sizes):
                parts = [self.values[key, holding.rank].resolve_conj().reshape(-1) for key, holding in members]
                world.send(parts[0].contiguous() if len(parts) == 1 else _concatenated(parts), target)
            elif world.rank == target:
                count = sum(sizes)
                parcel = world.receive(count, dtype, on_host, source) if count else torch.empty(0, dtype=dtype)
                for (key, (rank, region, *_)), part in zip(members, parcel.split(sizes)):
                    here[key, rank] = part.view(region.size if region.start else region.shape)
        return here

    def deliver(self, keys: Sequence[Key], ranks: int) -> Iterator[dict[Key, list[Shard]]]:
        """Send every tensor's shards to the first `ranks`, in batches. All ranks must exhaust the iterator."""
        rank, chosen = self.world.rank, lambda key, to: one_of_each(self.layout[key], to)
        for batch in self.batches(keys):
            here = self.bring((key, held, to) for key in batch for to in range(ranks) for held in chosen(key, to))
            if rank < ranks:
                yield {key: [Shard(here[key, held.rank], held.region) for held in chosen(key, rank)] for key in batch}

    def shards_on_rank_0(self, keys: Sequence[Key]) -> dict[Key, dict[int, Shard]]:
        """Every rank's shard. All ranks call it."""
        here = self.bring((key, holding, 0) for key in keys for holding in self.layout[key])
        held = {key: self.layout[key] for key in keys if self.world.is_rank_0}
        return {key: {h.rank: Shard(here[key, h.rank], h.region) for h in holdings} for key, holdings in held.items()}

    @on_every_rank
    def fetch(self, keys: Sequence[Key]) -> dict[Key, Whole]:
        """Gather these tensors whole on rank 0, for diagnosis. Keys that the snapshot lacks are left out."""
        found = self.shards_on_rank_0([key for key in keys if key in self])
        return {key: Whole.of(shards) for key, shards in found.items()}

    def tensor(self, key: Key) -> Tensor | None:
        whole = self.fetch([key]).get(key)
        return whole.values if whole else None

    @on_every_rank
    def send_traces_home(self) -> None:
        """Start copying the module traces to the host, where they arrive together with the next measurement."""
        for trace in self.own_traces:
            trace.send_home()

    @on_every_rank
    def _gather_traces(self) -> list[Trace]:
        return [trace for own in self.world.gather([trace.on_host() for trace in self.own_traces]) for trace in own]

    @functools.cached_property
    def traces(self) -> list[Trace]:
        return self._gather_traces()


def layout_on_rank_0(versions: dict[Key, dict[int, Tensor]]) -> dict[Key, list[Holding]]:
    return {
        key: [Holding(rank, Region(tuple(each.shape)), each.dtype, each.is_cpu, 0) for rank, each in by_rank.items()]
        for key, by_rank in versions.items()
    }


def _concatenated(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.to(parts[0].device) for part in parts])  # a rank may have two devices


def in_model_order(keys: Iterable[Key]) -> list[Key]:
    """Ranks own optimizer state in no useful order; the model's order is the one that people read."""
    keys = list(keys)
    position = {key.name: place for place, key in enumerate(keys) if key.kind is Kind.PARAMETER}
    return sorted(keys, key=lambda key: position.get(key.name, -1) if key.kind is Kind.OPTIMIZER else -1)
