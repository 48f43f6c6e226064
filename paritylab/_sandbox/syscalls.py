"""The system calls that can read or change a file by name, and the seccomp filter that stops a job at them."""

import ctypes
import errno
import os
import struct

ARCHITECTURES = ("x86_64", "aarch64")
MACHINE = os.uname().machine
IS_X86 = MACHINE == "x86_64"
AUDIT_ARCH = 0xC000003E if IS_X86 else 0xC00000B7
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000

libc = ctypes.CDLL(None, use_errno=True)

# fmt: off
_TRACED: dict[str, tuple[int, int | None]] = {  # the numbers on x86_64 and on aarch64, which lacks the older calls
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "getdents64": (217, 61),
    "stat": (4, None), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291), "statfs": (137, 43),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),
    "readlink": (89, None), "readlinkat": (267, 78), "getcwd": (79, 17), "chdir": (80, 49),
    "execve": (59, 221), "execveat": (322, 281), "inotify_add_watch": (254, 27),
    "getxattr": (191, 8), "lgetxattr": (192, 9), "listxattr": (194, 11), "llistxattr": (195, 12),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "symlink": (88, None), "symlinkat": (266, 36), "link": (86, None), "linkat": (265, 37),
    "unlink": (87, None), "rmdir": (84, None), "unlinkat": (263, 35),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "truncate": (76, 45),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "bind": (49, 200), "connect": (42, 203),
    "mount": (165, 40), "move_mount": (429, 429), "pivot_root": (155, 41), "chroot": (161, 51), "setns": (308, 268),
}
_WITHHELD: dict[str, tuple[int, int | None]] = {
    "getdents": (78, None), "open_by_handle_at": (304, 265), "io_uring_setup": (425, 425), "openat2": (437, 437),
    "acct": (163, 89), "swapon": (167, 224),
}
"""They would bypass the view, and fail as on an older kernel. Programs then use one of the calls above."""
# fmt: on
_NEWEST = 451
"""Later calls, such as fchmodat2 and setxattrat, are withheld too: nothing says that a new one leaves files alone."""
_ISSUED = {"mmap": (9, 222), "lseek": (8, 62), "seccomp": (317, 277)}


def _here(table: dict[str, tuple[int, int | None]] | dict[str, tuple[int, int]]) -> dict[str, int]:
    return {name: number for name, both in table.items() if (number := both[not IS_X86]) is not None}


NAMES = {number: name for name, number in _here(_TRACED).items()}
NUMBERS = _here(_TRACED) | _here(_ISSUED)

_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FF00000, 0x00050000 | errno.ENOSYS
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _KEEP_SPECULATION = 38, 1, 4


def _program() -> list[tuple[int, int, int, int]]:
    """Classic BPF. An instruction is a code, how many to skip if its test holds and if not, and an operand."""
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, AUDIT_ARCH), (_RETURN, 0, 0, _NO_SUCH_CALL), (_LOAD, 0, 0, 0)]
    # glibc's fstat is one of these two with AT_EMPTY_PATH. It names no file, and is very frequent.
    for name, flags in (("newfstatat", 3), ("statx", 2)):
        program += [(_IF_EQUAL, 0, 4, NUMBERS[name]), (_LOAD, 0, 0, 16 + 8 * flags), (_IF_ANY_BIT, 0, 1, AT_EMPTY_PATH)]
        program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _TRACE)]
    for numbers, action in ((NAMES, _TRACE), (_here(_WITHHELD).values(), _NO_SUCH_CALL)):
        for number in numbers:
            program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, action)]
    return [*program, (_IF_ABOVE, 0, 1, _NEWEST), (_RETURN, 0, 0, _NO_SUCH_CALL), (_RETURN, 0, 0, _ALLOW)]


def checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def install_filter() -> None:
    """For this process and all that it starts, for good. Without a tracer, the traced calls fail."""
    program = _program()
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(instructions))
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    checked(libc.syscall(*map(ctypes.c_long, (NUMBERS["seccomp"], _SET_MODE_FILTER, _KEEP_SPECULATION)), header))
