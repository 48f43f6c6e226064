"""What /proc says of the job's processes. Any of them may have gone meanwhile."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator

_ESTABLISHED = "01"
NODE_LAUNCHERS = {"srun", "salloc", "ssh", "mpirun", "mpiexec", "orterun", "prterun", "mpiexec.hydra"}
_AGENTS = {*NODE_LAUNCHERS, "orted", "prted", "hydra_pmi_proxy", "torchrun", "accelerate", "deepspeed"}
_AGENT_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.", "deepspeed.launcher.")


def among(threads: Collection[int]) -> list[int]:
    """/proc lists processes, and not their other threads."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) in threads]


def _text(thread: int, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{thread}/{name}", errors="replace") as file:
        return file.read()
    return ""


def _status(thread: int, field: str) -> str:
    return next((line.split()[1] for line in _text(thread, "status").splitlines() if line.startswith(f"{field}:")), "")


def is_alive(process: int) -> bool:
    return _status(process, "State") not in ("", "Z")


def parent_of(process: int) -> int:
    return int(_status(process, "PPid") or 0)


def process_of(thread: int) -> int:
    return int(_status(thread, "Tgid") or thread)


def program_of(thread: int) -> str:
    """The name that it was started by, which for a script is the script's."""
    return _text(thread, "comm").strip()


def executable_of(thread: int) -> str:
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{thread}/exe"))
    return ""


def words_of(thread: int) -> list[str]:
    return _text(thread, "cmdline").split("\0")[:-1]


def is_launcher(thread: int) -> bool:
    """Whether it only starts ranks and waits for them, as torchrun does."""
    words = words_of(thread)[:4]
    is_module = any(flag == "-m" and word.startswith(_AGENT_MODULES) for flag, word in itertools.pairwise(words))
    return is_module or not _AGENTS.isdisjoint([executable_of(thread), *map(os.path.basename, words[:2])])


def open_files(process: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{process}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{process}/fd/{descriptor}")


def has_shared_mapping(process: int, real: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process}/maps", "rb") as maps:
        return any(line.endswith(b" %b\n" % os.fsencode(real)) and line.split()[1].endswith(b"s") for line in maps)
    return False


def talk_to_others(processes: Collection[int]) -> bool:
    """Whether one that is no launcher has a TCP connection whose other end is not theirs too."""
    files = {process: set(open_files(process)) for process in processes}
    held, ends = set().union(*files.values()), {}
    watched = set().union(*(own for process, own in files.items() if not is_launcher(process)))
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            for _, local, remote, state, *rest in map(str.split, rows):
                if state == _ESTABLISHED and f"socket:[{rest[5]}]" in held:
                    # An IPv4 address and its port, also as IPv6 shows them.
                    ends[local[-13:], remote[-13:]] = f"socket:[{rest[5]}]" in watched
    return any(counts and (remote, local) not in ends for (local, remote), counts in ends.items())
