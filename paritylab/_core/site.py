"""The place in the code at which a finding arises."""

import linecache
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Direction = Literal["forward", "backward", "update"]
Part = Literal[
    "module", "loss", "compiler", "communication", "hook", "loop", "optimizer", "start", "input", "edit", "unknown"
]


class Line(NamedTuple):
    file: str
    number: int
    function: str


@dataclass(frozen=True, kw_only=True)
class Place:
    """What a rerun found. Whatever it could not show is None."""

    step: int
    part: Part
    """The part of the run that holds the fault."""
    cause: str
    direction: Direction | None = None
    module: str | None = None
    """The innermost one that holds the fault."""
    module_class: str | None = None
    call: int = 0
    """Which of the module's calls in a forward pass."""
    operator: str | None = None
    """The name of the operator, or of the autograd.Function."""
    stack: tuple[Line, ...] = ()
    """The line outside torch that runs the operator, and then its callers."""
    suspects: tuple[Line, ...] = ()
    """Other lines that could not be cleared."""
    counterpart: Line | None = None
    """The reference's line in its place."""
    others: tuple[str, ...] = field(default=(), repr=False)
    """Further modules that depart on their own."""
    error: float = 0.0
    """The relative error of the value that this code hands on."""
    limit: float = 0.0
    is_shared: bool = field(default=False, repr=False)
    """The reference runs the same line, on other values."""
    revision: str | None = None
    """The commit whose lines these are, if the candidate ran on one."""
    texts: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The files that a job has run, by path. On a revision they are not those on the disk."""

    @property
    def file(self) -> str | None:
        return self.stack[0].file if self.stack else None

    @property
    def line(self) -> int | None:
        return self.stack[0].number if self.stack else None


def text_of(line: Line) -> str | Line:
    """Equal for a line and for its copy in another file. One whose source is unknown stands for itself."""
    return linecache.getline(line.file, line.number).strip() or line
