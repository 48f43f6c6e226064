"""What the anchored comparator needs from whatever runs the reference: `RecipeBackend`, or `JobBackend` for scripts."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from paritylab._compare.side import Start
from paritylab._compare.state import StepContext
from paritylab._core import Gaps, Key
from paritylab._judge import Terms
from paritylab._measure import AnchoredPass, AnchoredUpdate, Snapshot, Variation

Attributes = dict[Key, bool]
"""For each tensor in a plain attribute of a module, such as a mask, whether the two sides agree on it."""


class Backend(Protocol):
    """Runs the reference from the candidate's state, and measures the difference. It decides nothing.

    The methods stand in the order in which they are called. Once nothing more can be judged, none is called again.
    """

    cheap_reruns: bool
    """A twin costs a backward pass, and not a whole run. Each `AnchoredPass` then has `reruns`."""
    follower: str
    """The side that is given the other's state, and whose twins are run. It is "candidate" only against a tape."""

    @property
    def twin_failure(self) -> str:
        """A sentence on why some twin could not be run. Empty if all could."""

    def begin(self, candidate: Start, terms: Terms, attributes: Attributes) -> None:
        """Once, after the two starts have been compared."""

    def begin_step(self, step: int, terms: Terms) -> tuple[Start, Start] | None:
        """Before each step. Returns the candidate's and the reference's start of any network that is new in it."""

    def backward(self, context: StepContext) -> AnchoredPass | None:
        """After the candidate's backward pass. None if the runs are bit-identical, and no anchored pass is needed."""

    def twin(self, anchored: AnchoredPass, variation: Variation) -> tuple[Snapshot, Snapshot] | None:
        """While that pass is judged: the follower's pass with other rounding, and without. None if it fails."""

    def end_backward(self, context: StepContext, zeros: frozenset[str], attributes: Attributes) -> None:
        """After that pass has been judged. `zeros` are gradients that the candidate has as zeros in place of None."""

    def update(self, context: StepContext) -> AnchoredUpdate | None:
        """After the candidate's update. None if the runs are bit-identical."""

    def end_update(self, context: StepContext, attributes: Attributes) -> None:
        """After that update has been compared, when the reference may take the candidate's state."""

    def update_twins(
        self, context: StepContext, keys: list[Key], perturbation: float
    ) -> Iterator[tuple[Gaps, np.ndarray]]:
        """Only for a suspect update. For each twin: its distances from a plain update, and the size of that update."""
