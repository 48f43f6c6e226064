"""The operator or call at which a forward pass first goes wrong."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paritylab._core import EPSILON, Line, format_of
from paritylab._core.site import text_of
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.operators import NAMESPACES, tensors_in
from paritylab._instrument.tracing.trace import Call, Operation, OperatorTrace, Role, Slot
from paritylab._locate import calls
from paritylab._locate.segments import Blame, Segment


class Fork(NamedTuple):
    """A line at which the tensors may have changed places, on both sides."""

    operation: Operation
    stack: tuple[Line, ...]
    counterpart: Line

    @property
    def reads_alike(self) -> bool:
        return text_of(self.stack[0]) == text_of(self.counterpart)


def _callers(candidate: Operation, reference: Operation) -> Iterator[Fork]:
    """The operator's line, and those that call it within its module."""
    forwards = 1 + bool(candidate.function)
    for depth, (line, counterpart) in enumerate(zip(candidate.stack, reference.stack)):
        yield Fork(candidate, candidate.stack[depth:], counterpart)
        if not (forwards := forwards - (line.function == "forward")) or line.function != counterpart.function:
            return


def trail(
    sides: tuple[OperatorTrace, OperatorTrace],
    candidate: Operation,
    reference: Operation,
    equal: Callable[[int, int], bool],
) -> list[Fork]:
    """From two operators of one name, back for as long as they are given different tensors. Empty if they are not."""
    forks: list[Fork] = []
    while candidate.role is reference.role is Role.OPERATOR:
        if candidate.name != reference.name:  # one side leaves something out
            return [*forks, *_callers(candidate, reference)] if forks else []
        made = [
            (sides[0].operations[candidate_producer], sides[1].operations[reference_producer])
            for own, other in zip(candidate.inputs, reference.inputs)
            if (candidate_producer := sides[0].values[own].producer) is not None
            and (reference_producer := sides[1].values[other].producer) is not None
            and not equal(own, other)
        ]
        if made or forks:
            forks += _callers(candidate, reference)
        if not made or made[0][0].scope != candidate.scope or any(fork.operation is made[0][0] for fork in forks):
            break
        candidate, reference = made[0]
    return forks


class Forward(Segment):
    def blame(self) -> Blame | None:
        return self._in_arguments(self._in_calls(self._in_operators()))

    def left_out(self) -> list[Call]:
        """The reference's calls on the way to the tensor that the candidate does not make."""
        operations = self._real(self.reference, self._reference_graph.walk(lambda value: False)[0])
        return calls.unshared(self.reference, self.candidate, operations)

    def _in_calls(self, blame: Blame | None) -> Blame | None:
        """If a module is right but should not have been called, blame its caller."""
        extra = calls.extra(self.pair, self._real(self.candidate, self._candidate_graph.walk(lambda value: False)[0]))
        if blame and blame.is_proven:
            return blame
        if blame:  # what goes wrong before a call, as in a router, may be why it is made
            before = takewhile(lambda each: each is not blame.operation, self.candidate.operations)
            begun = {call for each in (*before, blame.operation) for call in each.scope}
            extra = [call for call in extra if call in begun]
        missing = self.left_out()
        if not (extra := [call for call in extra if missing or (blame and call in blame.operation.scope)]):
            return blame
        name, count = extra[0]
        earlier = [line for each in range(count) for line in calls.as_operation(self.candidate, (name, each)).stack[:1]]
        call = calls.as_operation(self.candidate, extra[0])
        return Blame(call, "is one that the reference does not make", further_lines=earlier)

    def _in_arguments(self, blame: Blame | None) -> Blame | None:
        """If a module was called with other arguments than in the reference, blame its caller."""
        if not blame or blame.is_proven or not (scope := blame.operation.scope):
            return blame
        if not (given := calls.other_arguments(self.pair, call := scope[-1])):
            return blame
        certain = [each for each in given if each.tensors == 2 or each[1:] in blame.settings]
        explains = bool(certain) or (not blame.settings and self._only_adds_or_omits(call, blame))
        given = certain or given
        kind = lambda each: each[1:] if not each.tensors else tuple(value is None for value in each[1:])
        for outer in reversed(scope[:-1]):  # it may only pass them on
            passed = calls.other_arguments(self.pair, outer)
            if not (passed := [each for each in passed if kind(each) in map(kind, given)]):
                break
            call, given = outer, passed
        caller, listed = calls.as_operation(self.candidate, call), "; ".join(map(str, given))
        if explains:
            return Blame(caller, f"has different arguments than the reference's: {listed}", [blame.operation])
        blame.why += f". Also, {caller.name} has different arguments than the reference's: {listed}"
        blame.further_lines += caller.stack[:1]
        # Different kernels take different tensors, such as masks, to the same end.
        blame.suspects = [*blame.suspects, *[caller] * any(not each.tensors for each in given)]
        return blame

    def _only_adds_or_omits(self, call: Call, blame: Blame) -> bool:
        """Both sides run the same code in that call, but for a branch. Within torch's own, no line is the user's."""
        candidate, reference = (
            Counter(each.name for each in side.operations if call in each.scope and each.role is Role.OPERATOR)
            for side in (self.candidate, self.reference)
        )
        one_contains_other = candidate < reference or reference < candidate
        return one_contains_other or blame.operation.stack == calls.as_operation(self.candidate, call).stack

    def _is_misplaced(self) -> bool:
        """Whether the call's input is computed correctly, but is not the tensor that the reference passes."""
        # From here on, the reference has the candidate's tensor too.
        earlier = takewhile(lambda gate: gate != self.departure.at, self.reference.crossings)
        crossed = [self.reference.crossings[gate].before for gate in earlier]
        return self.departure.is_handed_in and all(
            self._agrees(start) or any(self._matches(start, False, other, False) for other in crossed)
            for start in self._candidate_graph.starts
        )

    def _in_operators(self) -> Blame | None:
        if self._candidate_graph.is_passed_on:
            return None
        indices, _, right = self._candidate_graph.walk(self._agrees)
        operations = [each for each in self._real(self.candidate, indices) if each.role is not Role.FUNCTION]
        for operation in operations:
            if _computes_something_else(self.candidate, operation):
                why = "does not return what torch's own operator gives for its arguments"
                return Blame(operation, why, is_proven=True)
        reference = [each for each in self._reference_unmatched() if each.role is not Role.FUNCTION]
        if not (operations := self._without_unshared_constants(operations, reference)) or self._is_misplaced():
            return None
        ready = [each for each in operations if right.issuperset(each.inputs)]
        reference_ready = [each for each in reference if each.inputs and self._is_ready(each)]
        for operation in ready:
            for other in reference_ready:
                if other.name == operation.name and len(other.inputs) == len(operation.inputs):
                    same_line = other.stack[:1] == operation.stack[:1]
                    if arguments := calls.other_constants(operation, other):
                        why = f"gives another result: {'; '.join(map(str, arguments))}"
                        return Blame(operation, why, [], other, settings=[each[1:] for each in arguments])
                    if same_line or len(operations) == 1:
                        return self._mixed_up(Blame(operation, "gives another result", [], other))
        first = next((each for each in ready if not _is_constant(self.candidate, each)), operations[0])
        layouts = _layouts(self.candidate, first.outputs)
        alike = [each for each in reference if layouts & _layouts(self.reference, each.outputs)]
        counterpart = next(chain((each for each in reference_ready if each.name == first.name), alike, reference), None)
        return self._mixed_up(
            Blame(
                first,
                "is the first operator whose result matches nothing that the reference computes",
                operations,
                counterpart,
            )
        )

    def _without_unshared_constants(self, operations: list[Operation], reference: list[Operation]) -> list[Operation]:
        """A mask that is built outside has no counterpart if the other side's kernel takes none, or another kind."""
        owner = self.departure.owner

        def handed_in(side: OperatorTrace, among: list[Operation]) -> set[int]:
            outside = [each for each in among if each.scope[: len(owner)] != owner and _is_constant(side, each)]
            return {v for each in outside for v in each.outputs} - {v for each in outside for v in each.inputs}

        shared = _layouts(self.reference, handed_in(self.reference, reference))
        unshared = {
            value for value in handed_in(self.candidate, operations) if not shared & _layouts(self.candidate, [value])
        }
        kept = self._candidate_graph.walk(lambda value: value in unshared or self._agrees(value))[0]
        return [each for each in self._real(self.candidate, kept) if each.role is not Role.FUNCTION]

    def _mixed_up(self, blame: Blame) -> Blame:
        """If both sides run that operator on different tensors, the first line on the way back that differs."""
        equal = lambda candidate, reference: self._matches(candidate, False, reference, False)
        # Failing that, the same numbers may be broadcast along another dimension.
        alike = lambda candidate, reference: (
            equal(candidate, reference)
            and _layouts(self.candidate, [candidate]) == _layouts(self.reference, [reference])
        )
        if not (other := blame.counterpart):
            return blame
        tests = [equal, alike] if len(self.pair.guide.microbatches) == 1 else [equal]
        trails = (trail((self.candidate, self.reference), blame.operation, other, test) for test in tests)
        if not (forks := next(filter(None, trails), None)):
            return blame
        fork = next((each for each in forks if not each.reads_alike), forks[0])
        why = "is given different tensors than in the reference"
        if fork.operation is not blame.operation:
            why = f"hands on what makes {blame.operation.name} get other tensors than in the reference"
        # A line that the sides share is cleared only if there is one that they do not.
        lines = [each.stack[0] for each in forks if fork.reads_alike or not each.reads_alike]
        suspects = blame.suspects if fork is forks[0] else []
        return Blame(fork.operation, why, suspects, blame.counterpart, fork.stack, lines, fork.counterpart)

    def _is_ready(self, operation: Operation) -> bool:
        producers = (self.reference.values[value].producer for value in operation.inputs)
        return all(
            value in self._matched or made is None or self.reference.operations[made].role is Role.BOUNDARY
            for value, made in zip(operation.inputs, producers)
        )


def _is_constant(side: OperatorTrace, operation: Operation) -> bool:
    return not any(side.values[value].learned for value in operation.outputs)


def _layouts(side: OperatorTrace, values: Iterable[int]) -> set[tuple[torch.Size, bool]]:
    tensors = (side.values[value].tensor for value in values)
    return {(tensor.shape, tensor.is_floating_point()) for tensor in tensors if tensor is not None}


def _computes_something_else(trace: OperatorTrace, operation: Operation) -> bool:
    """Whether torch's operator, in fp64 on the host, gives another result than the one that the code went on with."""
    if operation.invocation is None or operation.result is None or "empty" in operation.name:
        return False
    address, args, kwargs = operation.invocation
    seen = trace.values[operation.result].tensor
    if seen is None or not seen.is_floating_point():
        return False
    given = [trace.values[value].tensor for value in operation.inputs]
    formats = [format_of(tensor.dtype) for tensor in (seen, *given) if tensor is not None]
    unit = max(operation.unit, *(EPSILON[name] for name in formats if name))
    noise = torch.Generator().manual_seed(0)

    def filled(argument: Any, perturbation: float) -> Any:
        if isinstance(argument, Slot):
            tensor: Any = trace.values[argument.value].tensor
            if not tensor.is_floating_point():
                return tensor.clone()
            return tensor.double() * (1 + perturbation * (2 * torch.rand(tensor.shape, generator=noise).double() - 1))
        if isinstance(argument, tuple | list):
            return type(argument)(filled(item, perturbation) for item in argument)
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    def run(perturbation: float) -> Tensor:
        space, name = address.split(".")
        options = {key: filled(value, perturbation) for key, value in kwargs.items()}
        return next(tensors_in(getattr(NAMESPACES[space], name)(*filled(args, perturbation), **options)))

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            exact, twin = run(0.0), run(unit)  # an operator that draws random numbers gets a floor that clears it
    except Exception:  # it has no kernel for fp64, or returns nothing
        return False
    if exact.shape != seen.shape or (moved := gap(twin, exact)) == math.inf:
        return False
    margin = 2.0 if unit > EPSILON["fp32"] else 32.0
    return gap(seen, exact) > margin * max(moved, unit * size(exact))
