"""The recipes on offer, by name. A name is looked up each time, so it means what it means in the notebook now."""

import functools
import os
import shlex
from collections.abc import Callable
from typing import Any

from paritylab._api.code_generation import user_names
from paritylab._api.flags import Names
from paritylab._core import RecipeError
from paritylab.examples.investigations import investigation
from paritylab.examples.recipes import RECIPES
from paritylab.recipe import Recipe
from paritylab.script import Script


def built_in(name: str) -> str:
    return f"{name} (built in)"


def investigated(name: str, side: str) -> str:
    return f"{name} ({side})"


class Shelf:
    def __init__(self) -> None:
        self._unnamed: dict[str, Any] = {}
        self.investigation = functools.cache(investigation)
        self._own: dict[str, Callable[[], Recipe]] = {
            built_in(name): functools.cache(make) for name, make in RECIPES.items()
        }

    def name_of(self, value: Any, role: str) -> str:
        """A recipe's name in the notebook. One that has no name there is kept on this shelf."""
        if name := next((name for name, known in user_names().items() if known is value), None):
            return name
        self._unnamed[f"the given {role}"] = value
        return f"the given {role}"

    def label(self, given: Any, role: str) -> str | None:
        """What a form shows for a side that the lab was given: a name, a command or a folder."""
        if given is None or isinstance(given, os.PathLike):
            return None if given is None else os.fspath(given)
        if not isinstance(given, str):
            plain = isinstance(given, Script) and not (given.env or given.cwd)
            anonymous = not any(known is given for known in user_names().values())
            return shlex.join(given.command) if plain and anonymous else self.name_of(given, role)
        if len(given.split()) > 1 or given in self.users(Recipe):
            return given
        found = Names(user_names()).side(given)  # refuses what it does not know
        return built_in(given.lower()) if isinstance(found, Recipe) else given

    def add_investigation(self, name: str) -> None:
        for side in ("reference", "candidate"):
            self._own[investigated(name, side)] = functools.partial(getattr, self.investigation(name), side)

    def users(self, kind: type) -> list[str]:
        return [name for name, value in (self._unnamed | user_names()).items() if isinstance(value, kind)]

    @property
    def recipes(self) -> list[str]:
        return [*self.users(Recipe), *self._own]

    def get(self, name: str) -> Any:
        return self._own[name]() if name in self._own else (self._unnamed | user_names()).get(name)

    def recipe(self, name: str) -> Recipe:
        if not isinstance(found := self.get(name), Recipe):
            raise RecipeError(f"{name} is no longer a recipe in this notebook. Run its cell again, or choose another.")
        return found
