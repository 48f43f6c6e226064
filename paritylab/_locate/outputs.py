"""A module's output on both sides, over the whole batch."""

import torch
from torch import Tensor

from paritylab._core.errors import ParityError
from paritylab._core.words import listed
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.trace import OperatorTrace


def _stacked(parts: list[Tensor | None]) -> Tensor | None:
    present = [torch.atleast_1d(part) for part in parts if part is not None]
    if len(present) < len(parts) or len(present) == 1:
        return parts[0]
    alike = len({part.shape[1:] for part in present}) == 1
    return torch.cat(present if alike else [part.flatten() for part in present])


def outputs_of(
    name: str, sides: list[tuple[Guide, OperatorTrace]], least_error: float
) -> tuple[Tensor | None, Tensor | None]:
    """The candidate's and the reference's, of the first call and tensor that is off by `least_error`."""
    crossings = sides[0][1].crossings
    gates = [gate for gate in crossings if gate.call[0] == name and not gate.entering]
    if not gates:
        called = list(dict.fromkeys(gate.call[0] for gate in crossings if gate.call[0]))
        raise ParityError(f"No module named {name!r} returns a tensor. These do: {listed(called, 8)}.")
    found = []
    for gate in gates:
        expected = [own.tensor_at(gate) for _, own in sides]
        seen = [like if like is None else guide.joined_at(gate, like) for (guide, _), like in zip(sides, expected)]
        found.append((_stacked(seen), _stacked(expected)))
    departs = (
        (seen, expected)
        for seen, expected in found
        if seen is not None and expected is not None and gap(seen, expected) >= least_error * size(expected)
    )
    return next(departs, found[0])
