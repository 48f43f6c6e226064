"""From the candidate's passes and the reference's replay of them, to the place of a finding."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from paritylab._core import Key, Kind, Place
from paritylab._diagnose.patterns import Pattern
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.trace import total
from paritylab._locate.departures import Pair, departures, of_parameter, strong
from paritylab._locate.naming import place_of
from paritylab._result import Finding

SHOWS = 0.3
"""An experiment shows a finding if it leaves this share of its error."""


class Gradient(NamedTuple):
    """The gradient of the finding's parameter."""

    key: Key
    seen: Tensor | None
    """The candidate's, as it ends up in .grad."""
    expected: Tensor | None
    """The reference's, as it ends up in .grad after the replay."""
    delivered: list[Tensor | None] | None
    """For each pair, the candidate's as autograd gave it. None if it is sharded while it is in use."""
    afterwards: Callable[[Tensor | None, Tensor | None], Place]
    """Takes the delivered and the expected one, if the fault comes after autograd."""


def place_in_passes(finding: Finding, pairs: list[Pair], gradient: Gradient | None) -> Place:
    found = [departure for pair in pairs for departure in departures(pair)]
    if gradient:
        key, seen, expected, delivered, afterwards = gradient
        actual = total([each for each in delivered or () if each is not None])
        wanted = total([each for pair in pairs if (each := pair.reference.gradient_of(key.name)) is not None])
        remains = math.inf if (seen is None) != (expected is None) else gap(seen, expected)
        agrees = (actual is None) == (wanted is None) and gap(actual, wanted) < SHOWS * min(remains, 1e30)
        agrees &= remains < math.inf or gap(actual, wanted) <= SHOWS * size(wanted)
        if remains > SHOWS * min(finding.error, 1.0) * size(expected) and (not found if delivered is None else agrees):
            return afterwards(actual, expected)
        for pair, own in zip(pairs, delivered or ()):
            found += of_parameter(pair, key.name, own, finding.signature == Pattern.ZERO_FOR_NONE.value)
    if not (chosen := strong(found, finding.phase in (Kind.OUTPUT.phase, Kind.LOSS.phase))):
        cause = "With the same inputs and incoming gradients on both sides, every module agrees to within rounding."
        return Place(step=finding.step, part="unknown", cause=cause)
    return place_of(finding.step, chosen)
