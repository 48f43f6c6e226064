"""A comparison in the course of being shrunk."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paritylab.recipe import Hooks, Recipe, Resume


def with_weights(build: Any, weights: Any) -> Any:
    model = build()
    model.load_state_dict(weights, strict=False)
    return model


def from_step(first: int, hook: Any, run: Any) -> None:
    """The hook sees the step's number in the original run."""
    run.step += first
    hook(run)


@dataclass(frozen=True, kw_only=True)
class Problem:
    reference: Recipe
    candidate: Recipe
    steps: int
    first_step: int = 0
    """The number that its step 0 had in the original run."""
    batches: list[Any] | None = None
    """If set, these batches replace both recipes' data."""
    weights: tuple[dict[str, Any], dict[str, Any]] | None = None
    """If set, these weights replace those that the two models are built with."""
    convert: Callable[..., Any] | None = None
    same_start: bool = False
    device: str = "cpu"

    @property
    def sides(self) -> tuple[Recipe, Recipe]:
        return self.reference, self.candidate

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def on_both(self, change: Callable[[Recipe], Recipe]) -> "Problem":
        return self.but(reference=change(self.reference), candidate=change(self.candidate))

    def window(self, first_step: int, steps: int) -> "Problem":
        def moved(recipe: Recipe) -> Recipe:
            if (resume := recipe.resume) and first_step < resume.at < first_step + steps:
                return recipe.replace(resume=Resume(at=resume.at - first_step, engine=resume.engine))
            resumed = resume and resume.at <= first_step
            return recipe.replace(resume=None, engine=recipe.engines[-1] if resumed else recipe.engine)

        batches = self.batches and self.batches[first_step : first_step + steps]
        return self.on_both(moved).but(first_step=self.first_step + first_step, steps=steps, batches=batches)

    def recipes(self) -> tuple[Recipe, Recipe]:
        """The two recipes, ready to be compared. What the sides have in common stays one object."""
        made: dict[tuple[int, ...], Any] = {}

        def bound(function: Any, *arguments: Any) -> Any:
            return made.setdefault(tuple(map(id, arguments)), functools.partial(function, *arguments))

        def ready(recipe: Recipe, weights: Any) -> Recipe:
            hooks = {name: f and bound(from_step, self.first_step, f) for name, f in vars(recipe.hooks).items()}
            return recipe.replace(
                model=bound(with_weights, recipe.model, weights) if weights else recipe.model,
                data=self.batches or recipe.data,
                hooks=Hooks(**hooks) if self.first_step else recipe.hooks,
            )

        weights = self.weights or (None, None)
        return ready(self.reference, weights[0]), ready(self.candidate, weights[1])
