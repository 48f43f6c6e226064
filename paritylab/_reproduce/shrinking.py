"""Taking away from a comparison whatever its fault does not need: steps, options, ranks, modules and rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paritylab._backends.in_process.inquiry import Inquiry
from paritylab._core import ParityError, Place, RecipeError, RunError, named_tensors
from paritylab._core.trees import copied, split_rows
from paritylab._diagnose.differences import differing_fields, with_options
from paritylab._reproduce.capturing import CapturingNames, History
from paritylab._reproduce.problem import Problem
from paritylab._result import Finding, Outcome
from paritylab.engines import Plain
from paritylab.recipe import Hooks, Recipe

Change = Callable[[Problem], Problem]
_PLAINEST: dict[str, Any] = {
    field.name: field.default_factory() if callable(field.default_factory) else field.default
    for field in dataclasses.fields(Recipe)
    if field.name not in ("model", "data", "loss", "optimizer", "seed")
}
_NEAR = 10
"""Where a signature is unknown, an error within this factor is taken for the same fault's."""


class Compared(NamedTuple):
    """A finished comparison, with the means to rerun it."""

    outcome: Outcome
    locate: Callable[[], Place]
    ask: Callable[[Inquiry], Any]


def same_fault(found: Finding | None, original: Finding) -> bool:
    if found is None or (found.phase, found.tensor) != (original.phase, original.tensor):
        return False
    near = found.error <= _NEAR * original.error and original.error <= _NEAR * found.error
    return found.signature == original.signature or ("unknown" in (found.signature, original.signature) and near)


def _on_both(**options: Any) -> Change:
    return lambda problem: problem.on_both(lambda recipe: with_options(recipe, options))


def _as_reference(name: str, problem: Problem) -> Problem:
    problem = problem.but(candidate=problem.candidate.replace(**{name: getattr(problem.reference, name)}))
    if name != "model":
        return problem
    return problem.but(convert=None, weights=problem.weights and (problem.weights[0], problem.weights[0]))


def _with_engine_option(name: str, value: Any, problem: Problem) -> Problem:
    has = lambda recipe: name in vars(recipe.engine)
    return problem.on_both(lambda recipe: with_options(recipe, {f"engine.{name}": value}) if has(recipe) else recipe)


def _with_ranks(count: int, problem: Problem) -> Problem:
    fewer = lambda recipe: with_options(recipe, {"world_size": count}) if recipe.engine.ranks > count else recipe
    return problem.on_both(fewer)


def _with_rows(index: int, parts: int, problem: Problem) -> Problem:
    cut = problem.reference.split or split_rows
    return problem.but(batches=[copied(cut(batch, index, parts), "cpu") for batch in problem.batches or ()])


def _is_unchanged(new: Problem, old: Problem) -> bool:
    same_recipes = not any(differing_fields(*pair) for pair in zip(new.sides, old.sides))
    return same_recipes and new.batches is old.batches and new.device == old.device


class Shrinker:
    """Each change is kept only if a comparison still finds the same fault first."""

    def __init__(self, compare: Callable[[Problem], Compared], finding: Finding, locate: Callable[[], Place]) -> None:
        self._compare, self._finding, self._locate = compare, finding, functools.cache(locate)
        self.reruns = 0
        self.problem: Problem
        self.result: Compared

    def _shows(self, problem: Problem) -> bool:
        self.reruns += 1
        try:
            result = self._compare(problem)
        except (RecipeError, RunError):
            return False
        if result.outcome.first is None or not (
            same_fault(result.outcome.first, self._finding) or self._is_in_same_code(result)
        ):
            return False
        self.problem, self.result, self._finding = problem, result, result.outcome.first
        return True

    def _is_in_same_code(self, result: Compared) -> bool:
        """A fault may show first in another tensor, once the model is whole or the precision is higher."""
        with contextlib.suppress(ParityError):
            first, second = ((at.module, at.direction, at.stack[:1]) for at in (self._locate(), result.locate()))
            return first == second and bool(first[2])
        return False

    def _try(self, change: Change) -> bool:
        try:
            changed = change(self.problem)
        except RecipeError:
            return False
        return _is_unchanged(changed, self.problem) or self._shows(changed)

    def _windows(self, whole: Problem, history: History) -> Iterator[Problem]:
        """Weights as they are built come before saved ones, which are large and may be private."""
        common = whole.but(batches=history.batches)
        for first in sorted(history.weights, reverse=True):
            window = common.window(first, max(history.weights) - first + 1)
            if not whole.same_start:
                yield window
            if first or whole.same_start:
                yield window.but(weights=history.weights[first], same_start=False)
        yield common
        yield whole

    def _fewer_options(self) -> None:
        self._try(lambda problem: problem.but(device="cpu"))
        if self._finding.upcast:  # rounding that hides the fault would also make the further comparisons slow
            self._try(_on_both(precision="fp32"))
        if not self._try(_on_both(**_PLAINEST)):
            self._try(_on_both(engine=Plain(), microbatches=1))
            for name, value in (_PLAINEST | {f"hooks.{name}": None for name in vars(Hooks())}).items():
                self._try(_on_both(**{name: value}))
        for name in differing_fields(*self.problem.sides):
            if name != "data" or not self.problem.batches:
                self._try(functools.partial(_as_reference, name))
        for field in dataclasses.fields(self.problem.candidate.engine):
            plainest = True if field.name == "use_orig_params" else field.default  # flat gradients are hard to read
            if field.name != "world_size" and plainest is not dataclasses.MISSING:
                self._try(functools.partial(_with_engine_option, field.name, plainest))

    def _fewer_ranks(self) -> None:
        any(self._try(functools.partial(_with_ranks, count)) for count in (1, 2))
        self._try(lambda problem: problem.but(reference=problem.reference.replace(engine=Plain())))

    def _fewer_modules(self) -> None:
        if all(recipe.engine == Plain() and not recipe.checkpoint for recipe in self.problem.sides):
            return
        named = self.result.ask(CapturingNames())
        reference, candidate = (with_options(recipe, own) for recipe, own in zip(self.problem.sides, named))
        self.problem = self.problem.but(reference=reference, candidate=candidate)

        def keeps(option: str, names: tuple[str, ...]) -> bool:
            return self._try(lambda problem: problem.but(candidate=with_options(problem.candidate, {option: names})))

        for option in ("checkpoint", "units"):
            names = named[1].get(option, ())
            while names:
                halves = [(), names[: len(names) // 2], names[len(names) // 2 :]]
                fewer = (half for half in dict.fromkeys(halves) if half != names and keeps(option, half))
                names = next(fewer, ())

    def _fewer_rows(self) -> None:
        with contextlib.suppress(Exception):  # the user's `split` need not cope with every size
            while self.problem.batches and any(self._halves(index) for index in range(2)):
                pass

    def _halves(self, index: int) -> bool:
        changed = _with_rows(index, 2, self.problem)
        return 0 < _elements(changed) < _elements(self.problem) and self._shows(changed)

    def shrink(self, whole: Problem, history: History) -> bool:
        """Whether the fault showed at all."""
        if not any(map(self._shows, self._windows(whole, history))):
            return False
        assert self.result.outcome.first is not None
        if (steps := self.result.outcome.first.detected_at + 1) < self.problem.steps:
            self._shows(self.problem.window(0, steps))
        self._fewer_options()
        self._fewer_ranks()
        self._fewer_modules()
        self._fewer_rows()
        return True


def _elements(problem: Problem) -> int:
    return sum(tensor.numel() for tensor in named_tensors(problem.batches).values())
