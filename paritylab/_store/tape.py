"""Reading a tape: the files of all ranks, as one run."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paritylab._core import STATE, FormatError, Key, counted
from paritylab._core.formats import coarsest
from paritylab._core.memory import without_collecting
from paritylab._judge.rules.inputs import Header
from paritylab._measure import Trace
from paritylab._store import entries, frames, sealing, traces
from paritylab._store.entries import Entry
from paritylab._store.recording import Folders, NotThereYet, folder_paths
from paritylab._store.tape_index import Index

Entries = dict[Key, list[Entry]]
UPCAST = "upcast"
STOPPED, FINISHED, FAILED = "stopped", "finished", "failed"
"""How a tape ends: paritylab stopped the job, the job ended by itself, or it broke off."""


def format_in_use(opening: Header) -> str:
    """The coarsest format that a rank's first header shows."""
    return coarsest(opening["about"]["precision"], opening.get("declared"))


def first_header(index: Path) -> Header:
    """One rank's first header. Unlike a `Tape`, it needs no other rank's file."""
    return Index(index).substep(0).header


def index_files(folder: Path) -> list[Path]:
    """A tape's index files: those in the folder, or else those in its subfolders, one for each node."""
    return sorted(folder.glob(f"*{entries.SUFFIX}")) or sorted(folder.glob(f"*/*{entries.SUFFIX}"))


@dataclass
class TapedSubStep:
    headers: list[Header]
    start: Entries
    """The state of networks and optimizers that were first seen in this sub-step, as it was beforehand."""
    tensors: Entries

    def traces(self) -> list[Trace]:
        return [trace for header in self.headers if header.get("traces") for trace in traces.read(header["traces"])]


class Tape:
    """Returned by `paritylab.tape`, and by `paritylab.load` for a tape's folder."""

    def __init__(self, folders: Folders, checked: bool = True) -> None:
        """What is not `checked` was written a moment ago, and may still be growing. Its checksums are not verified."""
        self.folders = [path.resolve() for path in folder_paths(folders)]
        self.name, self._checked = os.pathsep.join(map(str, folder_paths(folders))), checked
        indexes = [Index(path, checked) for folder in self.folders for path in self._files_in(folder)]
        if checked:
            entries.release_files()
            sealing.verify(index.path for index in indexes if index.header.get("version") != 1)
        found = {index.header["rank"]: index for index in indexes if index.header}
        sizes = {index.header["world_size"] for index in found.values()}
        if len(sizes) > 1 or len(found) < sum(bool(index.header) for index in indexes):
            raise FormatError(f"{self.name} mixes the tapes of several runs. Give one run's folder.")
        self.ranks: int = max(sizes, default=1)
        if missing := [str(rank) for rank in range(self.ranks) if rank not in found]:
            raise NotThereYet(
                f"{self.name} lacks rank {', '.join(missing[:8])} of {self.ranks}. Give the folders of all nodes."
            )
        self._indexes = [found[rank] for rank in range(self.ranks)]
        self.header = self._indexes[0].header
        self.substep = functools.lru_cache(maxsize=4)(self._substep)
        self.before = functools.lru_cache(maxsize=2)(self._before)

    @staticmethod
    def _files_in(folder: Path) -> list[Path]:
        if found := index_files(folder):
            return found
        if any(folder.glob(f"*{frames.SUFFIX}")):
            raise FormatError(f"{folder} is a recording, not a tape. Use `diff`, or record again with --tape.")
        raise NotThereYet(f"There is no tape in {folder}. Make one with `paritylab record --tape FOLDER -- COMMAND`.")

    def refresh(self) -> None:
        for index in self._indexes:
            index.refresh()

    @property
    def end(self) -> str | None:
        """How the tape ended. None while it is being written, or if the job was killed."""
        ends = {index.end.get("end") for index in self._indexes}
        return next(end for end in (FAILED, None, STOPPED, FINISHED) if end in ends)

    @property
    def stopped_before(self) -> list[str]:
        """What ranks were about to do when they were stopped, such as "use the network"."""
        return [action for index in self._indexes if (action := index.end.get("before"))]

    @property
    def remarks(self) -> list[str]:
        return list(dict.fromkeys(remark for index in self._indexes for remark in index.end.get("remarks", ())))

    @property
    def substeps(self) -> int:
        return min(len(index.steps) for index in self._indexes)

    def is_unconfirmed(self, substep: int) -> bool:
        """Of a follower: whether some rank could not tell by itself that it has the parameters that were left out."""
        return any(index.unconfirmed[substep] for index in self._indexes)

    def substeps_of(self, step: int) -> range:
        """Steps count from the tape's first."""
        steps = self._indexes[0].steps[: self.substeps]
        return range(first := steps.index(step), first + steps.count(step))

    @property
    def steps(self) -> int:
        """How many steps every rank finished. The last of a tape that broke off may be incomplete, and is left out."""
        steps = self._indexes[0].steps[: self.substeps]
        open_ended = len(set(steps)) < len(steps) and self.end not in (STOPPED, FINISHED)
        return len(set(steps)) - open_ended

    @property
    def networks(self) -> dict[str, list[str]]:
        """The names of each one's parameters, by the prefix that these were given."""
        found: dict[str, list[str]] = defaultdict(list)
        for index in self._indexes:
            for prefix, names in index.networks.items():
                found[prefix] = list(dict.fromkeys([*found[prefix], *names]))
        return dict(found)

    @property
    def about(self) -> dict[str, str]:
        """Versions, flags and hardware, as rank 0 saw them."""
        return dict(self.substep(0).headers[0]["about"])

    @property
    def coarsest_format(self) -> str:
        return format_in_use(self.substep(0).headers[0])

    @functools.cached_property
    def upcast(self) -> "Tape | None":
        """The same job upcast to fp32, which the tape of a half-precision job holds in a subfolder."""
        folders = list(dict.fromkeys(index.path.parent / UPCAST for index in self._indexes))
        return Tape(folders, self._checked) if all(map(index_files, folders)) else None

    @without_collecting()
    def _substep(self, number: int) -> TapedSubStep:
        substep = TapedSubStep([], {}, {})
        for index in self._indexes:
            own = index.substep(number)
            substep.headers.append(own.header)
            for given, found in ((own.start, substep.start), (own.tensors, substep.tensors)):
                for entry in given:
                    found.setdefault(entry.key, []).append(entry)
        return substep

    def _before(self, number: int) -> Entries:
        """The state with which a sub-step began."""
        earlier = self.substep(number - 1).tensors if number else {}
        return {key: own for key, own in earlier.items() if key.kind in STATE} | self.substep(number).start

    def batches(self, stream: str, number: int) -> list[Path]:
        name = f"batches/{stream}-{number:06d}-{{:05d}}.safetensors"
        paths = (index.path.parent / name.format(rank) for rank, index in enumerate(self._indexes))
        return [path for path in paths if path.exists()]

    def __fspath__(self) -> str:
        return os.pathsep.join(map(str, self.folders))

    def __repr__(self) -> str:
        return f"<Tape {self.name}: {counted(self.steps, 'step')} on {counted(self.ranks, 'rank')}>"


def mark_failed(indexes: Iterable[Path]) -> None:
    """A job that exits with an error status has closed its tape like any other."""
    for path in indexes:
        if (index := Index(path)).header:
            line: dict[str, Any] = {"end": FAILED, "remarks": index.end.get("remarks", [])}
            with path.open("r+b") as file:
                file.truncate(file.seek(index.bytes_read))  # it may have been killed in the middle of a line
                file.write(json.dumps(line).encode() + b"\n")


def seal_index(path: Path) -> None:
    """Once the job has ended: put one rank's part of the tape under checksums."""
    if not (index := Index(path)).end:
        mark_failed([path])
    if not index.header:
        return
    sealing.seal(path, [*path.parent.glob(f"batches/*-{index.header['rank']:05d}.safetensors"), *index.wrote])
