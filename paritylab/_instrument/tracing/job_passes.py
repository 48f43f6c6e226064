"""The passes of two jobs, which cut and order a batch as they like, matched by their rows."""

import functools
import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.trace import OperatorTrace

FOLDER = "probe"
"""The subfolder of a temporary tape that holds the passes."""


@dataclass(kw_only=True)
class JobPass:
    """One rank's forward passes up to a backward pass, together with that backward pass."""

    substep: int
    rank: int
    index: int
    rows: list[tuple[int, ...]]
    """Digests of the rows that the first call of a model was given."""
    averaged: bool
    """A wrapper averages the gradients over the ranks."""
    calls: list[dict[str, Any]]
    """The tensors that each call of a model was given."""
    compiled: bool = False
    trace_file: Path | None = None
    root: float = 0.0
    """The loss as it went into backward, without a scaler's factor."""
    divisor: float = 1.0
    """What its gradients have been divided by, to be in units of the whole batch's loss."""

    @functools.cached_property
    def trace(self) -> OperatorTrace | None:
        """It holds every value of the pass, so a rank loads only those of the passes that have its own rows."""
        return pickle.loads(self.trace_file.read_bytes()) if self.trace_file else None

    def divide_by(self, divisor: float) -> None:
        for value in self.trace.values if divisor != self.divisor and self.trace else ():
            value.gradient = None if value.gradient is None else value.gradient * (self.divisor / divisor)
        self.divisor = divisor


def save(tape: Path, name: str, value: Any) -> Path:
    (tape / FOLDER).mkdir(parents=True, exist_ok=True)
    with (path := tape / FOLDER / name).open("wb") as file:
        pickle.dump(value, file)
    return path


def saved(tape: Path, pattern: str) -> list[Any]:
    """These pickles are safe to load: a job of this very rerun has just written them into a private folder."""
    return [pickle.loads(file.read_bytes()) for file in sorted((tape / FOLDER).glob(pattern))]


def passes_in(tape: Path, substep: int) -> list[JobPass]:
    return sorted(saved(tape, f"pass-{substep}-*"), key=lambda each: (each.rank, each.index))


def distinct(passes: list[JobPass]) -> list[JobPass]:
    """Tensor-parallel ranks have the same rows, so only the first one's passes are kept."""
    reporters: dict[Any, int] = {}
    for each in passes:
        if each.index == 0:
            reporters.setdefault(tuple(each.rows) or each.rank, each.rank)
    return [each for each in passes if each.rank in reporters.values()]


def counterparts(own: JobPass, led: list[JobPass]) -> list[JobPass]:
    """The other job's passes that between them have exactly these rows. Empty if there are none."""
    same = [each for each in led if each.rows == own.rows]
    if same:
        return [next((each for each in same if (each.rank, each.index) == (own.rank, own.index)), same[0])]
    wanted = Counter(own.rows)
    within = [each for each in distinct(led) if each.rows and Counter(each.rows) <= wanted]
    return within if len(within) > 1 and Counter(row for each in within for row in each.rows) == wanted else []


def guide_of(own: JobPass, microbatches: list[JobPass], unit: float) -> Guide:
    places = defaultdict(list)
    for place, row in enumerate(row for microbatch in microbatches for row in microbatch.rows):
        places[row].append(place)
    order = [places[row].pop(0) for row in own.rows]
    alike = len(microbatches) == 1  # a script weights each microbatch's loss in its own way
    return Guide([each.trace for each in microbatches if each.trace], unit, order=order, with_scalars=alike)


def bring_to_units(own: JobPass, microbatches: list[JobPass], led: list[JobPass]) -> None:
    """A loop that reduces its gradients by hand may add them up, having divided its loss. The losses tell which."""
    ranks = len({each.rank for each in distinct(led)})
    total, wanted = sum(microbatch.root for microbatch in microbatches), own.root / own.divisor
    choices = [ranks] if microbatches[0].averaged else [ranks, 1]
    for microbatch in microbatches:
        microbatch.divide_by(min(choices, key=lambda choice: abs(total / choice - wanted)))
