"""How a job's processes tell paritylab what they do, from any host: through files in the run's folder.

Each message is a file of its own, since appending from several hosts is not atomic on a network file system. A job's
Python loads this file by its path, so it imports nothing of paritylab.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

HOST = os.uname().nodename
FOLDERS = _REPORTS, _MARKS = "reports", "marks"

WATCHED, JOINED, TRAINS, SUPERVISES = "watched", "joined", "trains", "supervises"
"""The marks that a process leaves: it has the hooks, has opened a tape, has taken a step, or supervises a task."""


def report(folder: str, **message: Any) -> None:
    name = f"{time.time_ns():020d}-{HOST}-{os.getpid()}"
    with open(draft := f"{folder}/{_REPORTS}/.{name}", "w") as file:
        json.dump(message, file)
    os.rename(draft, f"{folder}/{_REPORTS}/{name}")


def collect(folder: str) -> list[dict[str, Any]]:
    """The messages that have come since the last call. Each process's are in order."""
    messages = []
    for name in sorted(name for name in os.listdir(f"{folder}/{_REPORTS}") if not name.startswith(".")):
        with open(path := f"{folder}/{_REPORTS}/{name}") as file:
            messages.append(json.load(file))
        os.unlink(path)
    return messages


def mark_of(folder: str, kind: str, process: int) -> str:
    return f"{folder}/{_MARKS}/{kind}-{HOST}-{process}"


def mark(folder: str, kind: str) -> None:
    open(mark_of(folder, kind, os.getpid()), "w").close()


def hosts_marked(folder: str, kind: str) -> list[str]:
    """The host of each process that has left this mark."""
    with contextlib.suppress(FileNotFoundError):
        names = (name.partition("-") for name in os.listdir(f"{folder}/{_MARKS}"))
        return [rest.rpartition("-")[0] for own, _, rest in names if own == kind]
    return []
