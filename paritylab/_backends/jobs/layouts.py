"""Finding, from the starting values on two tapes, where the tensors of a model that is split by hand belong."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from paritylab._backends.jobs.taped import TapedSide
from paritylab._core import Kind
from paritylab._state import Region
from paritylab._state.shards import sample_of
from paritylab._store.entries import Entry, values_at
from paritylab._store.layouts import Layout, Match, inferred_layouts

_Parameters = dict[str, list[Entry]]


def _parameters(side: TapedSide) -> _Parameters:
    return {key.name: own for key, own in side.starts(side.first_step).items() if key.kind is Kind.PARAMETER}


def _fingerprint(values: Tensor) -> tuple[float, ...]:
    """In bf16, since one side may hold its weights in that format."""
    return tuple(sample_of(values).to(torch.bfloat16).tolist())


def _parts(shape: tuple[int, ...], region: Region) -> Iterator[Region]:
    """The parts of a tensor with this shape that a rank's `region` could be."""
    if shape == region.shape:
        yield region
    elif region.whole and len(shape) == len(size := region.shape) and all(size):
        cut, *more = (dim for dim in range(len(shape)) if shape[dim] != size[dim])
        for start in range(0, shape[cut], size[cut]) if not more and not shape[cut] % size[cut] else ():
            yield Region(shape, tuple(start * (dim == cut) for dim in range(len(shape))), size)


def layouts_for(split: TapedSide, whole: TapedSide) -> list[Layout]:
    """A layout for each rank of `split`, with which its names and shapes are those of `whole`. Empty if none helps."""
    own, expected = _parameters(split), _parameters(whole)
    shapes = lambda side: {(name, entry.region.shape) for name, entries in side.items() for entry in entries}
    further = tuple(prefix for prefix in whole.tape.networks if prefix)
    if split.tape.ranks == 1 or all(name.startswith(further) for name, _ in shapes(expected) - shapes(own)):
        return []
    order = [name for name in expected if not name.startswith(further)]

    @functools.cache
    def by_fingerprint(region: Region) -> dict[tuple[float, ...], list[Match]]:
        found = defaultdict(list)
        for name in order:
            shape = expected[name][0].region.shape
            values = functools.cache(functools.partial(values_at, expected[name], Region(shape), 0))
            for part in _parts(shape, region):
                found[_fingerprint(part.of(values()))].append(Match(name, () if part == region else part[:3]))
        return found

    ranks: list[dict[str, list[Match]]] = [{} for _ in range(split.tape.ranks)]
    for rank, matches in enumerate(ranks):
        # A rank's own order of its parameters, which is lost once the ranks' are merged.
        names = [prefix + name for prefix, held in split.opening[rank]["networks"].items() for name in held]
        for name in dict.fromkeys([*names, *own]):
            for entry in (entry for entry in own.get(name, ()) if entry.rank == rank and not name.startswith(further)):
                matches[name] = by_fingerprint(entry.region).get(_fingerprint(entry.values()), [])
    return inferred_layouts(ranks, order)
