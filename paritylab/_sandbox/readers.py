"""What the job reads of the user's files, and when it could read something else than it would in a real run."""

import contextlib
import ctypes
import fcntl
import itertools
import os
import re
import stat
import struct
from collections.abc import Collection
from typing import NoReturn

from . import processes, reports
from .ranks import TRAIN, Ranks
from .spec import Sandbox
from .syscalls import checked, libc
from .view import CannotKeepPrivate, Place, View

_OWN_WRITES = re.compile(r"__pycache__|\.cpython-[^/]*\.pyc$|/paritylab\.pth$")
"""What the caller itself writes during a check. PYTHONPYCACHEPREFIX moves bytecode out of __pycache__."""
_TORCH = re.compile(r"/torch/_C\.[^/]*\.so$")
_CODE = re.compile(r"(.*/)__pycache__/([^/.]+)\.[^/]+\.pyc|.*\.(py|sh|ya?ml|json|toml|cfg|ini|gin)")
_OURS = re.escape(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
_LIBRARY = re.compile(rf"-packages/|/lib/python\d|^{_OURS}/")
_MOST_CODE, _LARGEST_CODE = 500, 1 << 20
_IN_ACCESS, _IN_MODIFY, _IN_ONESHOT = 1, 2, 1 << 31


class Readers:
    def __init__(self, view: View, threads: Collection[int], ranks: Ranks, sandbox: Sandbox) -> None:
        """`threads` are the job's, and are kept up to date by the caller."""
        self._view, self._threads, self._ranks, self._sandbox = view, threads, ranks, sandbox
        self._read: dict[str, int] = {}
        """The real path of each file that the job has opened for reading, with the time of its last change."""
        self._code_files, self._has_read_overlay = 0, False
        self._inotify = -1
        self._originals: dict[int, tuple[int, str]] = {}
        """For the inotify watch on a private copy: the watch on its original, and its seen path."""
        self._outdated: dict[int, str] = {}
        """The same pairs, for copies that have been written to."""

    def opened(self, thread: int, place: Place) -> None:
        """Call it when the job opens any file for reading."""
        assert place.status is not None
        if _TORCH.search(place.real):
            self._ranks.about_to(TRAIN)
            watched = reports.mark_of(self._sandbox.folder, reports.WATCHED, processes.process_of(thread))
            if not os.path.exists(watched) and "python" in processes.executable_of(thread):
                self._sandbox.report(unwatched=_why_unwatched(processes.words_of(thread)))
        changed = place.status.st_ctime_ns
        if stat.S_ISREG(place.status.st_mode) and self._read.get(place.real) != changed and self._view.is_users(place):
            self._read[place.real] = changed
            # An earlier run of the same check may have filled a cache.
            is_new = changed > self._sandbox.since and not self._view.is_cached(place.seen)
            is_overlaid = place.real.startswith(f"{self._sandbox.folder}/")
            if is_new and not is_overlaid and not _OWN_WRITES.search(place.real):
                self._sandbox.report(changed=(place.real, changed))
            if is_overlaid and not self._has_read_overlay:
                self._has_read_overlay = True
                self._sandbox.report(read_overlay=True)
            self._note_code(thread, place)

    def _note_code(self, thread: int, place: Place) -> None:
        """`locate()` looks for edits in these files. Python opens only the .pyc of a module that it has compiled."""
        if self._code_files >= _MOST_CODE or _LIBRARY.search(place.seen) or not (found := _CODE.fullmatch(place.seen)):
            return
        with contextlib.suppress(OSError):
            source = self._view.resolve(thread, "/", f"{found[1]}{found[2]}.py", True) if found[1] else place
            if source.status and source.status.st_size < _LARGEST_CODE:
                self._code_files += 1
                self._sandbox.report(code=(source.seen, source.real))

    def replaced(self, place: Place, copy: str) -> None:
        """Call it when a private copy has taken the file's place, and is about to be written to.

        Whatever the job has opened or mapped before still shows the original. Scripts often leave a file open and
        never look at it again, so an open file stops the job only if it is read. Reads of a mapping cannot be seen.
        """
        if place.real not in self._read:
            return
        job = processes.among(self._threads)
        if any(processes.has_shared_mapping(process, place.real) for process in job):
            _stop(f"It was about to open {place.seen} for writing, which it has mapped into memory for reading")
        if any(place.real in processes.open_files(process) for process in job):
            original = self._watch(place.real, _IN_ACCESS)
            self._originals[self._watch(copy, _IN_MODIFY | _IN_ONESHOT)] = original, place.seen

    def _watch(self, real: str, events: int) -> int:
        if self._inotify < 0:
            self._inotify = checked(libc.inotify_init1(os.O_CLOEXEC))
            fcntl.fcntl(self._inotify, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._inotify, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        return checked(libc.inotify_add_watch(self._inotify, os.fsencode(real), ctypes.c_uint32(events)))

    def check_stale_reads(self) -> None:
        """Call it on SIGIO. One queue has both kinds of event, so their order is that of the job's reads and writes."""
        with contextlib.suppress(BlockingIOError):
            for watch, event, _cookie, _length in struct.iter_unpack("iIII", os.read(self._inotify, 1 << 16)):
                if event & _IN_MODIFY:
                    self._outdated.update([self._originals[watch]])
                elif event & _IN_ACCESS and (seen := self._outdated.get(watch)):
                    _stop(f"It changed {seen}, and then read it through a handle that it had opened before")


def _why_unwatched(words: list[str]) -> str:
    """Why a Python with this command line has loaded torch without paritylab's hooks."""
    flags = itertools.takewhile(lambda word: word.startswith("-"), words[1:])
    if found := [flag for flag in flags if re.fullmatch(r"-[a-zA-Z]*S[a-zA-Z]*", flag)]:
        return f"It cannot be watched: it runs Python with {found[0]}, which skips all start-up files. Leave that out."
    return "It cannot be watched: its Python has no site-packages folder, and lost PYTHONPATH. Pass that variable on."


def _stop(what: str) -> NoReturn:
    raise CannotKeepPrivate(
        f"{what}. The change goes to a private copy, which does not show there. Open the file for writing first, or "
        'have the command replace it first, as in "cp FILE new && mv new FILE && python train.py".'
    )
