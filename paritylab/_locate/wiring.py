"""Following a mix-up back from the operator that it first shows in: each tensor is right, but in another's place."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from paritylab._core.site import Line
from paritylab._instrument.tracing.stack import text_of
from paritylab._instrument.tracing.trace import Operation, OperatorTrace, Role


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
