"""What each traced system call does in a private view.

A call that can change a file never runs as the job made it, unless it is aimed at a shared folder, a device or a pipe.
It is either given a private path, or carried out on the view and answered.
"""

import errno
import os
import re
import socket
import stat
import struct
from collections.abc import Callable
from typing import Any

from . import launchers, processes
from .listing import Listings
from .nodes import Nodes
from .ranks import CONNECT, RUN, Ranks
from .readers import Readers
from .syscalls import AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, IS_X86, NAMES
from .tracee import Argument, Tracee, as_int
from .view import CannotKeepPrivate, Place, View, fail

_HERE, _NO_PATH = AT_FDCWD, 0
_EQUIVALENTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "open": lambda path, flags, mode, *_: ("openat", _HERE, path, flags, mode),
    "creat": lambda path, mode, *_: ("openat", _HERE, path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode),
    "stat": lambda path, into, *_: ("newfstatat", _HERE, path, into, 0),
    "lstat": lambda path, into, *_: ("newfstatat", _HERE, path, into, AT_SYMLINK_NOFOLLOW),
    "access": lambda path, mode, *_: ("faccessat", _HERE, path, mode),
    "readlink": lambda path, into, size, *_: ("readlinkat", _HERE, path, into, size),
    "mkdir": lambda path, mode, *_: ("mkdirat", _HERE, path, mode),
    "mknod": lambda path, mode, device, *_: ("mknodat", _HERE, path, mode, device),
    "symlink": lambda target, path, *_: ("symlinkat", target, _HERE, path),
    "link": lambda old, new, *_: ("linkat", _HERE, old, _HERE, new, 0),
    "unlink": lambda path, *_: ("unlinkat", _HERE, path, 0),
    "rmdir": lambda path, *_: ("unlinkat", _HERE, path, AT_REMOVEDIR),
    "rename": lambda old, new, *_: ("renameat2", _HERE, old, _HERE, new, 0),
    "renameat": lambda *given: ("renameat2", *given[:4], 0),
    "chmod": lambda path, mode, *_: ("fchmodat", _HERE, path, mode),
    "chown": lambda path, user, group, *_: ("fchownat", _HERE, path, user, group, 0),
    "lchown": lambda path, user, group, *_: ("fchownat", _HERE, path, user, group, AT_SYMLINK_NOFOLLOW),
}
"""Older calls in the form of their newer equivalents."""

_Signature = tuple[int | None, int, int | bool]
"""The positions of a call's folder descriptor and path. Then that of its flags, or whether it always follows a link."""
# fmt: off
_READS: dict[str, _Signature] = {
    "newfstatat": (0, 1, 3), "statx": (0, 1, 2), "statfs": (None, 0, True), "chdir": (None, 0, True),
    "faccessat": (0, 1, True), "faccessat2": (0, 1, 3), "readlinkat": (0, 1, False),
    "execve": (None, 0, True), "execveat": (0, 1, 4), "inotify_add_watch": (None, 1, True),
    "getxattr": (None, 0, True), "lgetxattr": (None, 0, False),
    "listxattr": (None, 0, True), "llistxattr": (None, 0, False),
}
_CHANGES: dict[str, _Signature] = {
    "truncate": (None, 0, True), "fchmodat": (0, 1, True), "fchownat": (0, 1, 4),
    "utime": (None, 0, True), "utimes": (None, 0, True), "futimesat": (0, 1, True), "utimensat": (0, 1, 3),
    "setxattr": (None, 0, True), "lsetxattr": (None, 0, False),
    "removexattr": (None, 0, True), "lremovexattr": (None, 0, False),
}
# fmt: on
_CREATES = {"mkdirat": 1, "mknodat": 1, "symlinkat": 2}
"""The position of the new path, which follows the folder descriptor."""
_BY_PATH: dict[str, Callable[..., tuple[Any, ...]]] = {
    "fchmod": lambda path, mode, *_: ("fchmodat", _HERE, path, mode),
    "fchown": lambda path, user, group, *_: ("fchownat", _HERE, path, user, group, 0),
    "fsetxattr": lambda path, *rest: ("setxattr", path, *rest),
    "fremovexattr": lambda path, *rest: ("removexattr", path, *rest),
}
"""Calls on a descriptor, in the form that takes a path. They work on a file that is open only for reading."""
_STATUS = {"newfstatat": (2, 24 if IS_X86 else 16, 88, "qq"), "statx": (4, 28, 112, "qI")}
"""The position of the buffer among the arguments. In it: the mode's offset, and the time's offset and layout."""
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_NO_REPLACE, _SOCKET_PATH_BYTES = 1, 108
_LONGEST_WORD = 1 << 17
"""The kernel's limit for one argument or variable."""
_SHEBANG = re.compile(rb"#![ \t]*(\S+)[ \t]*(.*?)[ \t]*\n")


class Calls:
    def __init__(self, view: View, readers: Readers, ranks: Ranks, nodes: Nodes) -> None:
        self._view, self._readers, self._ranks, self._nodes = view, readers, ranks, nodes
        self._listings = Listings(view)

    def handle(self, thread: Tracee) -> None:
        """The thread goes on afterwards, unless this raises."""
        number, arguments = thread.call()
        if (name := NAMES.get(number)) is None:  # the job has a seccomp filter of its own, which asks for a tracer
            return thread.answer(-errno.ENOSYS)
        if name in _EQUIVALENTS:
            name, *arguments = _EQUIVALENTS[name](*arguments)
        try:
            if name in _READS:
                self._read(thread, name, arguments)
            elif name in _CHANGES or name in _BY_PATH:
                self._change(thread, name, arguments)
            elif name in _CREATES:
                position = _CREATES[name]
                real = self._creatable(thread, arguments[position - 1], arguments[position], name == "mkdirat")
                self._redirect(thread, name, arguments, position, real)
            else:
                getattr(self, f"_{name}")(thread, *arguments)
        except ProcessLookupError:
            raise
        except OSError as error:
            thread.answer(-(error.errno or errno.EIO))
        finally:
            self._view.publish()

    # Arguments

    def _path(self, thread: Tracee, address: int) -> str:
        try:
            return os.fsdecode(thread.read_string(address))
        except PermissionError as error:
            raise CannotKeepPrivate(
                f"It started {processes.program_of(thread.id)}, which does not let paritylab see what files it opens. "
                "Run that step outside the command."
            ) from error

    def _open_file(self, thread: Tracee, descriptor: int) -> str:
        """The link to one of its descriptors."""
        return f"/proc/{thread.id}/" + ("cwd" if as_int(descriptor) == AT_FDCWD else f"fd/{as_int(descriptor)}")

    def _real_path_of(self, thread: Tracee, descriptor: int) -> str:
        try:
            return os.readlink(self._open_file(thread, descriptor))
        except FileNotFoundError:
            fail(errno.EBADF)

    def _resolve(self, thread: Tracee, folder: int, path: str, follow: bool, writing: bool) -> Place:
        if not path:
            fail(errno.ENOENT)
        base = "/" if path.startswith("/") else self._real_path_of(thread, folder)
        if not base.startswith("/"):
            fail(errno.ENOTDIR)
        place = self._view.resolve(thread.id, base, path, follow, writing)
        if path.endswith("/") and place.status and not place.is_folder and (follow or not writing):
            fail(errno.ENOTDIR)
        return place

    def _place(self, thread: Tracee, arguments: list[int], signature: _Signature, writing: bool) -> Place:
        at, position, flags = signature
        folder, given = AT_FDCWD if at is None else arguments[at], 0 if isinstance(flags, bool) else arguments[flags]
        path = self._path(thread, arguments[position]) if arguments[position] != _NO_PATH or at is None else None
        if path is None or (not path and given & AT_EMPTY_PATH):
            path, given = self._open_file(thread, folder), 0
        return self._resolve(thread, folder, path, flags is not False and not given & AT_SYMLINK_NOFOLLOW, writing)

    def _redirect(
        self, thread: Tracee, name: str, arguments: list[int], position: int, real: str, finish: Callable = int
    ) -> None:
        changed: list[Argument] = [*arguments[:position], os.fsencode(real), *arguments[position + 1 :]]
        thread.redirect(name, changed, finish)

    # Reading

    def _read(self, thread: Tracee, name: str, arguments: list[int]) -> None:
        if name == "readlinkat" and not self._path(thread, arguments[1]):  # of a link that is already open
            return thread.proceed()
        place = self._place(thread, arguments, _READS[name], writing=False)
        if name.startswith("execve") and place.status:
            program = os.path.basename(self._path(thread, arguments[_READS[name][1]]))
            is_remote = program in launchers.OUT_OF_REACH or program in processes.NODE_LAUNCHERS
            self._ranks.about_to(CONNECT if is_remote else RUN)
            launchers.check_in_reach(program)
            if program in launchers.CHANGE_JOBS:
                launchers.check_changes_no_job(program, self._strings(thread, arguments[_READS[name][1] + 1]))
            if program in ("srun", "ssh"):
                return self._launch(thread, program, place, *arguments[_READS[name][1] + 1 :][:2])
            if name == "execve" and self._ran_with_interpreter(thread, place, *arguments[:3]):
                return None
        if name == "readlinkat" and place.status and (behind := self._view.behind_link(place)):
            thread.write(arguments[2], text := os.fsencode(behind)[: as_int(arguments[3])])
            return thread.answer(len(text))
        modified = self._view.modified(place.seen) if name in _STATUS and place.is_folder else 0
        if not (place.diverted or modified):
            return thread.proceed()

        def finish(result: int) -> int:
            # Python's importer, for one, lists a folder again only if this time has changed.
            if result == 0 and modified and self._view.is_users(place):
                buffer, mode_at, time_at, layout = _STATUS[name]
                thread.write(arguments[buffer] + time_at, struct.pack(layout, *divmod(modified, 10**9)))
                if (mode := self._view.mode(place.seen)) is not None:
                    thread.write(arguments[buffer] + mode_at, struct.pack("H", stat.S_IFDIR | mode))
            return result

        self._redirect(thread, name, arguments, _READS[name][1], place.real, finish)

    def _strings(self, thread: Tracee, array: int) -> list[str]:
        return [os.fsdecode(thread.read_string(each, _LONGEST_WORD)) for each in thread.read_addresses(array)]

    def _launch(self, thread: Tracee, program: str, place: Place, arguments: int, environment: int) -> None:
        process, folder = processes.process_of(thread.id), self._view.seen(self._real_path_of(thread, AT_FDCWD))
        given = self._strings(thread, arguments), self._strings(thread, environment)
        words, variables = self._nodes.rewritten(process, program, *given, folder)
        thread.redirect("execve", [os.fsencode(place.real), [*map(os.fsencode, words)], [*map(os.fsencode, variables)]])

    def _ran_with_interpreter(self, thread: Tracee, script: Place, path: int, words: int, environment: int) -> bool:
        """The kernel follows a `#!` line by itself, and would not find an interpreter that the job has installed."""
        if not (os.path.isfile(script.real) and os.access(script.real, os.R_OK | os.X_OK)):
            return False
        with open(script.real, "rb") as file:
            line = _SHEBANG.match(file.read(256))
        if not line or not (found := self._resolve(thread, AT_FDCWD, os.fsdecode(line[1]), True, False)).diverted:
            return False
        command = [*filter(None, line.groups()), path, *thread.read_addresses(words)[1:]]
        thread.redirect("execve", [os.fsencode(found.real), command, environment])
        return True

    def _getcwd(self, thread: Tracee, buffer: int, size: int, *_: int) -> None:
        real = self._real_path_of(thread, AT_FDCWD)
        if (seen := self._view.seen(real)) == real or real.endswith(" (deleted)"):
            return thread.proceed()
        if len(text := os.fsencode(seen) + b"\0") > size:
            fail(errno.ERANGE)
        thread.write(buffer, text)
        thread.answer(len(text))

    def _getdents64(self, thread: Tracee, descriptor: int, buffer: int, size: int, *_: int) -> None:
        seen = self._view.seen(self._real_path_of(thread, descriptor))
        self._view.about_to_list(seen)
        if not (seen.startswith("/") and self._view.has_changes(seen)):
            return thread.proceed()
        self._listings.serve(thread, seen, descriptor, buffer, size)

    # Writing

    def _openat(self, thread: Tracee, *given: int) -> None:
        folder, address, flags = (arguments := list(given))[:3]
        writing = bool(flags & (_WRITING | os.O_CREAT)) and not flags & os.O_PATH
        exclusive = writing and flags & os.O_CREAT and flags & os.O_EXCL
        path = self._path(thread, address)
        place = self._resolve(thread, folder, path, not (exclusive or flags & os.O_NOFOLLOW), writing)
        if place.status and flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
            self._readers.opened(thread.id, place)
        if writing and flags & os.O_CREAT and path.endswith("/"):
            fail(errno.EISDIR)
        if not place.diverted and (not writing or (place.status and self._view.is_shared(place.seen))):
            return thread.proceed()
        self._redirect(thread, "openat", arguments, 1, self._for_writing(place, flags) if writing else place.real)

    def _for_writing(self, place: Place, flags: int) -> str:
        view = self._view
        if place.status is None:
            return view.creatable(place) if flags & os.O_CREAT else fail(errno.ENOENT)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            fail(errno.EEXIST)
        if not view.is_users(place):
            return place.real
        if place.is_folder:
            return view.private_folder(place.seen) if flags & os.O_TMPFILE == os.O_TMPFILE else fail(errno.EISDIR)
        if not stat.S_ISREG(place.status.st_mode):
            return place.real
        if flags & _WRITING and not os.access(place.real, os.W_OK):
            fail(errno.EACCES)
        return self._to_write(place, with_content=not flags & os.O_TRUNC) if flags & _WRITING else place.real

    def _to_write(self, place: Place, with_content: bool = True) -> str:
        if (real := self._view.writable(place, with_content)) != place.real:
            self._readers.replaced(place, real)
        return real

    def _creatable(self, thread: Tracee, folder: int, address: int, is_folder: bool) -> str:
        place = self._resolve(thread, folder, path := self._path(thread, address), follow=False, writing=True)
        if path.endswith("/") and not (is_folder or place.status):
            fail(errno.ENOENT)
        return self._view.creatable(place)

    def _change(self, thread: Tracee, name: str, arguments: list[int]) -> None:
        """Of a file's length, permissions, owner, times or attributes."""
        if name in _BY_PATH:
            place = self._resolve(thread, AT_FDCWD, self._open_file(thread, arguments[0]), True, writing=True)
            name, *arguments = _BY_PATH[name](*arguments)
        else:
            place = self._place(thread, arguments, _CHANGES[name], writing=True)
        if place.status is None:
            fail(errno.ENOENT)
        mode = place.status.st_mode
        if self._view.is_users(place) and not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            if name == "truncate":
                fail(errno.EISDIR if place.is_folder else errno.EINVAL)
            if name == "fchmodat" and os.geteuid() not in (0, place.status.st_uid):
                fail(errno.EPERM)
            self._view.touch(place, stat.S_IMODE(arguments[2] & 0xFFFF) if name == "fchmodat" else None)
            return thread.answer(0)
        real = self._to_write(place) if name == "truncate" else self._view.writable(place)
        self._redirect(thread, name, arguments, _CHANGES[name][1], real)

    def _entry_of(self, thread: Tracee, folder: int, address: int) -> tuple[Place, bool]:
        """A name that is to be removed or replaced, and whether it was written as a folder's."""
        path = self._path(thread, address)
        if path and os.path.basename(path.rstrip("/")) in ("", ".", ".."):
            fail(errno.EINVAL)
        return self._resolve(thread, folder, path, follow=False, writing=True), path.endswith("/")

    def _unlinkat(self, thread: Tracee, folder: int, address: int, flags: int, *_: int) -> None:
        place, as_folder = self._entry_of(thread, folder, address)
        if as_folder and place.status and not place.is_folder:
            fail(errno.ENOTDIR)
        self._view.remove(place, bool(flags & AT_REMOVEDIR))
        thread.answer(0)

    def _renameat2(self, thread: Tracee, *arguments: int) -> None:
        (old, old_as_folder), (new, new_as_folder) = (self._entry_of(thread, *arguments[at : at + 2]) for at in (0, 2))
        if as_int(arguments[4]) & ~_NO_REPLACE:
            fail(errno.EINVAL)  # as on a file system that cannot exchange two names
        if old.status and new.status and arguments[4] & _NO_REPLACE:
            fail(errno.EEXIST)
        if (old_as_folder or new_as_folder) and old.status and not old.is_folder:
            fail(errno.ENOTDIR)
        self._view.rename(old, new)
        thread.answer(0)

    def _linkat(self, thread: Tracee, *arguments: int) -> None:
        path, flags = self._path(thread, arguments[1]), arguments[4]
        if not path and flags & AT_EMPTY_PATH:
            path, flags = self._open_file(thread, arguments[0]), AT_SYMLINK_FOLLOW
        follow = bool(flags & AT_SYMLINK_FOLLOW) or path.endswith("/")
        old = self._resolve(thread, arguments[0], path, follow, writing=True)
        if old.status is None:
            fail(errno.ENOENT)
        target = self._creatable(thread, arguments[2], arguments[3], is_folder=False)
        if not (stat.S_ISREG(old.status.st_mode) or stat.S_ISLNK(old.status.st_mode)):
            fail(errno.EPERM)
        source = os.fsencode(self._view.writable(old))
        thread.redirect("linkat", [AT_FDCWD, source, AT_FDCWD, os.fsencode(target), flags & AT_SYMLINK_FOLLOW])

    # Unix sockets, which have a path too

    def _socket_at(self, thread: Tracee, address: int, size: int, writing: bool) -> Place | None:
        given = thread.read(address, min(as_int(size), 2 + _SOCKET_PATH_BYTES)) if as_int(size) > 2 else b"\0\0"
        path = given[2:].partition(b"\0")[0] if struct.unpack_from("H", given)[0] == socket.AF_UNIX else b""
        return self._resolve(thread, AT_FDCWD, os.fsdecode(path), not writing, writing) if path else None

    def _redirect_socket(self, thread: Tracee, name: str, descriptor: int, real: str) -> None:
        path = os.fsencode(real)
        if len(path) >= _SOCKET_PATH_BYTES:  # the folder stays open, since getsockname hands out this path
            folder, last = os.path.split(path)
            path = b"/proc/%d/fd/%d/%b" % (os.getpid(), os.open(folder, os.O_PATH), last)
        address = struct.pack("H", socket.AF_UNIX) + path
        thread.redirect(name, [descriptor, address, len(address)])

    def _bind(self, thread: Tracee, descriptor: int, address: int, size: int, *_: int) -> None:
        if (place := self._socket_at(thread, address, size, writing=True)) is None:
            return thread.proceed()
        if place.status:
            fail(errno.EADDRINUSE)
        self._redirect_socket(thread, "bind", descriptor, self._view.creatable(place))

    def _connect(self, thread: Tracee, descriptor: int, address: int, size: int, *_: int) -> None:
        if struct.unpack("H", thread.read(address, 2))[0] in (socket.AF_INET, socket.AF_INET6):
            self._ranks.about_to(CONNECT, thread.id)
        if (place := self._socket_at(thread, address, size, writing=False)) is None or not place.diverted:
            return thread.proceed()
        if place.status is None:
            fail(errno.ENOENT)
        self._redirect_socket(thread, "connect", descriptor, place.real)

    # Calls after which paths would mean something else to the job than to the supervisor

    def _mount(self, thread: Tracee, *_: int) -> None:
        raise CannotKeepPrivate(
            f"It started {processes.program_of(thread.id)}, which was about to mount a file system or enter a "
            "container, where paritylab cannot keep its writes private. Enter the container first, and run paritylab "
            "inside it."
        )

    _move_mount = _pivot_root = _chroot = _setns = _mount
