"""Running a drafted script in a fresh process, and putting it in its place."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from paritylab._codegen.namespace import DATA_FOLDER
from paritylab._core import ParityError
from paritylab._core.files import scratch_folder, write_whole
from paritylab._core.interrupting import interruptible
from paritylab._core.secrets import redacted

SCRIPT = "reproduce.py"
PROMISE = "Exits with 1 while the fault is there, and with 0 once it is mended."


class Ran(NamedTuple):
    status: int | None
    """The script's exit status, or None if it did not end in time."""
    output: str
    errors: str


def check_free(folder: Path) -> None:
    """Raise if writing here would replace anything but an earlier reproducer."""
    script = folder / SCRIPT
    if folder.exists() and not folder.is_dir():
        raise ParityError(f"{folder} is a file. Give a folder, in which {SCRIPT} and its data will be written.")
    if script.exists() and not (script.is_file() and PROMISE in script.read_text(errors="replace")):
        raise ParityError(f"{script} exists, and write_reproducer did not write it. Choose another folder.")


def write(folder: Path, source: str, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        write_whole(folder / DATA_FOLDER / name, lambda file: file.write_bytes(content))  # noqa: B023
    write_whole(folder / SCRIPT, lambda file: file.write_text(source, encoding="utf-8"))
    for earlier in (folder / DATA_FOLDER).glob("*.pt"):
        if earlier.name not in files:
            earlier.unlink()


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            child.kill()
    process.kill()


def run(
    source: Callable[[Path], str], files: dict[str, bytes], timeout: float | None, variables: dict[str, str]
) -> Ran:
    """In a folder of its own, as somebody else would, with `variables` added to its environment."""
    with scratch_folder() as folder:
        write(folder, source(folder), files)
        pipe = subprocess.PIPE
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe, "errors": "replace"}
        with subprocess.Popen([sys.executable, SCRIPT], cwd=folder, env=os.environ | variables, **streams) as process:
            try:
                with interruptible(functools.partial(_kill, process)):
                    output, errors = process.communicate(timeout=timeout)
                return Ran(process.returncode, *(redacted(text, variables.values()) for text in (output, errors)))
            except subprocess.TimeoutExpired:
                return Ran(None, "", f"It did not end within {timeout:g} seconds.")
            finally:
                _kill(process)
