"""What the user holds, and how it is saved and loaded."""

from paritylab.result.about import About
from paritylab.result.result import Result
from paritylab.result.storage import load

__all__ = ["About", "Result", "load"]
