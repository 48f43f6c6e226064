"""A side is anything that yields steps: a recipe, a recording, a tape."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from paritylab._core import Kind
from paritylab._judge import Declared
from paritylab._measure import Snapshot


@dataclass
class Start:
    """A side as it stands before its first step."""

    state: Snapshot
    ties: dict[str, str]
    """Each further name of a shared parameter, with its first name."""
    owners: dict[int, list[str]]
    """For each rank, the parameters that it updates."""
    shapes: dict[str, tuple[int, ...]]
    """The shapes of the parameters, which their sketches do not show."""
    module_kinds: dict[str, str] = field(default_factory=dict)
    convertible: bool = True
    """Whether the user could pass `convert=` for this side, so that advice may suggest it."""


def parameter_shapes(state: Snapshot) -> dict[str, tuple[int, ...]]:
    return {key.name: state.shape(key) for key in state.keys(Kind.PARAMETER)}


class Side(Protocol):
    """For each step in order: `resume`, `backward`, `update`. A snapshot is valid until the next call."""

    @property
    def declared(self) -> Declared:
        """The side's formats and its split of the batch, as of the last `backward`."""

    def start(self) -> Start: ...

    def resume(self, step: int, check: Callable[[Snapshot, Snapshot], None] | None = None) -> None:
        """If the side saves and loads before this step, do so, and `check` what it loaded against what it saved."""

    def backward(self, step: int) -> Snapshot:
        """The loss, the gradients before and after clipping, and the state that the forward passes leave."""

    def update(self, step: int) -> Snapshot:
        """All state, once the optimizer has stepped."""

    def unread(self) -> list[str]:
        """After the last step: a sentence for each thing that changed, but was not read."""
