"""The flags that the magics and the command line share, generated from the engines' and the recipe's fields."""

import argparse
import dataclasses
import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any, NoReturn

from paritylab._api.code_generation import repeat_code
from paritylab._api.comparison import check_recipes, settings_of
from paritylab._core import RecipeError, options_of
from paritylab._core.options import Option
from paritylab._diagnose.differences import like_for_like, with_options
from paritylab._launch.settings import Convert, Settings, is_job
from paritylab._result import Tolerance
from paritylab._result.tolerance import CHOICES
from paritylab._store.tape import index_files
from paritylab.engines.catalog import engine_classes, engine_named
from paritylab.examples import plant
from paritylab.examples.faults import FAULTS, check_faults_are_reached
from paritylab.examples.recipes import RECIPES
from paritylab.recipe import Recipe, Resume
from paritylab.script import Script

_SHARED_FIELDS = ("clip_norm", "seed")
"""These flags apply to both sides, since no wrapper causes a difference in them."""
_CHANGING = ("engine", "resume_at", "fault", "fault_step", "fault_tensor")


class Parser(argparse.ArgumentParser):
    """Raises in place of exiting, which a notebook could not survive."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise RecipeError(f"{message}. See `{self.prog} --help`.")


@dataclasses.dataclass(frozen=True)
class Request:
    reference: Any
    candidate: Any
    settings: Settings
    code: str


def _recipe_options() -> dict[str, Option]:
    return {option.name: option for option in options_of(Recipe) if option.help}


def _engine_options() -> dict[str, dict[str, Option]]:
    """For each option name, the engines that have it."""
    found: dict[str, dict[str, Option]] = {}
    for name, kind in engine_classes().items():
        for option in options_of(kind):
            found.setdefault(option.name, {})[name] = option
    return {name: engines for name, engines in found.items() if name not in _recipe_options()}


def add_option(group: Any, option: Option, help: str) -> None:
    kind: dict[str, Any] = {"metavar": "|".join(map(str, option.choices)) or option.kind.upper()}
    if option.kind == "bool":
        kind = {"action": argparse.BooleanOptionalAction}
    flag = "--" + option.name.replace("_", "-")
    if flag not in group._option_string_actions:
        group.add_argument(flag, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **kind)


def add_pairing_flags(parser: argparse.ArgumentParser, named: str) -> None:
    """`named` says how to name a recipe or a function."""
    parser.add_argument("--candidate", metavar="RECIPE", help=f"the candidate's own recipe, Script or tape ({named})")
    maps = f"maps a dict of the candidate's tensors to the reference's names and layouts ({named})"
    parser.add_argument("--convert", metavar="FUNCTION", help=maps)
    parser.add_argument("--same-start", action="store_true", help="start the reference from the candidate's weights")
    drift = "also run the reference on its own; by default for recipes"
    parser.add_argument("--drift", action=argparse.BooleanOptionalAction, help=drift)
    add_upcast_flag(parser)


def add_upcast_flag(parser: Any) -> None:
    off = "do not run half precision again in fp32, nor a script's fp32 suspect in fp64"
    parser.add_argument("--no-upcast", dest="upcast", action="store_false", help=off)


def add_tolerance_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tolerance", default="auto", metavar="|".join(CHOICES))
    parser.add_argument("--rtol", type=float, help="with --atol, a tolerance of your own")
    parser.add_argument("--atol", type=float)


def add_comparison_flags(parser: argparse.ArgumentParser, named: str) -> None:
    parser.add_argument(
        "recipe", help=f"a recipe or a Script ({named}), a tape's folder, or built in: {', '.join(RECIPES)}"
    )
    add_pairing_flags(parser, named)
    parser.add_argument("--engine", help=f"the candidate's: {', '.join(engine_classes())}")
    kinds = "like-for-like (default: it splits the batch as the candidate does), as-written, or an engine's name"
    parser.add_argument("--reference", default="like-for-like", help=kinds)
    parser.add_argument("--steps", type=int, help="by default 20, or a shorter tape's")
    add_tolerance_flags(parser)
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda")
    parser.add_argument("--stop-at-first", action="store_true", help="stop at the first divergence")
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--timeout", type=float, default=Settings.timeout, help="seconds without progress")
    parser.add_argument("--resume-at", type=int, metavar="STEP", help="save, rebuild and load the candidate there")
    faults = parser.add_argument_group("planting a fault in the candidate")
    faults.add_argument("--fault", help=", ".join(FAULTS))
    faults.add_argument("--fault-tensor", metavar="NAME", help="by default, a middle weight")
    faults.add_argument("--fault-step", type=int, metavar="STEP", help="by default, 0")
    recipe = parser.add_argument_group(f"recipe options, for the candidate ({' and '.join(_SHARED_FIELDS)} for both)")
    for option in _recipe_options().values():
        add_option(recipe, option, option.help)
    engine = parser.add_argument_group("engine options")
    for engines in _engine_options().values():
        option = next(iter(engines.values()))
        add_option(engine, option, f"{option.help} ({', '.join(engines)})")


class Names:
    """Finds what flags name: in a notebook's namespace, or with none as FILE.py:NAME or MODULE:NAME."""

    def __init__(self, namespace: dict[str, Any] | None) -> None:
        self._namespace = namespace
        self._files: dict[Path, dict[str, Any]] = {}
        self._sources: dict[str, str] = {}
        self.known: dict[str, Any] = {}
        """What has been found, by a Python expression for each."""

    def side(self, name: str) -> Any:
        """A recipe, a script or a tape's folder."""
        if isinstance(found := self._find(name), Script | os.PathLike):
            return found
        is_tape = found is None and name.lower() not in RECIPES and index_files(Path(name).expanduser())
        return name if is_tape else self.recipe(name)

    def recipe(self, name: str) -> Recipe:
        found = self._find(name)
        if not isinstance(found, Recipe) and name.lower() in RECIPES:
            return RECIPES[name.lower()]()
        if not isinstance(found, Recipe):
            own = [key for key, value in (self._namespace or {}).items() if isinstance(value, Recipe)]
            problem = "There is no recipe named" if found is None else f"A {type(found).__name__} is no Recipe:"
            ways = ", ".join([*own, *RECIPES]) + (", or FILE.py:NAME" if self._namespace is None else "")
            raise RecipeError(f"{problem} {name!r}. Choose one of {ways}.")
        return found

    def convert(self, name: str | None) -> Convert | None:
        found = None if name is None else self._find(name)
        if name is not None and not callable(found):
            problem = "There is no function named" if found is None else f"A {type(found).__name__} is no function:"
            way = "FILE.py:NAME or MODULE:NAME" if self._namespace is None else "the name of one in the notebook"
            raise RecipeError(f"{problem} {name!r}. --convert takes {way}.")
        return found

    def _find(self, name: str) -> Any:
        source, _, attribute = name.rpartition(":")
        if self._namespace is not None or not source:
            return self.known.setdefault(name, (self._namespace or {}).get(name))
        taken = self._sources.setdefault(attribute, source) != source
        module = Path(source).stem if source.endswith(".py") else source
        expression = f"{module}.{attribute}" if taken else attribute
        return self.known.setdefault(expression, self._contents(source).get(attribute))

    def _contents(self, source: str) -> dict[str, Any]:
        if not source.endswith(".py"):
            sys.path.insert(0, str(Path.cwd()))
            return vars(importlib.import_module(source))
        if not (path := Path(source).resolve()).is_file():
            raise RecipeError(f"There is no file {source}.")
        if path not in self._files:  # run twice, it would give two recipes that share no function
            sys.path.insert(0, str(path.parent))
            self._files[path] = runpy.run_path(source)
        return self._files[path]


def option_value(name: str, text: Any, engine: str | None = None) -> Any:
    """A flag's text as the value of a recipe field or an engine option."""
    if name == "engine":
        return engine_named(text)()
    engines = _engine_options().get(name, {})
    option = _recipe_options().get(name) or engines.get(engine or "") or next(iter(engines.values()), None)
    if option is None:
        raise RecipeError(f"No recipe field or engine option is named {name!r}. See --help.")
    return option.parsed(text) if isinstance(text, str) else text


def tolerance(flags: argparse.Namespace) -> str | Tolerance:
    if (flags.rtol is None) != (flags.atol is None):
        raise RecipeError("Give both --rtol and --atol: a default for one would silently decide the result.")
    return flags.tolerance if flags.rtol is None else Tolerance(rtol=flags.rtol, atol=flags.atol)


def reference_changes(choice: str, candidate: Recipe) -> dict[str, Any]:
    choice = choice.lower().replace("_", "-")
    if choice in ("like-for-like", "as-written"):
        return like_for_like(candidate) if choice == "like-for-like" else {}
    engine = engine_named(choice)()
    return {"engine": engine.replace(world_size=candidate.engine.ranks) if hasattr(engine, "world_size") else engine}


def _flagged_pair(flags: argparse.Namespace, base: Any, template: Any) -> tuple[Any, Any]:
    given = {name: value for name, value in vars(flags).items() if name in _recipe_options() | _engine_options()}
    if is_job(template):
        changing = [*given, *(name for name in _CHANGING if getattr(flags, name) is not None)]
        if changing:
            raise RecipeError(
                f"--{changing[0].replace('_', '-')} changes a recipe, but the candidate is a script or a tape."
            )
        return base, template
    kind = engine_named(flags.engine) if flags.engine else type(template.engine)
    options = {name: option_value(name, value, kind.__name__) for name, value in given.items()}
    options |= {} if kind is type(template.engine) else {"engine": kind()}
    options |= {} if flags.resume_at is None else {"resume": Resume(at=flags.resume_at)}
    candidate = with_options(template, options)
    changes = reference_changes(flags.reference, candidate) | {k: options[k] for k in _SHARED_FIELDS if k in options}
    if flags.fault:
        candidate = plant(candidate, flags.fault, step=flags.fault_step or 0, tensor=flags.fault_tensor)
    elif flags.fault_step is not None or flags.fault_tensor:
        raise RecipeError(f"--fault-step and --fault-tensor plant nothing without --fault, one of {', '.join(FAULTS)}.")
    return base if is_job(base) else base.replace(**changes), candidate


def request(flags: argparse.Namespace, names: Names) -> Request:
    base, convert, level = names.side(flags.recipe), names.convert(flags.convert), tolerance(flags)
    reference, candidate = _flagged_pair(flags, base, names.side(flags.candidate) if flags.candidate else base)
    plain = {
        name: getattr(flags, name)
        for name in ("steps", "device", "stop_at_first", "deterministic", "timeout", "same_start", "upcast")
    }
    settings = settings_of(reference, candidate, tolerance=level, convert=convert, drift=flags.drift, **plain)
    check_faults_are_reached(candidate, settings.steps)
    return Request(reference, candidate, settings, repeat_code(reference, candidate, settings, names.known))


def sweep_request(flags: argparse.Namespace, names: Names) -> tuple[Request, dict[str, Any]]:
    """The request and its grid. If the grid has engines, an engine's flag goes to each of them that has that option."""
    axes: dict[str, dict[str, None]] = {}
    for axis in flags.grid:
        name, _, values = axis.partition("=")
        if not values:
            raise RecipeError(f"--grid takes NAME=A,B, such as precision=fp32,bf16, but got {axis!r}.")
        axes.setdefault(name.lower().replace("-", "_"), {}).update(dict.fromkeys(values.split(",")))
    kinds = [engine_named(name) for name in axes.get("engine", ())]
    shared = {name: vars(flags).pop(name) for name in _engine_options() if kinds and name in flags}
    takers = {name: [kind for kind in kinds if kind.__name__ in _engine_options()[name]] for name in shared}
    if idle := [name for name in shared if not takers[name]]:
        raise RecipeError(f"No engine in the grid has the option {idle[0]!r}. Leave that flag out.")
    asked = request(flags, names)
    check_recipes({"reference": asked.reference, "candidate": asked.candidate}, asked.settings.steps)
    own = type(asked.candidate.engine).__name__
    grid: dict[str, Any] = {
        name: [option_value(name, value, own) for value in values] for name, values in axes.items() if name != "engine"
    }
    options = lambda kind: {n: option_value(n, v, kind.__name__) for n, v in shared.items() if kind in takers[n]}
    grid["engine"] = [kind(**options(kind)) for kind in kinds]
    return asked, {name: grid[name] for name in axes}
