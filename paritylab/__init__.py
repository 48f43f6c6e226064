"""Find out whether a wrapped PyTorch run differs from its reference by rounding or by a bug."""

from typing import Any

from paritylab import engines
from paritylab.comparison import assert_parity, compare, start
from paritylab.errors import FormatError, ParityError, RecipeError, RunError
from paritylab.judge.finding import Finding
from paritylab.judge.tolerance import Tolerance
from paritylab.recipe import Hooks, Recipe, Resume
from paritylab.result import Result, load
from paritylab.run import Run
from paritylab.version import __version__
