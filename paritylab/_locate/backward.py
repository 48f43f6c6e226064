"""The Function, hook, cut or recomputation at which a backward pass goes wrong."""

import functools
from itertools import product

from paritylab._core.site import text_of
from paritylab._instrument.tracing.trace import Operation, Role
from paritylab._locate import calls
from paritylab._locate.segments import Blame, Segment


class Backward(Segment):
    def blame(self) -> Blame | None:
        if self.departure.way == "recomputed":
            operations = self._real(self.candidate, self._candidate_graph.walk(lambda value: False)[0])
            drawing = [each for each in operations if any(word in each.name for word in ("dropout", "rand", "bern"))]
            if drawing:
                return Blame(drawing[0], "draws different random numbers when it is recomputed", drawing[1:])
            return (
                Blame(
                    operations[0], "is the first operator that gives another result when it is recomputed", operations
                )
                if operations
                else None
            )
        return self._in_derivatives()

    def _in_derivatives(self) -> Blame | None:
        """The forward pass agrees, so the fault is where the backward pass is not its derivative."""
        indices, wrong, right = self._candidate_graph.walk(self._agrees)
        operations, reference = self._real(self.candidate, indices), self._reference_unmatched()
        hooks = [each for value in sorted(wrong | right) for each in self._candidate_graph.users(value) if each.changed]
        if hooks:
            return Blame(hooks[-1], "has a hook that changes its gradient", hooks)
        cuts = _further_cuts(operations, reference)
        gives = lambda each: any(self.candidate.values[value].gradient is not None for value in each.outputs)
        functions = [each for each in operations if each.role is Role.FUNCTION and wrong & set(each.inputs)]
        functions = [each for each in functions if gives(each) or not self.departure.norm]
        own_backward = [each for each in functions if each.backward] or functions
        if special := [each for each in operations if any(each is other for other in (*cuts, *own_backward))]:
            if special[-1].role is Role.CUT:
                return self._at_cut(special)
            return self._in_function(special[-1], wrong, special, reference)
        # What is left of a gradient once a branch is cut off matches the reference's gradient of the other branch.
        graphs = (self._candidate_graph, self._reference_graph)
        if cuts := _further_cuts(*(self._real(each.trace, each.walk(lambda value: False)[0]) for each in graphs)):
            return self._at_cut(cuts)
        stock = [each for each in operations if each.role is Role.OPERATOR and not each.function]
        if not (stock := [each for each in stock if gives(each)] or stock):
            return None
        last_wrong = [each for each in stock if right.issuperset(each.outputs)] or stock
        unusual = next((each for each in reversed(reference) if each.role is not Role.OPERATOR), None)
        why = "gets the right gradient, and is the first to return one that matches none of the reference's"
        return Blame(last_wrong[-1], why, last_wrong, unusual)

    def _at_cut(self, suspects: list[Operation]) -> Blame:
        suspects = [calls.without_grad(self.candidate, s) or s if s.role is Role.CUT else s for s in suspects]
        return Blame(suspects[-1], "lets no gradient through, and the reference does", suspects)

    def _in_function(
        self, function: Operation, wrong: set[int], special: list[Operation], reference: list[Operation]
    ) -> Blame:
        """Of the lines that compute the wrong gradient, the one with most values that the reference never has.

        If the reference has its own version of the Function, the steps are expected to match, and it is the first.
        """
        pending = [self._uncast(returned, function) for given, returned in function.returned.items() if given in wrong]
        inside: dict[int, Operation] = {}
        namesakes = [each for each in reference if each.role is Role.FUNCTION and each.name == function.name]
        steps = [v for each in namesakes for index in each.backward for v in self.reference.operations[index].outputs]
        pool = [*product(self._pool, (False, True)), *product(steps, [False])]
        known = functools.cache(lambda value: any(self._matches(value, False, other, way) for other, way in pool))
        returning = (*function.returns[-1:], *function.stack[1:]) if function.returns else ()
        if any(self._is_for_another(gradient, namesakes) for gradient in pending):
            why = "hands back for one input what the reference hands back for another"
            return Blame(function, why, stack=returning, further_lines=[*function.returns])
        first = list(pending)
        while pending:
            producer = self.candidate.values[value := pending.pop()].producer
            if producer is None:
                continue
            if producer in function.backward and producer not in inside and (value in first or not known(value)):
                inside[producer] = self.candidate.operations[producer]
                pending += inside[producer].inputs
        lines = [operation.stack[0] for _, operation in sorted(inside.items(), reverse=True) if operation.stack]
        blame = Blame(function, "gets the right gradient, and hands back a wrong one", [*inside.values()])
        if not self.departure.norm:
            blame.why = "hands back a gradient for a tensor that gets none in the reference"
        blame.suspects += [other for other in special if other is not function]
        if lines and function.stack and lines[0].file == function.stack[0].file:
            blame.stack = (lines[-1] if steps else max(lines, key=lines.count), *function.stack[1:])
        elif not lines:  # it hands back None, or the gradient as it came
            blame.stack, blame.further_lines = returning, [*function.returns]
        return blame

    def _uncast(self, gradient: int, function: Operation) -> int:
        """Autograd casts what a backward returns to the input's format, before any hook sees it."""
        values, cast = self.candidate.values, self.candidate.values[gradient].tensor
        if values[gradient].producer is not None or cast is None:
            return gradient
        made = (value for index in reversed(function.backward) for value in self.candidate.operations[index].outputs)
        is_source = lambda own: own is not None and own.dtype != cast.dtype and own.to(cast.dtype).equal(cast)
        return next((value for value in made if is_source(values[value].tensor)), gradient)

    def _is_for_another(self, gradient: int, functions: list[Operation]) -> bool:
        returned = (value for each in functions for value in each.returned.values())
        return any(self._matches(gradient, False, value, False) for value in returned)


def _further_cuts(candidate: list[Operation], reference: list[Operation]) -> list[Operation]:
    """If the candidate cuts off gradients more often than the reference, its cuts on lines that the other lacks."""
    own, other = ([each for each in side if each.role is Role.CUT] for side in (candidate, reference))
    place = lambda each: (each.name, *map(text_of, each.stack[:1]))
    candidate_places, reference_places = set(map(place, own)), set(map(place, other))
    further = [each for each in own if place(each) not in reference_places]
    return further * (len(further) > sum(place(each) not in candidate_places for each in other))
