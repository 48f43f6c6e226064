"""The Python that repeats a comparison, with the user's objects under the names that they have in the notebook."""

import ast
import dataclasses
import dis
import functools
import linecache
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from paritylab import engines
from paritylab._core import listed
from paritylab._core.secrets import redacted, secrets_in
from paritylab._diagnose.differences import differing_fields, shown
from paritylab._launch.settings import Settings, usual_drift
from paritylab._result import Tolerance
from paritylab.examples.faults import unplanted
from paritylab.examples.origins import origin_of
from paritylab.recipe import Hooks, Recipe
from paritylab.script import Script

_PUBLIC = {"Hooks", "Recipe", "Resume"}
_END_OF_CALL = re.compile(r"\)(\.with_tolerance\(.*\))?(?=(\nprint\(\w+\))?\Z)")
_STEPS = re.compile(r"^    steps=\d+", re.MULTILINE)


def user_names() -> dict[str, Any]:
    """The notebook's variables, or else the running script's."""
    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    names = dict(shell.user_ns if shell else vars(sys.modules["__main__"]))
    return {name: value for name, value in names.items() if not name.startswith("_")}


def _lambda_source(function: types.FunctionType) -> str | None:
    """A lambda's source, if it is certain which of the lambdas on its line it is."""
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # a cell with magics
        return None
    places = [at.positions for at in dis.get_instructions(code) if at.positions and at.positions.end_col_offset]

    def holds_all(body: Any) -> bool:
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= (at.lineno, at.col_offset) and (at.end_lineno, at.end_col_offset) <= end for at in places)

    found = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda) and places and holds_all(node.body)]
    return ast.unparse(found[-1]) if found else None


class CodeGenerator:
    """Collects what its expressions need: imports, lines before them, and names."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names
        self.engines: set[str] = set()
        self.modules: set[str] = set()
        self.prelude: dict[str, str] = {}
        self.used: list[str] = []
        """The user's names."""
        self.unnamed: dict[str, str] = {}
        """Placeholders for what has no name there, each with a description."""

    def _name(self, value: Any) -> str | None:
        name = next((name for name, known in self._names.items() if known is value), None)
        if name and name not in self.used:
            self.used.append(name)
        return name

    def arguments(self, values: Mapping[str, Any]) -> list[str]:
        return [f"{name}={self.expression(value, name)}" for name, value in values.items()]

    def expression(self, value: Any, role: str) -> str:
        if type(value) in (str, int, float, bool, type(None)):
            return repr(redacted(value) if isinstance(value, str) else value)
        if isinstance(value, Recipe):
            return self._recipe(value)
        if isinstance(value, Script):
            return self._name(value) or self._script(value, role)
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        if type(value) in (tuple, list) and role != "data":
            items = ", ".join(self.expression(item, role) for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict and role != "data":
            return "{" + ", ".join(f"{key!r}: {self.expression(item, role)}" for key, item in value.items()) + "}"
        if isinstance(value, engines.Engine) or (dataclasses.is_dataclass(value) and type(value).__name__ in _PUBLIC):
            return self._constructed(value)
        return self._name(value) or self._function(value, role) or self._placeholder(value, role)

    def _script(self, script: Script, role: str) -> str:
        return self._placeholder(script, role) if secrets_in(script.command, script.env) else f"paritylab.{script!r}"

    def _constructed(self, value: Any) -> str:
        kind = type(value)
        if getattr(engines, kind.__name__, None) is kind:
            self.engines.add(maker := kind.__name__)
        else:
            is_engine = isinstance(value, engines.Engine)
            maker = self.expression(kind, "engine") if is_engine else f"paritylab.{kind.__name__}"
        fields = [field for field in dataclasses.fields(value) if field.init]
        usual = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}
        given = {name: getattr(value, name) for name in usual}
        given = {k: v for k, v in given.items() if k == "world_size" or type(v) is not type(usual[k]) or v != usual[k]}
        return f"{maker}({', '.join(self.arguments(given))})"

    def _function(self, value: Any, role: str) -> str | None:
        """An importable name, or a lambda's source. The source of `data` is never used: it may hold a batch."""
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
        if module and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
            self.modules.add(module)
            return f"{module}.{name}"
        if isinstance(value, functools.partial) and role != "data":
            self.modules.add("functools")
            given = [self.expression(each, role) for each in (value.func, *value.args)]
            return f"functools.partial({', '.join([*given, *self.arguments(value.keywords)])})"
        stands_alone = name.endswith("<lambda>") and not (value.__closure__ or value.__defaults__)
        return _lambda_source(value) if stands_alone and module == "__main__" and role != "data" else None

    def _placeholder(self, value: Any, role: str) -> str:
        name = f"your_{role}"
        while self.unnamed.setdefault(name, shown(value)) != shown(value):
            name += "_"
        return name

    def _bases(self, recipe: Recipe) -> list[tuple[Recipe, str | None]]:
        """Recipes that it may have been made from: the user's, and a built-in one with the attribute that holds it."""
        own = [(known, None) for known in self._names.values() if isinstance(known, Recipe)]
        made = origin.fields if (origin := origin_of(recipe)) else {}
        return [*own, *((Recipe(model=recipe.model, **fields), attribute) for attribute, fields in made.items())]

    def _recipe(self, recipe: Recipe) -> str:
        if name := self._name(recipe):
            return name
        if (planted := unplanted(recipe)) and not any(base.hooks == recipe.hooks for base, _ in self._bases(recipe)):
            healthy, fault = planted
            options = {name: value for name, value in fault._asdict().items() if name != "name" and value is not None}
            given = [self._recipe(healthy), repr(fault.name), *self.arguments(options)]
            return f"paritylab.examples.plant({', '.join(given)})"

        def effort(base: tuple[Recipe, str | None]) -> tuple[int, int]:
            values = [getattr(recipe, name) for name in differing_fields(base[0], recipe)]
            return sum(callable(v) or (isinstance(v, Hooks) and v != Hooks()) for v in values), len(values)

        related = [base for base in self._bases(recipe) if base[0].data is recipe.data or base[0].model is recipe.model]
        if not related:
            return self._constructed(recipe)
        base, attribute = min(related, key=effort)
        expression = self._name(base) if attribute is None else self._built_in(recipe) + attribute
        changes = self.arguments({name: getattr(recipe, name) for name in differing_fields(base, recipe)})
        return f"{expression}.replace({', '.join(changes)})" if changes else str(expression)

    def _built_in(self, recipe: Recipe) -> str:
        """The variable that holds a built-in recipe. It is made once, so that both sides share its functions."""
        origin = origin_of(recipe)
        assert origin is not None
        given = [*map(repr, origin.arguments), *self.arguments(origin.options)]
        call, name = f"paritylab.examples.{origin.function}({', '.join(given)})", f"parity_{origin.function}"
        while self.prelude.setdefault(name, call) != call:
            name += "_"
        return name


def _as_code(tolerance: str | Tolerance) -> str:
    if isinstance(tolerance, str):
        return repr(tolerance)
    return f"paritylab.Tolerance(rtol={tolerance.rtol!r}, atol={tolerance.atol!r})"


def repeat_code(reference: Any, candidate: Any, settings: Settings, names: Mapping[str, Any] | None = None) -> str:
    """`names` are those by which the user knows recipes and functions: by default, the notebook's or script's."""
    generator = CodeGenerator(user_names() if names is None else names)
    usual = vars(Settings()) | {"steps": None, "drift": usual_drift(reference, candidate, settings.tolerance)}
    given = {name: value for name, value in vars(settings).items() if value != usual[name]}
    given |= {"device": str(settings.device)} if "device" in given else {}
    tolerance = [f"tolerance={_as_code(given.pop('tolerance'))}"] if "tolerance" in given else []
    sides = [generator.expression(reference, "reference"), generator.expression(candidate, "candidate")]
    arguments = [*sides, ", ".join([*generator.arguments(given), *tolerance])]
    lines = [f"import {module}" for module in sorted({"paritylab", *generator.modules})]
    lines += [f"from paritylab.engines import {', '.join(sorted(generator.engines))}"] if generator.engines else []
    lines += ["", *([f"# Run this where you have defined {listed(generator.used, 8)}."] if generator.used else [])]
    lines += [f"# Define {n} first: it is {what}, which has no name here." for n, what in generator.unnamed.items()]
    lines += [f"{name} = {call}" for name, call in generator.prelude.items()]
    target = "parity_result" if "result" in generator.used else "result"
    call = [f"{target} = paritylab.compare(", *(f"    {each}," for each in arguments), ")"]
    return "\n".join([*lines, *call, f"print({target})"])


def judged_again(code: str, tolerance: str | Tolerance) -> str:
    """The run stays as it was made, since what it stores and where it stops depend on its own tolerance."""
    return _END_OF_CALL.sub(f").with_tolerance({_as_code(tolerance)})", code, count=1)


def with_steps(code: str, steps: int) -> str:
    return _STEPS.sub(f"    steps={steps}", code)
