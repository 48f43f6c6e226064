"""The options in which two recipes differ, one switch at a time."""

import dataclasses
import functools
import types
from typing import Any

from paritylab.engines import DDP, Engine, Plain
from paritylab.recipe import Hooks, Recipe, Resume

_RECIPE_FIELDS = tuple(field.name for field in dataclasses.fields(Recipe))


def shown(value: Any) -> str:
    """A value as people read it. Data is named by its type, and never shown."""
    if isinstance(value, Hooks):
        return ", ".join(f"{name}={shown(hook)}" for name, hook in vars(value).items() if hook) or "None"
    if is_literal(value):
        return repr(value)
    name = getattr(value, "__name__", None) or getattr(getattr(value, "func", None), "__name__", None)
    line = getattr(getattr(value, "__code__", None), "co_firstlineno", None)
    return f"lambda on line {line}" if name == "<lambda>" else name or f"a {type(value).__name__}"


def is_literal(value: Any) -> bool:
    """Whether its repr is the Python that makes it."""
    if isinstance(value, tuple):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, Engine | Resume | str | int | float | None)


def options_shown(recipe: Recipe) -> dict[str, str]:
    return {name: shown(getattr(recipe, name)) for name in _RECIPE_FIELDS}


def _made_from(value: Any) -> dict[Any, Any] | None:
    """All that decides what a function or a partial does. None for any other value."""
    if isinstance(value, functools.partial):
        return dict(enumerate((value.func, *value.args))) | value.keywords
    if not isinstance(value, types.FunctionType):
        return None
    cells = [cell.cell_contents if cell != types.CellType() else cell for cell in value.__closure__ or ()]
    held = (value.__code__, value.__globals__, *cells, *(value.__defaults__ or ()))
    return dict(enumerate(held)) | vars(value) | (value.__kwdefaults__ or {})


def same_option(first: Any, second: Any, enclosing: tuple[int, ...] = ()) -> bool:
    """Each call of a function such as `make_recipe()` makes new lambdas, so identity alone would call them different.

    `enclosing` ends the search at a function that refers to itself.
    """
    if first is second:
        return True
    if type(first) is not type(second) or id(first) in enclosing:
        return False
    if is_literal(first):
        return bool(first == second)
    if isinstance(first, Hooks):
        return not _changed_in(first, second)
    own, other = _made_from(first), _made_from(second)
    if own is None or other is None or own.keys() != other.keys():
        return False
    return all(same_option(own[key], other[key], (*enclosing, id(first))) for key in own)


def _changed_in(old: Any, new: Any) -> dict[str, Any]:
    """Of two engines or two sets of hooks. `!=` comes first, since each `trainer.log` is a new but equal object."""
    return {
        key: own for key, own in vars(new).items() if own != (was := getattr(old, key)) and not same_option(own, was)
    }


def differing_fields(reference: Recipe, candidate: Recipe) -> list[str]:
    return [name for name in _RECIPE_FIELDS if not same_option(getattr(reference, name), getattr(candidate, name))]


def title_of(reference: Recipe, candidate: Recipe) -> str:
    """The engines, or with the same engine what does differ."""
    if reference.engine != candidate.engine:
        return f"{candidate.engine!r} against {reference.engine!r}"
    changed = [f"{name}={shown(getattr(candidate, name))}" for name in differing_fields(reference, candidate)]
    return f"{candidate.engine!r} " + (f"with {', '.join(changed)}" if changed else "against itself")


def shared_hooks(reference: Recipe, candidate: Recipe) -> list[str]:
    """A note, if both sides run a hook."""
    own, other = vars(reference.hooks), vars(candidate.hooks)
    both = [f"{name}={shown(hook)}" for name, hook in own.items() if hook and same_option(hook, other[name])]
    return [f"Both sides run the hook {' and '.join(both)}, so a fault in it cannot show."] if both else []


def shared_split(reference: Recipe, candidate: Recipe) -> list[str]:
    """A note, if a reference that splits like the candidate has taken over what was to be tried."""
    splits = {(recipe.engine.data_ranks, recipe.microbatches) for recipe in (reference, candidate)}
    parts = candidate.engine.data_ranks * candidate.microbatches
    if len(splits) > 1 or parts == 1 or (candidate.microbatches == 1 and differing_fields(reference, candidate)):
        return []
    return [
        f"Both sides split the batch into {parts} parts, so a fault that comes from splitting it cannot show. "
        "A reference that does not split it would show one: --reference as-written, or “as written” in the lab."
    ]


def like_for_like(candidate: Recipe) -> dict[str, Any]:
    """The fields with which a reference splits its batch as the candidate does, in the plainest way."""
    ranks = candidate.engine.data_ranks
    lenient = getattr(candidate.engine, "find_unused_parameters", False)
    engine = DDP(world_size=ranks, find_unused_parameters=lenient) if ranks > 1 else Plain()
    return {"engine": engine, "microbatches": candidate.microbatches, "sync_batchnorm": candidate.sync_batchnorm}


def _plain_engine(reference: Engine, candidate: Engine) -> Engine:
    """The candidate's engine with every option switched back that can be."""
    if type(reference) is type(candidate):
        return reference
    needed = [field.name for field in dataclasses.fields(candidate) if field.default is dataclasses.MISSING]
    required = {name: getattr(candidate, name) for name in (*needed, "world_size", "plan") if name in vars(candidate)}
    return type(candidate)(**required)


def switches(reference: Recipe, candidate: Recipe) -> dict[str, Any]:
    """The candidate's value of each option that differs: `precision`, `engine.offload`, `hooks.zero_grad`."""
    found: dict[str, Any] = {}
    for name in differing_fields(reference, candidate):
        old, new = getattr(reference, name), getattr(candidate, name)
        if name == "engine":
            old = _plain_engine(old, new)
            found |= {} if old is reference.engine else {"engine": old}
        if name in ("engine", "hooks"):
            found |= {f"{name}.{key}": value for key, value in _changed_in(old, new).items()}
        else:
            found[name] = new
    return found


def with_options(recipe: Recipe, options: dict[str, Any]) -> Recipe:
    """`recipe` with fields, `hooks.<name>` entries and engine options set. The `engine.` prefix may be left out."""
    fields = {name: value for name, value in options.items() if name in _RECIPE_FIELDS}
    hooks = {name.removeprefix("hooks."): value for name, value in options.items() if name.startswith("hooks.")}
    rest = [name for name in options if name not in fields and not name.startswith("hooks.")]
    engine = {name.removeprefix("engine."): options[name] for name in rest}
    if engine:
        fields["engine"] = fields.get("engine", recipe.engine).replace(**engine)
    if hooks:
        fields["hooks"] = dataclasses.replace(fields.get("hooks", recipe.hooks), **hooks)
    return recipe.replace(**fields)
