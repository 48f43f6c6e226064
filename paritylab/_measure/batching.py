"""Batching small work, so that a GPU launches few kernels and is waited for only once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from paritylab._core.precision import widest_float

CHUNK = 1 << 24
"""The most elements in one matrix, which bounds the memory that measuring takes from the run."""
_LEAST_CHUNK, _CHUNKS = 1 << 16, 128
_waiting: dict[torch.device, list["Pending"]] = defaultdict(list)


def chunk_for(tensors: Iterable[Tensor]) -> int:
    """A chunk whose temporaries take a small share of these tensors' memory, at the price of more kernels."""
    return min(max(sum(tensor.numel() for tensor in tensors) // _CHUNKS // _LEAST_CHUNK, 1) * _LEAST_CHUNK, CHUNK)


def stacks(tensors: Sequence[Tensor], start: int, limit: int) -> Iterator[Tensor]:
    """A row for each tensor: its flattened elements from `start` on, at most `limit`. A matrix may be a view."""
    count = min(tensors[0].numel() - start, limit)
    rows = limit // count
    for first in range(0, len(tensors), rows):
        batch = tensors[first : first + rows]
        parts = [t if t.numel() == count else t.reshape(-1)[start : start + count] for t in batch]
        yield (parts[0] if len(parts) == 1 else torch.stack(parts)).reshape(len(parts), count)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Pending:
    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | np.ndarray = values.numpy() if values.is_cpu else values
        if not values.is_cpu:
            _waiting[values.device].append(self)

    def get(self) -> np.ndarray:
        if isinstance(self._values, Tensor):
            _fetch(_waiting.pop(self._values.device))
        return self._values  # type: ignore[return-value]


def _fetch(batch: list[Pending]) -> None:
    tensors: list[Tensor] = [pending._values for pending in batch]  # type: ignore[misc]
    joined = torch.cat([tensor.reshape(-1).to(widest_float(tensor.device)) for tensor in tensors]).cpu()
    for pending, tensor, part in zip(batch, tensors, joined.split([tensor.numel() for tensor in tensors])):
        pending._values = part.view(tensor.shape).to(tensor.dtype).numpy()


def uploaded_beside(own: Tensor, on_host: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Parts of a tensor, each with the same part of the host's tensors, on its device. All have as many elements."""
    if own.is_cpu or own.numel() <= limit:
        yield [own, *(each.reshape(own.shape).to(own.device) for each in on_host)]
        return
    whole = own.view(-1) if own.is_contiguous() else own
    rows = max(limit * len(whole) // own.numel(), 1)
    for part, *others in zip(*(each.reshape(whole.shape).split(rows) for each in (whole, *on_host))):
        yield [part, *(each.to(own.device) for each in others)]
