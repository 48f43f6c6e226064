"""Running a whole job upcast, from the moment that it has imported torch."""

from typing import Any

import torch
from torch import nn

from paritylab._core.precision import set_tf32
from paritylab._core.trees import map_tensors, named_tensors
from paritylab._core.upcast import Upcast
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler, Patches
from paritylab._instrument.upcast.mode import UpcastMode
from paritylab._instrument.upcast.switches import WideSwitches


class Upcasting(Action):
    def __init__(self, job: Observer, upcast: Upcast) -> None:
        self._job, self._mode = job, UpcastMode(upcast, paused=lambda: job.busy)

    def begin(self, patches: Patches) -> None:
        torch.set_default_dtype(self._mode.wide)
        self._switches = WideSwitches(patches, lambda: None if self._job.busy else self._mode)
        self._mode.__enter__()  # never left, since the script runs to its end in it

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        if module not in self._job.called:  # a model that was unpickled whole has registered no parameter
            self._mode.widen_module(module)
        if not self._job.called:
            self._mode.call_sites.clear()  # loading a model takes another path for each format
        torch.set_float32_matmul_precision("highest")
        set_tf32(False)

    def run_model(self, forward: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Data from a file or from NumPy is still narrow, and modules such as nn.LSTM check its dtype in Python."""
        if any(tensor.dtype in self._mode.casts for tensor in named_tensors((args, kwargs)).values()):
            args, kwargs = map_tensors(self._mode.widened, (args, kwargs))
        return forward(module, *args, **kwargs)

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        mode = self._mode
        return {
            "half_casts": list(mode.half_casts),
            "obstacles": self._switches.obstacles(mode),
            "call_sites": sum(mode.call_sites),
        }
