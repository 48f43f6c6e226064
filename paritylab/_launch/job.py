"""What the caller's process sends to the workers, and the events that come back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paritylab._core.world import World
from paritylab._launch.placement import Placement
from paritylab._result.log import StepRecord
from paritylab._result.tolerance import Tolerance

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
    same_start: bool = False
    drift: bool = True
    steps: int
    tolerance: str | Tolerance = "auto"
    stop_at_first: bool = False
    deterministic: bool
    placement: Placement
    timeout: float
    directory: str
    environment: dict[str, str]
    import_path: list[str]
    caller: int
    """The process id of the caller."""
    reference_steps: list[bytes] | None = None
    """The reference's steps from an earlier run. An empty list asks for them."""
    inquiry: bytes | None = None
    """A pickled `Inquiry`, whose answer is the run's only event."""


@dataclass(frozen=True)
class Ready:
    about: dict[str, Any]
    """Fields of the result's `About` that only now are known. `environment` adds to what is there."""


@dataclass(frozen=True)
class Stepped:
    record: StepRecord
    last: bool
    reference_step: bytes | None = None


@dataclass(frozen=True)
class Answered:
    pickled: bytes
    """It is pickled beforehand, since a connection would send tensors as shared memory."""


@dataclass(frozen=True)
class Busy:
    activity: str
    """Which job is running, and how far it is."""


@dataclass(frozen=True)
class Announced:
    text: str
    """What is about to be run."""


@dataclass(frozen=True)
class Printed:
    text: str


@dataclass(frozen=True)
class Logged:
    """A worker's message for the caller's `logging`."""

    text: str


@dataclass(frozen=True)
class Warned:
    text: str


@dataclass(frozen=True)
class Failed:
    message: str
    frames: list[tuple[str, int, str]] = field(default_factory=list)
    """Of the user's traceback. The caller adds the source lines, since only it has those of notebook cells."""
    exception: str = ""


Event = Ready | Stepped | Answered | Busy | Announced | Printed | Logged | Warned | Failed
