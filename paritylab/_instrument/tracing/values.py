"""Keeping track of a pass's tensors: which value each one is, and what gradient it gets."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from paritylab._core.torch_private import version_of, without_dispatch_modes, without_torch_functions
from paritylab._instrument.tracing.trace import OperatorTrace, Value


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Neither the user's modes nor our own see what runs within."""
    with without_torch_functions(), without_dispatch_modes():
        yield


def is_plain(tensor: Any) -> TypeGuard[Tensor]:
    """Whether it is an ordinary tensor that can be read, unlike a DTensor or a parameter that FSDP has freed."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_meta or tensor.is_inference()) and bool(tensor.untyped_storage().size() or not tensor.numel())


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class _Known(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    value: int


class Values:
    def __init__(self, trace: OperatorTrace, gradient_scale: float, cleanup: contextlib.ExitStack) -> None:
        self.trace, self.gradient_scale, self.cleanup = trace, gradient_scale, cleanup
        self.edges: dict[tuple[Any, int], int] = {}
        """The value that each output of a node in the autograd graph is."""
        self.armed = False
        """Gradients count once the loss is there. Earlier ones belong to a backward pass within the forward one."""
        self._known: dict[int, _Known] = {}
        self._writers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._watched: set[int] = set()

    def find(self, tensor: Tensor) -> int | None:
        known = self._known.get(id(tensor))
        return known.value if known and known.tensor() is tensor and known.version == version_of(tensor) else None

    def last_writer(self, tensor: Tensor) -> int | None:
        """The operation that last wrote to its memory, through whichever view."""
        entry = self._writers.get(id(storage := tensor.untyped_storage()))
        return entry[1] if entry and entry[0]() is storage else None

    def add(self, tensor: Tensor, producer: int | None, learned: bool, same_as: int | None = None) -> int:
        values = self.trace.values
        values.append(Value(host_copy(tensor) if same_as is None else values[same_as].tensor, producer, learned))
        self._known[id(tensor)] = _Known(weakref.ref(tensor), version_of(tensor), index := len(values) - 1)
        if producer is not None:
            self.trace.operations[producer].outputs.append(index)
        if tensor.grad_fn is not None:
            self.edges[tensor.grad_fn, tensor.output_nr] = index
        return index

    def wrote(self, tensor: Tensor, operation: int) -> None:
        storage = tensor.untyped_storage()
        self._writers[id(storage)] = weakref.ref(storage), operation

    def receiver(self, index: int) -> Callable[[Tensor | None], None]:
        self._watched.add(index)
        return functools.partial(self._receive, self.trace.values[index])

    def watch(self, tensor: Tensor, index: int) -> None:
        if tensor.requires_grad and index not in self._watched:
            self.cleanup.callback(tensor.register_hook(self.receiver(index)).remove)

    def _receive(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is None or not self.armed:
            return
        with unseen():
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            if is_plain(gradient):
                own = host_copy(gradient)
                own = own if self.gradient_scale == 1 else _widened(own) / self.gradient_scale
                value.gradient = own if value.gradient is None else value.gradient + own


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
