"""What `result.inspect()` returns."""

import os
import textwrap
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paritylab._core import Key, ParityError, named_tensors
from paritylab._core.files import write_whole
from paritylab._instrument.tracing.distances import gap, size
from paritylab._locate.capture import Capture, on_host
from paritylab._result import place_named
from paritylab._views import inspected, located

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Inspection:
    """One tensor of one step from both sides, whole and on the CPU, with all that the step began with."""

    def __init__(self, step: int, key: Key, capture: Capture) -> None:
        self.step, (self.phase, self.tensor) = step, key.shown
        self.reference: Tensor | None = capture.reference
        """As it was judged: computed from the candidate's state, if the steps were anchored. None if it has none."""
        self.candidate: Tensor | None = capture.candidate
        """Where the ranks' replicas differ, the one that is furthest off."""
        self.replicas: dict[int, Tensor] = capture.replicas
        """The candidate's by rank, if they differ."""
        self.batch: Any = capture.batch
        self.state: dict[str, Tensor] = capture.state
        """Parameters and buffers under their own names; the rest under "optimizer.", "attribute." and "tracked."."""
        self._shards = capture.shards

    @property
    def difference(self) -> Tensor:
        """The candidate's less the reference's, in at least fp32."""
        if self.candidate is None or self.reference is None or self.candidate.shape != self.reference.shape:
            raise ParityError(f"There is no difference to take. {self._facts[0]}")
        wide = torch.promote_types(torch.promote_types(self.candidate.dtype, self.reference.dtype), torch.float32)
        return self.candidate.to(wide) - self.reference.to(wide)

    @property
    def rank_errors(self) -> dict[int, float]:
        """The error of each rank's replica or shard, relative to the whole tensor. Empty if all ranks hold the same."""
        seen, expected = self.candidate, self.reference
        if seen is None or expected is None or seen.shape != expected.shape:
            return {}
        errors = {rank: gap(replica, expected) for rank, replica in self.replicas.items()}
        errors = errors or {rank: gap(region.of(seen), region.of(expected)) for rank, region in self._shards}
        return {rank: error / (size(expected) or 1) for rank, error in errors.items()}

    def plot(self) -> "Figure":
        """Both tensors and their difference, one against the other, and the error by row, column and rank."""
        if (drawing := inspected.figure(self.reference, self.candidate, self.rank_errors)) is None:
            raise ParityError(f"There is nothing to draw. {self._facts[0]}")
        return drawing

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file: `reference`, `candidate`, `replica.<rank>`, `batch...` and `state.<name>`."""
        from safetensors.torch import save_file

        named = {"reference": self.reference, "candidate": self.candidate, **named_tensors(self.batch)}
        named |= {f"replica.{rank}": tensor for rank, tensor in self.replicas.items()}
        named |= {f"state.{name}": tensor for name, tensor in self.state.items()}
        tensors = {name: on_host(tensor.to_dense()) for name, tensor in named.items() if tensor is not None}
        about = {"step": str(self.step), "phase": self.phase, "tensor": self.tensor}

        def write(file: Any) -> None:
            file.touch()  # safetensors reports a folder that cannot be written to in words of its own
            save_file(tensors, file, about)

        write_whole(path, write)

    @property
    def _headline(self) -> str:
        return f"Step {self.step}, {place_named(self.phase, self.tensor)}."

    @property
    def _facts(self) -> list[str]:
        return inspected.facts(self.reference, self.candidate, self.rank_errors)

    def __repr__(self) -> str:
        lines = (textwrap.fill(fact, 110, initial_indent="  ", subsequent_indent="    ") for fact in self._facts)
        return "\n".join([self._headline, *lines])

    def _repr_html_(self) -> str:
        drawing = inspected.figure(self.reference, self.candidate, self.rank_errors)
        return located.render("inspection", self._headline, self._facts, drawing and inspected.as_image(drawing))
