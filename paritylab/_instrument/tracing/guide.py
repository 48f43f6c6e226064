"""The candidate's operator traces of the rows that one pass of the reference gets."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from paritylab._instrument.tracing.distances import is_reordered, joined
from paritylab._instrument.tracing.trace import LOSS_GATE, Gate, OperatorTrace


class Guide:
    def __init__(
        self, microbatches: list[OperatorTrace], unit: float, order: Sequence[int] = (), with_scalars: bool = True
    ) -> None:
        """`order` gives, for each of the reference's rows, its place among the rows of the microbatches."""
        self.microbatches, self.unit, self._order, self._with_scalars = microbatches, unit, order, with_scalars

    @functools.cached_property
    def weights(self) -> list[float]:
        gradients = [microbatch.gradient_at(LOSS_GATE) for microbatch in self.microbatches]
        return [1.0 if gradient is None else float(gradient) for gradient in gradients]

    def joined_at(self, gate: Gate, like: Tensor) -> Tensor | None:
        return joined([each.tensor_at(gate) for each in self.microbatches], like.shape, self.weights, self._order)

    def tensor_at(self, gate: Gate, like: Tensor) -> Tensor | None:
        """None where the candidate has no such tensor, or one that cannot mean the same as `like`."""
        if not like.dim() and not self._with_scalars:
            return None
        if (found := self.joined_at(gate, like)) is None or found.is_floating_point() != like.is_floating_point():
            return None
        return None if is_reordered(found, like, self.unit) else found

    def passes_gradient(self, gate: Gate) -> bool:
        return all(microbatch.passes_gradient(gate) for microbatch in self.microbatches)

    def gradient_at(self, gate: Gate, shape: torch.Size) -> Tensor | None:
        return joined([microbatch.gradient_at(gate) for microbatch in self.microbatches], shape, None, self._order)

    def value(self, index: int, like: Tensor, of_gradient: bool) -> Tensor | None:
        """A value of the first microbatch, joined with the same value of the others if they ran the same operators."""
        alike = [
            each.values[index] for each in self.microbatches if len(each.values) == len(self.microbatches[0].values)
        ]
        chunks = [value.gradient if of_gradient else value.tensor for value in alike]
        if len(self.microbatches) == 1:
            return chunks[0] if chunks[0] is not None and chunks[0].numel() == like.numel() else None
        return joined(chunks, like.shape, None if of_gradient else self.weights, self._order)
