"""Reading a recording: the files of all ranks, as one run."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paritylab._core import GRADIENTS, LOSS, STATE, FormatError, Key, Kind, World, counted
from paritylab._measure import Facts, Holding, Snapshot
from paritylab._measure.assembly import one_of_each
from paritylab._measure.sketch import is_small
from paritylab._measure.snapshot import in_model_order
from paritylab._state import Region, renamed
from paritylab._store import frames
from paritylab._store.frames import FrameFile
from paritylab._store.headers import facts_of, joined_headers
from paritylab._store.layouts import Layout
from paritylab._store.naming import differing_by_rank, on_rank
from paritylab._store.packing import Stored, unpack

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""One folder, which may hold a folder for each node, or a list of the nodes' folders."""
_ADDITIONS = frames.MORE_START, frames.MORE


class NotThereYet(FormatError):
    """Files are missing that a running job may still write."""


def folder_paths(folders: Folders) -> list[Path]:
    if isinstance(folders, str) and not Path(folders).exists():
        folders = folders.split(os.pathsep)
    given = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not given or not all(str(folder).strip() for folder in given):
        raise FormatError("Name the folder of each recording.")
    return [Path(folder).expanduser() for folder in given]


class Recording:
    """Returned by `paritylab.load` for a folder."""

    def __init__(self, folders: Folders, frame_limit: int = frames.FRAME_LIMIT) -> None:
        paths = folder_paths(folders)
        self.name = os.pathsep.join(map(str, paths))
        self.rename: Callable[[str], str] = lambda name: name
        self.by_rank: frozenset[str] = frozenset()
        """Parameters, by their recorded names, that are another tensor on each rank."""
        self.layouts: list[Layout] = []
        """For each rank, if the job has split its model by hand. They apply before `rename`."""
        self.first_updates_only = False
        """Read only what version 1 recorded: the first networks, as they stood after each step's first update."""
        found: dict[int, tuple[FrameFile, dict[str, Any]]] = {}
        for path in sorted(file for folder in paths for file in _files_in(folder)):
            file = FrameFile(path, frame_limit)
            if not file.frames:
                raise file.damage or NotThereYet(f"{path} is truncated before its first step. Record the run again.")
            header = self._read(file, 0, lambda header, _: {"rank": int(header["rank"]), **header})
            if header["rank"] in found:
                raise FormatError(
                    f"{found[header['rank']][0].path} and {path} are both rank {header['rank']}. Give one run's folder."
                )
            found[header["rank"]] = file, header
        sizes = {header["world_size"] for _, header in found.values()}
        if len(sizes) > 1:
            raise FormatError(f"{self.name} mixes runs of {' and '.join(map(str, sizes))} ranks. Give only one run.")
        self.ranks: int = sizes.pop()
        if missing := [str(rank) for rank in range(self.ranks) if rank not in found]:
            raise NotThereYet(
                f"{self.name} lacks rank {', '.join(missing[:8])} of {self.ranks}. Give the folders of all nodes."
            )
        self._files, self._headers = zip(*(found[rank] for rank in range(self.ranks)))

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self._files]

    def refresh(self) -> None:
        for file in self._files:
            file.refresh()

    @property
    def about(self) -> dict[str, str]:
        """Versions, flags and hardware, as rank 0 saw them."""
        return dict(self._headers[0]["about"])

    @property
    def version(self) -> int:
        return min(file.version for file in self._files)

    @property
    def networks(self) -> dict[str, list[str]]:
        """Those besides the first, each with the names of its parameters, by the prefix that these were given."""
        return {added["prefix"]: added["names"] for file in self._files for added, _ in file.added(frames.NETWORK)}

    def differing_by_rank(self) -> frozenset[str]:
        return differing_by_rank((name, *held) for own in self.start_digests() for name, held in own.items())

    def start_digests(self) -> list[dict[str, tuple[Region, int]]]:
        """For each rank, the region and the digest of each parameter as it began."""
        starts = (self._read(file, 0, functools.partial(_with_entries, 0))[1] for file in self._files)
        return [{key.name: (s.region, s.digest) for key, _, s in own if key.kind is Kind.PARAMETER} for own in starts]

    def _named(self, name: str, rank: int) -> str:
        name = renamed(name, self.layouts[rank].names) if self.layouts else name
        return on_rank(self.rename(name), rank) if name in self.by_rank else self.rename(name)

    @property
    def smooth(self) -> bool:
        """Whether the first step had no ReLU, top-k or other choice that rounding can change."""
        return all(header.get("smooth") is True for header in self._headers)

    @property
    def steps(self) -> int:
        """The number of steps that every rank finished."""
        return min(file.finished_steps for file in self._files)

    @property
    def ended(self) -> bool:
        """Whether the job closed the recording, as opposed to running still or being killed."""
        return all(file.frames[-1].kind == frames.END for file in self._files)

    @property
    def damage(self) -> FormatError | None:
        return next((file.damage for file in self._files if file.damage), None)

    @property
    def remarks(self) -> list[str]:
        """What the recorder could not see, and why it stopped if it failed."""
        return self._at_the_end("remarks")

    @property
    def unread(self) -> list[str]:
        """Parameters that were trained through tensors that the recorder could not find."""
        return self._at_the_end("unread")

    def _at_the_end(self, field: str) -> list[str]:
        closing = [file.read(len(file.frames) - 1)[0] for file in self._files if file.frames[-1].kind == frames.END]
        return list(dict.fromkeys(each for header in closing for each in header.get(field, ())))

    def _read(self, file: FrameFile, frame: int, parse: Callable[[dict[str, Any], memoryview], Any]) -> Any:
        try:
            return parse(*file.read(frame))
        except FormatError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise FormatError(f"{file.path} is corrupt ({error!r}). Record the run again.") from error

    def _frame(self, number: int) -> tuple[dict[Key, list[Stored]], dict[Key, list[Stored]], list[dict[str, Any]]]:
        """The sketches, what was stored in full, and each rank's header."""
        sketches: dict[Key, list[Stored]] = defaultdict(list)
        wholes: dict[Key, list[Stored]] = defaultdict(list)
        headers, left_out = [], tuple(self.networks if self.first_updates_only else ())
        for rank, file in enumerate(self._files):
            header, entries = self._read(file, number, functools.partial(_with_entries, rank))
            latest = {(key, full): stored for key, full, stored in entries}
            for more, data in () if self.first_updates_only else file.added(_ADDITIONS[bool(number)], number):
                latest |= {(key, full): stored for key, full, stored in unpack(rank, more["tensors"], data)}
                header = joined_headers(header, more)
            headers.append(header)
            for (key, full), stored in latest.items():
                if key.kind is Kind.INPUT or not key.name.startswith(left_out):
                    named = key if key.kind is Kind.INPUT else key._replace(name=self._named(key.name, rank))
                    (wholes if full else sketches)[named].append(stored)
        return sketches, wholes, headers

    def _snapshot(self, number: int) -> tuple[Snapshot, list[dict[str, Any]]]:
        sketches, wholes, headers = self._frame(number)
        gradients = [key for key in reversed(sketches) if key.kind in GRADIENTS]  # the last defined is nearest the loss
        keys = [key for key in dict.fromkeys([*gradients, *in_model_order(sketches)]) if key.kind is not Kind.INPUT]
        versions = {key: summed_sketches(sketches[key]) for key in keys}
        world, facts = World.alone(), self._facts(number, headers) if number else Facts()
        if facts.loss is not None:
            versions = {LOSS: {0: torch.tensor(facts.loss, dtype=torch.float64)}} | versions
        snapshot = Snapshot.on_rank_0(world, versions, facts)
        small = {key: stored for key, stored in sketches.items() if is_small(stored[0].region)}
        snapshot.in_full = full = Snapshot.on_rank_0(
            world, {key: versions.get(key) or summed_sketches(small[key]) for key in small}, facts
        )
        for key, stored in wholes.items():
            if len(stored) == len(sketches[key]):
                full.layout[key] = [Holding(each.rank, each.region, each.values.dtype, True, 0) for each in stored]
                full.values |= {(key, each.rank): each.values for each in stored}
        snapshot.digests = {
            key: frozenset((each.region, each.digest) for each in sketches[key]) for key in keys if key not in small
        }
        return snapshot, headers

    def _facts(self, number: int, headers: list[dict[str, Any]]) -> Facts:
        for header, file in zip(headers, self._files):
            for late, _ in file.added(frames.LOGGED, number):
                header["loss"] = late.pop("loss", header["loss"])
                header["metrics"] |= late
        return facts_of(headers, self._named)

    @property
    def ties(self) -> dict[str, str]:
        return {self.rename(new): self.rename(old) for header in self._headers for new, old in header["ties"].items()}

    @property
    def owners(self) -> dict[int, list[str]]:
        return {rank: [self._named(name, rank) for name in own["owned"]] for rank, own in enumerate(self._frame(0)[2])}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole shape of each parameter."""
        return {key.name: own[0].region.shape for key, own in self._frame(0)[0].items() if key.kind is Kind.PARAMETER}

    def state_before(self, step: int) -> Snapshot:
        return self._snapshot(step)[0].part(*STATE)

    def read(self, step: int) -> tuple[Snapshot, list[dict[str, Any]]]:
        """One step, with each rank's header."""
        return self._snapshot(step + 1)

    def tensor(self, step: int, phase: str, name: str) -> Tensor:
        """A small tensor, or one recorded in full. Inputs are named `rank<r>.<call>.<argument>`."""
        if not 0 <= step < self.steps:
            raise FormatError(f"{self.name} has steps 0 to {self.steps - 1}, and no step {step}.")
        full = self.read(step)[0].in_full
        assert full is not None
        keys = {key.label: key for key in full.layout if key.kind.phase == phase}
        if name not in keys:
            raise FormatError(
                f"Step {step} holds no whole {phase} {name!r} (it has: {', '.join(list(keys)[:6]) or 'none'}). "
                "Record it with `full_steps` and `full_names`."
            )
        return full.fetch([keys[name]])[keys[name]].values

    def __repr__(self) -> str:
        return f"<Recording {self.name}: {counted(self.steps, 'step')} on {counted(self.ranks, 'rank')}>"


def summed_sketches(stored: list[Stored]) -> dict[int, Tensor]:
    """The sketch of the whole, which is the sum of its regions'. Where replicas disagree, one for each rank."""
    agree = len({(each.region, each.digest) for each in stored}) == len(one_of_each(stored))
    terms = {own.rank: [s.values for s in one_of_each(stored, own.rank)] for own in stored[: 1 if agree else None]}
    return {rank: own[0] if len(own) == 1 else torch.stack(own).sum(0) for rank, own in terms.items()}


def _with_entries(rank: int, header: dict[str, Any], data: memoryview) -> tuple[dict[str, Any], list[Any]]:
    return header, list(unpack(rank, header["tensors"], data))


def _files_in(folder: Path) -> list[Path]:
    if folder.is_file():
        raise FormatError(f"{folder} is a file. Give the folder that was passed to `record`.")
    found = list(folder.glob(f"*{frames.SUFFIX}")) or list(folder.glob(f"*/*{frames.SUFFIX}"))
    if not found:
        raise NotThereYet(f"There is no recording in {folder}. Make one with `paritylab record {folder} -- COMMAND`.")
    return found
