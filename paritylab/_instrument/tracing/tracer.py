"""Tracing a pass at the boundaries of its modules. With a guide, each module gets the guide's values as inputs."""

import contextlib
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core import map_tensors, named_tensors
from paritylab._core.torch_private import in_functorch_transform
from paritylab._instrument.tracing.distances import gap
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.operators import Operators, tensors_in
from paritylab._instrument.tracing.stack import origin
from paritylab._instrument.tracing.trace import LOSS_GATE, Call, Crossing, Gate, Operation, OperatorTrace, Role
from paritylab._instrument.tracing.values import Values, host_copy, is_plain, unseen
from paritylab._measure import ROOT, Trace


def bound(module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The named parameters of its forward that are settings or tensors. A tensor is given as its gate."""
    gates: dict[int, Gate] = {}
    for path, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, Tensor):
            gates.setdefault(id(value), Gate(call, True, str(path)))
    with contextlib.suppress(TypeError, ValueError):  # the call itself will say what is wrong
        given = inspect.signature(module.forward).bind(*args, **kwargs)
        given.apply_defaults()
        is_kept = lambda value: id(value) in gates or value is None or type(value) in (bool, int, float, str)
        return {name: gates.get(id(value), value) for name, value in given.arguments.items() if is_kept(value)}
    return {}


class _Boundary(torch.autograd.Function):
    """Keeps a module's share of a gradient apart from that of the tensor's other users."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, replacement: list[Tensor], passed: Callable[[Any], Any]) -> Tensor:
        context.set_materialize_grads(False)
        context.passed = passed
        return replacement.pop() if replacement else tensor.detach()  # unlike a view, it may be edited in place

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return context.passed(gradient), None, None


def _in_tuples(change: Callable[[str, Tensor], Tensor], value: Any, path: str) -> Any:
    """A list or dict that a module is given stays the object that it is, since the module may fill it."""
    if isinstance(value, Tensor):
        return change(path, value)
    if type(value) is tuple:
        return tuple(_in_tuples(change, item, f"{path}.{position}") for position, item in enumerate(value))
    return value


class OperatorTracer:
    """Has the interface of `Tracer`."""

    usable = True

    def __init__(
        self,
        modules: dict[str, nn.Module],
        *,
        parameters: frozenset[str] = frozenset(),
        operators: bool = True,
        guides: Mapping[int, Guide] | None = None,
        perturbation: float = 0.0,
    ) -> None:
        """`guides` are by microbatch. A `perturbation` moves whatever crosses a boundary by that share of itself."""
        self._modules, self._parameters, self._with_operators = modules, parameters, operators
        self._guides, self._perturbation = guides or {}, perturbation
        self._noise = torch.Generator().manual_seed(0)
        self.traces: list[OperatorTrace] = []

    @contextlib.contextmanager
    def tracing(self, module_trace: Trace, gradient_scale: float) -> Iterator[None]:
        classes = {name or ROOT: type(m).__name__.removeprefix("FSDP") for name, m in self._modules.items()}
        self._trace, self._guide = (
            OperatorTrace(module_trace.microbatch, classes=classes),
            self._guides.get(module_trace.microbatch),
        )
        self.traces.append(self._trace)
        self._calls: Counter[str] = Counter()
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as self._forward:
            self._values = Values(self._trace, gradient_scale, cleanup)
            self._operators = Operators(self._values, self._modules, self._parameters)
            for name, module in self._modules.items():
                entered, left = (functools.partial(hook, name or ROOT) for hook in (self._entered, self._left))
                cleanup.callback(module.register_forward_pre_hook(entered, with_kwargs=True).remove)
                cleanup.callback(module.register_forward_hook(left, always_call=True).remove)
            if self._with_operators:
                self._forward.enter_context(self._operators)
            yield
        del self._values, self._operators

    def at_loss(self, loss: Tensor, loss_scale: float = 1.0) -> Tensor:
        """`loss_scale` is a factor in the gradients that was not known when the pass began."""
        self._values.gradient_scale *= loss_scale
        self._forward.close()
        with unseen():
            loss = self._crossed(LOSS_GATE, loss, {})
        self._values.armed = True
        return loss

    def _call(self, name: str, given: Any) -> Call:
        """A recomputation counts as the call whose input it repeats."""
        if not self._values.armed:
            self._calls[name] += 1
            return name, self._calls[name] - 1
        first = next((tensor for tensor in tensors_in(given) if is_plain(tensor)), None)
        if self._calls[name] < 2 or first is None:
            return name, 0
        trace, own = self._trace, host_copy(first)
        earlier = {gate.call: trace.tensor_at(gate) for gate in reversed(trace.crossings) if gate.entering}
        inputs = {call: tensor for call, tensor in earlier.items() if call[0] == name and tensor is not None}
        gaps = {call: gap(own, tensor) for call, tensor in inputs.items() if tensor.shape == own.shape}
        return min(gaps, key=gaps.__getitem__, default=(name, 0))

    def _entered(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _is_transformed():
            return None
        with unseen():
            call, crossed = self._call(name, (args, kwargs)), dict[int, Tensor]()
            if not self._values.armed:
                self._trace.arguments[call] = bound(module, call, args, kwargs)
                self._trace.without_grad.update([call] * (not torch.is_grad_enabled()))

            def enter(path: str, tensor: Tensor) -> Tensor:
                return self._crossed(Gate(call, True, path), tensor, crossed)

            args = tuple(_in_tuples(enter, value, str(position)) for position, value in enumerate(args))
            kwargs = {key: _in_tuples(enter, value, key) for key, value in kwargs.items()}
        self._operators.scope += (call,)
        return args, kwargs

    def _left(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        scope = self._operators.scope
        if _is_transformed() or not scope or scope[-1][0] != name:
            return None
        crossed: dict[int, Tensor] = {}
        with unseen():
            for path, tensor in named_tensors(output, "").items():
                self._crossed(Gate(scope[-1], False, path[1:]), tensor, crossed)
            changed = any(id(tensor) != key for key, tensor in crossed.items())
            output = map_tensors(lambda tensor: crossed.get(id(tensor), tensor), output) if changed else output
        self._operators.scope = scope[:-1]
        return output

    def _crossed(self, gate: Gate, tensor: Tensor, crossed: dict[int, Tensor]) -> Tensor:
        """A tensor that is given twice stays one tensor."""
        if id(tensor) not in crossed:
            crossed[id(tensor)] = self._cross(gate, tensor) if is_plain(tensor) else tensor
        return crossed[id(tensor)]

    def _cross(self, gate: Gate, tensor: Tensor) -> Tensor:
        trace, values, scope = self._trace, self._values, self._operators.scope
        if values.armed and gate not in trace.crossings:
            return tensor
        stack = origin(sys._getframe()).stack
        before = self._operators.value_of(tensor, stack)
        own, learned = trace.values[before].tensor, trace.values[before].learned
        assert own is not None
        crossing = trace.crossings.setdefault(gate, Crossing(scope, before, stack))
        crossing.again = own if values.armed else None
        taken = self._guide.tensor_at(gate, own) if self._guide else None
        replacement = self._moved(taken, tensor, learned) if taken is not None else None
        if replacement is not None and not learned and torch.equal(replacement, tensor):
            replacement = None  # a buffer that the module writes to stays the buffer
        differentiable = tensor.requires_grad and torch.is_grad_enabled()
        if not differentiable and replacement is None:
            return tensor
        trace.operations.append(Operation("", Role.BOUNDARY, scope, stack, [before]))
        receive: list[Callable[[Any], None]] = []
        passed = functools.partial(self._passed, gate, crossing, len(trace.values), receive, taken is not None)
        after = _Boundary.apply(tensor, [] if replacement is None else [replacement], passed)
        index = values.add(after, len(trace.operations) - 1, learned, same_as=before if replacement is None else None)
        receive.append(values.receiver(index))
        if differentiable and crossing.receiver is None:
            crossing.receiver = index
        return after

    def _moved(self, values: Tensor, like: Tensor, perturbed: bool) -> Tensor:
        if perturbed and self._perturbation and values.is_floating_point():
            noise = torch.rand(values.shape, generator=self._noise, dtype=torch.float64, device="cpu")
            values = values * (1 + self._perturbation * (2 * noise - 1))
        return torch.empty_like(like, requires_grad=False).copy_(values)

    def _passed(
        self, gate: Gate, crossing: Crossing, index: int, receive: list[Any], taken: bool, gradient: Tensor | None
    ) -> Tensor | None:
        if not hasattr(self, "_values") or not self._values.armed:
            return gradient
        receive[0](gradient)
        crossing.receiver = index
        guide, own = self._guide, self._trace.values[index].tensor
        if not taken or guide is None or own is None or gradient is None or not guide.passes_gradient(gate):
            return gradient
        with unseen():
            given = guide.gradient_at(gate, own.shape)
            if given is None or not is_plain(gradient):
                return None if given is None else gradient
            scale = self._values.gradient_scale
            return self._moved(given if scale == 1 else given * scale, gradient, perturbed=True)


def _is_transformed() -> bool:
    return torch.compiler.is_compiling() or in_functorch_transform() or torch.is_inference_mode_enabled()
