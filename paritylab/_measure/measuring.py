"""Measuring two snapshots. Each shard is measured on the rank that has its counterpart. Only sums are gathered."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from paritylab._core import CARRIED, Gaps, Key, Shared, World, on_every_rank
from paritylab._measure import sums
from paritylab._measure.assembly import elements, joined, one_of_each, versions
from paritylab._measure.snapshot import Holding, Snapshot
from paritylab._measure.sums import DD, DS, EXCESS, PEAK, RR, RS, SS, Pair, Sums, Wanted

Label = tuple[int, object, int]
"""What a row of sums belongs to: its key's position, its region, and the candidate's rank."""


def _shape(snapshot: Snapshot, key: Key) -> tuple[int, ...]:
    """Of the values that the snapshot holds, which may be a sketch."""
    return snapshot.layout[key][0].region.shape


def _counterparts(seen: list[Holding], expected: list[Holding]) -> list[tuple[Holding, Holding]] | None:
    """Each of the candidate's shards with one of the reference's that contains it; None if the layouts cross."""
    if len(seen) == len(expected) == 1 and seen[0].region.whole and expected[0].region.whole:
        return [(seen[0], expected[0])]
    regions = {holding.region for holding in seen}
    if sum(map(elements, regions)) != math.prod(seen[0].region.shape) or any(r.summand_of is not None for r in regions):
        return None
    pairs = []
    for holding in seen:
        fitting = [other for other in expected if other.region.whole or other.region == holding.region]
        if elements(holding.region) and not fitting:
            return None
        if elements(holding.region):
            pairs.append((holding, next((other for other in fitting if other.rank == holding.rank), fitting[0])))
    return pairs


def gaps_of(
    keys: list[Key],
    labels: list[Label],
    rows: np.ndarray,
    counts: np.ndarray,
    misshapen: np.ndarray | bool = False,
    lenient: bool = False,
) -> Gaps:
    """Of replicas the worst counts. If `lenient`, the first does for carried state in which the reference's differ."""
    count = len(keys)
    ranks, first_only = np.full(count, math.nan), np.zeros(count, dtype=bool)
    replicas: dict[tuple[int, object], list[int]] = {}
    for row, (position, region, _) in sorted(enumerate(labels), key=lambda entry: entry[1][2]):
        replicas.setdefault((position, region), []).append(row)
    for (position, _), own in replicas.items():
        if len(own) > 1 and (rows[own] != rows[own[0]]).any():
            # Where the reference's ranks differ too, as in BatchNorm's statistics, engines need not agree.
            per_rank = lenient and keys[position].kind in CARRIED and np.ptp(rows[own, RR]) > 0
            if per_rank:
                first_only[position] = True
                continue
            worst = own[int(rows[own, DD].argmax())]
            ranks[position] = labels[worst][2]
            odd = slice(sums.CANDIDATE_ODD, None)
            rows[own[0], odd], rows[own[0], : odd.start] = rows[own, odd].max(axis=0), rows[worst, : odd.start]
    chosen = rows[np.array([own[0] for own in replicas.values()], dtype=int)]
    table = sums.combined(chosen, np.array([position for position, _ in replicas], dtype=int), count)
    misshapen = np.broadcast_to(misshapen, count)
    table[misshapen, DD] = table[misshapen, PEAK:] = math.inf
    sound = np.isfinite(table[:, :PEAK]).all(axis=1) & (table[:, SS] > 0)
    spans = np.where(sound, table[:, SS], 1)
    return Gaps(
        keys,
        distance=np.sqrt(table[:, DD]),
        norm=np.sqrt(np.nan_to_num(table[:, RR], posinf=0)),
        count=counts,
        peak=table[:, PEAK],
        span=np.sqrt(np.nan_to_num(table[:, SS], posinf=0)),
        slope=np.where(sound, table[:, DS], 0) / spans,
        aligned=np.where(sound, np.abs(table[:, RS]), 0) / np.sqrt(spans),
        excess=table[:, EXCESS:],
        rank=ranks,
        first_rank_only=first_only,
        candidate_finite=table[:, sums.CANDIDATE_ODD] == 0,
        reference_finite=table[:, sums.REFERENCE_ODD] == 0,
    )


class Measurement(Shared):
    """A measurement is under way until `gaps` is read, so that several can share one wait for the device."""

    def __init__(self, meter: "Meter", keys: Sequence[Key], wanted: Wanted, first_rank_suffices: bool) -> None:
        super().__init__(meter.world)
        self.keys, self._lenient = list(keys), first_rank_suffices
        self._positions = {key: position for position, key in enumerate(keys)}
        self._sums, self._labels = Sums(wanted), list[Label]()
        self._counts = np.zeros(len(keys))
        self._misshapen = np.zeros(len(keys), dtype=bool)

    def take(self, candidate: Snapshot, reference: Snapshot, origin: Snapshot | None, careful: frozenset[Key]) -> None:
        self._from_origin = {
            key for key in self.keys if origin and key in origin and _shape(origin, key) == _shape(reference, key)
        }
        for batch in candidate.batches(self.keys):
            matched, crossed = [], []
            for key in batch:
                position, own, others = self._positions[key], candidate.layout[key], reference.layout[key]
                count = self._counts[position] = math.prod(shape := others[0].region.shape)
                if any(holding.region.shape != shape for holding in own):
                    self._misshapen[position] = True
                elif not count:
                    continue
                elif (pairs := _counterparts(own, others)) is None:
                    crossed.append(key)
                else:
                    matched += [(key, seen, expected) for seen, expected in pairs]
            self._take_matched(candidate, reference, origin, matched, careful)
            self._take_crossed(candidate, reference, origin, crossed, careful)
            self._sums.launch()

    def _take_matched(
        self,
        candidate: Snapshot,
        reference: Snapshot,
        origin: Snapshot | None,
        matched: list[tuple[Key, Holding, Holding]],
        careful: frozenset[Key],
    ) -> None:
        here = candidate.bring((key, seen, expected.home) for key, seen, expected in matched)
        for key, seen, expected in matched:
            if expected.home == self.world.rank:
                sources = [reference, origin] if origin and key in self._from_origin else [reference]
                others = [source.values[key, expected.rank] for source in sources]
                if seen.region != expected.region:
                    others = [seen.region.of(whole) for whole in others]
                self._labels.append((self._positions[key], seen.region, seen.rank))
                self._sums.add(Pair(here[key, seen.rank], *others), key in careful)

    def _take_crossed(
        self,
        candidate: Snapshot,
        reference: Snapshot,
        origin: Snapshot | None,
        keys: list[Key],
        careful: frozenset[Key],
    ) -> None:
        """Shards that cut across each other, and terms of a sum, are put together on rank 0 first."""
        seen, expected = candidate.shards_on_rank_0(keys), reference.shards_on_rank_0(keys)
        origins = origin.shards_on_rank_0([key for key in keys if key in self._from_origin]) if origin else {}
        for key, shards in seen.items():
            others = [joined(one_of_each(side[key].values())) for side in (expected, origins) if key in side]
            for rank, whole in versions(shards).items():
                self._labels.append((self._positions[key], None, rank or 0))
                self._sums.add(Pair(whole, *others), key in careful)

    @on_every_rank
    def _gather(self) -> list[tuple[list[Label], np.ndarray]]:
        return self.world.gather((self._labels, self._sums.rows()))

    @functools.cached_property
    def gaps(self) -> Gaps:
        gathered = self._gather()
        labels, rows = [label for own, _ in gathered for label in own], np.concatenate([own for _, own in gathered])
        return gaps_of(self.keys, labels, rows, self._counts, self._misshapen, self._lenient)


class Meter(Shared):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._careful: frozenset[Key] = frozenset()
        """Tensors that hold non-finite values on both sides, such as masks. A device's fast path cannot tell."""

    @on_every_rank
    @torch.no_grad()
    def begin(
        self,
        candidate: Snapshot,
        reference: Snapshot,
        keys: Sequence[Key],
        *,
        origin: Snapshot | None = None,
        wanted: Wanted = Wanted(),  # noqa: B008
        first_rank_suffices: bool = True,
    ) -> Measurement:
        """Slopes are taken along the change from `origin`, if given. It must be sharded like the reference."""
        measurement = Measurement(self, keys, wanted, first_rank_suffices)
        measurement.take(candidate, reference, origin, self._careful)
        return measurement

    def __call__(self, candidate: Snapshot, reference: Snapshot, keys: Sequence[Key], **options: object) -> Gaps:
        return self.begin(candidate, reference, keys, **options).gaps  # type: ignore[arg-type]

    def norms(self, snapshot: Snapshot, keys: Sequence[Key]) -> Gaps:
        """One side against itself, for its norms and whether it is finite."""
        return self(snapshot, snapshot, keys) if keys else Gaps.of([])

    def note_non_finite(self, snapshot: Snapshot) -> None:
        """Call this with each side's start. Values that are infinite there, as in a mask, are intended."""
        gaps = self.norms(snapshot, list(snapshot.layout))
        self._mark(gaps.keys_where(~gaps.reference_finite))

    @on_every_rank
    def _mark(self, keys: list[Key]) -> None:
        self._careful |= set(keys)
