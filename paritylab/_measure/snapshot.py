"""What one side holds at one moment. Every rank knows where each piece lies, and keeps only its own."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paritylab._core.formats import EPSILON
from paritylab._core.keys import Key, Kind
from paritylab._core.orders import Shared, on_every_rank
from paritylab._core.precision import format_of
from paritylab._core.world import World
from paritylab._measure.assembly import Whole, elements
from paritylab._measure.trace import Trace
from paritylab._state import Region, Shard

_BATCH_BYTES = 16 * 2**20
"""Pieces travel in batches of about this size, so that nothing is ever gathered as a whole."""
_KEPT_BYTES = 64 * 2**20
"""A reading no larger than this keeps what has travelled, which is needed two or three times a step."""


class Holding(NamedTuple):
    rank: int
    region: Region
    dtype: torch.dtype
    on_host: bool
    home: int
    """The process that has the values: the rank itself, but for what was converted or read from a file."""


@dataclass
class Facts:
    """What a reading knows besides tensors."""

    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    number_entries: frozenset[str] = frozenset()
    """Optimizer entries that are Python numbers."""
    loss: float | None = None
    loss_format: str = "fp32"
    loss_scale: float = 1.0
    may_overflow: bool = False
    """A loss scaler will skip the step if the gradients are not finite."""
    skipped: bool = False
    clipped_while_scaled: bool = False
    used_random: bool = False
    other_optimizers: frozenset[str] = frozenset()
    """Those that stepped on something that is not read."""
    metrics: dict[str, float] = field(default_factory=dict)

    def absorb(self, other: "Facts") -> None:
        """Take in a later rank's."""
        self.settings = other.settings | self.settings
        self.loss = self.loss if other.loss is None else (self.loss or 0.0) + other.loss
        for name in ("number_entries", "skipped", "used_random", "other_optimizers"):
            setattr(self, name, getattr(self, name) | getattr(other, name))


Wanted = tuple[Key, Holding, int]
"""A piece, and the rank that needs it."""


class Snapshot(Shared):
    def __init__(
        self, world: World, layout: dict[Key, list[Holding]], values: dict[tuple[Key, int], Tensor], facts: Facts
    ) -> None:
        """`values` are this process's, by key and rank. They are views, and hold only until their side goes on."""
        super().__init__(world)
        self.layout, self.values, self.facts = layout, values, facts
        self.own_traces: list[Trace] = []
        self.in_full: Snapshot | None = None
        """Set where it holds sketches: those of the tensors that can also be had whole."""
        self.digests: dict[Key, object] = {}
        """Of a recording's bits, which equal sketches do not prove equal."""
        self.sketches: frozenset[Key] = frozenset()
        """Of a tape, which holds the rest whole."""
        self._delivered: set[Wanted] = set()

    @classmethod
    def of(cls, world: World, shards: dict[Key, Shard], facts: Facts | None = None) -> "Snapshot":
        """From every rank's own pieces. Ranks that take no part in a side give no facts."""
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
        """From whole tensors by rank, in a world of one."""
        values = {(key, rank): each for key, by_rank in versions.items() for rank, each in by_rank.items()}
        return cls(world, layout_on_rank_0(versions), values, facts or Facts())

    def part(self, *kinds: Kind) -> "Snapshot":
        return self.only(self.keys(*kinds))

    def only(self, keys: Iterable[Key]) -> "Snapshot":
        """In a world of one."""
        part = Snapshot(self.world, {key: self.layout[key] for key in keys}, self.values, self.facts)
        part.in_full, part.digests = (
            self.in_full,
            {key: self.digests[key] for key in part.layout if key in self.digests},
        )
        return part

    def first(self, key: Key) -> Tensor | None:
        """The first piece, where this process has it."""
        return self.values[key, self.layout[key][0].rank] if key in self.layout else None

    def __contains__(self, key: Key) -> bool:
        return key in self.layout

    def keys(self, *kinds: Kind) -> list[Key]:
        """Kind after kind. Gradients come nearest the loss first, and the rest in the model's order."""
        return [key for kind in kinds for key in self._by_kind.get(kind, ())]

    @functools.cached_property
    def _by_kind(self) -> dict[Kind, list[Key]]:
        found = defaultdict(list)
        for key in self.layout:
            found[key.kind].append(key)
        return found

    def shape(self, key: Key) -> tuple[int, ...]:
        return self.layout[key][0].region.shape

    def format(self, key: Key) -> str | None:
        return format_of(self.layout[key][0].dtype)

    def unit(self, key: Key) -> float:
        """The rounding unit in which it is stored; 0 for integers."""
        return EPSILON.get(self.format(key) or "", 0.0)

    def _bytes(self, key: Key) -> int:
        return sum(elements(holding.region) * holding.dtype.itemsize for holding in self.layout[key])

    @functools.cached_property
    def size(self) -> int:
        """In bytes, over all ranks."""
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

    def bring(self, wanted: Iterable[Wanted]) -> dict[tuple[Key, int], Tensor]:
        """`values`, with the pieces that this rank needs from others. All ranks call it alike."""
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
                parcel = (
                    world.receive(sum(sizes), dtype, on_host, source) if sum(sizes) else torch.empty(0, dtype=dtype)
                )
                for (key, (rank, region, *_)), part in zip(members, parcel.split(sizes)):
                    here[key, rank] = part.view(region.size if region.start else region.shape)
        return here

    def _one_of_each(self, key: Key, rank: int) -> list[Holding]:
        """Of replicas, the rank's own, or else the first."""
        chosen: dict[Region, Holding] = {}
        for holding in self.layout[key]:
            if holding.region not in chosen or holding.rank == rank:
                chosen[holding.region] = holding
        return list(chosen.values())

    def deliver(self, keys: Sequence[Key], ranks: int) -> Iterator[dict[Key, list[Shard]]]:
        """In batches, pieces that make up each tensor, for each of the first `ranks`. All ranks must exhaust it."""
        rank = self.world.rank
        for batch in self.batches(keys):
            here = self.bring(
                (key, held, to) for key in batch for to in range(ranks) for held in self._one_of_each(key, to)
            )
            if rank < ranks:
                yield {
                    key: [Shard(here[key, held.rank], held.region) for held in self._one_of_each(key, rank)]
                    for key in batch
                }

    def shards_on_rank_0(self, keys: Sequence[Key]) -> dict[Key, dict[int, Shard]]:
        """Every rank's piece. All ranks call it."""
        here = self.bring((key, holding, 0) for key in keys for holding in self.layout[key])
        held = {key: self.layout[key] for key in keys if self.world.is_rank_0}
        return {key: {h.rank: Shard(here[key, h.rank], h.region) for h in holdings} for key, holdings in held.items()}

    @on_every_rank
    def fetch(self, keys: Sequence[Key]) -> dict[Key, Whole]:
        """Those of these tensors that it has, whole, for diagnosis."""
        found = self.shards_on_rank_0([key for key in keys if key in self])
        return {key: Whole.of(shards) for key, shards in found.items()}

    def tensor(self, key: Key) -> Tensor | None:
        whole = self.fetch([key]).get(key)
        return whole.values if whole else None

    @on_every_rank
    def send_traces_home(self) -> None:
        """They then reach the host together with the next measurement."""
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
