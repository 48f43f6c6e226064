"""Narrowing a departure down to an operator. The two sides' operators are not aligned: their values are matched."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from torch import Tensor

from paritylab._core import Line
from paritylab._instrument.tracing.distances import gap, is_reordered, size
from paritylab._instrument.tracing.trace import Gate, Operation, OperatorTrace, Role
from paritylab._locate.departures import Departure


@dataclass
class Blame:
    operation: Operation
    why: str
    suspects: list[Operation] = field(default_factory=list)
    """Other operations that could be at fault instead."""
    counterpart: Operation | None = None
    stack: tuple[Line, ...] = ()
    """If set, these lines are shown in place of the operation's own."""
    further_lines: list[Line] = field(default_factory=list)
    """Suspects that run no operator of their own."""
    reference_line: Line | None = None
    """If set, this line is shown in place of the counterpart's own."""
    settings: list[tuple[Any, Any]] = field(default_factory=list)
    """The operator's arguments that differ, each as the candidate's and the reference's value."""
    is_proven: bool = False
    """The operator is wrong whatever the reference does."""


class _Graph:
    """The values from which one side computes a tensor or a gradient, as far as the boundaries that are anchored."""

    def __init__(self, trace: OperatorTrace, departure: Departure, anchored: list[Gate]) -> None:
        self.trace, self._backward, at = trace, departure.way == "backward", departure.at
        # A value that crosses a boundary only later, as attention weights that are returned do, may be wrong too.
        settled = set(trace.crossings if self._backward else takewhile(lambda g: g != at, trace.crossings))
        crossings = [trace.crossings[gate] for gate in anchored if gate != at and gate in settled]
        if isinstance(at, str):
            self.starts = trace.parameters.get(at, [])
        else:
            crossing = trace.crossings[at]
            start = crossing.receiver if self._backward else crossing.before
            self.starts = [] if start is None else [start]
        ends = {crossing.receiver if self._backward else crossing.before for crossing in crossings}
        self.is_passed_on = not self._backward and bool(ends & set(self.starts))
        """The tensor was right at an earlier boundary, so what computed it is not at fault."""
        # Zeros in place of None cross a boundary unnoticed.
        self._ends = set() if self._backward and not departure.norm else ends - set(self.starts)
        self._users: dict[int, list[int]] = {}
        for index, operation in enumerate(trace.operations if self._backward else ()):
            for value in operation.inputs:
                self._users.setdefault(value, []).append(index)

    def users(self, value: int) -> list[Operation]:
        return [self.trace.operations[index] for index in self._users.get(value, ())]

    def walk(self, agrees: Any) -> tuple[list[int], set[int], set[int]]:
        """The operations in order, the values that do not agree, and those at which the walk ended."""
        trace, pending = self.trace, list(self.starts)
        operations, wrong, right = set[int](), set[int](), set[int]()
        while pending:
            if (value := pending.pop()) in wrong or value in right:
                continue
            if value not in self.starts and (value in self._ends or agrees(value)):
                right.add(value)
                continue
            wrong.add(value)
            producer = trace.values[value].producer
            for index in self._users.get(value, ()) if self._backward else [producer] * (producer is not None):
                operations.add(index)  # type: ignore[arg-type]
                operation = trace.operations[index]  # type: ignore[index]
                pending += operation.outputs if self._backward else operation.inputs
        return sorted(operations), wrong, right


class Segment:
    """The code between anchored boundaries that computes what departs, on both sides."""

    def __init__(self, departure: Departure) -> None:
        self.departure, self.pair, self._backward = departure, departure.pair, departure.way == "backward"
        self.candidate, self.reference = self.pair.candidate, self.pair.reference
        anchored = [gate for gate in self.candidate.crossings if self._is_anchored(gate)]
        self._candidate_graph, self._reference_graph = (
            _Graph(side, departure, anchored) for side in (self.candidate, self.reference)
        )
        _, inner, outer = self._reference_graph.walk(lambda value: False)
        self._pool = sorted(inner | outer)
        self._matched: set[int] = set()
        self._agrees = functools.cache(self._has_match)

    def _is_anchored(self, gate: Gate) -> bool:
        own = self.reference.tensor_at(gate)
        return own is not None and self.pair.guide.tensor_at(gate, own) is not None

    def _matches(self, candidate: int, candidate_gradient: bool, reference: int, reference_gradient: bool) -> bool:
        def read(trace: OperatorTrace) -> Tensor | None:
            value = trace.values[reference]
            return value.gradient if reference_gradient else value.tensor

        if (expected := read(self.reference)) is None:
            return False
        if (seen := self.pair.guide.value(candidate, expected, candidate_gradient)) is None:
            return False
        if (distance := gap(seen, expected)) > 0.5 * size(expected):
            return False
        twin = read(self.pair.twin) if len(self.pair.twin.values) == len(self.reference.values) else None
        return distance <= self.pair.margin * self.pair.floor(expected, twin)

    def _has_match(self, value: int) -> bool:
        own = self.candidate.values[value]
        if self._backward and (own.gradient is None or not self.departure.norm):
            return own.gradient is None and not self._is_cut_off(value)
        if not self._backward and own.producer is None:
            return True
        found = [other for other in self._pool if self._matches(value, self._backward, other, self._backward)]
        if found and not self._backward and self._is_misread(value, found):
            return False
        self._matched.update(found)
        return bool(found)

    def _is_misread(self, value: int, found: list[int]) -> bool:
        """Its numbers match only under another shape, and under its own the reference has them in another order."""
        own = self.candidate.values[value].tensor
        if own is None or len(self.pair.guide.microbatches) > 1:  # joined microbatches are matched by shape anyway
            return False
        tensors = {other: self.reference.values[other].tensor for other in self._pool}
        shaped = {other: each for other, each in tensors.items() if each is not None and each.shape == own.shape}
        return not shaped.keys() & found and any(is_reordered(own, t, self.pair.guide.unit) for t in shaped.values())

    def _is_cut_off(self, value: int) -> bool:
        """It gets no gradient because something that is computed from it lets none through."""
        pending, seen = [value], {value}
        while pending:
            for user in self._candidate_graph.users(pending.pop()):
                if user.role is Role.CUT:
                    return True
                onward = {each for each in user.outputs if self.candidate.values[each].gradient is None} - seen
                pending += onward
                seen |= onward
        return False

    def _real(self, side: OperatorTrace, indices: Iterable[int]) -> list[Operation]:
        operations = (side.operations[index] for index in indices)
        return [each for each in operations if each.role is not Role.BOUNDARY and not each.recomputes]

    def _reference_unmatched(self) -> list[Operation]:
        for value in self._candidate_graph.walk(lambda value: False)[1]:
            self._agrees(value)
        source = self.reference.values
        ended = lambda value: value in self._matched or (not self._backward and source[value].producer is None)
        return self._real(self.reference, self._reference_graph.walk(ended)[0])
