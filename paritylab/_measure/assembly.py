"""Putting the pieces of one tensor together."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from paritylab._state import Region, Shard


def elements(region: Region) -> int:
    return math.prod(region.size if region.start else region.shape)


def joined(shards: Sequence[Shard]) -> Tensor:
    """The whole tensor, with zeros where no piece lies."""
    if len(shards) == 1 and not shards[0].region.start:
        return shards[0].values
    template = max(shards, key=lambda shard: shard.values.numel()).values
    whole = template.new_zeros(shards[0].region.shape)
    for values, region in shards:
        if values.numel():
            target = region.of(whole)
            values = values.to(whole).reshape(target.shape)
            target.copy_(values) if region.summand_of is None else target.add_(values)
    return whole


def one_of_each(shards: Iterable[Shard]) -> list[Shard]:
    """Of replicas, the first."""
    first: dict[Region, Shard] = {}
    for shard in shards:
        first.setdefault(shard.region, shard)
    return list(first.values())


def versions(by_rank: dict[int, Shard]) -> dict[int | None, Tensor]:
    """The whole tensor with each rank's own replica in it; or, where nothing is replicated, the one under None."""
    if len(one_of_each(by_rank.values())) == len(by_rank):
        return {None: joined(list(by_rank.values()))}
    return {rank: joined(one_of_each([shard, *by_rank.values()])) for rank, shard in by_rank.items()}


@dataclass
class Whole:
    values: Tensor
    """Where replicas disagree, the lowest rank's."""
    replicas: dict[int, Tensor] = field(default_factory=dict)
    """Only where they disagree: each rank's version."""
    shards: list[tuple[int, Region]] = field(default_factory=list)
    """Only where some rank lacks a part: the ranks and their regions."""

    @classmethod
    def of(cls, by_rank: dict[int, Shard]) -> "Whole":
        found = versions(by_rank)
        first = next(iter(found.values()))
        agree = all(other is first or _same(other, first) for other in found.values())
        shards = [(rank, region) for rank, (_, region) in by_rank.items() if region.start and all(region.size)]
        return cls(first, {} if agree else found, shards)  # type: ignore[arg-type]


def _same(first: Tensor, second: Tensor) -> bool:
    first = first.to(second.device)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
