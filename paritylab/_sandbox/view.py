"""The files as one run sees them: the user's, with the run's own changes laid over them.

A *seen* path is the one that the job uses, and a *real* path is where the content is on the disk. Invariants:

- Nothing in this file writes outside the private roots, the shared folders and the caches.
- A run only adds to a cache. What was there before is treated like any other file of the user's, except for the lock
  files by which libraries keep out of each other's way.
- What the job has written at the seen path `/a/b` is really at `ROOT/a/b`. Nothing else is there, except for the
  folders on the way, so the root can be handed to the user as "what this run wrote".
- Removing or renaming one of the user's files copies nothing. It only changes the `Tree`.
- One of the user's folders keeps its real path when the job changes what is in it, so that its inode number stays the
  same. `rm -r` and `shutil.rmtree` check that.
- The supervisors of one run share the view through two journals: one for the files that all hosts share, and one for
  each host's own. A call that writes holds the journal's lock from resolving its path until `publish`.

Methods raise the OSError that the system call should fail with.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

from .copying import copy
from .journal import Change, Journal
from .mounts import is_within
from .tree import ADD, DETACH, MOVE, REPLACE, TOUCH, Node, Tree

_MOST_LINKS = 40
"""Linux gives up with ELOOP after following this many symbolic links."""
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_OPEN_FILE = re.compile(r"/proc/\d+(/task/\d+)?/(fd/\d+|cwd|root|exe)")
"""Links that lead to a process's open files, and show their real paths."""
_LIBRARY, _STALE_LIBRARY_SECONDS = re.compile(r"-packages/|/lib/python\d|^/(proc|sys)/"), 0.1
_LIBRARY_BYTECODE = re.compile(r"-packages/(.*/)?__pycache__(/|$)")


class CannotKeepPrivate(Exception):
    """The job must be stopped. The message is for the user."""


def fail(code: int) -> NoReturn:
    raise OSError(code, os.strerror(code))


def status_of(real: str) -> os.stat_result | None:
    try:
        return os.lstat(real)
    except FileNotFoundError:
        return None


class Place(NamedTuple):
    """Where a path leads, with links and `..` resolved."""

    seen: str
    real: str
    status: os.stat_result | None
    """None if nothing is there."""
    diverted: bool
    """Whether the kernel, given the same path, could arrive somewhere else."""

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)


class View:
    def __init__(
        self,
        roots: Mapping[str, str],
        shared_root: str,
        shared: Iterable[str],
        caches: Iterable[str],
        overlay: Iterable[tuple[str, str | None]],
        startup: str,
        *journals: str,
    ) -> None:
        """All paths are absolute and free of links.

        Args:
            roots: For "/" and any other folder, the private root that takes the writes below it.
            shared_root: The one among them whose files all hosts see.
            shared: Folders that the job really writes to, such as that of its tape.
            caches: Regular expressions for the paths at which the job really adds new files.
            overlay: Paths, each with the file or folder that the job sees there, or with None for nothing.
            startup: A file that it sees in every folder of installed packages.
            journals: The paths of this host's journal, and of that of all hosts.
        """
        self._startup = startup
        self._roots = sorted(roots.items(), reverse=True)
        self._shared = tuple(f"{folder}/" for folder in shared)
        self._caches = re.compile("|".join(caches))
        self._tree, self._shared_root = Tree(), shared_root
        self._of_host, self._of_all = (Journal(path, self._repeat) for path in journals)
        self._caught_up = 0.0
        self._linked: dict[tuple[int, int], str] = {}
        """By device and inode, the private copy of each file that has several names."""
        self._folders: dict[tuple[str, str], Place] = {}
        """Folders that were resolved since the last change. Most calls are reads within a few folders."""
        for seen, real in overlay:
            self._tree.show(seen, real)

    # Sharing it with other supervisors

    def share(self) -> None:
        self._of_host.share()
        self._of_all.share()

    def _repeat(self, change: Change) -> None:
        self._tree.apply(change)
        self._folders.clear()

    def _journal(self, seen: str) -> Journal:
        return self._of_all if self._root(seen) == self._shared_root else self._of_host

    def _change(self, kind: str, seen: str, *more: object) -> None:
        self._tree.apply(change := [kind, seen, *more])
        self._journal(seen).add(change)

    def publish(self) -> None:
        """Call it after each system call."""
        if self._of_host.is_shared:
            try:
                self._of_all.unlock()
            finally:
                self._of_host.unlock()

    # Between seen and real paths

    def is_shared(self, seen: str) -> bool:
        path = f"{seen}/"
        if path.startswith(_SYSTEM) and not path.startswith("/dev/shm/"):
            return True
        if path.startswith(self._shared) or ("__pycache__" in seen and _LIBRARY_BYTECODE.search(seen)):
            return True
        return self.is_cached(seen) and (self._tree.was_added(seen) or _is_lock(seen))

    def is_cached(self, seen: str) -> bool:
        return bool(self._caches.fullmatch(seen))

    def _add_if_cached(self, place: Place) -> None:
        """Call it before something new is put at this place."""
        if place.status is None and self.is_cached(place.seen) and not os.path.lexists(place.seen):
            folder = os.path.dirname(place.seen)
            with contextlib.suppress(OSError):  # the folders above may exist only in the view
                os.makedirs(folder, exist_ok=True)
            if os.access(folder, os.W_OK):
                self._change(ADD, place.seen)
                if not self.is_shared(folder):
                    self._change(REPLACE, place.seen)

    def is_users(self, place: Place) -> bool:
        """Whether writing to the real path would change the user's files."""
        return place.real != self._private(place.seen) and not self.is_shared(place.seen)

    def _private(self, seen: str) -> str:
        return self._root(seen) + seen

    def _root(self, seen: str) -> str:
        return next(root for folder, root in self._roots if is_within(seen, folder))

    def _real(self, seen: str) -> str:
        node, names = self._tree.find(seen)
        if node.source is None:
            return seen if self.is_shared(seen) else self._private(seen)
        return "/".join([node.source, *names]) or "/"

    def _without_root(self, path: str) -> str:
        """A job can learn a private path, as a script does from `$0`, and use it."""
        return next((path[len(root) :] or "/" for _, root in self._roots if is_within(path, root)), path)

    def seen(self, real: str) -> str:
        """For a path that the kernel gives, such as the current folder."""
        if (seen := self._without_root(real)) != real:
            return seen
        source = real if self._tree.moved else ""
        while source and source not in self._tree.moved:
            source = source.rpartition("/")[0]
        return self._tree.moved[source] + real[len(source) :] if source else real

    def behind_link(self, place: Place) -> str | None:
        """For a link such as /proc/PID/fd/3, the seen path of the open file. None for a pipe, or any other link."""
        target = os.readlink(place.real) if _OPEN_FILE.fullmatch(place.seen) else ""
        return self.seen(target) if target.startswith("/") and not target.endswith(" (deleted)") else None

    # Reading

    def resolve(self, thread: int, base: str, path: str, follow: bool, writing: bool = False) -> Place:
        """`base` is the real path of the folder from which a relative `path` starts."""
        if not self._of_host.is_shared:
            return self._resolve(thread, base, path, follow, writing)
        # Imports make thousands of calls, and each look at a journal is a round trip to the file server.
        if writing or not _LIBRARY.search(path) or time.monotonic() - self._caught_up > _STALE_LIBRARY_SECONDS:
            self._caught_up = time.monotonic()
            self._of_host.catch_up()
            self._of_all.catch_up()
        place = self._resolve(thread, base, path, follow, writing)
        if not writing or self.is_shared(place.seen):
            return place
        self._of_host.lock()  # always first, so that two supervisors cannot wait for each other
        self._journal(place.seen).lock()
        return self._resolve(thread, base, path, follow, writing)

    def _resolve(self, thread: int, base: str, path: str, follow: bool, writing: bool) -> Place:
        if writing:
            self._folders.clear()  # another program may have replaced a folder by a link
        folder, _, name = path.rstrip("/").rpartition("/")
        key = ("/", folder) if path.startswith("/") else (base, folder)
        if (start := self._folders.get(key)) is None:
            given = f"{folder}/" if path.startswith("/") else f"{base}/{folder}"
            whole = self._without_root(given) if path.startswith("/") else f"{self.seen(base)}/{folder}"
            start = self._walk(thread, Place("/", "/", None, whole != given), whole, True, writing)
            if not start.is_folder:
                fail(errno.ENOTDIR if start.status else errno.ENOENT)
            if not whole.startswith(_SYSTEM):  # /proc/self is another folder for each process
                self._folders[key] = start
        return self._walk(thread, start, name, follow or (path.endswith("/") and not writing), writing)

    def _walk(self, thread: int, place: Place, path: str, follow: bool, writing: bool) -> Place:
        names, links = path.split("/")[::-1], 0
        seen, diverted = place.seen, place.diverted
        while names:
            name, folder = names.pop(), seen
            if name == "..":
                seen = seen.rpartition("/")[0] or "/"
            elif name not in ("", "."):
                seen = f"{seen.rstrip('/')}/{name}"
            if seen in ("/proc/self", "/proc/thread-self") and (names or follow):
                seen = f"/proc/{thread}"
            real = self._real(seen)
            diverted |= real != seen
            place = Place(seen, real, status_of(real), diverted)
            if self._linked and place.status and (place.status.st_dev, place.status.st_ino) in self._linked:
                real, diverted = self.writable(place), True
                place = Place(seen, real, status_of(real), diverted)
            if place.status and stat.S_ISLNK(place.status.st_mode) and (names or follow):
                if not _OPEN_FILE.fullmatch(seen):
                    target = self._without_root(os.readlink(real))
                elif (names or writing) and (behind := self.behind_link(place)):
                    target, diverted = behind, diverted or behind != os.readlink(real)
                else:
                    break  # the kernel knows the way to an open file, even to a pipe
                if (links := links + 1) > _MOST_LINKS:
                    fail(errno.ELOOP)
                seen, names = "/" if target.startswith("/") else folder, names + target.split("/")[::-1]
            elif names and not place.is_folder and (place.status or any(names)):
                fail(errno.ENOTDIR if place.status else errno.ENOENT)
        return place

    def modified(self, seen: str) -> int:
        """When the job last changed this folder of the user's, in nanoseconds; or 0."""
        node, names = self._tree.find(seen)
        return 0 if names else node.modified

    def mode(self, seen: str) -> int | None:
        """The permissions that the job has given to this folder of the user's, if any."""
        node, names = self._tree.find(seen)
        return None if names else node.mode

    def about_to_list(self, seen: str) -> None:
        if self._startup and seen.endswith(("/site-packages", "/dist-packages")):
            self._tree.node(seen).children.setdefault(os.path.basename(self._startup), Node(self._startup))

    def has_changes(self, seen: str) -> bool:
        node, names = self._tree.find(seen)
        return not names and bool(node.children)

    def entries(self, seen: str) -> dict[str, tuple[int, int]]:
        """A folder's names, each with its inode number and its `S_IFMT` type."""
        (node, below), found = self._tree.find(seen), {}
        changed = {} if below else node.children
        with os.scandir(self._real(seen)) as listing:
            for entry in listing:
                if entry.name not in changed:
                    is_folder, is_file = entry.is_dir(follow_symlinks=False), entry.is_file(follow_symlinks=False)
                    found[entry.name] = entry.inode(), stat.S_IFDIR if is_folder else stat.S_IFREG if is_file else 0
        for name in changed:
            if status := status_of(self._real(f"{seen.rstrip('/')}/{name}")):
                found[name] = status.st_ino, stat.S_IFMT(status.st_mode)
        return found

    # Writing

    def private_folder(self, seen: str) -> str:
        """The real folder for new files in this one, if the job may write there."""
        mode = None if _may_write_anywhere() else self.mode(seen)
        if not (os.access(self._real(seen), os.W_OK | os.X_OK) if mode is None else mode & 0o300 == 0o300):
            fail(errno.EACCES)
        return self._made(seen)

    def _made(self, folder: str) -> str:
        private = self._private(folder)
        try:
            os.makedirs(private, exist_ok=True)
        except OSError as error:
            raise CannotKeepPrivate(_no_room(folder, error)) from error
        return private.rstrip("/")

    def _change_entries_of(self, place: Place) -> str:
        """Returns the private path for the place, whose folder then exists."""
        folder, name = os.path.split(place.seen)
        private = f"{self.private_folder(folder)}/{name}"
        self._change(TOUCH, folder, time.time_ns(), None)
        self._folders.clear()
        return private

    def touch(self, folder: Place, mode: int | None) -> None:
        """A folder or a pipe of the user's cannot be copied. Only its time and its permissions change in the view."""
        self._change(TOUCH, folder.seen, time.time_ns(), mode)

    def creatable(self, place: Place) -> str:
        """The real path at which to create a file, folder or link."""
        self._add_if_cached(place)
        if self.is_shared(place.seen):
            with contextlib.suppress(OSError):  # the folders above a tape may exist only in the view
                os.makedirs(os.path.dirname(place.seen), exist_ok=True)
            return place.seen
        if place.status:
            fail(errno.EEXIST)
        private = self._change_entries_of(place)
        self._change(REPLACE, place.seen)
        return private

    def writable(self, place: Place, with_content: bool = True) -> str:
        """The real path at which to change an existing file or link. One of the user's is copied first."""
        if not self.is_users(place):
            return place.real
        folder, name = os.path.split(place.seen)
        private = f"{self._made(folder)}/{name}"
        assert place.status is not None
        inode = place.status.st_dev, place.status.st_ino
        try:
            if inode in self._linked:
                os.link(self._linked[inode], private, follow_symlinks=False)
            else:
                copy(place.real, private, with_content)
                if place.status.st_nlink > 1:  # beside the root, where the job cannot rename or remove it
                    self._linked[inode] = f"{self._root(place.seen)}-link-{os.urandom(8).hex()}"
                    os.link(private, self._linked[inode], follow_symlinks=False)
        except OSError as error:
            raise CannotKeepPrivate(_no_room(place.seen, error)) from error
        self._change(REPLACE, place.seen)
        return private

    def _clear(self, place: Place) -> None:
        """Take a file or an empty folder out of the view."""
        if place.is_folder and self.entries(place.seen):
            fail(errno.ENOTEMPTY)
        private = self._change_entries_of(place)
        if status_of(private):
            shutil.rmtree(private) if place.is_folder else os.unlink(private)
        self._change(DETACH, place.seen)

    def remove(self, place: Place, is_folder: bool) -> None:
        if place.status is None:
            fail(errno.ENOENT)
        if place.is_folder != is_folder:
            fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if self.is_shared(place.seen):
            self._folders.clear()
            os.rmdir(place.real) if is_folder else os.unlink(place.real)
        else:
            self._clear(place)

    def rename(self, old: Place, new: Place) -> None:
        if old.status is None:
            fail(errno.ENOENT)
        if new.status and os.path.samestat(old.status, new.status):
            return
        if is_within(new.seen, old.seen):
            fail(errno.EINVAL)
        if is_within(old.seen, new.seen):
            fail(errno.ENOTEMPTY)
        if new.status and old.is_folder != new.is_folder:
            fail(errno.ENOTDIR if old.is_folder else errno.EISDIR)
        self._folders.clear()
        self._add_if_cached(new)
        if self.is_shared(old.seen) or self.is_shared(new.seen):
            return self._rename_shared(old, new)
        if self._journal(old.seen) is not self._journal(new.seen):
            fail(errno.EXDEV)  # they are on two file systems
        source, target = self._change_entries_of(old), self._change_entries_of(new)
        if new.status:
            self._clear(new)
        if status_of(source):
            shutil.move(source, target)
        self._change(MOVE, old.seen, new.seen)

    def _rename_shared(self, old: Place, new: Place) -> None:
        """Libraries build a file in the temporary folder, and then move it into their cache."""
        if self.is_shared(old.seen) and self.is_shared(new.seen):
            return os.rename(old.seen, new.seen)
        if old.is_folder and not self.is_shared(old.seen) and self._tree.node(old.seen).shows_users_files:
            fail(errno.EXDEV)  # as between two disks, so that the caller copies it
        if not self.is_shared(old.seen):
            self._change_entries_of(old)
        if new.status:
            self.remove(new, new.is_folder)
        shutil.move(self.writable(old), self.creatable(new._replace(status=None)))


@functools.cache
def _may_write_anywhere() -> bool:
    """Whether this process has CAP_DAC_OVERRIDE. Root usually does, but not in every container."""
    with open("/proc/self/status", errors="replace") as status:
        return any(line.startswith("CapEff:") and int(line.split()[1], 16) & 2 for line in status)


def _is_lock(real: str) -> bool:
    """An empty one, unlike the poetry.lock of a repository that was downloaded."""
    return real.endswith(".lock") and os.path.isfile(real) and not os.path.getsize(real)


def _no_room(seen: str, error: OSError) -> str:
    remedy = (
        "Choose a `workdir` (--workdir) with more room"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        else ""
    )
    return (
        f"It was about to change {seen}, and no private copy of that could be made: {error.strerror or error}. "
        f"{remedy or 'Make sure that the file can be read'}, or let the script write to a new file."
    )
