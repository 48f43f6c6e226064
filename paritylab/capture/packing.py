"""A rank's tensors as the entries and the data of one frame, and back."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from paritylab.capture.assembly import Holding
from paritylab.capture.checksums import bytes_of, checksums
from paritylab.capture.sketch import as_real, is_small, sketch
from paritylab.capture.snapshot import Key
from paritylab.engines.state import Piece, Region

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Packer:
    """Sketches tensors at once, since the next line of the training loop may change them."""

    def __init__(self) -> None:
        self.entries: list[list[Any]] = []
        self._stored: list[Tensor] = []

    @torch.no_grad()
    def add(self, pieces: dict[Key, Piece], in_full: Callable[[Key], bool], scale: float = 1.0) -> None:
        """Values are divided by `scale`. Digests are of the bits as they are."""
        real = {key: as_real(piece) for key, piece in pieces.items()}
        for key, piece in real.items():
            # On a CPU, digesting a tensor brings it into the cache for its sketch.
            digest = checksums([piece.values])[0] if piece.values.is_cpu else None
            summary = sketch(piece)
            summary = summary / scale if scale != 1 else summary.clone() if summary is piece.values else summary
            self._store(key, piece.region, digest, summary, full=False)
            if in_full(key) and not is_small(piece.region):
                self._store(
                    key, piece.region, digest, piece.values / scale if scale != 1 else piece.values.clone(), full=True
                )
        waiting = [entry for entry in self.entries if entry[3] is None]
        for entry, digest in zip(waiting, checksums([real[entry[0], entry[1]].values for entry in waiting])):
            entry[3] = digest

    def _store(self, key: Key, region: Region, digest: int | None, values: Tensor, full: bool) -> None:
        self.entries.append([*key, region, digest, full, _NAMES[values.dtype], values.shape])
        self._stored.append(values)

    def data(self) -> bytes:
        """With one transfer from each device."""
        by_device = defaultdict(list)
        for position, values in enumerate(self._stored):
            if not values.is_cpu:
                by_device[values.device].append(position)
        stored = list(self._stored)
        for positions in by_device.values():
            parts = [bytes_of(stored[position]) for position in positions]
            for position, part in zip(positions, torch.cat(parts).cpu().split([len(part) for part in parts])):
                stored[position] = part
        plain = (values if values.dtype == torch.float32 else bytes_of(values) for values in stored if values.numel())
        return b"".join(values.numpy().tobytes() for values in plain)


def unpack(rank: int, entries: list[list[Any]], data: memoryview) -> Iterator[tuple[Key, bool, Holding]]:
    """Each entry's key, whether it is the tensor in full, and its values."""
    offset = 0
    for phase, name, (shape, start, size, flat, summand), digest, full, dtype_name, stored_shape in entries:
        dtype, count = _DTYPES[dtype_name], torch.Size(stored_shape).numel()
        values = torch.empty(0, dtype=dtype)
        if count:
            values = torch.frombuffer(bytearray(data[offset : offset + count * dtype.itemsize]), dtype=dtype)
        offset += count * dtype.itemsize
        region = Region(tuple(shape), tuple(start), tuple(size), flat, summand)
        yield (str(phase), str(name)), full, Holding(rank, region, digest, values.view(stored_shape))
