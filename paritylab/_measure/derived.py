"""Snapshots made from snapshots: copies, sketches and samples, which outlive the side's next step."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from paritylab._core import Key, Kind, on_every_rank
from paritylab._measure.assembly import elements
from paritylab._measure.sketch import as_real, sketches
from paritylab._measure.snapshot import Holding, Snapshot
from paritylab._state import Region, Shard

_SAMPLE = 4096
_Values = dict[tuple[Key, int], Tensor]


def _changed(
    source: Snapshot, layout: dict[Key, list[Holding]], change: Callable[[list[Shard]], list[Tensor]]
) -> _Values:
    own = [(key, held) for key, holdings in layout.items() for held in holdings if held.home == source.world.rank]
    changed = change([Shard(source.values[key, held.rank], held.region) for key, held in own])
    return {(key, held.rank): values for (key, held), values in zip(own, changed)}


@on_every_rank
def copied(source: Snapshot) -> Snapshot:
    values = _changed(source, source.layout, lambda shards: [shard.values.clone() for shard in shards])
    return Snapshot(source.world, source.layout, values, source.facts)


@on_every_rank
def sketched(source: Snapshot, kinds: Sequence[Kind]) -> Snapshot:
    """The sketches of a tensor's shards are terms of a sum. Small tensors are their own sketches."""
    layout = {key: source.layout[key] for key in source.keys(*kinds)}
    values = _changed(source, layout, lambda shards: sketches(list(map(as_real, shards))))
    own = {key: (tuple(sketch.shape), sketch.dtype) for (key, _), sketch in values.items()}
    described = {key: facts for of_rank in source.world.gather(own) for key, facts in of_rank.items()}
    for key, holdings in layout.items():
        (shape, dtype), regions = described[key], list(dict.fromkeys(held.region for held in holdings))
        terms = [None if held.region.whole else regions.index(held.region) for held in holdings]
        layout[key] = [h._replace(region=Region(shape, summand_of=n), dtype=dtype) for h, n in zip(holdings, terms)]
    return Snapshot(source.world, layout, values, source.facts)


@on_every_rank
def sampled(source: Snapshot, kind: Kind) -> Snapshot:
    """Evenly spread elements of each tensor's largest shard."""

    def stride(region: Region) -> int:
        return 1 + elements(region) // _SAMPLE

    largest = {key: [max(source.layout[key], key=lambda held: elements(held.region))] for key in source.keys(kind)}
    values = _changed(source, largest, lambda shards: [v.reshape(-1)[:: stride(at)].clone() for v, at in shards])
    layout = {
        key: [held._replace(region=Region((math.ceil(elements(held.region) / stride(held.region)),)))]
        for key, (held,) in largest.items()
    }
    return Snapshot(source.world, layout, values, source.facts)


@on_every_rank
def as_the_optimizer_sees(source: Snapshot) -> Snapshot:
    """The snapshot with clipped gradients in the place of raw ones."""
    origins = {key: key for key in source.layout if key.kind is not Kind.CLIPPED}
    origins |= {key.as_kind(Kind.GRADIENT): key for key in source.keys(Kind.CLIPPED)}
    layout = {key: source.layout[origin] for key, origin in origins.items()}
    own = [(key, held.rank) for key in layout for held in layout[key] if held.home == source.world.rank]
    values = {(key, rank): source.values[origins[key], rank] for key, rank in own}
    seen = Snapshot(source.world, layout, values, source.facts)
    seen.own_traces, seen.digests = source.own_traces, source.digests
    seen.in_full = source.in_full and as_the_optimizer_sees(source.in_full)
    return seen
