"""Starting an unchanged command under the recorder, for `paritylab record`."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from paritylab._core import ParityError
from paritylab._core.digests import LENT
from paritylab._instrument.recorder import RecordingOptions, refuse_to_overwrite
from paritylab._store import frames
from paritylab._store.waiting import announced

BOOT = Path(__file__).parents[1] / "_instrument" / "boot"


def boot_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """With these added to its environment, every Python of a job starts in `boot/`, and finds what that needs."""
    lent = {"python": sys.implementation.cache_tag, "numpy": str(Path(np.__file__).parents[1])}
    lent["xxhash"] = str(sys.modules["xxhash._xxhash"].__file__)
    path = os.pathsep.join(filter(None, [str(BOOT), environment.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, LENT: json.dumps(lent)}


def write_startup_file(folder: Path, variables: Mapping[str, str]) -> Path:
    """A `.pth` file that loads `boot/` even under `python -I`, or once a launch script has replaced PYTHONPATH."""
    needed = {name: value for name, value in variables.items() if name != "PYTHONPATH"}
    steps = f"os.environ.update({needed!a}), sys.path.append({str(BOOT)!a}), __import__('paritylab_boot')"
    (path := folder / "paritylab.pth").write_text(f"import os, sys; sys.version_info >= (3, 8) and ({steps})\n")
    return path


def _stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.glob(f"*{frames.SUFFIX}")}


def record_command(folder: Path, command: list[str], options: RecordingOptions) -> tuple[int, str]:
    """The command's exit status, and why nothing was recorded if nothing was."""
    folder = folder.expanduser().resolve()
    before = _stamps(folder)
    if not options.overwrite:
        refuse_to_overwrite(folder, before)
    with tempfile.TemporaryDirectory(prefix="paritylab-") as status, announced(folder):
        environment = os.environ | {
            "PARITYLAB_RECORD": json.dumps({"folder": str(folder), **dataclasses.asdict(options)}),
            "PARITYLAB_RECORD_STATUS": status,
            **boot_variables(os.environ),
        }
        try:
            job = subprocess.Popen(command, env=environment)
        except OSError as error:
            raise ParityError(f"Cannot run {command[0]}: {error.strerror}. Check the command after `--`.") from error
        # The terminal sends its interrupt to the job too; a scheduler's SIGTERM has to be passed on.
        handlers = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
        handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        try:
            code = job.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if _stamps(folder) != before:
            return code, ""
        furthest = max(Path(status).iterdir(), default=None)
        unseen = "the command never imported torch, was killed first, or ran Python with -E, -I or -S."
        return code, furthest.read_text() if furthest else unseen
