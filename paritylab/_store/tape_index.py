"""Reading one rank's index of a tape, in each version of the format."""

import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from paritylab._core import FormatError
from paritylab._judge.rules.inputs import Header
from paritylab._store import entries
from paritylab._store.entries import DATA, USUAL, Entry, Label

_BUNDLE = re.compile(r"\d+-[0-9a-f]+\.bin")


class RankSubStep(NamedTuple):
    header: Header
    start: list[Entry]
    tensors: list[Entry]


class Index:
    """The file may still be growing."""

    def __init__(self, path: Path, checked: bool = False) -> None:
        self.path, self.bytes_read, self._checked = path, 0, checked
        self.header: Header = {}
        self.end: Header = {}
        self.steps: list[int] = []
        self.unconfirmed: list[bool] = []
        self.networks: dict[str, list[str]] = {}
        self.wrote: list[Path] = []
        self._labels: list[Label] = []
        self._bodies: list[tuple[int, int]] = []
        """The offset and length of each sub-step's long line, which is read only when it is needed."""
        self.refresh()

    def refresh(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self.bytes_read)
            # Stop at a half-written line: its rest may arrive at any moment, and would pass for a line.
            for text in itertools.takewhile(lambda text: text.endswith(b"\n"), file):
                try:
                    self._take(text)
                except (ValueError, KeyError, TypeError, AttributeError) as error:
                    if isinstance(error, FormatError):
                        raise
                    raise FormatError(f"{self.path} is corrupt, or no tape. Copy the folder again.") from error
                self.bytes_read += len(text)

    def _take(self, text: bytes) -> None:
        if not self.header:
            return self._take_header(json.loads(text))
        if text.startswith(b"["):
            self._body = self.bytes_read, len(text)
        elif "end" in (line := json.loads(text)):
            self.end = line
        elif "step" in line or self.header["version"] < 2:
            self.steps.append(int(line["step"]))
            self.unconfirmed.append(line.get("unconfirmed", False))
            self.networks |= line["networks"]
            self._bodies.append(self._body if self.header["version"] > 2 else (self.bytes_read, len(text)))
            self._labels += map(entries.decoded_label, line.get("labels", ()))
            self.wrote += map(self._bundle, line.get("wrote", ()))

    def _take_header(self, line: Header) -> None:
        if line["format"] != entries.FORMAT:
            raise ValueError(line["format"])
        if line["version"] > entries.VERSION:
            raise FormatError(
                f"{self.path} has format version {line['version']}, and this paritylab reads up to "
                f"{entries.VERSION}. Upgrade it."
            )
        self.header = line | {"rank": int(line["rank"]), "world_size": int(line["world_size"])}

    def _bundle(self, name: str) -> Path:
        if not _BUNDLE.fullmatch(name):  # a tape must not lead to files outside its folder
            raise ValueError(name)
        return self.path.parent / DATA / name

    def substep(self, number: int) -> RankSubStep:
        offset, length = self._bodies[number]
        with self.path.open("rb") as file:
            file.seek(offset)
            text = file.read(length)
        try:
            body = json.loads(text)
            return self._decoded(*body) if self.header["version"] > 2 else self._migrated(body, number)
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(f"{self.path} is corrupt ({error!r}). Copy the folder again.") from error

    def _decoded(self, header: Header, start: list[Any], tensors: list[Any], names: list[str]) -> RankSubStep:
        labels, paths, last = self._labels, [*map(self._bundle, names), None], (self.header["rank"], False, ())
        if traces := header.get("traces"):
            traces["path"] = self._bundle(traces["file"])

        def decoded(rows: list[Any]) -> list[Entry]:
            return [
                Entry._make((*labels[label], form, digest, norm, paths[file], place, *(more or USUAL), *last))
                for label, form, digest, norm, file, place, *more in rows
            ]

        return RankSubStep(header, decoded(start), decoded(tensors))

    def _migrated(self, line: Header, number: int) -> RankSubStep:
        """Versions 1 and 2 have a file for each large tensor, and one for all the small ones of a sub-step."""
        folder, rank = self.path.parent, self.header["rank"]
        shared, checked = folder / "turns" / f"{number:06d}-{rank:05d}.safetensors", self._checked
        if traces := line.get("traces"):
            traces["path"] = shared

        def entry(given: list[Any]) -> Entry:
            form, digest, norm, scale, _, place = given[5:]
            path = folder / "tensors" / f"{digest:016x}.safetensors" if place is None else shared
            label = entries.decoded_label(given[:5])
            return Entry(*label, form, digest, norm, path, place or 0, scale, rank=rank, checked=checked)

        return RankSubStep(line, *(list(map(entry, line.pop(section))) for section in ("start", "tensors")))
