"""Faults in who calls whom: the modules are right, but called in another's place, too often or otherwise."""

from itertools import takewhile
from typing import Any, NamedTuple

from paritylab._core.site import text_of
from paritylab._instrument.tracing.distances import gap
from paritylab._instrument.tracing.trace import Call, Crossing, Gate, Operation, OperatorTrace, Role
from paritylab._locate.departures import Pair


def _calls(side: OperatorTrace) -> set[Call]:
    return {gate.call for gate in side.crossings}


def unshared(own: OperatorTrace, other: OperatorTrace, operations: list[Operation]) -> list[Call]:
    """The calls that run these operations, and that the other side does not make although it has the module."""
    made = _calls(other)
    outermost = (next((c for c in each.scope if c not in made and c[0] in other.classes), None) for each in operations)
    return [call for call in dict.fromkeys(outermost) if call in _calls(own)]


def extra(pair: Pair, operations: list[Operation]) -> list[Call]:
    """The candidate's extra calls. A module that it calls on a chunk at a time is left out: it may be at fault."""
    wanted = pair.reference
    outputs = [(g, own) for g in wanted.crossings if not g.entering and (own := wanted.tensor_at(g)) is not None]
    unjudged = {gate.call[0] for gate, own in outputs if pair.guide.tensor_at(gate, own) is None}
    return [call for call in unshared(pair.candidate, wanted, operations) if call[0] not in unjudged]


def crossing_of(side: OperatorTrace, call: Call) -> Crossing:
    return next(crossing for gate, crossing in side.crossings.items() if gate.call == call)


def as_operation(side: OperatorTrace, call: Call) -> Operation:
    """A module's call as one operation, in the scope of the code that calls it."""
    crossing = crossing_of(side, call)
    scope = tuple(takewhile(lambda each: each != call, crossing.scope))  # an output's lies within the call
    return Operation(f"the call of {call[0]}", Role.OPERATOR, scope, crossing.stack, [])


def without_grad(side: OperatorTrace, operation: Operation) -> Operation | None:
    """The outermost call around it that its caller makes with gradients turned off."""
    found = (call for call in operation.scope if call in side.without_grad and call in _calls(side))
    return next((as_operation(side, call) for call in found), None)


class Argument(NamedTuple):
    """An argument that differs between the sides. A tensor is represented by its `Gate`."""

    name: str
    seen: Any
    expected: Any

    @property
    def tensors(self) -> int:
        return isinstance(self.seen, Gate) + isinstance(self.expected, Gate)

    def __str__(self) -> str:
        if self.tensors == 2:
            return f"{self.name} is another tensor"
        seen, expected = ("a tensor" if isinstance(each, Gate) else repr(each) for each in self[1:])
        return f"{self.name} is {seen}, against {expected}"


def _differ(pair: Pair, seen: Any, expected: Any) -> bool:
    if not isinstance(seen, Gate) or not isinstance(expected, Gate) or seen == expected:  # one gate is judged as such
        return bool(seen != expected)
    if (wanted := pair.reference.tensor_at(expected)) is None or (actual := pair.guide.tensor_at(seen, wanted)) is None:
        return False
    return gap(actual, wanted) > pair.margin * pair.floor(wanted, pair.twin.tensor_at(expected))


def _shapes(pair: Pair, given: Argument) -> Argument | None:
    """The two shapes, if the tensors have as many elements. Another shape broadcasts in another way."""
    actual, wanted = pair.candidate.tensor_at(given.seen), pair.reference.tensor_at(given.expected)
    if actual is None or wanted is None or actual.numel() != wanted.numel():
        return None
    return Argument(f"the shape of {given.name}", tuple(actual.shape), tuple(wanted.shape))


def other_arguments(pair: Pair, call: Call) -> list[Argument]:
    """The arguments that differ, if the module has one class on both sides. Another class may need others."""
    sides = pair.candidate, pair.reference
    actual, wanted = (side.arguments.get(call, {}) for side in sides)
    if call not in _calls(sides[0]) or sides[0].classes.get(call[0]) != sides[1].classes.get(call[0]):
        return []
    both = [Argument(name, seen, wanted[name]) for name, seen in actual.items() if name in wanted]
    both += [shapes for each in both if each.tensors == 2 and (shapes := _shapes(pair, each))]
    # A count of rows is smaller in each microbatch of a split batch.
    counts = lambda each: len(pair.guide.microbatches) > 1 and type(each.seen) is int
    return [each for each in both if _differ(pair, *each[1:]) and not counts(each)]


def other_constants(candidate: Operation, reference: Operation) -> list[Argument]:
    if not candidate.invocation or not reference.invocation:
        return []
    seen, expected = (dict(enumerate(args)) | more for _, args, more in (candidate.invocation, reference.invocation))
    return [
        Argument(f"{'argument ' * isinstance(key, int)}{key}", seen.get(key), expected.get(key))
        for key in dict.fromkeys([*seen, *expected])
        if seen.get(key) != expected.get(key) and "Slot(" not in repr((seen.get(key), expected.get(key)))
    ]


def on_same_line(pair: Pair, operation: Operation) -> Operation | None:
    """The reference's run of this operator from a line with the same text, in the same module."""
    place = lambda each: (each.name, each.scope, each.role, *map(text_of, each.stack[:1]))
    alike = (each for each in pair.reference.operations if each.name == operation.name)
    return next((each for each in alike if place(each) == place(operation)), None) if operation.stack else None


def other_numbers(pair: Pair, candidate: Operation, reference: Operation) -> list[Argument]:
    """The constants that differ between two runs of an operator, and inputs of one element that no gradient reaches."""
    found = other_constants(candidate, reference)
    for position, (own, other) in enumerate(zip(candidate.inputs, reference.inputs)):
        values = pair.candidate.values[own], pair.reference.values[other]
        numbers = [v.tensor.item() for v in values if v.tensor is not None and v.tensor.numel() == 1 and not v.learned]
        found += [Argument(f"argument {position}", *numbers)] if len({*numbers}) == 2 else []
    return found
