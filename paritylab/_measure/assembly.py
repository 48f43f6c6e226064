"""Putting the shards of one tensor together."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from paritylab._state import Region, Shard

_Held = TypeVar("_Held", bound=Any)
"""Anything with a `region`: a shard, a holding, or an entry of a tape or recording."""


def elements(region: Region) -> int:
    return math.prod(region.size if region.start else region.shape)


def joined(shards: Sequence[Shard]) -> Tensor:
    """The whole tensor, with zeros where no shard lies."""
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


def one_of_each(shards: Iterable[_Held], rank: int | None = None) -> list[_Held]:
    """One shard for each region. Of replicas it is this `rank`'s own, or else the first."""
    chosen: dict[Region, Any] = {}
    for shard in shards:
        if shard.region not in chosen or (rank is not None and getattr(shard, "rank", None) == rank):
            chosen[shard.region] = shard
    return list(chosen.values())


def versions(by_rank: dict[int, Shard]) -> dict[int | None, Tensor]:
    """The whole tensor with each rank's own replica in it; or, where nothing is replicated, the one under None."""
    if len(one_of_each(by_rank.values())) == len(by_rank):
        return {None: joined(list(by_rank.values()))}
    return {rank: joined(one_of_each([shard, *by_rank.values()])) for rank, shard in by_rank.items()}


@dataclass
class Whole:
    values: Tensor
    """The whole tensor. Where replicas disagree, it is the lowest rank's."""
    replicas: dict[int, Tensor] = field(default_factory=dict)
    """Each rank's version, if the replicas disagree."""
    shards: list[tuple[int, Region]] = field(default_factory=list)
    """Each rank with its region, if the tensor is sharded."""

    @classmethod
    def of(cls, by_rank: dict[int, Shard]) -> "Whole":
        found = versions(by_rank)
        first = next(iter(found.values()))
        agree = all(other is first or same_values(other, first) for other in found.values())
        shards = [(rank, region) for rank, (_, region) in by_rank.items() if region.start and all(region.size)]
        return cls(first, {} if agree else found, shards)  # type: ignore[arg-type]


def same_values(first: Tensor, second: Tensor) -> bool:
    first = first.to(second.device)
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
