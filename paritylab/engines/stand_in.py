"""Stand-ins that let CUDA-only libraries run on a CPU.

The library's arithmetic, hooks and collectives are real. Device moves and stream timing are not.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from paritylab._core import patched

LABEL = "ran on CPU with a stand-in for CUDA: its arithmetic and collectives were real, device copies were not."


class Stream:
    """Holds simulated copies until somebody waits for them."""

    def __init__(self, device: Any = None) -> None:
        self.pending: list[Callable[[], None]] = []

    def synchronize(self) -> None:
        while self.pending:
            self.pending.pop(0)()

    def wait_stream(self, other: "Stream") -> None:
        other.synchronize()


class _Cuda:
    Stream = Stream

    def __init__(self) -> None:
        self._current = Stream()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)

    def is_available(self) -> bool:
        return True

    def device(self, device: Any) -> None:
        pass

    def synchronize(self, device: Any = None) -> None:
        pass

    def current_stream(self, device: Any = None) -> Any:
        return self._current

    def stream(self, stream: Any) -> Any:
        return patched(self, "_current", stream)


class _Torch:
    cuda = _Cuda()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextlib.contextmanager
def host_only() -> Iterator[None]:
    """Make device moves, pinning and stream bookkeeping do nothing."""
    with contextlib.ExitStack() as stack:
        for method in ("cuda", "pin_memory", "record_stream"):
            stack.enter_context(patched(torch.Tensor, method, lambda tensor, *args, **kwargs: tensor))
        stack.enter_context(patched(torch.cpu.Stream, "synchronize", lambda stream: None))
        yield


@contextlib.contextmanager
def cuda_for(module: ModuleType, device: torch.device) -> Iterator[None]:
    """On a CPU, make `module` believe that it has CUDA."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(host_only())
            stack.enter_context(patched(module, "torch", _Torch()))
        yield
