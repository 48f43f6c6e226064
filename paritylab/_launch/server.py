"""A fork server with torch already imported. It never imports the user's script and never starts CUDA."""

import contextlib
import gc
import importlib
import os
import pickletools
import signal
import site
import socket
import sys
import threading
import traceback
import types
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from paritylab._core.torch_private import COMPILER_MODULES
from paritylab._launch.supervisor import supervise

_ALREADY_THERE = {"torch", "paritylab", *sys.stdlib_module_names}
_DISTRIBUTED = (f"torch.distributed.{name}" for name in ("fsdp", "optim", "tensor", "tensor.parallel"))
_PRELOADED = ("paritylab._public", *COMPILER_MODULES, *_DISTRIBUTED)


def _is_installed(name: str) -> bool:
    """An editable install does not count: its files lie elsewhere, and are the user's to change between runs."""
    file = vars(sys.modules[name]).get("__file__")
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return bool(file) and any(map(Path(str(file)).is_relative_to, folders))


def _used_by(module: types.ModuleType) -> Iterator[str]:
    for value in list(vars(module).values()):
        if issubclass(type(value), types.ModuleType):
            yield value.__name__
        elif issubclass(type(value), type | types.FunctionType):
            yield value.__module__


def libraries(pickles: Iterable[bytes]) -> list[str]:
    """What this process has imported of the installed packages that these pickles, or the user's modules, refer to."""
    waiting = [text for pickled in pickles for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    seen, packages = {"__main__"}, set()
    while waiting:
        name = waiting.pop()
        if name in seen or not sys.modules.get(name) or name.partition(".")[0] in _ALREADY_THERE:
            continue
        seen.add(name)
        if _is_installed(name):
            packages.add(name.partition(".")[0])
        else:
            waiting += _used_by(sys.modules[name])
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def _import(names: list[str], environment: dict[str, str]) -> None:
    os.environ.clear()
    # Asked in this way, torch.cuda.is_available() does not start the driver, which no forked process could then use.
    os.environ.update(environment, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    for name in names:
        with contextlib.suppress(Exception):  # the worker that needs it will report why
            importlib.import_module(name)


def _can_still_fork() -> bool:
    opened = [os.path.realpath(path) for path in Path("/proc/self/fd").glob("*")]
    return threading.active_count() == 1 and not torch.cuda.is_initialized() and "/dev/nvidia-uvm" not in opened


def _is_harmless(names: list[str], environment: dict[str, str]) -> bool:
    """Whether the server can still fork after these imports. A child tries them, since they cannot be undone."""
    reading, writing = os.pipe()
    if os.fork() == 0:
        try:
            _import(names, environment)
            os.write(writing, b"y" if _can_still_fork() else b"n")
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb", buffering=0) as answer:
        return answer.read(1) == b"y"


class Preloader:
    """A package is imported when a second run asks for it, so that a single comparison pays nothing for the trial."""

    def __init__(self) -> None:
        self._asked: set[str] = set()
        self._refused: set[str] = set()
        self._tried: set[str] = set()

    def load(self, names: list[str], environment: dict[str, str]) -> None:
        for package in dict.fromkeys(name.partition(".")[0] for name in names):
            new = [name for name in names if name.partition(".")[0] == package and name not in self._tried]
            if package not in self._asked:
                self._asked.add(package)
            elif new and package not in self._refused:
                self._load(package, new, environment)

    def _load(self, package: str, names: list[str], environment: dict[str, str]) -> None:
        self._tried.update(names)
        if _is_harmless(names, environment):
            _import(names, environment)
            gc.freeze()
        else:
            self._refused.add(package)


def serve(descriptor: int) -> None:
    """Fork a supervisor for each connection that arrives, until the caller's process is gone."""
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # so that collections in the workers do not copy these pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    caller, preloader = os.getppid(), Preloader()
    with socket.socket(fileno=descriptor) as requests:
        requests.settimeout(1)
        while os.getppid() == caller:
            try:
                message, descriptors, *_ = socket.recv_fds(requests, 1, 1)
            except TimeoutError:
                continue
            if not message:
                break
            connection = Connection(descriptors[0])
            with contextlib.suppress(EOFError, OSError):
                preloader.load(*connection.recv())
            if os.fork() == 0:
                try:
                    requests.close()
                    supervise(connection)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            connection.close()
    os._exit(0)
