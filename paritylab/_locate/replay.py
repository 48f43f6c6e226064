"""One pass of the candidate, which the reference then replays with the candidate's tensors at each module."""

import dataclasses
import functools

from paritylab._backends.in_process.inquiry import RerunContext
from paritylab._core import EPSILON, LOSS
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.trace import OperatorTrace
from paritylab._locate.departures import Pair
from paritylab._locate.watching import Watch
from paritylab._measure import Snapshot, Variation
from paritylab._measure.derived import as_the_optimizer_sees

_SAME_LOSS = 16
"""Two ways to split the batch are the same maths if their fp32 losses agree to this many rounding units."""


class Replay:
    def __init__(self, context: RerunContext, watch: Watch, step: int) -> None:
        self.context, self.watch, self.step = context, watch, step
        self.reruns, self.terms = context.anchored(step), context.loop.terms
        self.unit = EPSILON[self.terms.compute]

    def as_compared(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot of the candidate, under the reference's names."""
        snapshot = self.context.converted.converted(snapshot) if self.context.converted else snapshot
        return as_the_optimizer_sees(snapshot) if self.terms.one_clips else snapshot

    def trace(self, parameters: frozenset[str], operators: bool = True) -> tuple[Snapshot, dict[int, OperatorTrace]]:
        snapshot, self._traces = self.watch.trace_candidate(self.step, parameters, operators)
        self._loss_scale = snapshot.facts.loss_scale
        return self.as_compared(snapshot), self._traces

    @functools.cached_property
    def _plan(self) -> tuple[Variation, dict[int, list[int]]]:
        """How the reference splits the batch, and the candidate's microbatches in each of its own."""
        candidate, reference = self.terms.candidate.total_microbatches, self.terms.reference.total_microbatches
        alike = {microbatch: [microbatch] for microbatch in range(candidate)}
        if candidate == reference and not (self.terms.fp16 or self.terms.one_clips):
            return Variation(), alike
        whole = self.reruns.anchored(self._loss_scale, self.terms.one_clips, trace=False).tensor(LOSS)
        if candidate == reference:
            return Variation(), alike
        # Split alike, every tensor has a counterpart. But that is other maths if rows are mixed, as by BatchNorm.
        rerun = self.reruns.backward(split := Variation(microbatches=tuple(range(candidate))))
        losses = float(whole), float(rerun.tensor(LOSS) if rerun else "inf")  # type: ignore[arg-type]
        allowed = self.unit / 8 if self.terms.half_compute else self.unit * _SAME_LOSS
        if candidate % reference or abs(losses[1] - losses[0]) <= allowed * abs(losses[0]):
            return split, alike
        count = candidate // reference
        return Variation(), {
            microbatch: list(range(microbatch * count, (microbatch + 1) * count)) for microbatch in range(reference)
        }

    def _guides(self) -> dict[int, Guide]:
        return {
            own: Guide([self._traces[microbatch] for microbatch in group], self.unit)
            for own, group in self._plan[1].items()
        }

    def alone(self) -> list[tuple[Guide, OperatorTrace]]:
        """The reference's own pass, without the candidate's tensors at module boundaries."""
        _, own = self.watch.trace_reference(self.reruns, self._plan[0], {}, self.unit, operators=False)
        return [(guide, own[microbatch]) for microbatch, guide in self._guides().items()]

    def replay(self, parameters: frozenset[str]) -> tuple[Snapshot | None, list[Pair]]:
        variation, groups = self._plan
        perturbed = dataclasses.replace(variation, perturbation=self.unit / (2 if self.terms.half_compute else 1))
        snapshot, own = self.watch.trace_reference(self.reruns, variation, groups, self.unit, parameters=parameters)
        if snapshot is None:
            return None, []
        _, twin = self.watch.trace_reference(self.reruns, perturbed, groups, self.unit, parameters=parameters)
        return snapshot, [
            Pair(guide, own[microbatch], twin.get(microbatch, own[microbatch]))
            for microbatch, guide in self._guides().items()
        ]
