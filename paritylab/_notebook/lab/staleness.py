"""Telling when a recipe, or the result on the board, is older than the user's code."""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paritylab._api.code_generation import user_names
from paritylab._core.files import change_times
from paritylab._diagnose.differences import is_literal
from paritylab.recipe import Hooks, Recipe

_MOST_ITEMS = 100
"""A longer list or dict is data, which would be slow to search at every click."""


def _from_a_cell(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"


def _globals_used(code: types.CodeType, known: Mapping[str, Any]) -> dict[str, Any]:
    used = {name: known[name] for name in code.co_names if name in known}
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        used |= _globals_used(inner, known)
    return used


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        used = _globals_used(value.__code__, value.__globals__) if _from_a_cell(value) else {}
        return *cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *used.values()
    if _from_a_cell(value):
        return *value.__bases__, *vars(value).values()
    if isinstance(value, list | tuple | dict):
        return () if len(value) > _MOST_ITEMS else value.values() if isinstance(value, dict) else value
    has_fields = isinstance(value, Recipe | Hooks) or _from_a_cell(type(value))
    return (type(value), *getattr(value, "__dict__", {}).values()) if has_fields else ()


def _reachable(*roots: Any) -> Iterator[Any]:
    seen, waiting = dict[int, Any](), list(roots)
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _parts(value)


def outdated_parts(recipe: Recipe) -> list[str]:
    """The functions and classes that it holds, however deeply, whose cells have been run again since it was made."""
    names = user_names()
    own = filter(_from_a_cell, _reachable(recipe))
    return sorted({part.__qualname__ for part in own if names.get(part.__qualname__, part) is not part})


class Sources:
    """What a run was made from, as it was when the run began."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        """`named` holds the recipes and scripts that the form named."""
        self._values, modules = dict(named), set()
        for part in _reachable(*named.values()):
            if isinstance(part, types.FunctionType) and _from_a_cell(part):
                self._values |= _globals_used(part.__code__, user_names())
            if isinstance(part, types.ModuleType | types.FunctionType | type):
                modules.add(part if isinstance(part, types.ModuleType) else sys.modules.get(part.__module__))
        self._files = change_times(filter(None, (getattr(module, "__file__", None) for module in modules)))

    def changed(self, look_up: Callable[[str], Any], files_read: Mapping[str, int]) -> list[str]:
        """`look_up` gives a name's present value. `files_read` are the jobs' files, as `change_times` gave them."""
        same = lambda then, now: then is now or (is_literal(then) and type(then) is type(now) and then == now)
        names = [name for name, then in self._values.items() if not same(then, look_up(name))]
        now = change_times(files := self._files | dict(files_read))
        return [*names, *(Path(file).name for file, then in files.items() if now.get(file) != then)]
