"""Sketches: a tensor's elements times fixed random signs, folded into 1,024 sums.

The distance between two sketches estimates that between the tensors. Signs and folds follow the element's index
in the whole tensor, so the sketches of shards add up to the sketch of the whole. All of this is part of the
recording format.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paritylab._core.precision import widest_float
from paritylab._measure.batching import CHUNK, joined, stacks
from paritylab._state import Region, Shard

SIZE = 1024
_BLOCK = 1 << 18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def _table(device: torch.device) -> Tensor:
    """The table of signs. It comes from a hash, since no generator promises the same numbers in every version."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"paritylab sketch").digest(2 * _BLOCK // 8), np.uint8))
    dtype = np.float32 if device.type == "cpu" else np.int8  # a device's memory is the job's
    return torch.from_numpy(bits.astype(dtype) * 2 - 1).to(device, non_blocking=True)


@functools.cache
def _host_table(dtype: np.dtype) -> np.ndarray:
    return _table(torch.device("cpu")).numpy().astype(dtype, copy=False)


def _window(block: int | Tensor) -> int | Tensor:
    """Where in the table a block's signs begin."""
    return block * 162_013 % _BLOCK


def _indices(region: Region, device: torch.device) -> Tensor:
    """The indices of the region's elements within the flattened whole tensor."""
    if region.flat or not region.start:
        start, count = (region.start[0], region.size[0]) if region.flat else (0, math.prod(region.shape))
        return torch.arange(start, start + count, device=device)
    index = torch.zeros((), dtype=torch.int64, device=device)
    for length, start, size in zip(region.shape, region.start, region.size):
        index = index[..., None] * length + torch.arange(start, start + size, device=device)
    return index.reshape(-1)


def _signs_at(index: Tensor) -> Tensor:
    return _table(index.device)[_window(index // _BLOCK) + index % _BLOCK]


def signs(region: Region, device: torch.device) -> Tensor:
    return _signs_at(_indices(region, device))


def flat_start(region: Region) -> int | None:
    """The index of the region's first element, if its elements follow one another."""
    if not region.start or region.flat:
        return region.start[0] if region.start else 0
    return region.start[0] * math.prod(region.shape[1:]) if region.size[1:] == region.shape[1:] else None


def _fold_run(values: Tensor, start: int) -> Tensor:
    table, total, done = _table(values.device), None, 0
    while done < len(values):
        block, offset = divmod(start + done, _BLOCK)
        count = min(_BLOCK - offset, len(values) - done)
        first = _window(block) + offset
        signed = values[done : done + count] * table[first : first + count]
        before, after = offset % SIZE, -(offset + count) % SIZE
        if before or after:
            signed = torch.nn.functional.pad(signed, (before, after))
        folded = signed.view(-1, SIZE).sum(0, dtype=torch.float32)
        total = folded if total is None else total.add_(folded)
        done += count
    return values.new_zeros(SIZE, dtype=torch.float32) if total is None else total


@functools.lru_cache(maxsize=4096)
def _host_signs(start: int, length: int, dtype: np.dtype) -> list[tuple[slice, np.ndarray, slice]]:
    """A run in parts that each lie in one block: their elements, their signs as rows, and the sums that they feed."""
    table, parts, done = _host_table(dtype), [], 0
    while done < length:
        block, offset = divmod(start + done, _BLOCK)
        column, left = offset % SIZE, min(_BLOCK - offset, length - done)
        # Whole rows where they are aligned; otherwise, up to the end of this row.
        rows, width = (left // SIZE, SIZE) if not column and left >= SIZE else (1, min(SIZE - column, left))
        first, count = _window(block) + offset, rows * width
        factors = table[first : first + count].reshape(rows, width)
        parts.append((slice(done, done + count), factors, slice(column, column + width)))
        done += count
    return parts


def host_sketch(values: np.ndarray, start: int) -> np.ndarray:
    """`_fold_run` for float32 or int32 on the host, where einsum multiplies and adds in one pass."""
    parts = _host_signs(start, len(values), values.dtype)
    if len(parts) == 1 and (factors := parts[0][1]).shape[1] == SIZE:
        return np.einsum("ij,ij->j", values.reshape(factors.shape), factors)
    total = np.zeros(SIZE, values.dtype)
    for elements, factors, sums in parts:
        total[sums] += np.einsum("ij,ij->j", values[elements].reshape(factors.shape), factors)
    return total


def is_small(region: Region) -> bool:
    return math.prod(region.shape) <= SIZE


def as_real(shard: Shard) -> Shard:
    values, region = shard
    if not values.dtype.is_complex:
        return shard
    values = torch.view_as_real(values.resolve_conj())
    if region.flat:
        return Shard(values, Region.span((*region.shape, 2), 2 * region.start[0], 2 * region.size[0]))
    box = ((*region.start, 0), (*region.size, 2)) if region.start else ((), ())
    return Shard(values, Region((*region.shape, 2), *box, summand_of=region.summand_of))


def _exactly(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float32 else values.to(widest_float(values.device))


def sketch(shard: Shard) -> Tensor:
    """A small tensor is its own sketch, with zeros where other ranks hold the values."""
    values, region = shard
    if is_small(region):
        values = _exactly(values)
        if not region.start:
            return values
        whole = values.new_zeros(region.shape)
        target = region.of(whole)
        target.copy_(values.reshape(target.shape))
        return whole
    values = values.reshape(-1)
    if (start := flat_start(region)) is not None:
        return _fold_run(values, start)
    index = _indices(region, values.device)
    return values.new_zeros(SIZE, dtype=torch.float32).index_add_(0, index % SIZE, values.float() * _signs_at(index))


def _run_signs(start: int, count: int, device: torch.device) -> Tensor:
    table, windows = _table(device), []
    for block in range(start // _BLOCK, (start + count - 1) // _BLOCK + 1):
        low, high = max(start - block * _BLOCK, 0), min(start + count - block * _BLOCK, _BLOCK)
        windows.append(table[_window(block) + low : _window(block) + high])
    return joined(windows)


def _fold_runs(runs: list[Tensor], start: int, chunk: int, dtype: torch.dtype) -> Tensor:
    """`_fold_run` for many runs of one shape and start, a row for each."""
    total, length = None, runs[0].numel()
    for done in range(0, length, chunk):
        count = min(chunk, length - done)
        factors, folded = _run_signs(start + done, count, runs[0].device).to(dtype), []
        margins = (start + done) % SIZE, -(start + done + count) % SIZE
        for stack in stacks(runs, done, chunk):
            signed = torch.nn.functional.pad(stack * factors, margins) if any(margins) else stack * factors
            folded.append(signed.view(len(stack), -1, SIZE).sum(1, dtype=dtype))
        total = joined(folded) if total is None else total.add_(joined(folded))
    return runs[0].new_zeros((len(runs), SIZE), dtype=dtype) if total is None else total


def _widened(shard: Shard) -> tuple[Tensor, int]:
    """A box as a run of whole rows, filled up with zeros, and its start. `index_add_` does not repeat on a GPU."""
    values, (shape, start, size, *_) = shard
    if not values.numel():
        return values.reshape(-1), 0
    margins = [n for d in range(len(shape) - 1, 0, -1) for n in (start[d], shape[d] - start[d] - size[d])]
    return torch.nn.functional.pad(values.reshape(size), margins).reshape(-1), start[0] * math.prod(shape[1:])


def _small_sketches(shards: list[Shard]) -> list[Tensor]:
    """Sketches of small shards with one dtype and device, as views of one new tensor."""
    parts, zeros = [], shards[0].values.new_zeros(SIZE)
    for shard in shards:
        start = flat_start(shard.region)
        run, start = _widened(shard) if start is None else (shard.values.reshape(-1), start)
        if shard.region.start:
            start = start if len(run) else 0  # an empty shard may begin beyond the end
            parts += [zeros[:start], run, zeros[: math.prod(shard.region.shape) - start - len(run)]]
        else:
            parts.append(run)
    values = torch.cat(parts)
    values = _exactly(values)
    wholes = values.split([math.prod(region.shape) for _, region in shards])
    return [whole.view(region.shape) for whole, (_, region) in zip(wholes, shards)]


def _on_host(shard: Shard) -> Tensor:
    values, region = shard
    if is_small(region):
        return sketch(shard).clone()
    if values.dtype != torch.float32 or not values.is_contiguous() or (start := flat_start(region)) is None:
        return sketch(shard)
    return torch.from_numpy(host_sketch(values.detach().numpy().ravel(), start))


def _folded(shards: dict[int, Shard], dtype: torch.dtype, chunk: int) -> dict[int, Tensor]:
    """The sums of large shards, in that dtype. Shards of one shape share their kernels."""
    found: dict[int, Tensor] = {}
    runs: dict[tuple[int, object], list[int]] = defaultdict(list)
    for index, shard in shards.items():
        if (start := flat_start(shard.region)) is None:
            run, start = _widened(shard)
            found[index] = _fold_runs([run], start, chunk, dtype)[0]
        else:
            runs[start, (shard.values.shape, shard.values.device, shard.values.dtype)].append(index)
    for (start, _), indices in runs.items():
        found.update(zip(indices, _fold_runs([shards[index].values for index in indices], start, chunk, dtype)))
    return found


@torch.no_grad()
def sketches(shards: Sequence[Shard], chunk: int = 0) -> list[Tensor]:
    """What `sketch` gives for each shard, up to rounding, and never a view of the shard.

    Each stays on its shard's device, and nothing waits for a device.
    """
    found: dict[int, Tensor] = {}
    small: dict[object, list[int]] = defaultdict(list)
    large: dict[int, Shard] = {}
    for index, shard in enumerate(shards):
        if shard.values.is_cpu:
            found[index] = _on_host(shard)
        elif is_small(shard.region):
            small[shard.values.device, shard.values.dtype].append(index)
        else:
            large[index] = shard
    for indices in small.values():
        found.update(zip(indices, _small_sketches([shards[index] for index in indices])))
    found |= _folded(large, torch.float32, chunk or CHUNK)
    return [found[index] for index in range(len(shards))]


def bit_sketches(shards: Sequence[Shard], chunk: int) -> list[Tensor]:
    """Sketches of large shards' bit patterns, in int32. Such sums never round, so they add up exactly."""
    as_bits = [Shard(values.view(_INTEGERS[values.itemsize]), region) for values, region in shards]
    found = _folded(dict(enumerate(as_bits)), torch.int32, chunk)
    return [found[index] for index in range(len(shards))]
