"""A side is anything that yields steps: a recipe, a recording, a tape."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from paritylab._core.keys import Kind
from paritylab._judge.terms import Declared
from paritylab._measure.snapshot import Snapshot


@dataclass
class Start:
    """A side as it stands before its first step."""

    state: Snapshot
    ties: dict[str, str]
    """Each further name of a shared parameter, with its first name."""
    owners: dict[int, list[str]]
    """For each rank, the parameters that it updates."""
    shapes: dict[str, tuple[int, ...]]
    """Of the parameters, which a sketch does not show."""
    module_kinds: dict[str, str] = field(default_factory=dict)
    convertible: bool = True
    """Whether `convert=` could be given for it."""


def parameter_shapes(state: Snapshot) -> dict[str, tuple[int, ...]]:
    return {key.name: state.shape(key) for key in state.keys(Kind.PARAMETER)}


class Side(Protocol):
    """For each step in turn: `resume`, `backward`, `update`. A reading holds until the side's next call."""

    @property
    def declared(self) -> Declared:
        """As of the last `backward`."""

    def start(self) -> Start: ...

    def resume(self, step: int, check: Callable[[Snapshot, Snapshot], None] | None = None) -> None:
        """If the side saves and loads before this step, do so, and `check` what it loaded against what it saved."""

    def backward(self, step: int) -> Snapshot:
        """The loss, the gradients before and after clipping, and the state that the forward passes leave."""

    def update(self, step: int) -> Snapshot:
        """All state, once the optimizer has stepped."""

    def unread(self) -> list[str]:
        """After the last step: a sentence for each thing that changed, but was not read."""
