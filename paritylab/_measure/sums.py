"""Reducing a pair of shards to a few sums, on their own device. Sums add over the shards and chunks of a tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paritylab._core.torch_private import foreach_abs, foreach_abs_, foreach_add, foreach_max, foreach_norm, foreach_sub
from paritylab._measure.batching import Pending

# With d = candidate - reference, and s the span: the reference, less its origin if it has one.
DD, RR, SS, DS, RS, CANDIDATE_ODD, REFERENCE_ODD, PEAK, EXCESS = range(9)
"""Columns. Those before PEAK add up; of the others the largest counts. EXCESS is the first of one for each rtol."""

_CHUNK = 1 << 16  # stays in a CPU's cache between the passes over it
_DEVICE_BATCH = 1 << 25
_SMALL = 4096
# Outside this range, float32 squares overflow or vanish.
_SAFE_SQUARES = (1e-30, 1e36)


class Pair(NamedTuple):
    candidate: Tensor
    reference: Tensor
    origin: Tensor | None = None


class Wanted(NamedTuple):
    rtols: Sequence[float] = ()
    enough: float = 0.0
    """Where no difference is larger than this, it stands in for the excess, which is then an upper bound."""


def vectors(*tensors: Tensor) -> list[Tensor]:
    """As real floating-point vectors of one dtype, on the second one's device."""
    device = tensors[min(1, len(tensors) - 1)].device
    if all(tensor.dtype == torch.float32 and tensor.device == device for tensor in tensors):
        return [tensor.reshape(-1) for tensor in tensors]
    dtype = torch.float32
    for tensor in tensors:
        exact = tensor.is_floating_point() or tensor.is_complex()
        dtype = torch.promote_types(dtype, tensor.dtype if exact else torch.float64)
    # A copy to a device needs no wait. One to the host does, or it would be read too early.
    moved = (tensor.to(device, dtype, non_blocking=device.type != "cpu") for tensor in tensors)
    return [(torch.view_as_real(each.resolve_conj()) if dtype.is_complex else each).reshape(-1) for each in moved]


def _as_vectors(pair: Pair) -> Pair:
    return Pair(*vectors(*(tensor for tensor in pair if tensor is not None)))


def _careful(pair: Pair, wanted: Wanted) -> Tensor:
    """A pair's sums in float64. Equal elements that are not finite count as agreeing."""
    candidate, reference = pair.candidate.double(), pair.reference.double()
    odd = ~candidate.isfinite(), ~reference.isfinite()
    either = odd[0] | odd[1]
    disagree = (either & (candidate != reference) & ~(candidate.isnan() & reference.isnan())).any()
    difference, reference = (candidate - reference).masked_fill(either, 0), reference.masked_fill(either, 0)
    span = reference if pair.origin is None else (reference - pair.origin).nan_to_num(0, 0, 0)
    products = [(difference, difference), (reference, reference), (span, span), (difference, span), (reference, span)]
    excess = [(difference.abs() - rtol * reference.abs()).max() for rtol in (0, *wanted.rtols)]
    sums = [(first * second).sum() for first, second in products] + [each.sum().double() for each in odd]
    spoiled = [value.masked_fill(disagree, math.inf) for value in (sums[DD], *excess)]
    return torch.stack([spoiled[0], *sums[1:], *spoiled[1:]])


def _dot(first: np.ndarray, second: np.ndarray) -> float:
    # In fp64, NumPy's BLAS starts threads of its own, which then contend with torch's.
    return float(first.dot(second) if first.itemsize == 4 else np.einsum("i,i", first, second))


def _carefully(arrays: Sequence[np.ndarray], wanted: Wanted) -> list[float]:
    return _careful(Pair(*map(torch.from_numpy, arrays)), wanted).tolist()


def _on_host(arrays: Sequence[np.ndarray], wanted: Wanted, scratch: np.ndarray) -> list[float]:
    """Through NumPy, whose calls cost far less than torch's, and which wakes no threads for work that fits a cache."""
    candidate, reference, *origin = arrays
    difference = np.subtract(candidate, reference, out=scratch[0])
    rr, peak = _dot(reference, reference), float(max(-difference.min(), difference.max()))
    span = np.subtract(reference, origin[0], out=scratch[1]) if origin else reference
    ss, rs = (_dot(span, span), _dot(reference, span)) if origin else (rr, rr)
    dd, ds = (_dot(difference, difference), _dot(difference, span)) if peak else (0.0, 0.0)
    least, most = _SAFE_SQUARES
    if not (dd < most and rr < most and ss < most) or (peak and dd < least) or (rr < least and reference.any()):
        return _carefully(arrays, wanted)
    excess = [peak] * len(wanted.rtols)
    if wanted.rtols and peak > wanted.enough:
        sizes, gaps, allowed = np.abs(reference, out=scratch[1]), np.abs(difference, out=difference), scratch[2]
        excess = [float(np.subtract(gaps, np.multiply(sizes, r, out=allowed), out=allowed).max()) for r in wanted.rtols]
    return [dd, rr, ss, ds, rs, 0, 0, peak, *excess]


def _small_on_host(pairs: list[list[np.ndarray]], wanted: Wanted) -> np.ndarray:
    """Joined into one array, since a call for each would cost more than its work."""
    seen, expected = (np.concatenate([pair[side] for pair in pairs], dtype=np.float64) for side in (0, 1))
    counts = np.array([len(pair[1]) for pair in pairs])
    starts = np.cumsum(counts) - counts
    span = expected
    if any(len(pair) > 2 for pair in pairs):
        span = expected - np.concatenate([pair[2] if len(pair) > 2 else np.zeros_like(pair[1]) for pair in pairs])
    table, difference = np.zeros((len(pairs), EXCESS + len(wanted.rtols))), seen - expected
    factors = (difference, difference), (expected, expected), (span, span), (difference, span), (expected, span)
    for column, (first, second) in enumerate(factors):
        table[:, column] = np.add.reduceat(first * second, starts)
    gaps, sizes = np.abs(difference), np.abs(expected)
    for column, rtol in enumerate((0, *wanted.rtols), PEAK):
        table[:, column] = np.maximum.reduceat(gaps - rtol * sizes if rtol else gaps, starts)
    for row in np.flatnonzero(~np.isfinite(table).all(axis=1)):
        table[row] = _carefully(pairs[row], wanted)
    return table


def _as_arrays(pair: Pair) -> list[np.ndarray]:
    """Of a pair whose reference is on the host."""
    given: Sequence[Any] = pair if pair.origin is not None else pair[:2]
    if not all(each.dtype is torch.float32 and each.is_cpu for each in given):
        given = _as_vectors(pair)[: len(given)]
    return [each.numpy(force=True).ravel() for each in given]


def _on_device(pairs: list[Pair], wanted: Wanted) -> Tensor:
    """A fixed number of kernels, and no wait. Products come from norms, which float64 keeps exact enough."""

    def squares(tensors: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
        return torch.stack(foreach_norm(tensors, 2, torch.float64)).square()

    candidates, references = [pair.candidate for pair in pairs], [pair.reference for pair in pairs]
    differences = foreach_sub(candidates, references)
    dd, rr, cc = squares(differences), squares(references), squares(candidates)
    ss, ds, rs = rr, (cc - rr - dd) / 2, rr
    if pairs[0].origin is not None:
        origins: list[Tensor] = [pair.origin for pair in pairs]  # type: ignore[misc]
        ss = squares(foreach_sub(references, origins))
        ds, rs = (squares(foreach_sub(candidates, origins)) - ss - dd) / 2, (rr + ss - squares(origins)) / 2
    foreach_abs_(differences)
    sizes = foreach_abs(references) if wanted.rtols else ()
    shifted = (foreach_add(differences, sizes, alpha=-rtol) for rtol in wanted.rtols)
    excess = [torch.stack(foreach_max(each)).double() for each in (differences, *shifted)]
    table = torch.stack([dd, rr, ss, ds, rs, (~cc.isfinite()).double(), (~rr.isfinite()).double(), *excess], dim=1)
    return table.nan_to_num(math.inf, math.inf, math.inf)


def _chunks(pair: Pair, size: int) -> Iterator[Pair]:
    if len(pair.reference) <= size:
        yield pair
    else:
        yield from (Pair(*parts) for parts in zip(*(tensor.split(size) for tensor in pair if tensor is not None)))


class Sums:
    """Takes pairs one by one, and works on them in batches. `rows` waits for the devices."""

    def __init__(self, wanted: Wanted, batch: int = _DEVICE_BATCH) -> None:
        """`batch` is how many elements are worked on at once."""
        self._wanted, self._batch = wanted, batch
        self._done: list[tuple[list[int], Pending | np.ndarray]] = []
        self._waiting: dict[tuple[object, ...], list[tuple[int, Pair]]] = defaultdict(list)
        self._small: dict[int, list[np.ndarray]] = {}
        self._large: list[tuple[int, list[float]]] = []
        """The host's small pairs that wait, and the rows of its large ones."""
        self._elements = 0
        self._scratch: dict[np.dtype, np.ndarray] = {}
        self._count = 0

    def add(self, pair: Pair, carefully: bool = False) -> None:
        """`carefully` is for a device's tensors that are known to hold non-finite values; the host finds out itself."""
        number, self._count = self._count, self._count + 1
        if pair.reference.is_cpu:
            self._add_on_host(number, _as_arrays(pair))
        elif carefully:
            self._done.append(([number], Pending(_careful(_as_vectors(pair), self._wanted)[None])))
        else:
            for part in _chunks(_as_vectors(pair), self._batch):
                self._waiting[part.reference.device, part.reference.dtype, pair.origin is None].append((number, part))
                self._elements += len(part.reference)
                if self._elements >= self._batch:
                    self.launch()

    def _add_on_host(self, number: int, arrays: list[np.ndarray]) -> None:
        length, dtype = len(arrays[1]), arrays[1].dtype
        if length <= _SMALL:
            self._small[number], self._elements = arrays, self._elements + length
            return self.launch() if self._elements >= _CHUNK else None
        if dtype not in self._scratch:
            self._scratch[dtype] = np.empty((3, _CHUNK), dtype)
        with np.errstate(all="ignore"):
            for start in range(0, length, _CHUNK):
                parts = [each[start : start + _CHUNK] for each in arrays]
                self._large.append((number, _on_host(parts, self._wanted, self._scratch[dtype][:, : len(parts[1])])))

    def launch(self) -> None:
        """After this call the tensors may change."""
        for numbered in self._waiting.values():
            numbers, pairs = map(list, zip(*numbered))
            self._done.append((numbers, Pending(_on_device(pairs, self._wanted))))
        if self._small:
            with np.errstate(all="ignore"):
                self._done.append((list(self._small), _small_on_host(list(self._small.values()), self._wanted)))
        if self._large:
            self._done.append(([number for number, _ in self._large], np.array([row for _, row in self._large])))
        self._waiting.clear()
        self._small, self._large, self._elements = {}, [], 0

    def rows(self) -> np.ndarray:
        """A row of sums for each pair, in the order in which the pairs were added."""
        self.launch()
        tables = [table.get() if isinstance(table, Pending) else table for _, table in self._done]
        numbers = np.array([number for numbers, _ in self._done for number in numbers], dtype=int)
        empty = np.empty((0, EXCESS + len(self._wanted.rtols)))
        return combined(np.concatenate([empty, *tables]), numbers, self._count)


def combined(rows: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """`count` rows, each from those that name it as their owner. A row without any is all zeros."""
    table = np.zeros((count, rows.shape[1]))
    table[owners, PEAK:] = -math.inf
    with np.errstate(invalid="ignore"):
        np.add.at(table[:, :PEAK], owners, rows[:, :PEAK])
    np.maximum.at(table[:, PEAK:], owners, rows[:, PEAK:])
    return table


def distance(candidate: Tensor, reference: Tensor) -> float:
    if candidate.shape != reference.shape:
        return math.inf
    sums = Sums(Wanted())
    if reference.numel():
        sums.add(Pair(candidate, reference), carefully=True)
    return math.sqrt(sums.rows()[:, DD].sum())


def norm(tensor: Tensor) -> float:
    """The norm of the finite elements."""
    return float(torch.linalg.vector_norm(vectors(tensor)[0].nan_to_num(0, 0, 0), dtype=torch.float64))
