"""What a measured tensor is. Code asks a key for its kind; names and labels are for people."""

import functools
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    START = "start"
    INPUT = "input"
    OUTPUT = "output"
    LOSS = "loss"
    GRADIENT = "gradient"
    CLIPPED = "clipped"
    OPTIMIZER = "optimizer"
    SETTING = "setting"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"
    TRACKED = "tracked"

    __hash__ = object.__hash__  # Enum's own is written in Python, and keys are hashed all the time

    @property
    def phase(self) -> str:
        """The kind's name in findings and tables."""
        return _PHASES.get(self, self.value)


_PHASES = {Kind.START: "init", Kind.OUTPUT: "forward"}
_PHASES |= {Kind.CLIPPED: "gradient", Kind.SETTING: "optimizer", Kind.ATTRIBUTE: "buffer"}
GRADIENTS = (Kind.GRADIENT, Kind.CLIPPED)
CARRIED = (Kind.BUFFER, Kind.ATTRIBUTE, Kind.TRACKED)
"""State that a forward pass may change."""
STATE = (Kind.OPTIMIZER, Kind.PARAMETER, *CARRIED)
"""All that outlives a step. The anchor copies nothing else, and nothing of this before it has been compared."""


class Key(NamedTuple):
    kind: Kind
    name: str
    """The tensor's or module's name. Gradients, optimizer state and settings have their parameter's name."""
    entry: str = ""
    """Which of a parameter's optimizer entries or settings, or of a module's attributes."""

    @property
    def label(self) -> str:
        suffix = "clipped" if self.kind is Kind.CLIPPED else self.entry
        return f"{self.name}.{suffix}" if suffix and self.name else suffix or self.name

    @property
    def shown(self) -> tuple[str, str]:
        return _shown(self)

    @property
    def is_counter(self) -> bool:
        return self.kind is Kind.OPTIMIZER and self.entry == "step"

    def as_kind(self, kind: Kind) -> "Key":
        return Key(kind, self.name)


@functools.lru_cache(maxsize=1 << 16)
def _shown(key: Key) -> tuple[str, str]:
    return key.kind.phase, key.label


LOSS = Key(Kind.LOSS, "loss")


def parsed_key(phase: str, label: str) -> Key:
    """The inverse of `shown`, for the file formats that store keys as people read them."""
    name, _, suffix = label.rpartition(".")
    if phase == Kind.OPTIMIZER.phase:
        return Key(Kind.OPTIMIZER, name, suffix)
    if (phase, suffix) == Key(Kind.CLIPPED, "").shown and name:
        return Key(Kind.CLIPPED, name)
    return Key(Kind.START if phase == Kind.START.phase else Kind(phase), label)
