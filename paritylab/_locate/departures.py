"""Judging each boundary. Both sides had the same inputs and incoming gradients, so only faulty code departs."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from paritylab._core import EPSILON, format_of
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.trace import Gate, OperatorTrace, Scope
from paritylab._judge import policy

_WEAKER = 100.0
"""A departure this many times weaker than the strongest may be a less accurate kernel, and comes after it."""
_BEYOND_DOUBT = 1000.0
"""A departure of this many floors is never taken for a less accurate kernel."""
_HALF_MARGIN = 2.0
"""With its inputs anchored, half-precision code is off by little more than its own last rounding."""
_ORDER = ("forward", "recomputed", "backward")


@dataclass(frozen=True)
class Pair:
    """One pass of the reference, with its twin and the candidate's passes over the same rows."""

    guide: Guide
    reference: OperatorTrace
    twin: OperatorTrace

    @property
    def candidate(self) -> OperatorTrace:
        return self.guide.microbatches[0]

    @property
    def margin(self) -> float:
        return _HALF_MARGIN if self.guide.unit > EPSILON["fp32"] else policy.POLICIES["fp32"].margin

    def floor(self, expected: Tensor | None, twin: Tensor | None) -> float:
        """How far the twin is off, but at least one rounding of the value itself."""
        if expected is None:
            return 0.0
        stored = EPSILON.get(format_of(expected.dtype) or "", 0.0)
        least = max(stored, self.guide.unit) * (0.5 if self.guide.unit > EPSILON["fp32"] else 2) * size(expected)
        moved = gap(twin, expected) if twin is not None and twin.shape == expected.shape else 0.0
        return max(least * bool(stored), moved if moved < math.inf else 0.0)


@dataclass(frozen=True)
class Departure:
    pair: Pair
    way: Literal["forward", "recomputed", "backward"]
    at: Gate | str
    """The module boundary, or the name of the parameter whose gradient departs."""
    position: int
    distance: float
    norm: float
    floor: float
    unused: bool = False
    """It is confined to positions that the loss does not depend on. Kernels differ freely on padding."""

    @property
    def strength(self) -> float:
        return self.distance / self.floor if self.floor else math.inf

    @property
    def is_handed_in(self) -> bool:
        return self.way == "forward" and isinstance(self.at, Gate) and self.at.entering

    @property
    def owner(self) -> Scope:
        """The code that computed the tensor, or that returned its gradient."""
        if isinstance(self.at, str):
            return ()
        scope = self.pair.candidate.crossings[self.at].scope
        if self.way != "backward":
            return scope
        return (*scope, self.at.call) if self.at.entering else scope[:-1]


def _only_unused(pair: Pair, gate: Gate, seen: Tensor, expected: Tensor, limit: float) -> bool:
    gradient = pair.guide.gradient_at(gate, seen.shape)
    if gradient is None or gradient.dim() < 2 or not gradient.any():
        return False
    used = gradient.ne(0).any(-1)
    return gap(seen[used], expected[used]) <= limit


def departures(pair: Pair) -> Iterator[Departure]:
    guide, reference, twin = pair.guide, pair.reference, pair.twin
    gradients = (reference.gradient_at(gate) for gate in reference.crossings)
    spreads = [size(each) / math.sqrt(each.numel()) for each in gradients if each is not None and each.numel() > 1]
    typical = statistics.median(spreads or [0.0])
    for position, (gate, crossing) in enumerate(pair.candidate.crossings.items()):
        first, again = pair.candidate.tensor_at(gate), crossing.again
        repeated = first is not None and again is not None and first.shape == again.shape
        if repeated and (distance := gap(again, first)) > pair.margin * (floor := pair.floor(first, None)):
            yield Departure(pair, "recomputed", gate, position, distance, size(first), floor)
        if (expected := reference.tensor_at(gate)) is None or (seen := guide.tensor_at(gate, expected)) is None:
            continue
        if distance := gap(seen, expected):
            floor = pair.floor(expected, twin.tensor_at(gate))
            # An index that differs in the twin too is a changed top-k choice, and the floor then covers it.
            if distance > pair.margin * floor:
                unused = _only_unused(pair, gate, seen, expected, pair.margin * floor)
                yield Departure(pair, "forward", gate, position, distance, size(expected), floor, unused)
        if not guide.passes_gradient(gate) or not reference.passes_gradient(gate):
            continue
        actual, wanted = guide.gradient_at(gate, expected.shape), reference.gradient_at(gate)
        if distance := gap(actual, wanted):
            floor, norm = pair.floor(wanted, twin.gradient_at(gate)), size(wanted)
            if floor >= policy.ALL_NOISE * norm:  # it may be exactly zero in one kernel and not in another
                floor = max(floor, guide.unit * typical * math.sqrt(expected.numel()))
            if distance > pair.margin * floor:
                yield Departure(pair, "backward", gate, -position, distance, norm, floor)


def of_parameter(pair: Pair, name: str, delivered: Tensor | None, zeros_count: bool) -> list[Departure]:
    """`delivered` is the candidate's gradient. Zeros in place of None are a fault only if `zeros_count`."""
    expected = pair.reference.gradient_of(name)
    if delivered is not None and expected is not None and delivered.shape != expected.shape:
        return []
    extra = zeros_count and expected is None and delivered is not None
    distance = math.inf if extra else gap(delivered, expected)
    floor = pair.floor(expected, pair.twin.gradient_of(name))
    return [Departure(pair, "backward", name, 1, distance, size(expected), floor)] * (distance > pair.margin * floor)


def strong(found: list[Departure], forward_departed: bool) -> list[Departure]:
    """The departures that are strong enough to be the cause, in the order in which they were computed."""
    found = sorted(found, key=lambda each: (_ORDER.index(each.way), each.position, -each.strength))
    if forward_departed:
        found = [each for each in found if each.way == "forward"] or found
    counting = [each for each in found if not each.unused] or found
    least = min(max((each.strength for each in counting), default=0) / _WEAKER, _BEYOND_DOUBT)
    if counting and counting[0].pair.guide.unit > EPSILON["fp32"]:
        least = min(max(each.strength for each in counting) / 2, 4 * _HALF_MARGIN)
    chosen = [each for each in counting if each.strength >= least]
    # A wrong forward pass has another derivative too, which may stand out more.
    forward = [each for each in found if each.way == "forward" and each.strength > 2 * each.pair.margin]
    within = [each for each in forward if chosen and each.owner == chosen[0].owner]
    return within[:1] + chosen if chosen and chosen[0].way == "backward" else chosen
