"""Find out whether a wrapped PyTorch run differs from its reference by rounding or by a bug."""

from typing import Any

from paritylab import engines, examples
from paritylab.comparison import assert_parity, compare, start
from paritylab.diffing import diff
from paritylab.errors import FormatError, ParityError, RecipeError, RunError
from paritylab.judge.finding import Finding
from paritylab.judge.tolerance import Tolerance
from paritylab.recipe import Hooks, Recipe, Resume
from paritylab.recording import record
from paritylab.result import Result, load
from paritylab.run import Run
from paritylab.sweeping import sweep
from paritylab.version import __version__
from paritylab.views.entry import lab

__all__ = [
    "Finding",
    "FormatError",
    "Hooks",
    "ParityError",
    "Recipe",
    "RecipeError",
    "Result",
    "Resume",
    "Run",
    "RunError",
    "Tolerance",
    "__version__",
    "assert_parity",
    "compare",
    "diff",
    "engines",
    "examples",
    "lab",
    "load",
    "record",
    "start",
    "sweep",
]


def load_ipython_extension(shell: Any) -> None:
    from paritylab.views.magics import ParityMagics

    shell.register_magics(ParityMagics)
