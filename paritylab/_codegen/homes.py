"""Whether another process can import an object, and from where."""

import ast
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paritylab._codegen.syntax import bound_in, methods_of, tree_of

Namespace = Mapping[str, Any]
_COPIED = ("paritylab.examples", "paritylab._reproduce")
"""Code from these packages is copied, not imported, since it is part of the problem and should be readable."""


class Home(NamedTuple):
    module: str
    root: str | None = None
    """The folder to put on sys.path. None for an installed library."""


def _is_library(name: str, file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    standard = file.is_relative_to(sysconfig.get_path("stdlib"))
    return bool(installed) or standard or name.partition(".")[0] in ("torch", "paritylab")


def _guards(file: str) -> list[Any]:
    tests = (node for node in tree_of(file).body if isinstance(node, ast.If))
    return [node for node in tests if ast.unparse(node.test) == "__name__ == '__main__'"]


def _runs_on_import(file: str, is_main: bool) -> bool:
    """Whether importing this module would start the very comparison that is under way."""
    guards = _guards(file)
    frames = (each for top in sys._current_frames().values() for each in traceback.walk_stack(top))
    lines = [line for frame, line in frames if (frame.f_code.co_filename, frame.f_code.co_name) == (file, "<module>")]
    unguarded = any(not any(guard.lineno <= line <= guard.end_lineno for guard in guards) for line in lines)
    return unguarded or (is_main and not guards)


def home_of(namespace: Namespace) -> Home | None:
    """Where an object can be imported from. None if it is from a notebook cell, or from a script."""
    name, file = namespace.get("__name__", ""), namespace.get("__file__")
    if name.startswith(_COPIED) or (file is None and name == "__main__"):
        return None
    if file is None or _is_library(name, path := Path(file).absolute()):
        return Home(name) if name in sys.modules and name != "__main__" else None
    place, words = path.parent if path.stem == "__init__" else path.with_suffix(""), tuple(name.split("."))
    if place.parts[-len(words) :] != words:  # it was run, or loaded from its path
        words = (place.name,)
    usable = path.is_file() and all(word.isidentifier() for word in words) and words != ("reproduce",)
    if not usable or _runs_on_import(file, name == "__main__"):
        return None
    return Home(".".join(words), str(place.parents[len(words) - 1]))


def is_set_on_import(namespace: Namespace, name: str) -> bool:
    guards = _guards(file := namespace["__file__"])
    return name in bound_in(tree_of(file).body) and name not in bound_in(guards)


def namespace_of(value: Any) -> Namespace:
    """Where a function or class was defined. A file that was run by its path is in no module."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if module and getattr(module, getattr(value, "__name__", ""), None) is value:
        return vars(module)
    functions = methods_of(value) if isinstance(value, type) else [value]
    return getattr(next(iter(functions), None), "__globals__", vars(module) if module else {})


def roots_needed(namespace: Namespace, seen: set[int]) -> list[str]:
    """The folders that sys.path needs for this module, and for the user's modules that it imports."""
    if id(namespace) in seen or not (home := home_of(namespace)) or not home.root:
        return []
    seen.add(id(namespace))
    names = (v.__name__ if isinstance(v, type(sys)) else getattr(v, "__module__", "") for v in namespace.values())
    modules = [sys.modules[name] for name in names if isinstance(name, str) and name in sys.modules]
    return [home.root, *(root for module in modules for root in roots_needed(vars(module), seen))]


def public_module(module: str, name: str, value: Any) -> str:
    """The outermost package that offers it."""
    words = module.split(".")
    packages = (".".join(words[:count]) for count in range(1, len(words)))
    return next((each for each in packages if getattr(sys.modules.get(each), name, None) is value), module)
