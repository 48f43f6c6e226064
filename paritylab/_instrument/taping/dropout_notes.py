"""Noting enough of the dropout that was turned off that its faults still show. _store/README.md lists the notes."""

import dataclasses
import functools
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paritylab._core.digests import digest_of
from paritylab._core.torch_private import (
    DropoutBase,
    in_backward,
    in_functorch_transform,
    uncompiled,
    without_dispatch_modes,
)
from paritylab._instrument.action import Action
from paritylab._instrument.generators import state_of
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Patches
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.dropout import ATTENTION, DropoutOff, Watcher, zero_rates
from paritylab._instrument.taping.module_traces import ModuleTraces
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.checksums import checksums, host_digest
from paritylab._state import is_a


@dataclasses.dataclass
class _Call:
    """One call of dropout. All but the rate is measured only in the first sub-step."""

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


class DropoutNotes(Action):
    def __init__(self, job: Observer, plan: Plan, traces: ModuleTraces) -> None:
        self._job, self._plan, self._traces, self._name_of = job, plan, traces, traces.name_of
        self._training = False
        """Whether the forward pass under way has gradients enabled."""
        self._earlier: set[int] = set()
        """The masks of earlier sub-steps."""
        self._compiled: set[float] = set()
        """The rates that the compiler has met. A compiled graph does not call the kernels again."""
        self._module: nn.Module | None = None
        """The module that was called last."""
        self._modes: dict[str, bool] = {}
        """Each module's `training` flag in the first step, which shows even where a compiled model's calls do not."""
        self._modes_read: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._hooks: list[RemovableHandle] = []
        self._has_noted = False
        self._masks: set[int] = set()
        self._reset()

    def begin(self, patches: Patches) -> None:
        self._off = DropoutOff(patches, self._note)
        self._job.generators.without_marks = self._off.as_the_script_left_it

    @property
    def _measures(self) -> bool:
        """Sums and digests of tensors cost time, so they are taken only in the first sub-step on the tape."""
        return self._job.live and not self._has_noted

    def _reset(self) -> None:
        self._rates: set[float] = set()
        self._drawn: set[tuple[int, str | None]] = set()
        """The masks of this sub-step's forward passes, each with the Dropout module that drew it, if any did."""
        self._earlier, self._masks = self._earlier | self._masks, set()
        self._calls = bytearray()
        self._redrawn: str | None = None
        self._repeats_in_substep = False
        self._kinds: set[str] = set()
        self._draws: list[list[int]] = []
        self._count, self._unclaimed = 0, list[_Call]()
        """Dropouts so far, and those that no module has yet returned from."""
        self._open: dict[nn.Module, tuple[int, int]] = {}
        self._modules: dict[str, tuple[list[float], int]] = {}
        self._inputs: dict[str, list[_Call]] = {}
        self._measured: dict[int, _Call] = {}
        """Calls by their masks, since under a reentrant checkpoint only the recomputed call gets a gradient."""
        self._without_gradients: dict[nn.Module, set[bool]] = defaultdict(set)
        while self._hooks:
            self._hooks.pop().remove()

    def _watch_gradients(self, call: _Call, values: Tensor, output: Tensor) -> None:
        call.has_gradient = True
        for end, tensor in enumerate((values, output)):
            self._hooks.append(tensor.register_hook(uncompiled(functools.partial(self._note_gradient, call, end))))

    def _note_gradient(self, call: _Call, end: int, gradient: Tensor | None) -> None:
        # Gradients that `autograd.grad` computes outside `backward()` need not be the loss's.
        if self._traces.tracer.in_backward and gradient is not None:
            with without_dispatch_modes():
                if (plain := _plain(gradient)) is not None:
                    call.gradient_squares[end] += _square(plain)

    def _note(self, kind: str, rate: float, values: Tensor | None) -> Watcher | None:
        """For each dropout that was turned off. Returns a watcher if its gradients are to be measured."""
        if torch.compiler.is_compiling() or in_functorch_transform():
            self._compiled |= {round(rate, 6)} if self._training else set()
            return None
        call = _Call(round(rate, 6))
        if torch.is_grad_enabled():
            self._rates.add(call.rate)
        with without_dispatch_modes():  # selective checkpointing counts operators
            mask = self._note_mask()
            if in_backward():
                first = self._measured.get(mask)
                return functools.partial(self._watch_gradients, first) if first else None
            if self._training:
                self._note_input(call, kind, None if values is None else _plain(values))
        self._count += 1
        self._unclaimed.append(call)
        if not call.elements:
            return None
        self._measured[mask] = call
        return functools.partial(self._watch_gradients, call)

    def _note_mask(self) -> int:
        name = self._name_of(self._module) if self._module is not None else None
        mask = self._off.advance(), name if isinstance(self._module, DropoutBase) else None
        if in_backward():
            if mask not in self._drawn and self._redrawn is None:
                self._redrawn = name or ""
            return mask[0]
        self._drawn.add(mask)
        if self._training:
            self._repeats_in_substep |= mask[0] in self._masks
            self._masks.add(mask[0])
        return mask[0]

    def _note_input(self, call: _Call, kind: str, values: Tensor | None) -> None:
        self._kinds.add(kind)
        self._calls.extend(repr((kind, values is not None and (values.dtype, values.shape, values.stride()))).encode())
        if values is None or not self._measures:
            return
        if torch.distributed.is_initialized() and values.any():
            self._draws.append([host_digest(state_of(values.device)), *checksums([values])])
        if kind != ATTENTION:  # attention drops its weights, which are not seen here
            call.elements, call.square = values.numel(), _square(values)

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        self._training, job = with_gradients, self._job
        if not with_gradients:  # the observer then leaves out `module_called` for the model itself
            self.module_called(module)
        elif job.steps == self._plan.skip and job.networks and module not in self._modes_read:
            self._modes_read.add(module)
            inside = set(module.modules())
            self._modes |= {name: each.training for name, each in job.reader.modules().items() if each in inside}

    def module_called(self, module: nn.Module) -> None:
        self._module, self._open[module] = module, (self._count, len(self._unclaimed))
        for rate in zero_rates(module) if module.training else ():
            self._note("dropout", rate, None)

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self._module = None if isinstance(module, DropoutBase) else module
        count, unclaimed = self._open.pop(module, (self._count, len(self._unclaimed)))
        own = self._unclaimed[unclaimed:]
        if self._training and not in_backward() and (name := self._name_of(module)):
            self._modules.setdefault(name, (sorted(call.rate for call in own), self._count - count))
            if own and self._measures and not isinstance(module, DropoutBase):
                self._inputs.setdefault(name, []).extend(own)
        if not (self._training or in_backward() or isinstance(module, DropoutBase)):
            self._without_gradients[module].add(self._count > count)
        if not isinstance(module, DropoutBase):  # eager attention calls a Dropout where a fused kernel has none
            del self._unclaimed[unclaimed:]

    def substep_closed(self, substep: SubStep) -> None:
        if not self._job.live:
            self._reset()

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        is_compiled = self._job.first.compiled or self._compiled or not self._traces.tracer.usable
        notes = self._notes_of_compiled() if is_compiled else self._notes_of_eager(unscale)
        self._has_noted = True
        self._reset()
        return notes | {"training": self._modes} if opening else notes

    def _notes_of_compiled(self) -> dict[str, Any]:
        """A compiled model's calls are not seen. It has two lists of rates: those it surely uses, and those it may."""
        zeroed = {round(rate, 6) for module in self._job.reader.modules().values() for rate in zero_rates(module)}
        bounds = [sorted(sure := self._compiled | self._rates), sorted(sure | zeroed)]
        return {"dropped": bool(bounds[1]), "compiled_rates": None if self._has_noted else bounds}

    def _notes_of_eager(self, unscale: float) -> dict[str, Any]:
        masks = {
            "modules": self._modules,
            "kinds": sorted(self._kinds - {"dropout", ATTENTION}),
            "calls": digest_of(self._calls),
            "redrawn": self._redrawn,
            "repeated": not self._masks.isdisjoint(self._earlier),
            "repeated_in_turn": self._repeats_in_substep,
            "draws": self._draws,
            "inputs": {
                name: [sum(call.elements for call in calls), float(sum(call.square for call in calls))]
                for name, calls in self._inputs.items()
            },
            "gradients": {name: _gradient_sums(calls, unscale) for name, calls in self._inputs.items()},
        }
        drops = {name: sorted(own) for each, own in self._without_gradients.items() if (name := self._name_of(each))}
        notes = {"dropped": bool(self._rates) or any(map(any, drops.values())), "rates": sorted(self._rates)}
        return notes | {"masks": masks if self._rates else None, "drops_without_gradients": drops}
