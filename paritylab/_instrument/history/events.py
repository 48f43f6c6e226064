"""What a job's history holds. Values are summaries, from which the two sides can be told to agree or to differ."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from paritylab._core import Line
from paritylab._state import Region

SUBJECT = "<subject>"
"""The name under which statements read and write the tensor or setting that the finding is about."""
COMPARED = "<compared>"
"""The text of the event at which the two sides' subjects were compared."""


@dataclass(frozen=True)
class Numbers:
    """A tensor, an array or a generator's state."""

    digest: int
    shape: tuple[int, ...]
    sketch: np.ndarray | None = field(default=None, compare=False)
    """None if only exact equality counts, as for integers."""
    rows: tuple[int, ...] = field(default=(), compare=False)
    computed: bool = field(default=False, compare=False)
    """Whether autograd has recorded how it was computed."""
    region: Region | None = field(default=None, compare=False)
    """Set for the subject, whose `sketch` holds all the values of this region."""


Leaves = dict[str, Any]
"""An object as the numbers, strings and `Numbers` within it, by their paths. A plain value has the path ""."""


class Read(NamedTuple):
    leaves: Leaves
    origins: dict[str, int | None]
    """For each leaf, the index of the event that made it. None if that was not seen."""


@dataclass
class Event:
    """One run of one statement."""

    index: int
    line: Line
    text: str
    step: int
    """How many optimizer steps had begun, counted from the first step on the tape."""
    previous: int | None = None
    """The event before it in the same call of its function."""
    caller: int | None = None
    within: int | None = None
    """The header of the innermost loop's present round, or else the caller."""
    branches: bool = False
    in_model: bool = False
    reads: dict[str, Read] = field(default_factory=dict)
    writes: dict[str, Leaves] = field(default_factory=dict)


class History(NamedTuple):
    rank: int
    events: list[Event]
