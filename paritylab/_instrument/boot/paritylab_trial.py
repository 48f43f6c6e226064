"""What each Python of a taped job does before the script's first line."""

import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

_LONGEST_WAIT = 30
"""Seconds. paritylab ends the job at once, unless this process is out of its reach."""


_FOLDER = os.environ["PARITYLAB_RECORD_STATUS"]
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")


def _reports() -> Any:
    """By its path, since importing it from the package would import torch."""
    path = Path(__file__).parents[2] / "_sandbox" / "reports.py"
    spec: Any = importlib.util.spec_from_file_location("paritylab_reports", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def mark_as_watched() -> None:
    reports = _reports()
    reports.mark(_FOLDER, reports.WATCHED)


def stop(reason: str) -> NoReturn:
    """It waits to be killed, since a shell script would go on to its next line if this process exited."""
    print("paritylab:", reason, file=sys.stderr, flush=True)
    try:
        _reports().report(_FOLDER, stopped=reason)
        time.sleep(_LONGEST_WAIT)
    finally:
        os._exit(1)


def check_private() -> None:
    """A scheduler or a daemon may have started this process for the job, and passed its environment on."""
    if "TracerPid:\t0\n" in Path("/proc/self/status").read_text(errors="replace"):
        stop(
            "It had a process started by a scheduler or a daemon, where paritylab cannot keep its writes private. "
            "Start the ranks with srun, mpirun or torchrun."
        )


def give_rank_its_hash_seed() -> None:
    """With one seed for all, ranks would agree on the order of a set of strings, which in a real run they do not.

    Python reads the seed as it starts, so it has to start again.
    """
    rank, seed = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0"), os.environ.get("PYTHONHASHSEED")
    if seed and os.environ.get("PARITYLAB_HASH_SEED") == seed != rank and rank.isdigit():  # paritylab has set it
        words = Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1]
        os.execve(sys.executable, words, {**os.environ, "PYTHONHASHSEED": rank, "PARITYLAB_HASH_SEED": rank})
