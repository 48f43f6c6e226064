import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from paritylab._core import counted
from paritylab._measure import ROOT

PHASES = ("init", "input", "forward", "loss", "gradient", "optimizer", "parameter", "buffer", "tracked")


def phase_order(phase: str) -> int:
    return PHASES.index(phase) if phase in PHASES else len(PHASES)


def place_named(phase: str, tensor: str) -> str:
    name, _, entry = tensor.rpartition(".")
    if phase == "gradient" and name and entry == "clipped":
        return f"the clipped gradient of {name}"
    return {
        "init": f"the starting value of {tensor}",
        "input": f"the model's input {tensor.removeprefix('input.')}",
        "forward": "the model's output" if tensor == ROOT else f"the output of {tensor}",
        "loss": "the loss",
        "gradient": f"the gradient of {tensor}",
        "optimizer": f"the optimizer's {entry}" + f" for {name}" * bool(name),
        "tracked": f"the tracked tensor {tensor}",
    }.get(phase, f"the {phase} {tensor}")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A place where the candidate left the reference, and what it looks like."""

    step: int
    """The first step that was wrong."""
    phase: str
    tensor: str
    candidate_tensor: str | None = None
    """The candidate's own name for it, where `convert` gave it another."""
    rank: int | None = None
    """The rank whose values are furthest off. None where the ranks cannot be told apart."""
    error: float
    """Relative to the reference's norm. Under a fixed tolerance, the atol that passing would need."""
    limit: float
    """The largest error that would have passed."""
    is_absolute: bool = False
    """A fixed tolerance made this finding, so `error` and `limit` are values of atol."""
    signature: str = "unknown"
    rule: str = ""
    """The judge's rule that made this finding, such as "beyond_floor". Empty in a result that an old release saved."""
    upcast: bool = False
    """It showed in the run that was upcast to fp32, and its numbers are from that run."""
    detected_at: int
    """The step at which the evidence sufficed."""
    cause: str = ""
    known_cause: str = ""
    """A well-known mistake, such as "clipping skipped", if applying it to the reference gave the candidate's values."""
    advice: str = ""
    module: str | None = None
    """The module whose output departs although its inputs agree. For other faults, see `result.locate()`."""
    ratio: float | None = None
    other: str | None = None
    """The tensor whose values this one holds."""
    index: tuple[int, ...] | None = None
    """The position of the worst element."""
    rows: tuple[int, int] | None = None
    """The first and last affected row, if the others agree."""
    rank_errors: tuple[tuple[int, float], ...] = ()
    """The error of each rank's replica or shard."""
    effects: tuple[str, ...] = field(default=(), repr=False)
    """Other tensors that departed with it or because of it, as 'phase: name'."""
    error_map: tuple[tuple[float, ...], ...] = field(default=(), repr=False)
    """The absolute error over the tensor, as a matrix of block maxima."""
    shape: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def series(self) -> tuple[str, str]:
        return self.phase, self.tensor

    @property
    def pattern(self) -> str:
        """The signature, as a sentence has it."""
        return "no known pattern" if self.signature == "unknown" else self.signature

    @property
    def where(self) -> str:
        place = place_named(self.phase, self.tensor)
        place += f" (the candidate's {self.candidate_tensor})" if self.candidate_tensor else ""
        return f"step {self.step}, in {place}" + ("" if self.rank is None else f" on rank {self.rank}")

    @property
    def details(self) -> list[str]:
        lines = []
        if self.is_absolute:
            lines.append(f"It would need atol={self.error:.3g} to pass, and has atol={self.limit:.3g}.")
        elif 0 < self.limit < self.error < math.inf and self.signature != "different setting":
            rounding = "fp32 rounding" if self.upcast else "rounding"
            lines.append(f"Its relative error is {self.error:.3g}, and {rounding} explains at most {self.limit:.3g}.")
        if self.detected_at != self.step:
            lines.append(f"It was confirmed at step {self.detected_at}.")
        if self.index:
            row = "row" if len(self.index) > 1 else "element"
            rows = f"; only {row}s {self.rows[0]} to {self.rows[1]} are affected" if self.rows else ""
            rows = f"; only {row} {self.rows[0]} is affected" if self.rows and self.rows[0] == self.rows[1] else rows
            lines.append(f"The worst element is {list(self.index)}{rows}.")
        if self.effects:
            lines.append(f"{counted(len(self.effects), 'more tensor')} went wrong with it or after it.")
        return lines

    def next_step(self, is_located: bool) -> str:
        """The advice, unless it asks for a line that has been found."""
        return "" if is_located and "locate()" in self.advice else self.advice

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(textwrap.fill(str(self), 110))

    def __str__(self) -> str:
        return " ".join([f"At {self.where} ({self.signature}).", self.cause, *self.details, self.advice]).strip()
