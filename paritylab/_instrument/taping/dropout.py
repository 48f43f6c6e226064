"""Turning dropout off in a script.

A mask is a function of the generator's state, so the state stands for the mask that would have been drawn. Dropout that
is off draws nothing, and would leave the state the same at every call. So each call changes the state's *seed field*,
which torch saves and restores with the rest but which has no effect on any later draw.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from paritylab._core.torch_private import (
    run_composite,
)
from paritylab._instrument.patches import Patch, Patches
from paritylab._measure.checksums import host_digest

Watcher = Callable[[Tensor, Tensor], None]
"""It is given the input and the output of one dropout."""
ATTENTION, _ATTENTION_RATE = "scaled_dot_product_attention", 4
_SCRIPTED, _SCRIPTED_BACKWARD = "native_dropout", "native_dropout_backward"
"""What TorchScript turns dropout into, once it has optimised a graph."""
_RATES_WERE, _ZEROED = "_paritylab_rates", -0.0
"""A module's rate is replaced by -0.0, which acts as 0 but can be told from a 0 that the script sets later."""
_STRIDE = 0x9E3779B97F4A7C15
"""What a call adds to the seed field. It is large, so that the result is nobody's seed."""


def zero_rates(module: nn.Module) -> list[float]:
    """For a module that drops inside a kernel, or drops whole branches. Returns the rates that the script last set."""
    names = ["dropout"] * isinstance(module, nn.RNNBase) + ["p"] * (type(module).__name__ == "StochasticDepth")
    own = vars(module)
    names = [name for name in (*names, "drop_prob", "attention_dropout") if isinstance(own.get(name), float)]
    for name in filter(own.get, names):
        own[_RATES_WERE], own[name] = own.get(_RATES_WERE, {}) | {name: own[name]}, _ZEROED
    return [p for name, p in own.get(_RATES_WERE, {}).items() if name in names and math.copysign(1, own[name]) < 0]


def _registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A compiled model's calls are not seen, so rates are also zeroed as it is built."""
    if child is not None:
        zero_rates(child)


class DropoutOff:
    """Turns dropout off until `patches` are closed, and calls `note(kind, rate, input)` in place of each one."""

    def __init__(self, patches: Patches, note: Callable[[str, float, Tensor], Watcher | None]) -> None:
        self._note = note
        self._seeds: dict[int, int] = {}
        """For each value that the seed field was given, the script's own seed."""
        patches.kernels(Patch.DROPOUT_KERNELS, self._kernel)
        patches.around(Patch.INITIAL_SEED, lambda initial_seed: self._seeds.get(seed := initial_seed(), seed))
        patches.callback(register_module_module_registration_hook(_registered).remove)

    def _kernel(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == _SCRIPTED_BACKWARD:
            return args[0].clone()
        position, values = _ATTENTION_RATE if name == ATTENTION else 1, args[0]
        if len(args) > position and 0 < args[position] <= 1 and (name == ATTENTION or args[2] is not False):
            watch = self._note("dropout" if name == _SCRIPTED else name.rstrip("_"), args[position], values)
            if name not in (ATTENTION, _SCRIPTED):
                # At a rate of 0 torch returns the input itself, and an in-place operation would then change both.
                output = values.mul_(1) if name.endswith("_") else values.clone()
                if watch and output.requires_grad:
                    watch(values, output)
                return output
            args = (*args[:position], 0.0, *args[position + 1 :])
        if name == _SCRIPTED:
            return values.clone(), torch.ones_like(values, dtype=torch.bool)
        return run_composite(getattr(torch.ops.aten, name).default, *args, **kwargs)

    def advance(self) -> int:
        """Change the seed field, and return a digest of the state before. Checkpointing restores it on any device."""
        state = torch.get_rng_state()
        mask, field = host_digest(state), state.numpy()[:8].view(np.uint64)
        field[0] = advanced = (int(before := field[0]) + _STRIDE) % 2**64
        self._seeds[advanced] = self._seeds.get(int(before), int(before))
        torch.set_rng_state(state)
        return mask

    def as_the_script_left_it(self, state: Tensor) -> Tensor:
        """A copy of the CPU generator's state, with the script's own seed in it again."""
        field = state.numpy()[:8].view(np.uint64)
        field[0] = self._seeds.get(int(field[0]), int(field[0]))
        return state
