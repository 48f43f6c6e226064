"""A question about one step, which a rerun answers in place of giving a verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paritylab._backends.in_process.backend import RecipeBackend
from paritylab._backends.in_process.converted import ConvertedSide, Converter
from paritylab._backends.in_process.recipe_side import RecipeSide
from paritylab._backends.in_process.reruns import Reruns
from paritylab._compare.loop import ComparisonLoop
from paritylab._core import ParityError
from paritylab._measure import Snapshot


@dataclass
class RerunContext:
    """A comparison of two recipes that has begun, as rank 0 sees it."""

    loop: ComparisonLoop
    backend: RecipeBackend | None
    reference: RecipeSide
    candidate: RecipeSide
    fetch: Callable[[int], int]

    @property
    def converted(self) -> ConvertedSide | None:
        return side if isinstance(side := self.loop.candidate, ConvertedSide) else None

    @property
    def converter(self) -> Converter | None:
        return self.converted.converter if self.converted else None

    def take_step(self, step: int) -> None:
        """Take and judge a step whose batch has been fetched."""
        next(self.loop.run([step]))

    def reach(self, step: int) -> None:
        """Take the steps before this one as the comparison did, and fetch its batch."""
        for earlier in range(step):
            self.take_step(self.fetch(earlier))
        self.fetch(step)

    def anchored(self, step: int) -> Reruns:
        """The backend's reruns, ready for this step's backward passes."""
        if self.backend is None or self.loop.state.over:
            raise ParityError(
                f"Step {step} was not anchored, so the two sides cannot be given the same state. "
                "The result's notes say why. Use a Plain or DDP reference that has all the candidate's parameters."
            )
        self.loop.begin_step(step)
        return self.backend.reruns


class Inquiry:
    """It is pickled and sent to rank 0, where it takes the place of the run's steps."""

    def capture(self, step: int, stage: str, candidate: Snapshot, reference: Snapshot | None) -> None:
        """Called as `ComparisonState.capture` is, from the start on."""

    def answer(self, context: RerunContext) -> Any:
        """Called once, after the starts have been compared. It takes whichever steps it needs."""
        raise NotImplementedError
