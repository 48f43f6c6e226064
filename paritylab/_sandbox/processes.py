"""What /proc says of the job's processes. Any of them may have gone meanwhile."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator

_ESTABLISHED = "01"


def among(threads: Collection[int]) -> list[int]:
    """/proc lists processes, and not their other threads."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) in threads]


def open_files(process: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{process}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{process}/fd/{descriptor}")


def has_shared_mapping(process: int, real: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process}/maps", "rb") as maps:
        return any(line.endswith(b" %b\n" % os.fsencode(real)) and line.split()[1].endswith(b"s") for line in maps)
    return False


def talk_to_others(processes: Iterable[int]) -> bool:
    """Whether one of them has a TCP connection whose other end is not theirs too, as that of torchrun's store is."""
    held, ends = {name for process in processes for name in open_files(process)}, set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for _, local, remote, state, *rest in map(str.split, rows):
                if state == _ESTABLISHED and f"socket:[{rest[5]}]" in held:
                    ends.add((local[-13:], remote[-13:]))  # an IPv4 address and its port, also as IPv6 shows them
    return any((remote, local) not in ends for local, remote in ends)
