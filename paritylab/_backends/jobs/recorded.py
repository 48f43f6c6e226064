"""A recording as a side."""

import dataclasses
from collections.abc import Callable
from typing import Any

from paritylab._compare.side import Start
from paritylab._core import GRADIENTS, STATE, Kind, coarsest, is_half
from paritylab._judge import Declared
from paritylab._measure import Snapshot
from paritylab._store.recording import Recording


def declared_by(about: dict[str, str], ranks: int, given: str | None, of_recipe: str | None = None) -> Declared:
    """From what a job says about itself, and any coarser format that the user or a recipe has declared."""
    compute = coarsest(given, about["precision"], of_recipe)
    start = compute if is_half(compute) else None  # master weights may have been rounded before they were seen
    weights, optimizer, device = about["weights"], about["optimizer"], about["device"]
    return Declared(compute=compute, start=start, weights=weights, ranks=ranks, optimizer=optimizer, device=device)


class RecordedSide:
    def __init__(self, label: str, recording: Recording, precision: str | None) -> None:
        """`precision` is a coarser format that the recorder could not see."""
        self.label, self.recording = label, recording
        self.first_step = 0
        """The number, in the comparison, of the recording's first step."""
        self.headers: list[dict[str, Any]] = []
        """Each rank's header for the step of the last `backward`."""
        declared = declared_by(recording.about, recording.ranks, precision)
        self.declared = dataclasses.replace(declared, smooth=recording.smooth)

    def start(self) -> Start:
        return Start(self.recording.state_before(0), self.recording.ties, self.recording.owners, self.recording.shapes)

    def start_at(self, step: int) -> Start:
        return dataclasses.replace(self.start(), state=self.recording.state_before(step - self.first_step))

    def resume(self, step: int, check: Callable[[Snapshot, Snapshot], None] | None = None) -> None:
        """A resumed job makes a recording of its own."""

    def backward(self, step: int) -> Snapshot:
        self._step, self.headers = self.recording.read(step - self.first_step)
        first = self.headers[0]
        clips = first["clips_inside"] or bool(self._step.keys(Kind.CLIPPED))
        self.declared = dataclasses.replace(self.declared, microbatches=max(first["backward_passes"], 1), clips=clips)
        return self._step.part(Kind.LOSS, *GRADIENTS)

    def update(self, step: int) -> Snapshot:
        return self._step.part(*STATE)

    def unread(self) -> list[str]:
        return [f"In the {self.label}: {remark}" for remark in self.recording.remarks]
