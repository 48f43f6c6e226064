"""The public names, which `paritylab` imports from here when one is first used."""

from paritylab import engines, examples
from paritylab._api.bisecting import bisect
from paritylab._api.comparison import assert_parity, compare, start
from paritylab._api.diffing import diff
from paritylab._api.recording import record
from paritylab._api.result import Result, load
from paritylab._api.run import Run
from paritylab._api.scripts import tape
from paritylab._api.sweeping import sweep
from paritylab._core import FormatError, ParityError, RecipeError, RunError
from paritylab._core.version import __version__
from paritylab._notebook.entry import lab
from paritylab._result import Finding, Tolerance
from paritylab.recipe import Hooks, Recipe, Resume
from paritylab.script import Script

__all__ = [
    "Finding", "FormatError", "Hooks", "ParityError", "Recipe", "RecipeError", "Result", "Resume", "Run", "RunError",
    "Script", "Tolerance", "__version__", "assert_parity", "bisect", "compare", "diff", "engines", "examples", "lab",
    "load", "record", "start", "sweep", "tape",
]  # fmt: skip
