"""What each Python of a taped job does before the script's first line."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

_LONGEST_WAIT = 30
"""Seconds. paritylab ends the job at once, unless this process is out of its reach."""


def report(**message: Any) -> None:
    pipe = os.open(os.environ["PARITYLAB_RECORD_STATUS"] + "/pipe", os.O_WRONLY | os.O_NONBLOCK)
    os.write(pipe, json.dumps(message).encode() + b"\n")
    os.close(pipe)


def stop(reason: str) -> NoReturn:
    """It waits to be killed, since a shell script would go on to its next line if this process exited."""
    print("paritylab:", reason, file=sys.stderr, flush=True)
    try:
        report(stopped=reason[:1000])
        time.sleep(_LONGEST_WAIT)
    finally:
        os._exit(1)


def check_private() -> None:
    """A scheduler or a daemon may have started this process for the job, and passed its environment on."""
    if "TracerPid:\t0\n" in Path("/proc/self/status").read_text(errors="replace"):
        stop(
            "It had a process started by a scheduler or a daemon, where paritylab cannot keep its writes private. "
            "Run paritylab inside the allocation, with a command that starts the ranks itself, such as torchrun."
        )


def give_rank_its_hash_seed() -> None:
    """With one seed for all, ranks would agree on the order of a set of strings, which in a real run they do not.

    Python reads the seed as it starts, so it has to start again.
    """
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
    seeded_by_paritylab = os.environ.get("PARITYLAB_HASH_SEED") == os.environ.get("PYTHONHASHSEED") == "0"
    if seeded_by_paritylab and rank.isdigit() and int(rank):
        words = Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1]
        os.execve(sys.executable, words, {**os.environ, "PYTHONHASHSEED": rank})
