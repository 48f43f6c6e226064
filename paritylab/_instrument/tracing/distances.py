"""Distances between whole tensors on the host, and joining those of a split batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paritylab._core.precision import widest_float
from paritylab._instrument.tracing.trace import total

_MASKED = 1e30
"""Masks hold infinity or the largest finite number, and mean the same by either."""


def _wide(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).to(
        widest_float(tensor.device)
    )


def size(tensor: Tensor | None) -> float:
    if tensor is None:
        return 0.0
    norm = float(torch.linalg.vector_norm(wide := _wide(tensor)))
    return norm if norm < _MASKED else float(torch.linalg.vector_norm(wide.where(wide.abs() < _MASKED, 0)))


def gap(seen: Tensor | None, expected: Tensor | None) -> float:
    """A tensor that is absent counts as zeros."""
    if seen is None or expected is None:
        present = expected if seen is None else seen
        return math.inf if present is not None and not present.isfinite().all() else size(present)
    actual, wanted = _wide(seen).reshape(-1), _wide(expected).reshape(-1)
    if (norm := float(torch.linalg.vector_norm(actual - wanted))) < _MASKED:
        return norm
    actual, wanted = actual.clamp(-_MASKED, _MASKED), wanted.clamp(-_MASKED, _MASKED)
    difference = (actual - wanted).masked_fill(actual.isnan() & wanted.isnan(), 0)
    norm = float(torch.linalg.vector_norm(difference))
    return norm if norm < _MASKED else math.inf


def is_reordered(seen: Tensor, expected: Tensor, unit: float) -> bool:
    """The same values in other places, as rows that are sorted by expert and permuted heads are."""
    length, error = size(expected), gap(seen, expected)
    if seen.is_complex() or not 0.1 * length < error < math.inf or abs(size(seen) - length) > 8 * unit * length:
        return False
    return gap(seen.reshape(-1).sort().values, expected.reshape(-1).sort().values) < min(8 * unit * length, error / 20)


def joined(
    chunks: list[Tensor | None], shape: torch.Size, weights: list[float] | None, order: Sequence[int] = ()
) -> Tensor | None:
    """Join the microbatches' values into this shape, with the rows in `order`. Gradients have no `weights`."""
    present = [chunk for chunk in chunks if chunk is not None]
    if len(present) < len(chunks) or not present:
        return total(present) if weights is None and all(chunk.shape == shape for chunk in present) else None
    if all(chunk.shape == shape for chunk in present):
        if weights is None or len(present) == 1:
            return total(present)
        if not shape and present[0].is_floating_point():
            return total([chunk * (weight / (sum(weights) or 1)) for chunk, weight in zip(present, weights)])
        return present[0] if all(torch.equal(chunk, present[0]) for chunk in present) else None
    for dim in range(len(shape) if all(chunk.dim() == len(shape) for chunk in present) else 0):
        rest = (*shape[:dim], *shape[dim + 1 :])
        fits = all((*chunk.shape[:dim], *chunk.shape[dim + 1 :]) == rest for chunk in present)
        if fits and sum(chunk.shape[dim] for chunk in present) == shape[dim]:
            whole = torch.cat(present, dim)
            if not order or shape[dim] % len(order):
                return whole
            return whole.unflatten(dim, (len(order), -1)).index_select(dim, torch.tensor(order)).flatten(dim, dim + 1)
    return None
