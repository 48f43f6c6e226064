"""One rank's shard of one tensor on a tape. README.md describes the format."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paritylab._core import FormatError, Key, Kind
from paritylab._measure.assembly import elements, joined, one_of_each
from paritylab._measure.checksums import host_digest
from paritylab._measure.sketch import SIZE, is_small
from paritylab._state import Region, Shard
from paritylab._store import tensor_files
from paritylab._store.packing import DTYPES, dtype_name
from paritylab._store.summaries import CHECKSUM_MODULUS

FORMAT, VERSION, SUFFIX = "paritylab-tape", 3, ".paritytape"
WHOLE, SKETCH, SAME = "whole", "sketch", "same"
"""How an entry holds its values. Only a follower's can be the same, as those of the tape that it follows."""
DATA = "data"
"""The subfolder for the files of values."""

Label = tuple[Key, Region, torch.dtype]


def index_name(rank: int) -> str:
    return f"rank{rank:05d}{SUFFIX}"


def encoded_label(key: Key, region: Region, dtype: torch.dtype) -> list[Any]:
    return [key.kind.value, *key[1:], region, dtype_name(dtype)]


def decoded_label(given: list[Any]) -> Label:
    kind, name, entry, (shape, start, size, flat, summand), dtype = given
    region = Region(tuple(shape), tuple(start), tuple(size), flat, summand)
    return Key(Kind(kind), str(name), str(entry)), region, DTYPES[dtype]


@functools.lru_cache(maxsize=16)
def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "c"))


def release_files() -> None:
    """Call it before a tape is removed or replaced: a mapping keeps its file's space, and shows its old content."""
    _mapped.cache_clear()


def _corrupt(path: Path, error: Exception) -> FormatError:
    return FormatError(f"{path} is missing or corrupt ({error}). Copy the tape's whole folder again.")


def read_bytes(path: Path, place: int, count: int) -> np.ndarray:
    """`count` bytes from the offset `place`. In a file of version 1 or 2, `place` is the number of a tensor."""
    try:
        data = _mapped(path)
        start = tensor_files.start_of(path, place) if path.suffix == ".safetensors" else place
        if len(part := data[start : start + count]) < count:
            raise ValueError("it is too short")
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise _corrupt(path, error) from error
    return part


class Entry(NamedTuple):
    key: Key
    region: Region
    dtype: torch.dtype
    form: str
    digest: int = 0
    norm: float = 0.0
    path: Path | None = None
    place: int = 0
    scale: float = 1.0
    """The loss scale that is still in the values."""
    factor: float = 1.0
    """The stored values are multiplied by this. A clipped gradient refers to the raw one's in that way."""
    checksum: int | None = None
    """Only of a parameter that is left out, as a follower can compute it."""
    sums: Sequence[float] = ()
    """A follower's measurement against the leader's tensor, as a row of `_measure.sums`."""
    against: str = ""
    """The kind of that tensor, if it is not the entry's own."""
    rank: int = 0
    checked: bool = False
    """Whether the digest is verified when the values are read, as nothing else protects a tape of version 1."""
    sources: Sequence["Entry"] = ()
    """In a follower's entry: the leader's entries with which it was compared."""

    @property
    def source_key(self) -> Key:
        return self.key.as_kind(Kind(self.against)) if self.against else self.key

    def _stored(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype)
        assert self.path is not None
        data = read_bytes(self.path, self.place, count * dtype.itemsize)
        if dtype is torch.float32:
            return torch.from_numpy(data.view(np.float32).reshape(shape))
        return torch.from_numpy(data).view(dtype).view(shape)

    def values(self) -> Tensor:
        """The stored values, without the loss scale."""
        region = self.region
        if self.form == SAME:
            return values_at(self.sources, region, self.rank)
        if self.form == SKETCH:
            is_exact = is_small(region) and self.dtype is not torch.float32
            shape = region.shape if is_small(region) else (SIZE,)
            values = self._stored(torch.float64 if is_exact else torch.float32, shape)
        else:
            values = self._stored(self.dtype, region.size if region.start else region.shape)
            if self.checked and elements(region) and host_digest(values) != self.digest:
                raise FormatError(f"{self.path} is corrupt. Copy the tape's whole folder again.")
        values = values if self.factor == 1 else values * self.factor
        return values if self.scale == 1 else values.to(torch.promote_types(values.dtype, torch.float32)) / self.scale


STORED = slice(Entry._fields.index("scale"), Entry._fields.index("rank"))
"""The fields that an index holds only where one of them is not its default."""
USUAL = tuple(Entry._field_defaults[name] for name in Entry._fields[STORED])


def values_at(entries: Sequence[Entry], region: Region, rank: int) -> Tensor:
    """That region of the tensor that the entries make up, however they cut it."""
    if len(entries) == 1 and entries[0].region == region:
        return entries[0].values()
    chosen = one_of_each([entry for entry in entries if entry.region.shape == region.shape], rank)
    if same := [entry for entry in chosen if entry.region == region]:
        return same[0].values()
    whole = joined([Shard(entry.values(), entry.region) for entry in chosen])
    return region.of(whole) if region.start else whole


def are_whole(entries: Sequence[Entry]) -> bool:
    """Ranks can differ in this: one whose shard did not train keeps it whole, while the others leave theirs out."""
    return bool(entries) and all(entry.form == WHOLE for entry in entries)


def replicas_agree(entries: Sequence[Entry]) -> bool:
    return len(entries) == 1 or len({(e.region, e.digest) for e in entries}) == len({e.region for e in entries})


def _bits(entries: Sequence[Entry]) -> list[tuple[Any, ...]]:
    return [(entry.rank, entry.digest, entry.region, entry.dtype, entry.scale) for entry in entries]


def _checksum(entries: Sequence[Entry]) -> tuple[torch.dtype, int] | None:
    terms = [entry.checksum for entry in one_of_each(entries) if elements(entry.region)]
    if None in terms or not replicas_agree(entries):
        return None
    return entries[0].dtype, sum(filter(None, terms)) % CHECKSUM_MODULUS


def have_the_same_bits(first: Sequence[Entry], second: Sequence[Entry]) -> bool:
    """Whether that is known without reading any values. The two may cut the tensor differently."""
    if _bits(first) == _bits(second):
        return True
    for own, others in ((first, second), (second, first)):
        if all(entry.form == SAME and _bits(entry.sources) == _bits(others) for entry in own):
            return replicas_agree(others)
    has_checksum = any(entry.checksum is not None for entry in first)
    return has_checksum and (total := _checksum(first)) is not None and total == _checksum(second)
