"""Turning dropout off in a script, while noting enough of it that its faults still show.

Dropout is turned off inside torch's dispatcher. No Python function is replaced, since torch itself recognises
`scaled_dot_product_attention` by identity and by name.

A mask is a function of the generator's state, so the state stands for the mask that would have been drawn. Dropout that
is off draws nothing, and would leave the state the same at every call. So each call changes the state's *seed field*,
which torch saves and restores with the rest but which has no effect on any later draw.
"""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

from paritylab._core.torch_private import (
    DropoutBase,
    in_backward,
    in_functorch_transform,
    run_composite,
    temporary_kernels,
    without_compiler,
    without_dispatch_modes,
)
from paritylab._measure.checksums import checksums, host_digest
from paritylab._recording.recorder.generators import state_of
from paritylab._state.names import is_a

_KINDS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_ATTENTION, _ATTENTION_RATE = "scaled_dot_product_attention", 4
_SCRIPTED, _SCRIPTED_BACKWARD = "native_dropout", "native_dropout_backward"
"""What TorchScript turns dropout into, once it has optimised a graph."""
_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
_RATES_WERE, _ZEROED = "_paritylab_rates", -0.0
"""A module's rate is replaced by -0.0, which acts as 0 but can be told from a 0 that the script sets later."""
_STRIDE = 0x9E3779B97F4A7C15
"""What a call adds to the seed field. It is large, so that the result is nobody's seed."""


@dataclasses.dataclass
class _Call:
    """One call of dropout. All but the rate is measured only in the first turn."""

    rate: float
    elements: int = 0
    square: Tensor | float = 0.0
    """The sum of the squares of its input."""
    has_gradient: bool = False
    gradient_squares: list[Tensor | float] = dataclasses.field(default_factory=lambda: [0.0, 0.0])
    """The same sum for the gradient of its input, and for that of its output. They show what uses each of the two."""


def _square(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values.float()).square()


def _gradient_sums(calls: list[_Call], unscale: float) -> list[float]:
    calls = [call for call in calls if call.has_gradient]
    squares = [float(sum(call.gradient_squares[end] for call in calls)) * unscale**2 for end in (0, 1)]
    return [sum(call.elements for call in calls), *squares]


def _plain(values: Tensor) -> Tensor | None:
    """Tensor parallelism hands on the result of a collective in a subclass, whose first use waits for it."""
    values = values.detach().clone() if is_a(values, "AsyncCollectiveTensor") else values.detach()
    return values if type(values) is Tensor and values.layout == torch.strided and not values.is_nested else None


def _zero_rates(module: nn.Module) -> list[float]:
    """For a module that drops inside a kernel, or drops whole branches. Returns the rates that the script last set."""
    names = ["dropout"] * isinstance(module, nn.RNNBase) + ["p"] * (type(module).__name__ == "StochasticDepth")
    own = vars(module)
    names = [name for name in (*names, "drop_prob", "attention_dropout") if isinstance(own.get(name), float)]
    for name in filter(own.get, names):
        own[_RATES_WERE], own[name] = own.get(_RATES_WERE, {}) | {name: own[name]}, _ZEROED
    return [
        rate for name, rate in own.get(_RATES_WERE, {}).items() if name in names and math.copysign(1, own[name]) < 0
    ]


def _registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A compiled model's calls are not seen, so rates are also zeroed as it is built."""
    if child is not None:
        _zero_rates(child)


class DropoutOff(contextlib.ExitStack):
    """Turns dropout off until it is closed. Tell it of every module's call, and `take` its notes after each turn."""

    def __init__(self) -> None:
        super().__init__()
        self.name_of: Callable[[nn.Module], str | None] = lambda module: None
        self.training = False
        """Whether the pass under way is one whose gradients count."""
        self.in_backward_call = False
        """Whether `backward()` is running. Gradients that `autograd.grad` computes need not be the loss's."""
        self._seeds: dict[int, int] = {}
        """For each value that the seed field was given, the script's own seed."""
        self._earlier: set[int] = set()
        """The masks of earlier turns."""
        self.traced: set[float] = set()
        """The rates that the compiler has met. A compiled graph does not come here again."""
        self._is_first_turn = True
        self._module: nn.Module | None = None
        """The one that was called last."""
        self._hooks: list[RemovableHandle] = []
        self._reset()
        library = self.enter_context(temporary_kernels("aten"))
        for name in (*_KINDS, *(f"{kind}_" for kind in _KINDS), _ATTENTION, _SCRIPTED, _SCRIPTED_BACKWARD):
            for device in _DEVICES:
                library.impl(name, without_compiler(functools.partial(self._kernel, name)), f"Autograd{device}")
        self.callback(register_module_module_registration_hook(_registered).remove)
        self.callback(setattr, torch, "initial_seed", initial_seed := torch.initial_seed)
        torch.initial_seed = functools.wraps(initial_seed)(lambda: self._seeds.get(seed := initial_seed(), seed))

    def _reset(self) -> None:
        self._rates: set[float] = set()
        self._drawn: set[tuple[int, str | None]] = set()
        """The masks of this turn's forward passes, each with the Dropout module that drew it, if any did."""
        self._masks: set[int] = set()
        self._calls = xxhash.xxh3_64()
        self._redrawn: str | None = None
        self._repeats_in_turn = False
        self._kinds: set[str] = set()
        self._draws: list[list[int]] = []
        self._count, self._unclaimed = 0, list[_Call]()
        """Dropouts so far, and those that no module has yet returned from."""
        self._open: dict[nn.Module, tuple[int, int]] = {}
        self._modules: dict[str, tuple[list[float], int]] = {}
        self._inputs: dict[str, list[_Call]] = {}
        self._measured: dict[int, _Call] = {}
        """By their masks. A reentrant checkpoint's calls get their gradients only when they are recomputed."""
        self._without_gradients: dict[nn.Module, set[bool]] = defaultdict(set)
        while self._hooks:
            self._hooks.pop().remove()

    def _kernel(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == _SCRIPTED_BACKWARD:
            return args[0].clone()
        position = _ATTENTION_RATE if name == _ATTENTION else 1
        if len(args) > position and 0 < args[position] <= 1 and (name == _ATTENTION or args[2] is not False):
            call = self._note("dropout" if name == _SCRIPTED else name.rstrip("_"), args[position], args[0])
            if name.rstrip("_") in _KINDS:
                return self._keep_all(args[0], name.endswith("_"), call)
            args = (*args[:position], 0.0, *args[position + 1 :])
        if name == _SCRIPTED:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        return run_composite(getattr(torch.ops.aten, name).default, *args, **kwargs)

    def _keep_all(self, values: Tensor, in_place: bool, call: _Call | None) -> Tensor:
        """At a rate of 0, torch returns the input itself, and an in-place operation on the result would change both."""
        output = values.mul_(1) if in_place else values.clone()
        if call and output.requires_grad:
            call.has_gradient = True
            for end, tensor in enumerate((values, output)):
                self._hooks.append(tensor.register_hook(functools.partial(self._note_gradient, call, end)))
        return output

    def _note_gradient(self, call: _Call, end: int, gradient: Tensor | None) -> None:
        if self.in_backward_call and gradient is not None:
            with without_dispatch_modes():
                if (plain := _plain(gradient)) is not None:
                    call.gradient_squares[end] += _square(plain)

    def _note(self, kind: str, rate: float, values: Tensor | None) -> _Call | None:
        """Returns the call, if its gradients are to be measured."""
        if torch.compiler.is_compiling() or in_functorch_transform():
            self.traced |= {round(rate, 6)} if self.training else set()
            return None
        call = _Call(round(rate, 6))
        if torch.is_grad_enabled():
            self._rates.add(call.rate)
        with without_dispatch_modes():  # selective checkpointing counts operators
            mask = self._note_mask()
            if in_backward():
                return self._measured.get(mask)
            if self.training:
                self._note_input(call, kind, None if values is None else _plain(values))
        self._count += 1
        self._unclaimed.append(call)
        if not call.elements:
            return None
        self._measured[mask] = call
        return call

    def _advance(self) -> int:
        """Returns a digest of the CPU generator's state before. Checkpointing restores that one on any device."""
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

    def _note_mask(self) -> int:
        name = self.name_of(self._module) if self._module is not None else None
        mask = self._advance(), name if isinstance(self._module, DropoutBase) else None
        if in_backward():
            if mask not in self._drawn and self._redrawn is None:
                self._redrawn = name or ""
            return mask[0]
        self._drawn.add(mask)
        if self.training:
            self._repeats_in_turn |= mask[0] in self._masks
            self._masks.add(mask[0])
        return mask[0]

    def _note_input(self, call: _Call, kind: str, values: Tensor | None) -> None:
        self._kinds.add(kind)
        self._calls.update(repr((kind, values is not None and (values.dtype, values.shape, values.stride()))).encode())
        if values is None or not self._is_first_turn:
            return
        if torch.distributed.is_initialized() and values.any():
            self._draws.append([host_digest(state_of(values.device)), *checksums([values])])
        if kind != _ATTENTION:  # what that drops is not seen
            call.elements, call.square = values.numel(), _square(values)

    def model_called(self, module: nn.Module, with_gradients: bool) -> None:
        self.training = with_gradients
        if not with_gradients:  # the hooks do not report such a call as a module's
            self.module_called(module)

    def module_called(self, module: nn.Module) -> None:
        self._module, self._open[module] = module, (self._count, len(self._unclaimed))
        for rate in _zero_rates(module) if module.training else ():
            self._note("dropout", rate, None)

    def module_returned(self, module: nn.Module) -> None:
        self._module = None if isinstance(module, DropoutBase) else module
        count, unclaimed = self._open.pop(module, (self._count, len(self._unclaimed)))
        own = self._unclaimed[unclaimed:]
        if self.training and not in_backward() and (name := self.name_of(module)):
            self._modules.setdefault(name, (sorted(call.rate for call in own), self._count - count))
            if own and self._is_first_turn and not isinstance(module, DropoutBase):
                self._inputs.setdefault(name, []).extend(own)
        if not (self.training or in_backward() or isinstance(module, DropoutBase)):
            self._without_gradients[module].add(self._count > count)
        if not isinstance(module, DropoutBase):  # eager attention calls a Dropout where a fused kernel has none
            del self._unclaimed[unclaimed:]

    def compiled_rates(self, modules: Iterable[nn.Module]) -> list[list[float]]:
        """Those that a compiled model surely asks for, and those that it may: its modules' calls are not seen."""
        zeroed = {round(rate, 6) for module in modules for rate in _zero_rates(module)}
        return [sorted(sure := self.traced | self._rates), sorted(sure | zeroed)]

    def drops_without_gradients(self) -> dict[str, list[bool]]:
        """For each module that ran without gradients, as a teacher does: whether it did so with dropout, or without."""
        calls = self._without_gradients.items()
        return {name: sorted(drops) for module, drops in calls if (name := self.name_of(module))}

    def take(self, is_taped: bool = True, unscale: float = 1.0) -> tuple[list[float], dict[str, Any] | None]:
        """The rates that would have applied, and what docs/formats.md describes as `masks`.

        `unscale` brings gradients to the units of the whole batch's loss.
        """
        notes = {
            "modules": self._modules,
            "kinds": sorted(self._kinds - {"dropout", _ATTENTION}),
            "calls": self._calls.intdigest(),
            "redrawn": self._redrawn,
            "repeated": not self._masks.isdisjoint(self._earlier),
            "repeated_in_turn": self._repeats_in_turn,
            "draws": self._draws,
            "inputs": {
                name: [sum(call.elements for call in calls), float(sum(call.square for call in calls))]
                for name, calls in self._inputs.items()
            },
            "gradients": {name: _gradient_sums(calls, unscale) for name, calls in self._inputs.items()},
        }
        rates, self._earlier, self._is_first_turn = sorted(self._rates), self._earlier | self._masks, not is_taped
        self._reset()
        return rates, notes if rates else None
