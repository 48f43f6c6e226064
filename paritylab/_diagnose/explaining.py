"""Which of the differing options bring a divergence on."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from paritylab._core import RecipeError, RunError, counted
from paritylab._diagnose.differences import shown, switches, with_options
from paritylab._result import Finding, Outcome
from paritylab.recipe import Recipe

_MOST_FOR_PAIRS = 5


class Explanation(frozenset[str]):
    """The names of the options that suffice for the divergence. Empty if the reference diverges from itself."""

    options: dict[str, Any]
    """The candidate's value of each."""
    trials: list[tuple[tuple[str, ...], str]]
    """Each set of options that was tried, with its outcome."""

    def __repr__(self) -> str:
        if not self:
            return "The reference diverges from its own rerun: no option is to blame."
        settings = " with ".join(f"{name}={shown(value)}" for name, value in self.options.items())
        return f"The divergence needs only {settings} ({counted(len(self.trials), 'rerun')})."


def explain(
    reference: Recipe, candidate: Recipe, first: Finding, compare: Callable[[Recipe, bool], Outcome]
) -> Explanation:
    """`compare(recipe, ported)` reruns a recipe against the reference. It is `ported` if it may need `convert`."""
    options = switches(reference, candidate)
    trials: dict[tuple[str, ...], str] = {}

    def diverges(names: Iterable[str]) -> bool:
        if (names := tuple(names)) not in trials:
            trials[names] = outcome({name: options[name] for name in names})
        return trials[names] == "diverged"

    def outcome(chosen: dict[str, Any]) -> str:
        if "engine" in options and "engine" not in chosen and any(name.startswith("engine.") for name in chosen):
            return "invalid"
        # With the model switched back, the candidate already has the reference's names and layouts.
        unported = "model" in options and "model" not in chosen
        try:
            rerun = compare(with_options(reference, chosen), not unported)
        except (RecipeError, RunError):
            return "invalid"
        # Switching one option back can bring on another divergence, such as dropout under another split.
        same = rerun.first and (rerun.first.phase, rerun.first.step) == (first.phase, first.step)
        return "diverged elsewhere" if rerun.first and not same else rerun.verdict

    sizes = range(min(len(options), 3 if len(options) <= _MOST_FOR_PAIRS else 2))
    small = (names for size in sizes for names in itertools.combinations(options, size))
    needed = next((names for names in small if diverges(names)), None)
    if needed is None:
        needed = tuple(options)
        for name in reversed(options):
            rest = tuple(other for other in needed if other != name)
            needed = rest if diverges(rest) else needed
    explanation = Explanation(needed)
    explanation.options = {name: options[name] for name in needed}
    explanation.trials = [trial for trial in trials.items() if trial[1] != "invalid"]
    return explanation
