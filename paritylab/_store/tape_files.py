"""Writing one rank's part of a tape."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paritylab._core import Key
from paritylab._measure.checksums import device_checksums, host_digest
from paritylab._measure.sketch import sketches
from paritylab._state import Shard
from paritylab._store import entries, tensor_files
from paritylab._store.entries import SKETCH, WHOLE, Entry

_OWN_FILE_FROM = 2**18
"""Bytes. Smaller tensors share a file, since each file costs as much as writing this many."""


def _norm(values: Tensor) -> float:
    flat = values.reshape(-1)
    if flat.dtype == torch.float32 and 1e-30 < (square := float(flat.dot(flat))) < 1e36:
        return square**0.5
    return float(torch.linalg.vector_norm(flat.double()))


class TapeFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._small: dict[str, Tensor] = {}
        self._unmoved: dict[Key, tuple[int, Entry]] = {}
        self.is_open, self.substeps = False, 0

    def open(self, rank: int, header: dict[str, Any]) -> None:
        for part in ("tensors", "turns"):
            (self._folder / part).mkdir(parents=True, exist_ok=True)
        self._index = (self._folder / entries.index_name(rank)).open("x", encoding="utf-8")
        self.is_open, self._rank, self.process = True, rank, os.getpid()
        self.append({"format": entries.FORMAT, "version": entries.VERSION, "rank": rank, **header})

    def append(self, line: dict[str, Any]) -> None:
        self._index.write(json.dumps(line, separators=(",", ":")) + "\n")
        self._index.flush()

    def _save(self, tensors: dict[str, Tensor], path: Path) -> None:
        draft = path.with_name(f".{os.getpid()}-{self._rank}.part")  # a replica may be writing the same file
        tensor_files.save(tensors, draft)
        draft.chmod(self._folder.stat().st_mode & 0o666)
        draft.replace(path)

    def small(self, values: Tensor) -> int:
        """Keep a tensor for the sub-step's shared file, and return its number there."""
        self._small[str(len(self._small))] = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
        return len(self._small) - 1

    def described(self, key: Key, shard: Shard, scale: float = 1.0) -> tuple[Entry, Tensor]:
        """An entry that holds nothing yet, and the values on the host."""
        host = shard.values.cpu().contiguous()
        return Entry(key, shard.region, host.dtype, WHOLE, host_digest(host), _norm(host) / scale, scale), host

    def stored(self, entry: Entry, host: Tensor) -> Entry:
        if host.nbytes < _OWN_FILE_FROM:
            return entry._replace(place=self.small(host))
        if not (path := entries.own_file(self._folder, entry.digest)).exists():
            self._save({"values": host}, path)
        return entry

    def whole(self, key: Key, shard: Shard, scale: float = 1.0) -> Entry:
        if shard.values.is_cpu or shard.values.nbytes < _OWN_FILE_FROM:
            return self.stored(*self.described(key, shard, scale))
        (checksum,) = device_checksums([shard.values])  # frozen weights need not travel to the host again
        if key not in self._unmoved or self._unmoved[key][0] != checksum or self._unmoved[key][1].scale != scale:
            self._unmoved[key] = checksum, self.stored(*self.described(key, shard, scale))
        return self._unmoved[key][1]

    def all_whole(self, shards: dict[Key, Shard], scale: float = 1.0) -> dict[Key, Entry]:
        return {key: self.whole(key, shard, scale) for key, shard in shards.items()}

    def sketched(self, entry: Entry, shard: Shard) -> Entry:
        return entry._replace(form=SKETCH, place=self.small(sketches([shard])[0]))

    def finish_substep(self, line: dict[str, Any]) -> None:
        """The line comes last, so a sub-step that is listed is complete."""
        self._save(self._small, entries.shared_file(self._folder, self._rank, self.substeps))
        self._small, self.substeps = {}, self.substeps + 1
        self.append(line)

    def batch(self, stream: str, number: int, tensors: dict[str, Tensor]) -> None:
        (self._folder / "batches").mkdir(exist_ok=True)
        self._save(tensors, self._folder / "batches" / f"{stream}-{number:06d}-{self._rank:05d}.safetensors")

    def close(self) -> None:
        self._index.close()
