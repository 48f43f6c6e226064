"""For `write_reproducer()`: one module or the optimizer of a job, as source and data that stand alone."""

import copy
import inspect
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paritylab._codegen.layout import bracketed
from paritylab._codegen.namespace import Namespace
from paritylab._codegen.program import Program
from paritylab._core import map_tensors
from paritylab._core.torch_private import own_modules
from paritylab._core.trees import accessors
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.plan import Plan, Probe
from paritylab._instrument.tracing import job_passes
from paritylab._instrument.tracing.values import is_plain, unseen
from paritylab._state import Shards
from paritylab._state.optimizers import innermost
from paritylab._store.downloads import Later

_RESERVED = {"reference", "candidate", "run", "differs", "LIMIT", "parameter", "optimizer"}


class Exported(NamedTuple):
    names: Namespace
    lines: list[str]
    """The body of a function that builds it."""
    given: Any
    """A module's args and kwargs; or the optimizer's parameter and gradient."""
    gradients: dict[str, Tensor]
    """Those of a module's outputs, each under the Python that takes it from `output`."""
    autocast: tuple[str, torch.dtype] | None = None


def _without_hooks(module: nn.Module) -> nn.Module:
    """A shallow copy. paritylab's own hooks cannot be saved."""
    bare = object.__new__(type(module))
    vars(bare).update({name: OrderedDict() if name.endswith("_hooks") else own for name, own in vars(module).items()})
    children = {name: child and _without_hooks(child) for name, child in own_modules(module).items()}
    vars(bare).update({name: children for name, own in vars(module).items() if own is own_modules(module)})
    return bare


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Exporting(Action):
    """It comes after the tape's writer, so that a follower exports the leader's weights and gradients."""

    def __init__(self, job: Observer, plan: Plan, probe: Probe) -> None:
        self._job, self._plan, self._probe, self._calls = job, plan, probe, 0
        self._exported: Exported | None = None

    def _program(self) -> Program:
        return Program(_RESERVED, standalone=True, prefix="candidate_" if self._plan.is_candidate else "reference_")

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        job, name = self._job, self._probe.module
        if name is None or job.steps != self._plan.steps - 1 or not torch.is_grad_enabled() or job.depth["backward"]:
            return
        if job.reader.modules().get(name) is not module:
            return
        self._calls += 1
        if self._calls - 1 != self._probe.call:
            return
        outputs, gradients, program = accessors(output, "output"), dict[str, Tensor](), self._program()
        device = next((each.device.type for each in outputs.values()), "cpu")
        autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        with unseen():
            built = [f"return {program.stored(_without_hooks(module), 'module')}"]
            self._exported = Exported(program.finished(), built, map_tensors(_copied, arguments), gradients, autocast)
            for path, tensor in outputs.items():
                if tensor.requires_grad:
                    tensor.register_hook(lambda gradient, path=path: gradients.update({path: gradient.clone()}))

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        job, name = self._job, self._probe.key[1]
        if self._probe.module is not None or not final or job.steps != self._plan.steps or self._exported:
            return
        optimizer = innermost(job.substep.stepped[-1])
        own = next((slot.holder for slot in job.reader.slots() if slot.name == name), None)
        group = next((each for each in optimizer.param_groups if any(p is own for p in each["params"])), None)
        if group is None or not is_plain(own) or own.grad is None:
            return
        program, accepted = self._program(), inspect.signature(type(optimizer)).parameters
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        given = {key: value for key, value in settings.items() if key in accepted and value != accepted[key].default}
        rest = {
            key: value
            for key, value in settings.items()
            if key not in accepted and optimizer.defaults.get(key) != value
        }
        with unseen():
            kind = program.expression(type(optimizer), "optimizer_class")
            lines = [bracketed(f"optimizer = {kind}(", ["[parameter]", *program.arguments(given)])]
            lines += [f"optimizer.param_groups[0].update({program.expression(rest, 'settings')})"] * bool(rest)
            if state := optimizer.state.get(own):
                lines.append(f"optimizer.state[parameter] = {program.stored(copy.deepcopy(state), 'state')}")
            both = own.detach().clone(), own.grad.detach().clone()
        self._exported = Exported(program.finished(), [*lines, "return optimizer"], both, {})

    def substep_closed(self, substep: SubStep) -> None:
        if self._exported and self._job.steps == self._plan.steps:
            job_passes.save(Path(self._plan.folder), f"exported-{rank_and_size()[0]:05d}", self._exported)
