"""What an upcast run is asked to do, and what it reports. `_instrument/upcast` carries it out."""

from typing import NamedTuple

INPUT, PASSES, UPDATE, COMPILER = "input", "passes", "update", "compiler"
"""What an obstacle affects: the data, the forward and backward passes, the optimizer's step, or compiled kernels."""


class Upcast(NamedTuple):
    to: str
    """The format in which the run computes: "fp32" or "fp64"."""
    half: str | None
    """The half format that it would have used, for kernels that accept no other. None leaves half casts in place."""


class Obstacle(NamedTuple):
    """A part of a run that could not be widened."""

    affects: str
    why: str
    """A clause that can follow "because"."""
