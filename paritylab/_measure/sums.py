"""Reducing a pair of shards to a few sums, on their own device. Sums add over the shards and chunks of a tensor."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paritylab._core.torch_private import foreach_abs, foreach_abs_, foreach_add, foreach_max, foreach_norm, foreach_sub
from paritylab._measure.batching import Pending

# With d = candidate - reference, and s the span: the reference, less its origin if it has one.
DD, RR, SS, DS, RS, CANDIDATE_ODD, REFERENCE_ODD, PEAK, EXCESS = range(9)
"""Columns. Those before PEAK add up; of the others the largest counts. EXCESS is the first of one for each rtol."""

_CHUNK = 1 << 17  # stays in a CPU's cache between the passes over it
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


def _on_host(pair: Pair, wanted: Wanted, scratch: Tensor) -> list[float]:
    candidate, reference, origin = pair
    difference = torch.sub(candidate, reference, out=scratch[0])
    low, high = difference.aminmax()
    rr, peak = reference.dot(reference).item(), max(-low.item(), high.item())
    span = reference if origin is None else torch.sub(reference, origin, out=scratch[1])
    ss, rs = (rr, rr) if origin is None else (span.dot(span).item(), reference.dot(span).item())
    dd, ds = (difference.dot(difference).item(), difference.dot(span).item()) if peak else (0.0, 0.0)
    least, most = _SAFE_SQUARES
    if not (dd < most and rr < most and ss < most) or (peak and dd < least) or (rr < least and reference.any()):
        return _careful(pair, wanted).tolist()
    excess = [peak] * len(wanted.rtols)
    if wanted.rtols and peak > wanted.enough:
        sizes = torch.abs(reference, out=scratch[1])
        difference.abs_()
        excess = [torch.sub(difference, sizes, alpha=rtol, out=scratch[2]).amax().item() for rtol in wanted.rtols]
    return [dd, rr, ss, ds, rs, 0, 0, peak, *excess]


def _small_on_host(pairs: list[Pair], wanted: Wanted) -> np.ndarray:
    """Joined into one array, since a call for each would cost more than its work."""
    seen, expected = (torch.cat([pair[side] for pair in pairs]).double().numpy() for side in (0, 1))  # type: ignore[misc]
    counts = np.array([len(pair.reference) for pair in pairs])
    starts = np.cumsum(counts) - counts
    span = expected
    if any(pair.origin is not None for pair in pairs):
        origins = [torch.zeros_like(pair.reference) if pair.origin is None else pair.origin for pair in pairs]
        span = expected - torch.cat(origins).numpy()
    table = np.zeros((len(pairs), EXCESS + len(wanted.rtols)))
    with np.errstate(all="ignore"):
        difference = seen - expected
        products = [difference * difference, expected * expected, span * span, difference * span, expected * span]
        table[:, :CANDIDATE_ODD] = np.add.reduceat(products, starts, axis=1).T
        excess = [np.abs(difference) - rtol * np.abs(expected) for rtol in (0, *wanted.rtols)]
        table[:, PEAK:] = np.maximum.reduceat(excess, starts, axis=1).T
    for row in np.flatnonzero(~np.isfinite(table).all(axis=1)):
        table[row] = _careful(pairs[row], wanted).numpy()
    return table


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
        self._elements = 0
        self._scratch: dict[torch.dtype, Tensor] = {}
        self._count = 0

    def add(self, pair: Pair, carefully: bool = False) -> None:
        """`carefully` is for a device's tensors that are known to hold non-finite values; the host finds out itself."""
        number, self._count, pair = self._count, self._count + 1, _as_vectors(pair)
        reference = pair.reference
        if reference.is_cpu and len(reference) > _SMALL:
            if reference.dtype not in self._scratch:
                self._scratch[reference.dtype] = reference.new_empty(3, _CHUNK)
            scratch = self._scratch[reference.dtype]
            rows = [_on_host(part, self._wanted, scratch[:, : len(part.reference)]) for part in _chunks(pair, _CHUNK)]
            self._done.append(([number] * len(rows), np.array(rows)))
        elif carefully and not reference.is_cpu:
            self._done.append(([number], Pending(_careful(pair, self._wanted)[None])))
        else:
            for part in _chunks(pair, self._batch):
                alike = () if reference.is_cpu else (reference.device, reference.dtype, pair.origin is None)
                self._waiting[alike].append((number, part))
                self._elements += len(part.reference)
                if self._elements >= self._batch:
                    self.launch()

    def launch(self) -> None:
        """After this call the tensors may change."""
        for on_device, numbered in self._waiting.items():
            numbers, pairs = map(list, zip(*numbered))
            table = Pending(_on_device(pairs, self._wanted)) if on_device else _small_on_host(pairs, self._wanted)
            self._done.append((numbers, table))
        self._waiting.clear()
        self._elements = 0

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
