"""Listing a folder that the job has changed. The folder's offset in the kernel says how far the job has read."""

import errno
import os
import stat
import struct

from .tracee import Tracee, as_int
from .view import View

_FIRST_OFFSET, _LAST_OFFSET = 0x7000_0000, 0x7FFF_FFFE
"""The offsets of a folder that is listed here. File systems use small numbers, or hashes of 63 bits."""


class Listings:
    def __init__(self, view: View) -> None:
        self._view = view
        self._listings: dict[str, tuple[list[str], dict[str, tuple[int, int]]]] = {}
        """For a folder: every name that it has had, which gives offsets that stay valid; and its present entries."""

    def serve(self, thread: Tracee, seen: str, descriptor: int, buffer: int, size: int) -> None:
        """Answer the thread's call of getdents64."""
        with open(f"/proc/{thread.id}/fdinfo/{as_int(descriptor)}") as about:
            offset = int(about.readline().split()[1])
        if offset and not _FIRST_OFFSET <= offset <= _LAST_OFFSET:  # it began to read before it changed the folder
            return thread.proceed()
        if not offset or seen not in self._listings:
            entries = dict.fromkeys((".", ".."), (1, stat.S_IFDIR)) | self._view.entries(seen)
            self._listings[seen] = list(dict.fromkeys([*self._listings.get(seen, [()])[0], *entries])), entries
        (names, entries), records, done = self._listings[seen], b"", max(offset - _FIRST_OFFSET, 0)
        while done < len(names):
            record = _entry(names[done], entries[names[done]], done + 1) if names[done] in entries else b""
            if len(records) + len(record) > as_int(size):
                break
            records, done = records + record, done + 1
        if not records:
            return thread.answer(-errno.EINVAL * (done < len(names)))
        thread.write(buffer, records)
        moved = [descriptor, _FIRST_OFFSET + done, os.SEEK_SET]
        thread.redirect("lseek", moved, lambda result: result if result < 0 else len(records))


def _entry(name: str, inode_and_type: tuple[int, int], position: int) -> bytes:
    """A `struct linux_dirent64`."""
    text, (inode, kind) = os.fsencode(name), inode_and_type
    size = (struct.calcsize("=QqHB") + len(text) + 8) // 8 * 8
    return (struct.pack("=QqHB", inode, _FIRST_OFFSET + position, size, kind >> 12) + text).ljust(size, b"\0")
