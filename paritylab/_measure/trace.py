"""Small summaries of every module's inputs, output and incoming gradient, taken without changing any."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paritylab._core import format_of, named_tensors
from paritylab._core.torch_private import (
    in_functorch_transform,
    is_compiled_in_place,
    uncompiled,
    version_of,
    without_autocast,
    without_dispatch_modes,
)
from paritylab._measure.batching import Pending
from paritylab._state import is_a, shard_of

ROOT = "(model)"
_PROJECTIONS = 2
_KEPT_WHOLE = 8
_MOST_INPUTS = 8


@dataclass
class Trace:
    """One forward and backward pass over one microbatch. Each list has an entry for each call."""

    microbatch: int
    outputs: dict[str, list[Any]] = field(default_factory=dict)
    recomputed: dict[str, list[Any]] = field(default_factory=dict)
    gradients: dict[str, list[Any]] = field(default_factory=dict)
    """The outputs' gradients, in order of arrival, and in units of the whole batch's unscaled loss."""
    inputs: dict[tuple[str, str], list[Any]] = field(default_factory=dict)
    """By module and argument. They tell a module that is at fault from one that was handed a wrong value."""
    calls: list[tuple[str, int]] = field(default_factory=list)
    """Modules in the order in which they returned, so children come before their parents."""
    arrivals: list[tuple[str, int]] = field(default_factory=list)
    """Modules in the order in which their outputs got their gradients."""
    formats: dict[str, str | None] = field(default_factory=dict)
    drew_random: set[str] = field(default_factory=set)
    """Modules that returned just after the generator had moved. Filled in only when asked for."""
    widths: dict[str, int] = field(default_factory=dict)
    """The number of features that each module's summary projects away."""

    def _mapped(self, change: Callable[[Any], Any]) -> list[dict[Any, list[Any]]]:
        series: list[dict[Any, list[Any]]] = [self.outputs, self.recomputed, self.gradients, self.inputs]
        return [{name: list(map(change, calls)) for name, calls in each.items()} for each in series]

    def send_home(self) -> None:
        sending: dict[int, Any] = {}  # one module's output is the next one's input

        def once(summary: Tensor) -> Any:
            if id(summary) not in sending:
                sending[id(summary)] = summary.numpy() if summary.is_cpu else Pending(summary)
            return sending[id(summary)]

        sent = self._mapped(lambda summary: once(summary) if isinstance(summary, Tensor) else summary)
        self.outputs, self.recomputed, self.gradients, self.inputs = sent

    def on_host(self) -> "Trace":
        self.send_home()
        outputs, recomputed, gradients, inputs = self._mapped(
            lambda sent: sent.get() if type(sent) is Pending else sent
        )
        return dataclasses.replace(self, outputs=outputs, recomputed=recomputed, gradients=gradients, inputs=inputs)


@functools.lru_cache(maxsize=256)
def _directions(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = np.random.default_rng(width).standard_normal((_PROJECTIONS, width)) / np.sqrt(_PROJECTIONS)
    return torch.from_numpy(values).to(dtype).to(device, non_blocking=True)


def _summary(tensor: Tensor) -> Tensor:
    """Random projections of the feature dimensions. The leading ones survive, so microbatches can be joined."""
    # Selective checkpointing and TF32 emulation are dispatch modes, and must not see these operations.
    with without_dispatch_modes(), without_autocast():
        values = tensor.detach()
        values = values if values.dtype == torch.float64 else values.float()
        if values.dim() < 2 or values.shape[2 if values.dim() > 2 else 1 :].numel() <= _KEPT_WHOLE:
            return values.clone()
        values = values.flatten(2) if values.dim() > 3 else values
        directions = _directions(values.shape[-1], values.device, values.dtype)
        if values.is_cpu:
            return nn.functional.linear(values, directions)
        # A matrix product would run in TF32 whenever the model does.
        return torch.stack([(values * direction).sum(-1) for direction in directions], dim=-1)


def _is_traceable(tensor: Tensor) -> bool:
    return bool(tensor.dim()) and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex())


def _main_tensor(output: Any) -> Tensor | None:
    for tensor in [output] if isinstance(output, Tensor) else named_tensors(output).values():
        if tensor.is_floating_point() and _is_traceable(tensor):
            return tensor
    return None


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    summary: Tensor
    names: list[str]
    """The modules that have returned it."""


class Tracer:
    def __init__(self, modules: dict[str, nn.Module], generator_state: Callable[[], Any] | None = None) -> None:
        self._generator_state = generator_state
        self._last_state: Any = None
        self._seen: dict[int, _Seen] = {}
        self.name_modules(modules)
        self.in_backward = False

    def name_modules(self, modules: dict[str, nn.Module]) -> None:
        self.modules = {name or ROOT: module for name, module in modules.items()}

    def forget_tensors(self) -> None:
        self._seen = {}

    @property
    def usable(self) -> bool:
        """Hooks would change what torch.compile fuses, and with that the run."""
        return not any(
            is_a(module, "OptimizedModule", "ScriptModule") or is_compiled_in_place(module)
            for module in self.modules.values()
        )

    @contextlib.contextmanager
    def tracing(self, trace: Trace, gradient_scale: float) -> Iterator[None]:
        self.in_backward, self._seen = False, {}
        self._last_state = self._generator_state and self._generator_state()
        hook = lambda name: functools.partial(self.returned, trace, name, 1 / gradient_scale)
        handles = [module.register_forward_hook(hook(name), with_kwargs=True) for name, module in self.modules.items()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def at_loss(self, loss: Tensor) -> Tensor:
        self.in_backward = True
        return loss

    def returned(
        self, trace: Trace, name: str, unscale: float, module: Any, args: Any, kwargs: Any, output: Any
    ) -> None:
        if torch.compiler.is_compiling() or in_functorch_transform() or torch.is_inference_mode_enabled():
            return
        tensor = _main_tensor(output)
        if tensor is None or is_a(tensor, "DTensor"):
            return
        calls = (trace.recomputed if self.in_backward else trace.outputs).setdefault(name, [])
        if not self.in_backward:
            trace.calls.append((name, len(calls)))
            trace.formats[name] = format_of(tensor.dtype)
            trace.widths[name] = tensor.shape[2 if tensor.dim() > 2 else 1 :].numel()
            if self._generator_state and (state := self._generator_state()) != self._last_state:
                self._last_state = state
                trace.drew_random.add(name)
            self._note_inputs(trace, name, args, kwargs)
        # A container returns its last child's tensor, which needs no second hook.
        seen = self._summarised(tensor)
        if not seen.names and tensor.grad_fn is not None:
            tensor.register_hook(uncompiled(functools.partial(self._received, trace, seen.names, unscale)))
        calls.append(seen.summary)
        seen.names.append(name)

    def _note_inputs(self, trace: Trace, name: str, args: Any, kwargs: Any) -> None:
        alone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        given = {".0": args[0]} if alone else named_tensors(dict(enumerate(args)) | kwargs, "")
        for argument, tensor in list(given.items())[:_MOST_INPUTS]:
            if _is_traceable(tensor) and type(tensor) is Tensor and not tensor.is_inference():
                trace.inputs.setdefault((name, argument), []).append(self._summarised(tensor).summary)

    def _summarised(self, tensor: Tensor) -> _Seen:
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor or seen.version != version_of(tensor):
            self._seen[id(tensor)] = seen = _Seen(weakref.ref(tensor), version_of(tensor), _summary(tensor), [])
        return seen

    def _received(self, trace: Trace, names: list[str], unscale: float, gradient: Tensor | None) -> None:
        if gradient is not None and self.in_backward and gradient.layout == torch.strided:
            summary = _summary(shard_of(gradient).values)
            for name in names:
                calls = trace.gradients.setdefault(name, [])
                trace.arrivals.append((name, len(calls)))
                calls.append(summary if unscale == 1 else summary * unscale)
