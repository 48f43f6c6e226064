"""One traced thread, stopped at a system call: its registers and memory, through ptrace."""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Callable, Sequence

from .syscalls import IS_X86, NUMBERS, checked, libc

CONTINUE, UNTIL_CALL_ENDS, SEIZE, LISTEN = 7, 24, 0x4206, 0x4208
_GET_REGISTERS, _SET_REGISTERS, _GENERAL, _ARM_CALL_NUMBER = 0x4204, 0x4205, 1, 0x404

# Positions in the kernel's `user_regs_struct`.
_COUNT, _NUMBER, _RESULT, _INSTRUCTION = (27, 15, 10, 16) if IS_X86 else (34, 8, 0, 32)
_ARGUMENTS = (14, 13, 12, 7, 9, 8) if IS_X86 else (0, 1, 2, 3, 4, 5)
_CALL_INSTRUCTION_BYTES = 2 if IS_X86 else 4
_PAGE, PATH_MAX, _BUFFER_BYTES = 4096, 4096, 1 << 22

libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
for _copy in (libc.process_vm_readv, libc.process_vm_writev):
    _copy.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]

_Span = ctypes.c_uint64 * 2
"""A `struct iovec`: an address and a length."""
_Registers = ctypes.c_uint64 * _COUNT
Argument = int | bytes | list[int | bytes]
"""Bytes are put into the thread's memory, and their address is passed. So is a list, as a null-terminated array."""


def ptrace(request: int, thread: int, address: int = 0, data: object = 0) -> None:
    checked(libc.ptrace(request, thread, address, data))


def as_int(argument: int) -> int:
    """An argument of C's type `int`, whose register may hold anything in its upper half."""
    return ctypes.c_int(argument).value


class Tracee:
    """At each stop, call `call` and then one of `proceed`, `answer` and `redirect`."""

    def __init__(self, thread: int) -> None:
        self.id = thread
        self._entry = _Registers()
        """The registers with which the call was made."""
        self._buffer = 0
        """Room for paths in the thread's memory. Its stack will not do: Go and coroutines have small ones.

        It must hold a whole environment, but takes memory only where it is written to.
        """
        self._at_end: Callable[[int], int | None] | None = None

    def _transfer(self, request: int, registers: ctypes.Array, kind: int = _GENERAL) -> None:
        ptrace(request, self.id, kind, _Span(ctypes.addressof(registers), ctypes.sizeof(registers)))

    def call(self) -> tuple[int, list[int]]:
        """Its number and arguments."""
        self._transfer(_GET_REGISTERS, entry := self._entry)
        return as_int(entry[_NUMBER]), [entry[position] for position in _ARGUMENTS]

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        checked(libc.process_vm_readv(self.id, _Span(ctypes.addressof(data), size), 1, _Span(address, size), 1, 0))
        return data.raw

    def read_string(self, address: int, limit: int = PATH_MAX) -> bytes:
        """Page by page, since the one after the string's end may not exist."""
        text = b""
        while len(text) < limit:
            part, ended, _ = self.read(address + len(text), _PAGE - (address + len(text)) % _PAGE).partition(b"\0")
            text += part
            if ended:
                break
        return text

    def read_addresses(self, address: int) -> list[int]:
        """A null-terminated array, such as argv."""
        found: list[int] = []
        while address and (entry := struct.unpack("Q", self.read(address + 8 * len(found), 8))[0]):
            found.append(entry)
        return found

    def write(self, address: int, content: bytes) -> None:
        data, size = ctypes.create_string_buffer(content), len(content)
        checked(libc.process_vm_writev(self.id, _Span(ctypes.addressof(data), size), 1, _Span(address, size), 1, 0))

    def _replace_call(self, number: int, arguments: Sequence[int], result: int | None = None) -> None:
        registers = _Registers.from_buffer_copy(self._entry)
        for position, value in zip(_ARGUMENTS, arguments):
            registers[position] = value
        if result is not None:
            registers[_RESULT] = result
        if IS_X86:
            registers[_NUMBER] = number
        else:
            self._transfer(_SET_REGISTERS, (ctypes.c_int * 1)(number), _ARM_CALL_NUMBER)
        self._transfer(_SET_REGISTERS, registers)

    def proceed(self) -> None:
        """Let the call run as it is."""
        ptrace(CONTINUE, self.id)

    def answer(self, result: int) -> None:
        """Skip the call. A negative `result` is an errno."""
        self._replace_call(-1, (), result)
        self.proceed()

    def redirect(self, name: str, arguments: Sequence[Argument], finish: Callable[[int], int] = int) -> None:
        """Make this call in its place. `finish` turns the kernel's result into the one that the thread gets."""
        if not self._buffer and not all(isinstance(each, int) for each in arguments):
            return self._allocate_buffer()
        content = bytearray()

        def passed(argument: Argument) -> int:
            if isinstance(argument, int):
                return argument
            if isinstance(argument, list):
                data = struct.pack(f"{len(argument) + 1}Q", *map(passed, argument), 0)
            else:
                data = argument
            address = self._buffer + len(content)
            content.extend(data + bytes(8 - len(data) % 8))
            return address

        values = list(map(passed, arguments))
        if len(content) > _BUFFER_BYTES:
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
        if content:
            self.write(self._buffer, bytes(content))
        self._run_instead(name, values, finish)

    def _allocate_buffer(self) -> None:
        """The thread calls mmap, and then makes its own call again."""

        def keep(address: int) -> int | None:
            self._buffer = max(address, 0)
            return None if self._buffer else address

        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._run_instead("mmap", [0, _BUFFER_BYTES, access, kind, -1, 0], keep)

    def _run_instead(self, name: str, arguments: Sequence[int], at_end: Callable[[int], int | None]) -> None:
        self._replace_call(NUMBERS[name], arguments)
        self._at_end = at_end
        ptrace(UNTIL_CALL_ENDS, self.id)

    def call_ended(self) -> None:
        """Compiled code counts on a system call to leave every register but the result as it was."""
        assert self._at_end is not None
        self._transfer(_GET_REGISTERS, now := _Registers())
        registers = _Registers.from_buffer_copy(self._entry)
        if (result := self._at_end(ctypes.c_int64(now[_RESULT]).value)) is not None:
            registers[_RESULT] = result
        else:
            registers[_INSTRUCTION] -= _CALL_INSTRUCTION_BYTES
            if IS_X86:
                registers[_RESULT] = registers[_NUMBER]  # the number is passed in the register of the result
        self._transfer(_SET_REGISTERS, registers)
        self.proceed()
