"""The recording file: a signature, then frames that are only ever appended. README.md describes it."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paritylab._core import FormatError
from paritylab._core.digests import digest_of

SUFFIX = ".parityrec"
VERSION = 2
FRAME_LIMIT = 2 * 2**30
_MAGIC = b"PARITYREC\n"
_SIGNATURE = struct.Struct(f"<{len(_MAGIC)}sH")
_LENGTHS = struct.Struct("<cQQQ")
"""The kind, the lengths of the JSON and of the data, and a digest of both."""
_GUARD = struct.Struct("<I")
START, STEP, LOGGED, END = b"S", b"T", b"L", b"E"
MORE, MORE_START, NETWORK = b"M", b"R", b"N"
"""What the script changed after a step's first update; a further optimizer's starting state; a further network."""


def file_name(rank: int) -> str:
    return f"rank{rank:05d}{SUFFIX}"


class FrameWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        self._write(_SIGNATURE.pack(_MAGIC, VERSION))

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]

    def append(self, kind: bytes, header: dict[str, Any], data: bytes = b"") -> None:
        text = json.dumps(header, separators=(",", ":"), check_circular=False).encode()
        lengths = _LENGTHS.pack(kind, len(text), len(data), digest_of(text + data))
        self._write(lengths + _GUARD.pack(zlib.crc32(lengths)) + text)
        self._write(data)

    def close(self) -> None:
        self._file.close()


class Frame(NamedTuple):
    kind: bytes
    offset: int
    text_length: int
    data_length: int
    digest: int


class FrameFile:
    """Reads a file that may still be growing. A frame that is only partly there does not count yet."""

    def __init__(self, path: Path, frame_limit: int = FRAME_LIMIT) -> None:
        self.path, self._limit = path, frame_limit
        self.frames: list[Frame] = []
        self._added: dict[tuple[bytes, int], list[Frame]] = {}
        """Frames that add to another, by their kind and the number of that other frame."""
        self.version = VERSION
        self._end = 0
        self.damage: FormatError | None = None
        """Why nothing beyond `frames` can be read."""
        self.refresh()

    def _corrupt(self, frame: int) -> FormatError:
        remedy = f"The first {frame - 1} steps are intact: ask for that many steps, or copy" if frame > 1 else "Copy"
        return FormatError(f"{self.path} is corrupt. {remedy} the file again.")

    def refresh(self) -> None:
        try:
            for frame in self._scan():
                adds_to = len(self.frames) - 1 if frame.kind in (LOGGED, MORE) else 0
                is_own = frame.kind in (START, STEP, END)
                kept = self.frames if is_own else self._added.setdefault((frame.kind, adds_to), [])
                kept.append(frame)
        except OSError as error:
            raise FormatError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _scan(self) -> Iterator[Frame]:
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            if not self._end and size >= _SIGNATURE.size:
                magic, version = _SIGNATURE.unpack(file.read(_SIGNATURE.size))
                if magic != _MAGIC:
                    raise FormatError(f"{self.path} is not a paritylab recording. Remove it from the folder.")
                if version > VERSION:
                    raise FormatError(
                        f"{self.path} has format version {version}, "
                        f"and this paritylab reads up to {VERSION}. Upgrade it."
                    )
                self._end, self.version = _SIGNATURE.size, version
            while self._end and (body := self._end + _LENGTHS.size + _GUARD.size) <= size:
                file.seek(self._end)
                lengths, (guard,) = file.read(_LENGTHS.size), _GUARD.unpack(file.read(_GUARD.size))
                if zlib.crc32(lengths) != guard:
                    self.damage = self._corrupt(len(self.frames))
                    break
                kind, text, data, digest = _LENGTHS.unpack(lengths)
                if text + data > self._limit:
                    raise FormatError(
                        f"{self.path} has a step of {text + data:,} bytes, over the limit of {self._limit:,}. "
                        "Record fewer tensors in full."
                    )
                if body + text + data > size:
                    break
                self._end = body + text + data
                yield Frame(kind, body, text, data, digest)

    def read(self, number: int) -> tuple[dict[str, Any], memoryview]:
        return self._body(self.frames[number], number)

    def added(self, kind: bytes, number: int = 0) -> list[tuple[dict[str, Any], memoryview]]:
        return [self._body(frame, number) for frame in self._added.get((kind, number), ())]

    @property
    def finished_steps(self) -> int:
        """In a job that adds to its steps, the last may lack its addition until the recording ends."""
        steps = sum(frame.kind == STEP for frame in self.frames)
        adds = any(kind == MORE for kind, _ in self._added)
        return steps - (adds and self.frames[-1].kind != END)

    def _body(self, frame: Frame, number: int) -> tuple[dict[str, Any], memoryview]:
        with self.path.open("rb") as file:
            file.seek(frame.offset)
            body = file.read(frame.text_length + frame.data_length)
        if digest_of(body) != frame.digest:
            raise self._corrupt(number)
        return json.loads(body[: frame.text_length]), memoryview(bytearray(body[frame.text_length :]))
