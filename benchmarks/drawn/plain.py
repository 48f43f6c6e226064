"""A setup's training loop in plain PyTorch and fp64. Ranks are imitated by accumulating over their parts."""

import contextlib
import copy
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from drawn.architectures import loss
from drawn.faults import begun

_NARROW = (torch.float32, torch.bfloat16)


def _grouped_product(rows, matrices, *, offs, bias=None, out_dtype=None):
    """torch's grouped_mm has no fp64 kernel."""
    return torch.cat([group @ matrix for group, matrix in zip(rows.tensor_split(offs[:-1].tolist()), matrices)])


def _widen(value):
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class _StayInFp64(TorchFunctionMode):
    """Norms, softmaxes, losses and Muon cast to a format of their own, which would put its noise into the truth."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (Tensor.float, Tensor.bfloat16):
            function = Tensor.double
        elif function is torch._grouped_mm:
            function = _grouped_product
        elif function is not Tensor.type:  # left to the mutation that rounds
            args, kwargs = map(_widen, args), {name: _widen(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


@contextlib.contextmanager
def _fp64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _StayInFp64():
            yield
    finally:
        torch.set_default_dtype(before)


def _checkpointed(forward, reentrant, /, *args, **kwargs):
    def run(*args):
        with _fp64():  # the backward pass recomputes outside the loop's own context
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=reentrant)


def attributes(model):
    """The public numbers, switches and tensors that modules hold outside their parameters and buffers."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, float | bool | Tensor) and not name.startswith("_")
    }


def _array(tensor):
    return tensor.detach().numpy().astype(np.float64)


@dataclass
class Step:
    """What one step made, by (phase, name) as in paritylab's findings."""

    tensors: dict
    before: dict
    """The same, as the step before left it."""
    all_parts_reach_all_parameters: bool


class PlainRun:
    """Also the `run` that a fault's hooks get."""

    def __init__(self, setup):
        self.setup, self.step, self.fault = setup, 0, None
        self._build()
        self._last = self._state()
        self._streams = {0: torch.get_rng_state()}
        """The generator's state for each part of the batch, as a recipe keeps them, so that the masks are the same."""

    @property
    def rank(self):
        """The run stands for the rank on which a fault strikes."""
        return getattr(self.fault, "rank", None) or 0

    def _build(self):
        torch.manual_seed(self.setup.seed)
        self.model = self.setup.build_model().double()
        for module in self.model.modules():
            tables = {k: v for k, v in vars(module).items() if isinstance(v, Tensor) and v.is_floating_point()}
            vars(module).update({name: table.double() for name, table in tables.items()})
        self._plant()
        with _fp64():
            self.optimizer = self.setup.build_optimizer(self.model)
        self.scheduler = self.setup.build_scheduler and self.setup.build_scheduler(self.optimizer)

    def _plant(self):
        if self.fault:
            self.fault.install(self.model)
        for module in map(self.model.get_submodule, self.setup.checkpoint):
            module.forward = functools.partial(_checkpointed, module.forward, self.setup.checkpoint_kind == "reentrant")

    def copy(self, fault=None):
        """A run that goes on from this one's state, with `fault` in it."""
        other = copy.deepcopy(self, {id(self._last): self._last})
        other.fault = fault
        for module in map(other.model.get_submodule, self.setup.checkpoint):
            module.forward = module.forward.args[0]  # a fault belongs inside the checkpoint
        other._plant()
        return other

    def _resume(self):
        saved = [part.state_dict() for part in (self.model, self.optimizer, self.scheduler) if part]
        self._build()
        for part, state in zip((self.model, self.optimizer, self.scheduler), saved):
            part.load_state_dict(state)

    def parameter(self, name):
        return self.model.get_parameter(name)

    def gradient(self, name):
        return self.parameter(name).grad

    def state(self, name, key):
        return self.optimizer.state[self.parameter(name)][key]

    def _hook(self, name):
        hook = self.fault and self.fault.hooks.get(name)
        if hook:
            hook(self)
        return bool(hook)

    def _gradients(self, suffix=""):
        named = self.model.named_parameters()
        return {("gradient", name + suffix): _array(p.grad) for name, p in named if p.grad is not None}

    def _state(self):
        tensors = {}
        for name, parameter in self.model.named_parameters():
            tensors["parameter", name] = _array(parameter)
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors["optimizer", f"{name}.{key}"] = _array(value)
        held = dict(self.model.named_buffers()) | attributes(self.model)
        return tensors | {("buffer", name): _array(value) for name, value in held.items() if isinstance(value, Tensor)}

    @contextlib.contextmanager
    def _watching(self, outputs):
        def note(name, module, args, output):
            first = output if isinstance(output, Tensor) or not output else output[0]
            if isinstance(first, Tensor) and first.is_floating_point():
                outputs.setdefault(("forward", name), []).append(_array(first).ravel())

        with contextlib.ExitStack() as stack:
            for name, module in self.model.named_modules():
                stack.enter_context(module.register_forward_hook(functools.partial(note, name)))
            yield

    def _backward(self, batch):
        total, outputs, reached = 0.0, {}, True
        trained = [p for p in self.model.parameters() if p.requires_grad]
        for index in range(parts := self.setup.parts):
            part = {name: value.chunk(parts)[index] for name, value in batch.items()}
            begun["rank"] = index // self.setup.microbatches
            torch.set_rng_state(self._streams.get(index, torch.manual_seed(self.setup.seed + index).get_state()))
            with _fp64(), self._watching(outputs):
                share = loss(self.model, {k: v.double() if v.is_floating_point() else v for k, v in part.items()})
            (share / parts).backward()
            self._streams[index] = torch.get_rng_state()
            total += share.item() / parts
            reached &= all(p.grad is not None for p in trained)
        return {("loss", "loss"): np.array(total)} | {k: np.concatenate(v) for k, v in outputs.items()}, reached

    def advance(self):
        if self.step == self.setup.resume_at and not self.fault:
            self._resume()
        if not self._hook("zero_grad"):
            self.optimizer.zero_grad()
        tensors, reached = self._backward(self.setup.batch(self.step))
        self._hook("after_backward")
        tensors |= self._gradients()
        if self.setup.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.clip_norm)
            tensors |= self._gradients(".clipped")
        with _fp64():
            self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        self._hook("after_step")
        before, self._last = self._last, tensors | self._state()
        self.step += 1
        return Step(self._last, before, reached)
