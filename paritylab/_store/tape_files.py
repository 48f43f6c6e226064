"""Writing one rank's part of a tape.

Values go into *bundles*: files of several tensors, named after their sub-step and their digests. Replicas therefore
arrive at the same name, and only the rank that creates the file brings its values to the host.
"""

import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

from paritylab._core import Key, ParityError
from paritylab._core.digests import digest_of
from paritylab._core.trees import as_bytes
from paritylab._measure.batching import chunk_for
from paritylab._store import entries, summaries, tensor_files
from paritylab._store.downloads import Downloads
from paritylab._store.entries import DATA, SKETCH, STORED, USUAL, WHOLE, Entry, Label
from paritylab._store.summaries import Held

_BUNDLE_BYTES = 64 * 2**20
_WRITERS = 4
_ALIGNMENT = 8
_POLL_SECONDS = 0.002

Placed = list[tuple[Path, int]]
"""The file and the offset of each tensor."""


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _size_now(path: Path) -> int:
    with path.open("rb") as file:  # a network file system answers a mere stat from its cache
        return file.seek(0, os.SEEK_END)


def _bundles(sizes: Sequence[int]) -> Iterator[slice]:
    first = size = 0
    for at, own in enumerate(sizes, 1):
        if (size := size + own) >= _BUNDLE_BYTES or at == len(sizes):
            yield slice(first, at)
            first, size = at, 0


def _write(file: BinaryIO, tensors: list[tuple[Any, int]]) -> None:
    with file:
        for data, size in tensors:
            file.writelines((data, bytes(-size % _ALIGNMENT)))


@contextlib.contextmanager
def _writers(size: int) -> Iterator[Callable[[BinaryIO, list[tuple[Any, int]]], None]]:
    """Gives a function like `_write`, whose files are complete on leaving. One thread cannot keep a disk busy."""
    if size <= _BUNDLE_BYTES or not threading.main_thread().is_alive():  # Python starts no thread while it exits
        yield _write
        return
    under_way: deque[Future[None]] = deque()

    def write(file: BinaryIO, tensors: list[tuple[Any, int]]) -> None:
        under_way.append(pool.submit(_write, file, tensors))
        if len(under_way) >= _WRITERS:  # each holds its bundle in the host's memory
            under_way.popleft().result()

    with ThreadPoolExecutor(_WRITERS) as pool:
        yield write
        for each in under_way:
            each.result()


def _on_host(held: Sequence[Held], held_bytes: int) -> Iterator[Any]:
    downloads = Downloads(held_bytes)
    waiting = [downloads.add(each.shard.values, as_bytes, False) for each in held if each.array is None]
    downloads.finish()
    landed = iter(waiting)
    return (next(landed).value if each.array is None else each.array for each in held)


class TapeFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._labels: dict[Label, int] = {}
        self._wrote: list[str] = []
        """The bundles that this rank has written in the sub-step under way."""
        self._of_replicas: dict[Path, int] = {}
        self._fixed: dict[Key, Entry] = {}
        self.is_open, self.substeps = False, 0
        self.size = self.bulk = 0
        """The bytes that this rank has written so far, and how many of them are whole tensors."""

    def open(self, rank: int, header: dict[str, Any]) -> None:
        (self._folder / DATA).mkdir(parents=True, exist_ok=True)
        self._index = self._folder / entries.index_name(rank)
        try:
            self._index.touch(exist_ok=False)
        except FileExistsError:
            raise ParityError(
                f"Two of the job's processes train as rank {rank}. Start one task only, or let the tasks join one "
                "process group before the model is first called."
            ) from None
        self.is_open, self._rank, self.process = True, rank, os.getpid()
        self.append({"format": entries.FORMAT, "version": entries.VERSION, "rank": rank, **header})

    def append(self, *lines: Any) -> None:
        """The file is closed each time, since only then do other hosts of a network file system see what was added."""
        text = "".join(json.dumps(line, separators=(",", ":"), check_circular=False) + "\n" for line in lines)
        with self._index.open("a", encoding="utf-8") as index:
            self.size += index.write(text)

    def _claimed(self, path: Path, size: int) -> BinaryIO | None:
        """The new file, or None if a replica has it."""
        try:
            file = path.open("xb", buffering=1 << 16)
        except FileExistsError:
            self._of_replicas[path] = size
            return None
        self._wrote.append(path.name)
        self.size += size
        return file

    def wait_for_replicas(self) -> None:
        """Returns once this rank can read the bundles that others write for it, at the same point of the step."""
        for path, size in self._of_replicas.items():
            while path.name not in self._wrote and _size_now(path) < size:
                time.sleep(_POLL_SECONDS)
        self._of_replicas = {}

    def _bundled(self, digests: Sequence[int], sizes: Sequence[int], read: Callable[[slice], Iterable[Any]]) -> Placed:
        placed: Placed = []
        with _writers(sum(sizes)) as write:
            for part in _bundles(sizes):
                name = digest_of(np.array([digests[part], sizes[part]], np.uint64))
                path, offset = self._folder / DATA / f"{self.substeps:06d}-{name:016x}.bin", 0
                if file := self._claimed(path, sum(map(_padded, sizes[part]))):
                    write(file, list(zip(read(part), sizes[part])))  # read here, on the job's own stream
                for size in sizes[part]:
                    placed.append((path, offset))
                    offset += _padded(size)
        return placed

    def arrays(self, arrays: Sequence[np.ndarray]) -> Placed:
        arrays = [np.ascontiguousarray(array) for array in arrays]
        return self._bundled(list(map(digest_of, arrays)), [array.nbytes for array in arrays], arrays.__getitem__)

    def values(self, held: Sequence[Held], digests: Sequence[int]) -> Placed:
        tensors = [each.shard.values for each in held]
        held_bytes = 4 * chunk_for(tensors)
        unsigned = [digest % 2**64 for digest in digests]
        before, sizes = self.size, [each.nbytes for each in tensors]
        placed = self._bundled(unsigned, sizes, lambda part: _on_host(held[part], held_bytes))
        self.bulk += self.size - before
        return placed

    def stored(
        self, held: dict[Key, Held], form: str, scale: float = 1.0, digests: Sequence[int] | None = None
    ) -> dict[Key, Entry]:
        """Store the shards whole, or as sketches."""
        own = list(held.values())
        digests = summaries.digests(own) if digests is None else digests
        placed = self.arrays(summaries.host_sketches(own)) if form == SKETCH else self.values(own, digests)
        return {
            key: Entry(key, region, values.dtype, form, digest, norm / scale, path, place, scale)
            for key, ((values, region), _), digest, norm, (path, place) in zip(
                held, own, digests, summaries.norms(own), placed
            )
        }

    def with_checksums(self, held: dict[Key, Held], digests: Sequence[int] | None = None) -> dict[Key, Entry]:
        """Store enough of large parameters to prove that another job has arrived at the same bits."""
        found = zip(self.stored(held, SKETCH, 1.0, digests).values(), summaries.bit_checksums(list(held.values())))
        return {entry.key: entry._replace(checksum=checksum) for entry, checksum in found}

    def unchanged(self, held: dict[Key, Held]) -> tuple[dict[Key, Entry], list[int]]:
        """The entries of those that `stored_once` has stored as they are now, and the digests of the others."""
        found, others = {}, []
        for (key, ((values, region), _)), digest in zip(held.items(), summaries.digests(list(held.values()))):
            known = self._fixed.get(key)
            if known and (known.digest, known.region, known.dtype) == (digest, region, values.dtype):
                found[key] = known
            else:
                others.append(digest)
        return found, others

    def stored_once(self, held: dict[Key, Held]) -> dict[Key, Entry]:
        """Store them whole. One that has not changed since, such as a frozen weight, stays on its device."""
        found, digests = self.unchanged(held)
        found |= self.stored({key: each for key, each in held.items() if key not in found}, WHOLE, 1.0, digests)
        self._fixed |= found
        return {key: found[key] for key in held}

    def finish_substep(self, header: dict[str, Any], start: Iterable[Entry], tensors: Iterable[Entry]) -> None:
        """The short line comes last, so a sub-step that it lists is complete."""
        labels, files, new = self._labels, dict[Path | None, int]({None: -1}), []

        def row(entry: Entry) -> tuple[Any, ...]:
            if (number := labels.get(label := entry[:3])) is None:
                number = labels[label] = len(labels)
                new.append(entries.encoded_label(*label))
            file, more = files.setdefault(entry.path, len(files) - 1), tuple(entry)[STORED]
            return number, entry.form, entry.digest, entry.norm, file, entry.place, *(() if more == USUAL else more)

        body = [header, list(map(row, start)), list(map(row, tensors))]
        line = {"step": header["step"], "networks": header["networks"], "labels": new, "wrote": self._wrote}
        line |= {"unconfirmed": True} if header.pop("unconfirmed", False) else {}
        self.append([*body, [path.name for path in files if path]], line)
        self._wrote, self._of_replicas, self.substeps = [], {}, self.substeps + 1

    def batch(self, stream: str, number: int, tensors: dict[str, Tensor]) -> None:
        (self._folder / "batches").mkdir(exist_ok=True)
        path = self._folder / "batches" / f"{stream}-{number:06d}-{self._rank:05d}.safetensors"
        tensor_files.save(tensors, path)
        self.size += path.stat().st_size
