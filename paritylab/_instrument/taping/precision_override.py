"""Changing how a follower rounds: into the leader's half format, or as a twin. The script sees nothing of it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core import DTYPES, map_tensors
from paritylab._core.perturbation import WithoutHalfCasts, jitter_factor, perturb
from paritylab._core.precision import autocast
from paritylab._core.torch_private import NormBase, own_parameters, uncompiled
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.follower import Follower
from paritylab._instrument.taping.plan import Plan, Rounding
from paritylab._measure.sketch import as_real
from paritylab._state import Shards, shard_of
from paritylab._state.masters import attached
from paritylab._state.shards import is_packed
from paritylab._store.downloads import Later
from paritylab._store.tape_files import TapeFiles


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor


@contextlib.contextmanager
def _weights_as(dtype: torch.dtype, roots: Iterable[nn.Module]) -> Iterator[None]:
    """Modules compute with cast copies of their weights. BatchNorm is left alone, since its statistics are fp32."""
    modules = {module for root in roots for module in root.modules() if not isinstance(module, NormBase)}
    tables = [(table, dict(table)) for table in map(own_parameters, modules)]
    copy_of = functools.cache(functools.partial(_as, dtype))  # one for each tied weight
    try:
        for table, kept in tables:
            table.update({name: copy_of(weight) for name, weight in kept.items() if weight is not None})
        yield
    finally:
        for table, kept in tables:
            table.update(kept)


class PrecisionOverride(Action):
    def __init__(self, job: Observer, plan: Plan, follower: Follower) -> None:
        self._job, self._plan, self._follower = job, plan, follower
        self._jitter = jitter_factor(plan.twin.seed) if plan.twin and plan.twin.jitter else 1.0
        self._factor = 1.0
        """What the gradients stand multiplied by at this moment."""
        self._half = plan.half_weights or plan.autocast
        self._cast: set[nn.Module] = set()

    def run_model(self, forward: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._half and self._job.live) or (first := next(module.parameters(), None)) is None:
            return forward(module, *args, **kwargs)
        dtype = DTYPES[self._half]
        if casts := bool(self._plan.half_weights) and any(weight.requires_grad for weight in module.parameters()):
            args, kwargs = map_tensors(functools.partial(_as, dtype), (args, kwargs))
            self._cast.add(module)
        with autocast(self._plan.autocast, first.device), _weights_as(dtype, [module] * casts):
            output = forward(module, *args, **kwargs)
        if torch.is_autocast_enabled(first.device.type):  # under its own autocast, the script expects either format
            return output
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)

    def _borrowed_scale(self) -> float:
        """fp16 gradients would underflow in a script that has no scaler, so it uses the leader's loss scale."""
        borrows = self._job.live and self._half == "fp16" and self._job.substep.scaler is None
        return taped.headers[0]["loss_scale"] if borrows and (taped := self._follower.taped) else 1.0

    def _scale_gradients(self, scaled: bool) -> None:
        factor = self._borrowed_scale() * self._jitter if scaled and self._job.live else 1.0
        if factor != self._factor and not self._moves_gradients:
            for holder in {id(slot.holder): slot.holder for slot in self._job.reader.slots()}.values():
                if holder.grad is not None:
                    shard_of(holder.grad).values.mul_(factor / self._factor)
        self._factor = factor

    @property
    def _moves_gradients(self) -> bool:
        """Whether the job moves gradients out of `.grad` during the backward pass, as DeepSpeed and Megatron do."""
        return any(slot.parameter is not None or attached(slot.holder) for slot in self._job.reader.slots())

    @contextlib.contextmanager
    def _unscaling_on_arrival(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for slot in self._job.reader.slots() if self._factor != 1 and self._moves_gradients else ():
                if (parameter := slot.holder if slot.parameter is None else slot.parameter).requires_grad:
                    hooks.callback(parameter.register_hook(uncompiled(lambda gradient: gradient / self._factor)).remove)
            yield

    def run_backward(self, backward: Handler, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._job.guarded(self._scale_gradients, True)
        with torch.enable_grad():
            roots = map_tensors(lambda root: root * self._factor, tensors) if self._factor != 1 else tensors
        # Checkpointing recomputes forward passes in here, and they need the cast weights too.
        with torch.enable_grad(), _weights_as(DTYPES[self._half or "fp32"], self._cast), self._unscaling_on_arrival():
            backward(roots, *args, **kwargs)
        self._job.guarded(self._scale_gradients, False)

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        # FSDP moves the accumulated gradients out of reach as a pass begins, so they are scaled before that.
        if with_gradients and self._job.substep.backward_passes:
            self._scale_gradients(True)

    def before_reading(self) -> None:
        self._scale_gradients(False)

    def substep_closed(self, substep: SubStep) -> None:
        substep.borrowed_scale, substep.jitter = self._borrowed_scale(), self._jitter


class Perturbation(Action):
    def __init__(self, job: Observer, rounding: Rounding, files: TapeFiles, follower: Follower) -> None:
        self._job, self._rounding, self._files, self._follower = job, rounding, files, follower
        self._unperturbed: list[tuple[Tensor, Tensor]] = []
        """Weights that the tape cannot give back, each with a copy of it on the host."""
        self._perturbed: set[str] = set()
        self._in_update = contextlib.ExitStack()

    def _seed(self) -> int:
        """Each sub-step gets new directions. Only even numbers are added, so that paired twins stay opposite."""
        return self._rounding.seed + 2_000 * self._files.substeps + 2 * len(self._perturbed)

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        if with_gradients and self._job.live:
            slots = [slot for slot in self._job.reader.slots() if slot.name not in self._perturbed]
            # A frozen subclass may hold packed codes that only look like numbers, as bitsandbytes' Params4bit can.
            numbers = (slot for slot in slots if slot.is_trained or not is_packed(slot.holder))
            weights = [(s.name, shard.values.data) for s in numbers for shard in s.working_copies() or [s.value]]
            if amount := self._rounding.perturbation:
                left_out = (values for name, values in weights if self._follower.has_left_out(name))
                self._unperturbed += [(values, values.to("cpu", copy=True)) for values in left_out]
                perturb([values for _, values in weights], amount, self._seed())
            self._perturbed |= {slot.name for slot in slots}

    def run_model(self, forward: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_asked = self._rounding.other_numbers and self._job.live
        with self._job.generators.other_numbers(self._seed()) if is_asked else contextlib.nullcontext():
            return forward(module, *args, **kwargs)

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        while final and self._unperturbed:
            weight, before = self._unperturbed.pop()
            if weight.untyped_storage().size():  # a sharding wrapper frees what it has gathered
                weight.copy_(before)
        if final and self._rounding.of_updates and self._job.live:
            values = [as_real(shard).values for shard in shards.values()]
            perturb(values, self._rounding.perturbation, self._seed())
            if all(each.itemsize > 2 for each in values):
                self._in_update.enter_context(WithoutHalfCasts())

    def after_update(self) -> None:
        self._in_update.close()

    def substep_closed(self, substep: SubStep) -> None:
        self._perturbed = set()
