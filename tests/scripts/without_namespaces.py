"""Runs a command where no namespace can be made and nothing can be mounted, as under Docker's default profile."""

import ctypes
import errno
import os
import struct
import subprocess
import sys

UNSHARE, MOUNT, CLONE, CLONE3 = {"x86_64": (272, 165, 56, 435), "aarch64": (97, 40, 220, 435)}[os.uname().machine]
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x45, 0x06, 0x7FFF0000, 0x50000
NEW_NAMESPACES = 0x10020000

program = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
program += [(IF_EQUAL, 4, 0, UNSHARE), (IF_EQUAL, 3, 0, MOUNT), (IF_EQUAL, 0, 3, CLONE)]
program += [(LOAD, 0, 0, 16), (IF_ANY_BIT, 0, 1, NEW_NAMESPACES), (RETURN, 0, 0, FAIL | errno.EPERM)]
program += [(RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
for capability in range(64):  # root then has no more rights than any user
    prctl(24, number(capability), number(0), number(0), number(0))
assert prctl(38, number(1), number(0), number(0), number(0)) == 0
assert prctl(22, number(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0
assert subprocess.run(["unshare", "--user", "--mount", "true"], capture_output=True).returncode
os.execvp(sys.argv[1], sys.argv[1:])
