"""A rank's tensors as the entries and the data of one frame, and back."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paritylab._core import Key, parsed_key
from paritylab._core.digests import digest_of
from paritylab._core.trees import as_bytes
from paritylab._measure.checksums import bit_sums, checksums, host_digest, is_summed
from paritylab._measure.sketch import SIZE, as_real, flat_start, host_sketch, is_small, sketches
from paritylab._state import Region, Shard
from paritylab._store.downloads import Downloads, Later

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
dtype_name = _NAMES.__getitem__
UNSCALED = Later(1.0)


class Stored(NamedTuple):
    """One rank's shard, as it is read back."""

    rank: int
    region: Region
    digest: int
    values: Tensor


def _on_host(shard: Shard) -> tuple[int, np.ndarray] | None:
    """The digest and the sketch of an ordinary CPU tensor, through NumPy, whose calls cost far less than torch's."""
    values, region = shard
    if not (values.dtype is torch.float32 and values.is_cpu and values.is_contiguous()):
        return None
    array = values.numpy()
    if not region.start:
        return digest_of(array), array.copy() if array.size <= SIZE else host_sketch(array.ravel(), 0)
    start = None if is_small(region) else flat_start(region)
    return None if start is None else (digest_of(array), host_sketch(array.ravel(), start))


def _landed(value: Any) -> Any:
    return value.value if type(value) is Later else value


class Packer:
    """Sketches tensors at once, since the next line of the training loop may change them. Only `pack` waits."""

    def __init__(self) -> None:
        self.downloads = Downloads()
        self._entries: list[tuple[Key, Region, int | Later, bool, np.ndarray | Later, Later]] = []

    @torch.no_grad()
    def add(self, shards: dict[Key, Shard], in_full: Callable[[Key], bool] | None, scale: Later = UNSCALED) -> None:
        """Values are divided by `scale`. Digests are of the bits as they are."""
        real = list(map(as_real, shards.values()))
        quick = list(map(_on_host, real))
        others = self._summaries([shard for shard, summary in zip(real, quick) if summary is None])
        for key, (values, region), summary in zip(shards, real, quick):
            digest, sketch = summary or next(others)
            self._entries.append((key, region, digest, False, sketch, scale))
            if in_full and in_full(key) and not is_small(region):
                self._entries.append((key, region, digest, True, self.downloads.add(values, torch.clone), scale))

    def keep(self, wanted: Callable[[Key], bool]) -> "Packer":
        """Keep the wanted tensors, and return a packer with the others."""
        rest = Packer()
        rest.downloads, rest._entries = self.downloads, [entry for entry in self._entries if not wanted(entry[0])]
        self._entries = [entry for entry in self._entries if wanted(entry[0])] if rest._entries else self._entries
        return rest

    def absorb(self, other: "Packer") -> set[str]:
        """Take over the other packer's tensors, and return their names."""
        other.downloads.finish()
        self._entries += other._entries
        return {entry[0].name for entry in other._entries}

    @property
    def digests(self) -> dict[Key, int]:
        """The digest of each tensor. It is known only after `pack`."""
        return {key: _landed(digest) for key, _, digest, *_ in self._entries}

    @staticmethod
    def changed(shards: dict[Key, Shard], digests: dict[Key, int]) -> dict[Key, Shard]:
        now = checksums([as_real(shard).values for shard in shards.values()])
        return {key: shard for (key, shard), digest in zip(shards.items(), now) if digests.get(key) != digest}

    def _summaries(self, shards: list[Shard]) -> Iterator[tuple[int | Later, Later]]:
        sums = iter(bit_sums([values for values, _ in shards if is_summed(values)]))
        for (values, _), sketch in zip(shards, sketches(shards)):
            digest = self.downloads.add(next(sums), int, may_change=False) if is_summed(values) else host_digest(values)
            yield digest, self.downloads.add(sketch, torch.clone, may_change=False)

    def pack(self) -> tuple[list[Any], bytes]:
        """The frame's entries and its data. Finishes the downloads."""
        self.downloads.finish()
        entries: list[Any] = []
        buffers: list[Any] = []
        for key, region, digest, full, stored, scale in self._entries:
            if type(stored) is np.ndarray and scale.value == 1:  # nearly all, on a CPU
                entries.append((*key.shown, region, digest, full, "float32", stored.shape))
                buffers.append(stored)
                continue
            values = _landed(stored) if scale.value == 1 else _landed(stored) / scale.value
            dtype, buffer = (_NAMES[values.dtype], as_bytes(values)) if type(stored) is Later else ("float32", values)
            entries.append((*key.shown, region, _landed(digest), full, dtype, values.shape))
            buffers.append(buffer)
        return entries, b"".join(buffers)


def unpack(rank: int, entries: list[list[Any]], data: memoryview) -> Iterator[tuple[Key, bool, Stored]]:
    """Each entry's key, whether it is the tensor in full, and its values."""
    offset = 0
    for phase, name, (shape, start, size, flat, summand), digest, full, stored_dtype, stored_shape in entries:
        dtype, count = DTYPES[stored_dtype], torch.Size(stored_shape).numel()
        values = torch.empty(0, dtype=dtype)
        if count:
            values = torch.frombuffer(bytearray(data[offset : offset + count * dtype.itemsize]), dtype=dtype)
        offset += count * dtype.itemsize
        region = Region(tuple(shape), tuple(start), tuple(size), flat, summand)
        yield parsed_key(str(phase), str(name)), full, Stored(rank, region, digest, values.view(stored_shape))
