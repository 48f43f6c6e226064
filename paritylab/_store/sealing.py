"""Checksums over every byte of a tape that is kept.

Each rank's index ends in two lines: the checksums of that rank's other files, and that of the index up to there.
They are added once the job has ended, by the process that started it.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from paritylab._core import FormatError
from paritylab._core.digests import digest_of


def _checksum(path: Path) -> str:
    import xxhash  # not at the top, since jobs import this file too and may lack the package

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _last_line(before: bytes) -> bytes:
    return b'{"checksum":"%016x"}\n' % digest_of(before)


def seal(index: Path, files: Iterable[Path]) -> None:
    checksums = {path.relative_to(index.parent).as_posix(): _checksum(path) for path in sorted(set(files))}
    line = json.dumps({"files": checksums}, separators=(",", ":")).encode() + b"\n"
    last = _last_line(index.read_bytes() + line)
    with index.open("ab") as file:
        file.write(line + last)


def verify(indexes: Iterable[Path]) -> None:
    """Raises FormatError unless each index, and each file that it lists, is as it was when it was sealed."""
    expected: dict[Path, str] = {}
    for index in indexes:
        *lines, last = index.read_bytes().splitlines(keepends=True) or [b""]
        if last != _last_line(b"".join(lines)):
            raise FormatError(
                f"{index} is corrupt or incomplete: its checksum is wrong or missing. Copy the tape's whole folder "
                "again, without converting line ends. If paritylab was killed while it made the tape, make it again."
            )
        expected |= {index.parent / name: checksum for name, checksum in json.loads(lines[-1])["files"].items()}
    for path, checksum in expected.items():
        if not path.is_file() or _checksum(path) != checksum:
            raise FormatError(f"{path} is missing or corrupt. Copy the tape's whole folder again.")
