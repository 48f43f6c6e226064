"""Tracing a job's modules: one trace for each backward pass, with the forward passes before it."""

from typing import Any

from torch import nn

from paritylab._core import named_tensors
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._measure import Trace, Tracer
from paritylab._store import traces
from paritylab._store.tape_files import TapeFiles

_PASSES_PER_RANK = 10_000
"""Traces are numbered so that they sort by rank, and then by pass."""


class ModuleTraces(Action):
    def __init__(self, job: Observer, files: TapeFiles) -> None:
        self._job, self._files, self.tracer = job, files, Tracer({})
        self._names: dict[int, str] = {}
        self._passes: list[Trace] = []
        self._evaluating: set[str] = set()
        """The modules that this sub-step has called in eval mode."""
        self._activations = 0
        """The bytes of all modules' outputs in the first sub-step, from which `locate()` tells its need of memory."""
        self._in_pass = self._with_gradients = self.paused = False

    def name_of(self, module: nn.Module) -> str | None:
        return self._names.get(id(module))

    def state_found(self, optimizer: Any) -> None:
        if self._job.live:
            self.tracer.name_modules(self._job.reader.modules())
            self._names = {id(each): name for name, each in self.tracer.modules.items()} if self.tracer.usable else {}

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        self._with_gradients = with_gradients

    def module_called(self, module: nn.Module) -> None:
        if not module.training and self._with_gradients and (name := self.name_of(module)):
            self._evaluating.add(name)

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        substep, name = self._job.substep, self.name_of(module)
        if name is None or self.paused or not self._with_gradients or substep.updating or substep.stepped:
            return
        if not self._in_pass:
            self._in_pass = True
            self.tracer.forget_tensors()
            self._passes.append(Trace(rank_and_size()[0] * _PASSES_PER_RANK + len(self._passes)))
        if not self._files.substeps:
            self._activations += sum(
                each.numel() * each.itemsize for each in named_tensors(output).values() if not each.is_nested
            )
        self.tracer.returned(self._passes[-1], name, 1.0, module, arguments[0], arguments[1], output)

    def before_backward(self) -> None:
        self._with_gradients = self.tracer.in_backward = True

    def after_backward(self) -> None:
        self._in_pass = self.tracer.in_backward = False

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        fields = {"traces": traces.written(self._passes, unscale, self._files), "evaluating": sorted(self._evaluating)}
        self._passes, self._evaluating, self._in_pass = [], set(), False
        self.tracer.forget_tensors()
        return fields | ({"activations": self._activations} if opening else {})
