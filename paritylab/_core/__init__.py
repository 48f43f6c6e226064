"""Errors, options, number formats, keys, trees of tensors and the ranks of a job."""

from paritylab._core.errors import FormatError, ParityError, RecipeError, RunError
from paritylab._core.formats import EPSILON, coarsest, is_half
from paritylab._core.gaps import Gaps, relative
from paritylab._core.keys import CARRIED, GRADIENTS, LOSS, STATE, Key, Kind, parsed_key
from paritylab._core.options import DTYPES, option, options_of, validate_options
from paritylab._core.orders import Shared, on_every_rank
from paritylab._core.patching import muted, patched
from paritylab._core.precision import format_of
from paritylab._core.site import Line, Place
from paritylab._core.trees import map_tensors, named_tensors
from paritylab._core.words import counted, listed
from paritylab._core.world import World
