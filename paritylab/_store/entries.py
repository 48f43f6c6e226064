"""One rank's shard of one tensor on a tape. docs/formats.md describes the format."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paritylab._core import FormatError, Key, Kind
from paritylab._measure.assembly import elements, joined, one_of_each
from paritylab._measure.checksums import host_digest
from paritylab._state import Region, Shard
from paritylab._store import tensor_files
from paritylab._store.packing import DTYPES, dtype_name

FORMAT, VERSION, SUFFIX = "paritylab-tape", 2, ".paritytape"
WHOLE, SKETCH, SAME = "whole", "sketch", "same"
"""How an entry holds its values. Only a follower's can be the same, as those of the tape that it follows."""


def index_name(rank: int) -> str:
    return f"rank{rank:05d}{SUFFIX}"


def own_file(folder: Path, digest: int) -> Path:
    """Named by content, so that replicas and frozen weights are stored once."""
    return folder / "tensors" / f"{digest:016x}.safetensors"


def shared_file(folder: Path, rank: int, substep: int) -> Path:
    return folder / "turns" / f"{substep:06d}-{rank:05d}.safetensors"


@functools.lru_cache(maxsize=16)
def _small_tensors(path: Path, stamp: int) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensor_files.load(path).items()}  # a mapping would pin the file


def read_tensor(path: Path, place: int | None) -> Tensor:
    try:
        if place is None:
            return tensor_files.load(path)["values"]
        return _small_tensors(path, path.stat().st_mtime_ns)[str(place)]
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise FormatError(f"{path} is missing or corrupt ({error}). Copy the tape's whole folder again.") from error


class Entry(NamedTuple):
    key: Key
    region: Region
    dtype: torch.dtype
    form: str
    digest: int = 0
    norm: float = 0.0
    scale: float = 1.0
    """The loss scale that is still in the values."""
    gap: float = 0.0
    """A follower's distance from the tape that it follows."""
    place: int | None = None
    """Its number in the sub-step's shared file. A large tensor has a file of its own."""
    rank: int = 0
    path: Path = Path()
    sources: Sequence["Entry"] = ()
    """For a "same" entry: the leader's entries that hold its values."""
    checked: bool = False
    """Whether the values' digest is verified when they are read."""

    def encoded(self) -> list[Any]:
        return [self.key.kind.value, *self.key[1:], self.region, dtype_name(self.dtype), *self[3:9]]

    @classmethod
    def decoded(cls, given: list[Any], folder: Path, rank: int, substep: int, checked: bool) -> "Entry":
        kind, name, entry, (shape, start, size, flat, summand), dtype, form, digest, norm, scale, gap, place = given
        path = own_file(folder, digest) if place is None else shared_file(folder, rank, substep)
        region = Region(tuple(shape), tuple(start), tuple(size), flat, summand)
        key = Key(Kind(kind), str(name), str(entry))
        return cls(key, region, DTYPES[dtype], form, digest, norm, scale, gap, place, rank, path, (), checked)

    def values(self) -> Tensor:
        """The stored values, without the loss scale."""
        if self.form == SAME:
            return values_at(self.sources, self.region, self.rank)
        shape = self.region.size if self.region.start else self.region.shape
        if self.form == WHOLE and not elements(self.region):
            return torch.empty(shape, dtype=self.dtype)
        values = read_tensor(self.path, self.place)
        if self.form == WHOLE:
            if values.nbytes != elements(self.region) * self.dtype.itemsize or (
                self.checked and host_digest(values) != self.digest
            ):
                raise FormatError(f"{self.path} is corrupt. Copy the tape's whole folder again.")
            values = values.reshape(-1).view(self.dtype).view(shape)
        return values if self.scale == 1 else values.to(torch.promote_types(values.dtype, torch.float32)) / self.scale


def values_at(entries: Sequence[Entry], region: Region, rank: int) -> Tensor:
    """That region of the tensor that the entries make up, however they cut it."""
    chosen = one_of_each([entry for entry in entries if entry.region.shape == region.shape], rank)
    if same := [entry for entry in chosen if entry.region == region]:
        return same[0].values()
    whole = joined([Shard(entry.values(), entry.region) for entry in chosen])
    return region.of(whole) if region.start else whole
