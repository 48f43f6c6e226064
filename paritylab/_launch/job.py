"""What the caller's process sends to the workers, and the events that come back."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paritylab._core import World
from paritylab._core.upcast import Upcast
from paritylab._launch.placement import Placement
from paritylab._launch.serialization import serialized
from paritylab._launch.settings import Settings
from paritylab._result import StepRecord
from paritylab._result.live import News
from paritylab.recipe import Recipe

SIDES = ("reference", "candidate")


@dataclass(frozen=True, kw_only=True)
class Job:
    main: Callable[["Job", World, Callable[["Event"], None], Callable[[int], None]], None]
    """What each worker runs, as `main(job, world, emit, gate)`. `gate(step)` returns once the run is not paused."""
    recipes: dict[str, bytes]
    """Pickled, by side and without their data. Each copy of a model is built from a fresh unpickling."""
    data: dict[str, bytes]
    """The candidate's is absent where it is the reference's."""
    same_code: bool = True
    """Both have the same model and loss, which then need not be tried in fp64."""
    convert: bytes | None = None
    settings: Settings
    """The settings without `convert`, which is sent separately since it needs cloudpickle."""
    placement: Placement
    directory: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    import_path: list[str] = field(default_factory=lambda: list(map(str, sys.path)))
    caller: int = field(default_factory=os.getpid)
    """The process id of the caller."""
    reference_steps: list[bytes] | None = None
    """The reference's steps from an earlier run. An empty list asks for them."""
    upcast: Upcast | None = None
    inquiry: bytes | None = None
    """A pickled `Inquiry`, whose answer is the run's only event."""


def new_job(main: Any, sides: dict[str, Recipe], settings: Settings, placement: Placement, label: str = "") -> Job:
    """`label` is what errors call the one recipe, if that is not its key in `sides`."""
    first, *_ = sides.values()
    own_data = {side: each.data for side, each in sides.items() if side != "candidate" or each.data is not first.data}
    bare = {side: recipe.replace(data=()) for side, recipe in sides.items()}
    recipes = {side: serialized(recipe, label or side, vars(recipe)) for side, recipe in bare.items()}
    data = {side: serialized(data, label or side, {"data": data}) for side, data in own_data.items()}
    return Job(main=main, recipes=recipes, data=data, settings=replace(settings, convert=None), placement=placement)


@dataclass(frozen=True)
class Ready:
    about: dict[str, Any]
    """Fields of the result's `About` that only now are known. `environment` adds to what is there."""


@dataclass(frozen=True)
class Stepped:
    record: StepRecord
    last: bool
    reference_step: bytes | None = None
    upcast: bool = False
    """The record is of the upcast run."""


@dataclass(frozen=True)
class Answered:
    pickled: bytes
    """It is pickled beforehand, since a connection would send tensors as shared memory."""


@dataclass(frozen=True)
class Said:
    kind: Literal["activity", "announcement", "output", "log", "warning"]
    """Which job is running, what is about to be run, what a worker printed, or what it logged or warned of."""
    text: str


@dataclass(frozen=True)
class Failed:
    message: str
    frames: list[tuple[str, int, str]] = field(default_factory=list)
    """Of the user's traceback. The caller adds the source lines, since only it has those of notebook cells."""
    exception: str = ""


@dataclass(frozen=True)
class Restarted:
    """The steps so far are void, and are judged again."""

    upcast: bool
    """Only those of the upcast run are."""


Event = Ready | Stepped | Restarted | Answered | Said | Failed | News


class Gate:
    """Holds a run back between steps while the user has paused it."""

    def __init__(self) -> None:
        self._paused, self._single_steps = False, 0

    def wait(self, has_command: Callable[[], bool], next_command: Callable[[], str]) -> None:
        """`next_command` blocks until there is a "pause", "step" or "resume"."""
        while has_command() or (self._paused and not self._single_steps):
            self._paused = (command := next_command()) != "resume"
            self._single_steps = self._single_steps + 1 if command == "step" else 0
        self._single_steps = max(self._single_steps - 1, 0)
