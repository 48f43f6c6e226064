"""A tape's tensors at one moment, and measuring two such snapshots while reading as little as possible."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritylab._core import LOSS, Gaps, Key, Kind, World
from paritylab._measure import Facts, Holding, Meter, Snapshot, Trace
from paritylab._measure.assembly import elements, one_of_each
from paritylab._measure.measuring import Label, gaps_of
from paritylab._measure.sketch import SIZE, is_small, sketches
from paritylab._measure.sums import EXCESS, RR, RS, SS
from paritylab._state import Region, Shard
from paritylab._store.entries import SAME, SKETCH, Entry, have_the_same_bits, replicas_agree
from paritylab._store.tape import Entries


def _is_sketch(entry: Entry) -> bool:
    return entry.form == SKETCH or (entry.form == SAME and any(each.form == SKETCH for each in entry.sources))


def sketch_of(entries: list[Entry], rank: int) -> Tensor:
    """A sketch of the whole tensor, with this rank's replica in it."""
    terms = [
        entry.values() if _is_sketch(entry) else sketches([Shard(entry.values(), entry.region)])[0]
        for entry in one_of_each(entries, rank)
    ]
    return sum(terms[1:], terms[0])


class _Layout(Mapping[Key, list[Holding]]):
    """Worked out for each key as it is needed, which for most keys is never."""

    def __init__(self, entries: Entries, as_sketches: frozenset[Key]) -> None:
        self._entries, self._as_sketches = entries, as_sketches
        self._known: dict[Key, list[Holding]] = {}

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def is_sketch(self, key: Key) -> bool:
        return key in self._as_sketches or any(map(_is_sketch, self._entries[key]))

    def __getitem__(self, key: Key) -> list[Holding]:
        if key not in self._known:
            own, region = self._entries[key], None
            if self.is_sketch(key):
                region = Region(own[0].region.shape if is_small(own[0].region) else (SIZE,))
                own = own[:1] if replicas_agree(own) else own
            self._known[key] = [Holding(entry.rank, region or entry.region, entry.dtype, True, 0) for entry in own]
        return self._known[key]


class _Values(dict[tuple[Key, int], Tensor]):
    def __init__(self, entries: Entries, layout: _Layout) -> None:
        self._entries, self._layout = entries, layout

    def __missing__(self, place: tuple[Key, int]) -> Tensor:
        own, rank = self._entries[place[0]], place[1]
        if not self._layout.is_sketch(place[0]):
            return next(entry for entry in own if entry.rank == rank).values()
        self[place] = total = sketch_of(own, rank)
        return total


class TapedSnapshot(Snapshot):
    def __init__(self, entries: Entries, facts: Facts | None = None, as_sketches: frozenset[Key] = frozenset()) -> None:
        """It shows the keys `as_sketches` as such, even if the tape has them whole."""
        self.entries, self._layout = entries, _Layout(entries, as_sketches)
        super().__init__(World.alone(), self._layout, _Values(entries, self._layout), facts or Facts())  # type: ignore[arg-type]
        self.read_traces: Callable[[], list[Trace]] = list
        if LOSS in entries:
            self.values[LOSS, 0] = torch.tensor(self.facts.loss or 0.0, dtype=torch.float64)

    @functools.cached_property
    def traces(self) -> list[Trace]:
        return self.read_traces()

    # These answer from the entries. The base class asks `layout`, which would work out each key's holdings.
    def __contains__(self, key: Key) -> bool:
        return key in self.entries

    def shape(self, key: Key) -> tuple[int, ...]:
        return self.entries[key][0].region.shape

    def dtype(self, key: Key) -> torch.dtype:
        return self.entries[key][0].dtype

    def regions(self, key: Key) -> list[tuple[int, Region]]:
        return [(entry.rank, entry.region) for entry in self.entries[key]]

    def is_sharded(self, key: Key) -> bool:
        return not all(entry.region.whole for entry in self.entries[key])

    def is_sketch(self, key: Key) -> bool:
        return key in self.entries and self._layout.is_sketch(key) and not is_small(self.entries[key][0].region)

    def only(self, keys: Iterable[Key]) -> "TapedSnapshot":
        return TapedSnapshot({key: self.entries[key] for key in keys if key in self.entries}, self.facts)

    def with_loss(self) -> "TapedSnapshot":
        return TapedSnapshot({LOSS: [Entry(LOSS, Region(()), torch.float64, "")]} | self.entries, self.facts)

    def with_sketches(self, keys: Iterable[Key]) -> "TapedSnapshot":
        return TapedSnapshot(self.entries, self.facts, frozenset(keys))

    def as_the_optimizer_sees(self) -> "TapedSnapshot":
        """The snapshot with clipped gradients in the place of raw ones."""
        clipped = {key.as_kind(Kind.GRADIENT): self.entries[key] for key in self.keys(Kind.CLIPPED)}
        rest = {key: own for key, own in self.entries.items() if key.kind is not Kind.CLIPPED}
        return TapedSnapshot(rest | clipped, self.facts)

    def sketched(self) -> "TapedSnapshot":
        """Each sketch is made when it is asked for, so that only one whole tensor is in memory at a time."""
        return self.with_sketches(key for key in self.entries if key != LOSS)


def _is_measured_against(own: list[Entry], others: list[Entry]) -> bool:
    """Whether the follower has measured all of its tensor, and against these very entries."""
    if not any(entry.sums for entry in own):
        return False
    regions, digests = {entry.region for entry in own}, [entry.digest for entry in others]
    return sum(map(elements, regions)) == math.prod(own[0].region.shape) and all(
        (entry.sums or entry.form == SAME) and [source.digest for source in entry.sources] == digests for entry in own
    )


def _row(entry: Entry) -> Sequence[float]:
    if entry.sums:
        return entry.sums
    return [entry.norm**2 if column in (RR, SS, RS) else 0.0 for column in range(EXCESS)]


def _as_measured(candidate: Entries, reference: Entries, keys: list[Key]) -> Gaps:
    """The gaps of those keys that the follower has measured in its own process."""
    found: list[Key] = []
    labels: list[Label] = []
    rows: list[Sequence[float]] = []
    for key in keys:
        seen, expected = candidate[key], reference[key]
        if _is_measured_against(expected, seen):
            measured = expected if len(seen) > 1 else one_of_each(expected)  # the candidate's ranks count
        elif _is_measured_against(seen, expected):
            measured = seen
        else:
            continue
        labels += [(len(found), entry.region, entry.rank) for entry in measured]
        rows += map(_row, measured)
        found.append(key)
    counts = np.array([math.prod(reference[key][0].region.shape) for key in found], dtype=float)
    return gaps_of(found, labels, np.array(rows, dtype=float).reshape(-1, EXCESS), counts)


def _as_equal(reference: Entries, keys: list[Key]) -> Gaps:
    known = {}
    for key in keys:
        shards = own if len(own := reference[key]) == 1 else one_of_each(own, 0)
        norm = shards[0].norm if len(shards) == 1 else math.hypot(*(shard.norm for shard in shards))
        if math.isfinite(norm) and shards[0].region.summand_of is None:
            known[key] = norm, math.prod(shards[0].region.shape)
    norms, counts = np.array(list(known.values())).reshape(-1, 2).T
    return Gaps.of(list(known), norm=norms, count=counts)


class TapeMeter(Meter):
    """A meter for tapes. It reads no tensor whose bits are known to agree, or that a follower has measured."""

    def __init__(self) -> None:
        super().__init__(World.alone())

    @staticmethod
    def equal_keys(candidate: TapedSnapshot, reference: TapedSnapshot, keys: Iterable[Key]) -> list[Key]:
        seen, expected = candidate.entries, reference.entries
        return [
            k for k in keys if k in seen and k in expected and k != LOSS and have_the_same_bits(seen[k], expected[k])
        ]

    def __call__(self, candidate: Snapshot, reference: Snapshot, keys: Sequence[Key], **options: Any) -> Gaps:
        if not (isinstance(candidate, TapedSnapshot) and isinstance(reference, TapedSnapshot)):
            return super().__call__(candidate, reference, keys, **options)
        equal = _as_equal(reference.entries, self.equal_keys(candidate, reference, keys))
        rest = [key for key in keys if key not in equal.positions]
        measured = _as_measured(candidate.entries, reference.entries, rest)
        rest = [key for key in rest if key not in measured.positions]
        if sketched := [key for key in rest if candidate.is_sketch(key) or reference.is_sketch(key)]:
            candidate, reference = (side.with_sketches({*sketched}) for side in (candidate, reference))
            options |= {"origin": origin.with_sketches(sketched)} if (origin := options.get("origin")) else {}
        return super().__call__(candidate, reference, rest, **options).joined(equal).joined(measured).only(keys)
