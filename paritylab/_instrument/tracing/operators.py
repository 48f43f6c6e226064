"""Writing down each operator, autograd.Function and gradient hook of a pass, with the line that it came from."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from paritylab._core import EPSILON, Line, format_of
from paritylab._core.torch_private import (
    backward_hooks,
    function_of,
    in_functorch_transform,
    own_parameters,
    version_of,
)
from paritylab._instrument.tracing.distances import gap
from paritylab._instrument.tracing.stack import Origin, definition, handled_call, origin, returns
from paritylab._instrument.tracing.trace import Operation, Role, Scope, Slot
from paritylab._instrument.tracing.values import Values, host_copy, is_plain, unseen

NAMESPACES: dict[str, Any] = {"Tensor": Tensor, "functional": nn.functional, "torch": torch}
NAMESPACES |= {"linalg": torch.linalg, "special": torch.special, "fft": torch.fft}
_TENSOR_PROPERTIES = ("data", "T", "mT", "H", "mH", "real", "imag")
_QUESTIONS = frozenset(
    {"size", "dim", "numel", "stride", "len", "set", "hash", "is_floating_point", "is_contiguous", "untyped_storage"}
)
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(item)


def name_of(operator: Any) -> str:
    name = getattr(operator, "__name__", "")
    return (operator.__self__.__name__ if name == "__get__" else name).removeprefix("__").removesuffix("__")


@functools.lru_cache(maxsize=2048)
def _address(operator: Any) -> str | None:
    name = getattr(operator, "__name__", "")
    places = ((space, spelling) for space in NAMESPACES for spelling in (name, f"__{name}__"))
    return next((f"{space}.{key}" for space, key in places if getattr(NAMESPACES[space], key, None) is operator), None)


class _NotLiteralError(Exception):
    pass


class Operators(TorchFunctionMode):
    def __init__(self, values: Values, modules: dict[str, nn.Module], parameters: frozenset[str]) -> None:
        """Gradients are kept for the `parameters` that are named."""
        super().__init__()
        self.values, self._modules, self._parameters = values, modules, parameters
        self.operations = values.trace.operations
        self.scope: Scope = ()
        self._group: tuple[Any, int] | None = None
        self._functions: dict[Any, int] = {}
        self._applied: dict[type, tuple[Line, ...]] = {}
        self._in_backward_of: list[Operation] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        is_property = getattr(func, "__name__", "") == "__get__"
        if name in _QUESTIONS or (is_property and name not in _TENSOR_PROPERTIES) or in_functorch_transform():
            return func(*args, **kwargs)
        if name in ("backward", "grad"):
            for function in self._in_backward_of[-1:]:
                function.recomputes = True
            return func(*args, **kwargs)
        if (source := origin(sys._getframe(1))).by_wrapper:
            return func(*args, **kwargs)
        with unseen():
            given = [tensor for tensor in tensors_in((args, kwargs)) if is_plain(tensor)]
            operation = self._operation(func, args, kwargs, given, source)
            versions = list(map(version_of, given))
            if name == "register_hook" and len(args) == 2:
                operation.name = operation.name if source.handler else "register_hook"
                args = args[0], self.watched_hook(args[1], operation)
        output = func(*args, **kwargs)
        with unseen():
            # Collectives write without counting it.
            sends = getattr(func, "__module__", None) == torch.distributed.all_reduce.__module__
            written = [tensor for tensor, before in zip(given, versions) if sends or version_of(tensor) != before]
            new = [t for t in tensors_in(output) if is_plain(t) and not any(t is other for other in given)]
            if written or new:
                self._enter(operation, given, written, new, source)
        return output

    def _operation(self, func: Any, args: Any, kwargs: Any, given: list[Tensor], source: Origin) -> Operation:
        inputs = [self.value_of(tensor, source.stack) for tensor in given]
        if source.handler and not (self._group and self._group[0] is source.handler):
            func, args, kwargs = handled_call(source.handler)
        elif source.handler and self._group:
            return Operation(self.operations[self._group[1]].name, Role.OPERATOR, self.scope, source.stack, inputs)
        operation = Operation(name_of(func), Role.OPERATOR, self.scope, source.stack, inputs)
        if source.function:
            operation.function, self._applied[source.function] = source.function.__name__, source.applied_from
        trained = any(tensor.requires_grad for tensor in given)
        detaches = operation.name in ("detach", "data") and source.direct
        if trained and not source.function and not self._in_backward_of and (detaches or not torch.is_grad_enabled()):
            operation.role = Role.CUT
        if given and torch.is_autocast_enabled(device := given[0].device.type):
            operation.unit = EPSILON[format_of(torch.get_autocast_dtype(device)) or "fp32"]
        try:
            if address := _address(func):
                operation.invocation = address, self._literal(args), self._literal(kwargs)
        except (_NotLiteralError, TypeError):
            pass  # it cannot be run again
        return operation

    def _literal(self, argument: Any) -> Any:
        if isinstance(argument, _LITERALS) or (isinstance(argument, slice) and not any(tensors_in([argument.stop]))):
            return argument
        if isinstance(argument, tuple | list):
            return (list if isinstance(argument, list) else tuple)(map(self._literal, argument))
        if isinstance(argument, dict):
            return {key: self._literal(item) for key, item in argument.items()}
        if not is_plain(argument):
            raise _NotLiteralError
        return Slot(self.value_of(argument, ()))

    def _enter(
        self, operation: Operation, given: list[Tensor], written: list[Tensor], new: list[Tensor], source: Origin
    ) -> None:
        values, inputs = self.values, operation.inputs
        if source.handler and self._group and self._group[0] is source.handler:
            operation = self.operations[index := self._group[1]]
            operation.inputs += [value for value in inputs if value not in operation.outputs]
        else:
            self.operations.append(operation)
            index = len(self.operations) - 1
            self._group = source.handler and (source.handler, index)
        learned = any(values.trace.values[value].learned for value in inputs)
        memory = {tensor.untyped_storage().data_ptr() for tensor in given}
        for position, tensor in enumerate([*new, *written]):
            if position >= len(new) or tensor.untyped_storage().data_ptr() not in memory:
                if position >= len(new) and (earlier := values.last_writer(tensor)) not in (None, index):
                    operation.inputs += self.operations[earlier].outputs[-1:]  # what a view leaves as it was
                values.wrote(tensor, index)
            values.watch(tensor, value := values.add(tensor, index, learned))
            operation.result = value if position == 0 else operation.result

    def value_of(self, tensor: Tensor, stack: tuple[Line, ...]) -> int:
        values = self.values
        node = tensor.grad_fn
        fresh = isinstance(node, BackwardCFunction) and (node, tensor.output_nr) not in values.edges
        if (index := values.find(tensor)) is None:
            writer = values.last_writer(tensor)
            earlier = self.operations[writer].outputs if writer is not None else []
            learned = any(values.trace.values[value].learned for value in earlier)
            index = values.add(tensor, writer, learned or tensor.requires_grad or isinstance(tensor, nn.Parameter))
            self._note_parameter(tensor, index)
        if fresh:
            index = self._function_output(tensor, node, index, stack)
        if not isinstance(tensor, nn.Parameter):
            values.watch(tensor, index)
        return index

    def _note_parameter(self, tensor: Tensor, index: int) -> None:
        for name in self._parameters if tensor.requires_grad else ():
            owner, _, attribute = name.rpartition(".")
            module = self._modules.get(owner)
            # A flattening wrapper puts a view in the parameter's place.
            if module is not None and own_parameters(module).get(attribute, vars(module).get(attribute)) is tensor:
                self.values.trace.parameters.setdefault(name, []).append(index)
                hooks = backward_hooks(tensor)
                for key, hook in list(hooks.items()):
                    operation = Operation("register_hook", Role.HOOK, self.scope, definition(hook), [index])
                    hooks[key] = self.watched_hook(hook, operation)
                    self.values.cleanup.callback(hooks.__setitem__, key, hook)
                self.values.watch(tensor, index)

    def watched_hook(self, hook: Callable[[Any], Any], operation: Operation) -> Callable[[Any], Any]:
        operation.role = Role.HOOK
        self.operations.append(operation)

        def watched(gradient: Any) -> Any:
            with unseen():
                before = host_copy(gradient) if is_plain(gradient) else None
            returned = hook(gradient)
            with unseen():
                after = gradient if returned is None else returned
                operation.changed |= before is not None and is_plain(after) and gap(host_copy(after), before) > 0
            return returned

        return watched

    def _function_output(self, tensor: Tensor, node: Any, inner: int, stack: tuple[Line, ...]) -> int:
        values = self.values
        if node not in self._functions:
            kind, sources = function_of(node), [self._source(edge, at, stack) for edge, at in node.next_functions]
            made = values.trace.values[inner].producer
            ran_inside = made is not None and self.operations[made].function == kind.__name__
            stack = self._applied.get(kind, stack) if ran_inside else stack
            inputs = [source for source in sources if source is not None]
            operation = Operation(kind.__name__, Role.FUNCTION, self.scope, stack, inputs)
            operation.returns = returns(kind.backward)
            if not (line := definition(kind.backward)) and kind.__name__ == "BackwardHookFunction" and self.scope:
                hooks = backward_hooks(self._modules.get(self.scope[-1][0], self._modules[""]))
                line = tuple(line for hook in hooks.values() for line in definition(hook))
                operation.name = "backward hook"
            operation.stack, operation.library = (*line[:1], *stack), "" if line else kind.__module__
            self.operations.append(operation)
            self._functions[node] = len(self.operations) - 1
            self._watch_backward(node, operation, sources)
        self.operations[self._functions[node]].inputs.append(inner)
        return values.add(tensor, self._functions[node], True, same_as=inner)

    def _source(self, node: Any, position: int, stack: tuple[Line, ...]) -> int | None:
        leaf = getattr(node, "variable", None)
        return self.value_of(leaf, stack) if is_plain(leaf) else self.values.edges.get((node, position))

    def _watch_backward(self, node: Any, operation: Operation, sources: list[int | None]) -> None:
        outer: list[Scope] = []

        def begin(_: Any) -> None:
            outer.append(self.scope)
            self.scope, operation.backward = operation.scope, range(len(self.operations), len(self.operations))
            self._in_backward_of.append(operation)
            self.__enter__()

        def end(returned: Any, _: Any) -> None:
            self.__exit__(None, None, None)
            with unseen():
                for source, gradient in zip(sources, returned):
                    if source is not None and is_plain(gradient):
                        operation.returned[source] = self.value_of(gradient, ())
            self._in_backward_of.pop()
            self.scope, operation.backward = outer.pop(), range(operation.backward.start, len(self.operations))

        self.values.cleanup.callback(node.register_prehook(begin).remove)
        self.values.cleanup.callback(node.register_hook(end).remove)
