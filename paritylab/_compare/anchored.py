"""The anchored comparator, for recipes and scripts alike. It judges each step on its own, from the candidate's state.

Invariants:
- A tensor is compared before the reference is given the candidate's value of it, so anchoring hides nothing.
- The backend measures and the rules in `_judge` decide. This package only carries numbers from one to the other.
- `_diagnose` is called only to describe what has departed, and so cannot change a verdict.
"""

from paritylab._compare.anchored_backward import BackwardComparator
from paritylab._compare.anchored_update import UpdateComparator
from paritylab._compare.backend import Attributes, Backend
from paritylab._compare.side import Start
from paritylab._compare.starts import judge_start
from paritylab._compare.state import ComparisonState, StepContext
from paritylab._core import Key, Kind, listed
from paritylab._judge import Terms
from paritylab._judge.rules import runs
from paritylab._measure import ROOT


class AnchoredComparator:
    def __init__(self, state: ComparisonState, backend: Backend) -> None:
        self.state, self.backend = state, backend
        self._updates = UpdateComparator(state, backend)
        self._differed: dict[Key, None] = {}

    def _note_attributes(self, attributes: Attributes) -> None:
        """An attribute that differs is no finding, since it may mean something else on the two sides."""
        self._differed |= dict.fromkeys(key for key, agrees in attributes.items() if not agrees)

    def begin(self, candidate: Start, reference: Start, terms: Terms, attributes: Attributes) -> None:
        same = {name for name, kind in reference.module_kinds.items() if candidate.module_kinds.get(name) == kind}
        same_class = frozenset(name or ROOT for name in same if name.rpartition(".")[0] in same)
        self._backward = BackwardComparator(self.state, self.backend, same_class)
        self._note_attributes(attributes)
        self.backend.begin(candidate, terms, attributes)

    def begin_step(self, step: int, terms: Terms) -> None:
        if not self.state.over and (starts := self.backend.begin_step(step, terms)):
            judge_start(self.state, step, *starts, terms)

    def backward(self, context: StepContext) -> None:
        state = self.state
        if state.over or not (anchored := self.backend.backward(context)):
            self._updates.prepare(context)
            return
        state.capture(context.step, "backward", anchored.candidate, anchored.reference)
        if anchored.clipping:
            state.capture(context.step, "clipping", anchored.candidate, anchored.clipping.reference)
        if context.reference is None:
            context.expected, context.anchored_equal = anchored.reference.facts, anchored.same_bits
        overflowed = anchored.overflowed or anchored.reference_overflowed
        if doubt := runs.not_finite(context.step, anchored.gaps, overflowed):
            state.give_up(doubt)
            return
        lone = [key for key in anchored.candidate.keys(Kind.GRADIENT) if key not in anchored.reference]
        zeros = frozenset(key.name for key in {*lone} - {*state.nonzero(anchored.candidate, lone)})
        self._updates.prepare(context, anchored, zeros)
        attributes = self._backward.judge(context, anchored)
        if anchored.clipping and not (overflowed or state.over or (context.reference and context.identical)):
            self._updates.judge_clipping(anchored, anchored.clipping)
        if not state.over:
            self.backend.end_backward(context, zeros, attributes)

    def update(self, context: StepContext) -> None:
        if self.state.over or not (update := self.backend.update(context)):
            return
        self.state.capture(context.step, "update", update.candidate, update.reference)
        context.anchored, context.anchored_equal = update.reference, update.same_bits
        if context.reference is None:
            context.expected = update.reference.facts
        self._note_attributes(self._updates.judge(context, update))

    def close(self) -> None:
        self._backward.close()
        if names := listed([key.label for key in self._differed]):
            unchecked = (
                "These module attributes differ between the sides, and only their effect on the results was "
                f"compared: {names}."
            )
            self.state.remarks.unchecked.append(unchecked)
