"""One forward and backward pass in full: each value, the operator that made it, and the boundaries that it crossed."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from paritylab._core import Line

Call = tuple[str, int]
"""A module, and which of its calls."""
Scope = tuple[Call, ...]
"""The calls under way, outermost first. It is empty in the loss function."""


@dataclass(slots=True)
class Value:
    tensor: Tensor | None
    """A copy on the host."""
    producer: int | None = None
    learned: bool = False
    """Whether the value depends on a parameter that trains."""
    gradient: Tensor | None = None
    """The value's gradient, in units of the whole batch's unscaled loss."""


class Role(Enum):
    OPERATOR = auto()
    BOUNDARY = auto()
    FUNCTION = auto()
    """An autograd.Function as a whole. What it runs, in either direction, has operations of its own."""
    HOOK = auto()
    CUT = auto()
    """An operator that lets no gradient through, such as `detach`."""


class Slot(NamedTuple):
    """Stands for a value among an operator's arguments."""

    value: int


@dataclass(slots=True)
class Operation:
    name: str
    role: Role
    scope: Scope
    stack: tuple[Line, ...]
    inputs: list[int]
    outputs: list[int] = field(default_factory=list)
    function: str = ""
    """The autograd.Function within which it ran."""
    invocation: tuple[str, Any, Any] | None = None
    """Where torch keeps the operator, and its arguments, if it can be run again."""
    unit: float = 0.0
    """The rounding unit of the autocast under which it ran."""
    library: str = ""
    """Of a Function whose backward is not the user's: the Python module that defines it."""
    result: int | None = None
    changed: bool = False
    """Of a hook: it changed the gradient."""
    returned: dict[int, int] = field(default_factory=dict)
    """Of a Function: for each input, the value that its backward returned."""
    returns: tuple[Line, ...] = ()
    """Of a Function: the return statements of its backward."""
    backward: range = range(0)
    """Of a Function: the operations of its backward."""
    recomputes: bool = False
    """Of a Function: its backward is a backward pass of its own, as a checkpoint's is."""


class Gate(NamedTuple):
    """One tensor's way into or out of one call of a module."""

    call: Call
    entering: bool
    path: str


LOSS_GATE = Gate(("", 0), False, "loss")


@dataclass(slots=True)
class Crossing:
    scope: Scope
    """Whose code handed the tensor over."""
    before: int
    stack: tuple[Line, ...]
    """The lines that called the module."""
    receiver: int | None = None
    """The value after the boundary, if a gradient can come back through it. Its gradient is the crossing's."""
    again: Tensor | None = None
    """The tensor, as checkpointing recomputed it."""


@dataclass
class OperatorTrace:
    microbatch: int
    values: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    crossings: dict[Gate, Crossing] = field(default_factory=dict)
    """The tensors that entered or left a module, in the order of the forward pass."""
    parameters: dict[str, list[int]] = field(default_factory=dict)
    """For each parameter that was asked for, its positions in `values`."""
    classes: dict[str, str] = field(default_factory=dict)
    arguments: dict[Call, dict[str, Any]] = field(default_factory=dict)
    """The settings that each call is given, and the gates of its tensors."""
    without_grad: set[Call] = field(default_factory=set)
    """The calls that begin with gradients turned off."""

    def tensor_at(self, gate: Gate) -> Tensor | None:
        crossing = self.crossings.get(gate)
        return None if crossing is None else self.values[crossing.before].tensor

    def gradient_at(self, gate: Gate) -> Tensor | None:
        crossing = self.crossings.get(gate)
        return None if crossing is None or crossing.receiver is None else self.values[crossing.receiver].gradient

    def passes_gradient(self, gate: Gate) -> bool:
        return gate in self.crossings and self.crossings[gate].receiver is not None

    def gradient_of(self, parameter: str) -> Tensor | None:
        found = [self.values[index].gradient for index in self.parameters.get(parameter, ())]
        return total([gradient for gradient in found if gradient is not None])


def total(tensors: list[Tensor]) -> Tensor | None:
    return sum(tensors[1:], tensors[0]) if tensors and len({tensor.shape for tensor in tensors}) == 1 else None
