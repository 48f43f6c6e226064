"""Seeing float8, to which a module such as torchao's Float8Linear casts within its own forward pass."""

import threading
from typing import Any

from torch import Tensor, nn

from paritylab._core import format_of
from paritylab._core.torch_private import run_cast
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Patch, Patches


class Float8Casts(Action):
    """It watches casts only until the first backward pass, since each one then takes a detour through Python."""

    def __init__(self, job: Observer) -> None:
        self._job, self._patches, self._threads = job, Patches(), set[int]()

    def model_given(self, module: nn.Module, arguments: list[Any]) -> None:
        if not self._threads:
            self._threads.add(threading.get_ident())
            self._patches.kernels(Patch.CAST, self._cast, below_autograd=True)

    def _cast(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        self._threads.add(threading.get_ident())
        if format_of((output := run_cast(*args, **kwargs)).dtype) == "fp8" and not self._job.busy:
            self._job.first.formats.add("fp8")
        return output

    def before_backward(self) -> None:
        if len(self._threads) == 1:  # a kernel cannot be taken out while another thread may be inside it
            self._patches.close()
