"""What a tape says of tensors besides their values. Each is taken where the tensors live, with one wait for all.

Ordinary CPU tensors go through NumPy, whose calls cost far less than torch's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paritylab._core.digests import digest_of
from paritylab._core.torch_private import foreach_norm
from paritylab._measure.batching import chunk_for
from paritylab._measure.checksums import checksums
from paritylab._measure.sketch import SIZE, bit_sketches, flat_start, host_sketch, is_small, sketches
from paritylab._state import Shard
from paritylab._store.downloads import Downloads

CHECKSUM_MODULUS = 2**32
_BIN_WEIGHTS = (np.arange(SIZE, dtype=np.uint32) * np.uint32(0x9E3779B1)) ** 2 * 2 + 1
_FOR_BLAS = 1 << 16
"""From this length on torch takes a norm, since NumPy's BLAS may start threads of its own."""


class Held(NamedTuple):
    """A shard, with a flat view of it if it is a contiguous fp32 tensor on the host."""

    shard: Shard
    array: np.ndarray | None

    @classmethod
    def of(cls, shard: Shard) -> "Held":
        values = shard.values
        is_plain = values.dtype is torch.float32 and values.is_cpu and values.is_contiguous()
        return cls(shard, values.numpy().ravel() if is_plain else None)


def _filled(found: list[Any], held: Sequence[Held], slowly: Callable[[list[Shard], int], list[Any]]) -> list[Any]:
    """`found`, with what `slowly` gives for the shards that it has as None. It is also told its chunk."""
    if lacking := [at for at, each in enumerate(found) if each is None]:
        shards = [held[at].shard for at in lacking]
        for at, each in zip(lacking, slowly(shards, chunk_for(shard.values for shard in shards))):
            found[at] = each
    return found


def _downloaded(tensors: list[Tensor]) -> list[np.ndarray]:
    downloads = Downloads()
    waiting = [downloads.add(tensor, lambda landed: landed.numpy().copy(), may_change=False) for tensor in tensors]
    downloads.finish()
    return [each.value for each in waiting]


def digests(held: Sequence[Held]) -> list[int]:
    found = [None if array is None else digest_of(array) for _, array in held]
    return _filled(found, held, lambda shards, chunk: checksums([shard.values for shard in shards], chunk))


def _host_norm(held: Held) -> float | None:
    if (array := held.array) is None:
        return None
    flat: Any = array if len(array) < _FOR_BLAS else torch.from_numpy(array)
    square = float(flat.dot(flat))
    return math.sqrt(square) if 1e-30 < square < 1e36 else None  # outside this range, fp32 squares fail


def _norms(shards: list[Shard], chunk: int) -> list[float]:
    found: dict[int, Tensor] = {}
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for at, (values, _) in enumerate(shards):
        if not values.is_cpu and values.is_floating_point() and values.itemsize > 1:
            alike[values.device, values.dtype].append(at)
        else:  # in parts, so that no wider copy of it is made
            wide, parts = torch.float64 if values.is_cpu else torch.float32, values.reshape(-1).split(chunk)
            found[at] = torch.stack([part.to(wide).norm() for part in parts]).norm()
    for (_, dtype), places in alike.items():
        tensors = [shards[at].values for at in places]
        found.update(zip(places, foreach_norm(tensors, 2, torch.promote_types(dtype, torch.float32))))
    return list(map(float, _downloaded([found[at] for at in range(len(shards))])))


def norms(held: Sequence[Held]) -> list[float]:
    with np.errstate(all="ignore"):
        return _filled(list(map(_host_norm, held)), held, _norms)


def _quick_sketch(held: Held, dtype: type) -> np.ndarray | None:
    (_, region), array = held
    if array is None or not len(array):
        return None
    if is_small(region):
        return None if region.start else array.copy()
    return None if (start := flat_start(region)) is None else host_sketch(array.view(dtype), start)


def host_sketches(held: Sequence[Held]) -> list[np.ndarray]:
    found = [_quick_sketch(each, np.float32) for each in held]
    return _filled(found, held, lambda shards, chunk: _downloaded(sketches(shards, chunk)))


def bit_checksums(held: Sequence[Held]) -> list[int]:
    """Checksums of large tensors. Unlike digests, those of shards add up to that of the whole, on any device."""
    found = [_quick_sketch(each, np.int32) for each in held]
    sums = _filled(found, held, lambda shards, chunk: _downloaded(bit_sketches(shards, chunk)))
    return (np.stack(sums).view(np.uint32) * _BIN_WEIGHTS).sum(1, dtype=np.uint32).tolist() if sums else []
