"""Bringing a step's numbers to the host together, so that the step waits for its device once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paritylab._measure.batching import joined
from paritylab._measure.checksums import bytes_of

_HELD_BYTES = 64 * 2**20
"""The most device memory that waiting copies may hold. Beyond it, one more wait for the device costs less."""


@dataclass(slots=True)
class Later:
    """Holds its value once the downloads have finished."""

    value: Any = None


class Downloads:
    def __init__(self, held_bytes: int = _HELD_BYTES) -> None:
        self._held_bytes = held_bytes
        self._waiting: list[tuple[Tensor, Callable[[Tensor], Any], Later]] = []
        self._bytes = 0

    def add(self, tensor: Tensor, read: Callable[[Tensor], Any], may_change: bool = True) -> Later:
        """`read` of the tensor's present values on the host. It must copy what it keeps."""
        if tensor.is_cpu:
            return Later(read(tensor))
        if not tensor.numel():
            return Later(read(torch.empty(tensor.shape, dtype=tensor.dtype)))
        if self._bytes + tensor.nbytes > self._held_bytes:
            self.finish()
        self._bytes += tensor.nbytes
        due, later = self._bytes > self._held_bytes, Later()
        self._waiting.append((tensor.clone() if may_change and not due else tensor, read, later))
        if due:
            self.finish()
        return later

    def number(self, value: Any) -> Later:
        return self.add(value.detach(), float) if isinstance(value, Tensor) else Later(float(value))

    def finish(self) -> None:
        """Bring all waiting tensors to the host, with one transfer from each device."""
        by_device = defaultdict(list)
        # Widest elements first, which keeps each part aligned.
        for item in sorted(self._waiting, key=lambda item: -item[0].element_size()):
            by_device[item[0].device].append(item)
        self._waiting, self._bytes = [], 0
        for items in by_device.values():
            parts = [bytes_of(tensor) for tensor, _, _ in items]
            landed = joined(parts).cpu().split([len(part) for part in parts])
            for (tensor, read, later), part in zip(items, landed):
                later.value = read(part.view(tensor.dtype).view(tensor.shape))
