"""Python for the user's objects: imported where they can be, copied as source where not, and data in files."""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import math
import os
import pathlib
import pkgutil
import re
import sys
import types
from typing import Any

import torch
from torch import Tensor

from paritylab._codegen import homes, syntax
from paritylab._codegen.layout import bracketed
from paritylab._codegen.namespace import Namespace
from paritylab._core import ParityError
from paritylab._core.secrets import secrets_in, split_at_secrets

_MOST_ITEMS, _MOST_INLINE = 16, 32
_ATOMS = (bool, int, float, str, bytes, type(None), range, torch.dtype, torch.memory_format)
_LOADED_WITH_TORCH = ("torch.nn", "torch.autograd", "torch.optim", "torch.backends")


def _is_inline(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and 0 < tensor.numel() <= _MOST_INLINE and tensor.is_cpu


def _is_default(value: Any, default: Any) -> bool:
    plain = isinstance(value, (*_ATOMS, tuple, list, dict)) or type(value).__module__.startswith("paritylab")
    return value is default or (plain and type(value) is type(default) and repr(value) == repr(default))


def constructor_arguments(value: Any) -> dict[str, Any] | None:
    """The arguments that rebuild an object, if it consists of nothing but its settings."""
    if hasattr(value, "to_diff_dict"):  # a configuration of transformers'
        defaults = {} if getattr(value, "has_no_defaults_at_init", False) else type(value)().to_dict()
        given = value.to_diff_dict() | {"attn_implementation": getattr(value, "_attn_implementation", None)}
        return {name: each for name, each in given.items() if each != defaults.get(name)}
    if type(value) in (types.SimpleNamespace, argparse.Namespace):
        return vars(value)
    if not dataclasses.is_dataclass(value) or isinstance(value, torch.nn.Module):
        return None
    fields = [field for field in dataclasses.fields(value) if field.init]
    defaults = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}
    given = {name: getattr(value, name) for name in defaults}
    return {name: each for name, each in given.items() if name == "world_size" or not _is_default(each, defaults[name])}


def _outer_values(functions: list[types.FunctionType]) -> dict[str, Any]:
    found = {}
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not yet assigned
                found[name] = cell.cell_contents
    return found


class Program(Namespace):
    def __init__(self, reserved: set[str], standalone: bool = False, prefix: str = "") -> None:
        """A `standalone` program imports only installed libraries."""
        super().__init__(reserved, prefix)
        self._standalone = standalone
        self._kept: list[Any] = []
        """Whatever is known by its id must stay alive."""
        self._secrets = secrets_in((), os.environ)

    def hide(self, secrets: dict[str, str]) -> None:
        """Further secrets, each with the name under which it was given."""
        self._secrets = self._secrets | secrets

    def _text(self, text: str) -> str:
        secrets = secrets_in([text]) | self._secrets
        parts = split_at_secrets(text, secrets)
        spelled = [
            self._read(part, secrets[part]) if at % 2 else self._with_paths(part)
            for at, part in enumerate(parts)
            if part
        ]
        return " + ".join(spelled) or repr(text)

    def _with_paths(self, text: str) -> str:
        """Such as "--data=/home/me/data". The Python that runs the script stands for the present one."""
        if text == sys.executable:
            return "sys.executable"
        is_path = lambda part: (
            part[:1] == "/" and part.count("/") > 1 and pathlib.Path("/", part.split("/")[1]).is_dir()
        )
        parts = itertools.groupby(re.split(r"([=:](?!//))", text), is_path)
        return " + ".join((self.path if path else repr)(own) for path, group in parts if (own := "".join(group)))

    def _read(self, secret: str, name: str) -> str:
        wanted = re.sub(r"\W", "_", name).upper()
        options = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        variable = next(option for option in options if self.variables.setdefault(option, secret) == secret)
        return f"{self.imported('os')}.environ.get({variable!r}, 'unset')"

    def _home(self, namespace: homes.Namespace) -> homes.Home | None:
        home = homes.home_of(namespace)
        return None if home and home.root and self._standalone else home

    def _import_from(self, namespace: homes.Namespace, name: str, value: Any, alias: str | None) -> str | None:
        if not (home := self._home(namespace)) or namespace.get(name) is not value:
            return None
        if not home.root:
            return self.imported(homes.public_module(home.module, name, value), name, alias)
        if not homes.is_set_on_import(namespace, name):
            return None
        self.roots += homes.roots_needed(namespace, set())
        return self.imported(home.module, name, alias)

    def name(self, value: Any, wanted: str, within: homes.Namespace | None = None) -> str:
        """A top-level name for it. `within` is the module in which the user's code knows it by the `wanted` one."""
        thing = (id(value), wanted) if isinstance(value, _ATOMS) else id(value)
        if thing in self.names:
            return self.names[thing]
        self._kept.append(value)
        if isinstance(value, types.ModuleType):
            home = homes.home_of(vars(value))
            self.roots += homes.roots_needed(vars(value), set())
            return self.imported(home.module if home else value.__name__, alias=wanted)
        own = getattr(value, "__name__", "") if callable(value) else ""
        alias = wanted if within or own in self.reserved else None
        found = own and self._import_from(homes.namespace_of(value), own, value, alias)
        if found := found or (within and self._import_from(within, wanted, value, None)):
            return found
        if isinstance(value, type | types.FunctionType):
            return self._copy(value, alias or (own if own.isidentifier() else wanted))
        name = self.claim(thing, wanted)
        self.definitions.append(f"{name} = {self._made(value, wanted)}")
        return name

    def expression(self, value: Any, hint: str) -> str:
        """An expression for it."""
        named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType)
        return self.name(value, hint) if named or id(value) in self.names else self._made(value, hint)

    def call(self, function: Any, hint: str, *arguments: str) -> str:
        """An expression that calls it. A lambda's body stands in its place."""
        is_lambda = isinstance(function, types.FunctionType) and function.__code__.co_name == "<lambda>"
        found = syntax.function_source(function) if is_lambda else None
        if not found or ast.unparse(found.node.args) != ", ".join(function.__code__.co_varnames[: len(arguments)]):
            return f"{self.name(function, hint)}({', '.join(arguments)})"
        node, namespace, outer = found.node, function.__globals__, _outer_values([function])
        self._take_out_of_modules(node, namespace, outer)
        given = dict(zip(function.__code__.co_varnames, arguments))
        uses = [use for use, _ in syntax.free_names(node.body)]
        for name in {use.id for use in uses} & outer.keys() - given.keys():
            if isinstance(outer[name], str | type):
                given[name] = self.expression(outer[name], name)
        own = [use for use in uses if use.id in given]
        self._link(node, [use for use in uses if use not in own], namespace, outer)
        for use in own:
            use.id = given[use.id]
        return ast.unparse(node.body)

    def arguments(self, values: dict[str, Any]) -> list[str]:
        return [f"{name}={self.expression(value, name)}" for name, value in values.items()]

    def _made(self, value: Any, hint: str) -> str:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind in _ATOMS:
            return f"float('{value}')" if kind is float and not math.isfinite(value) else repr(value)
        if kind is torch.device or isinstance(value, pathlib.PurePath):
            maker = "torch.device" if kind is torch.device else self.imported("pathlib", "Path")
            return f"{maker}({self._text(str(value))})"
        if isinstance(value, enum.Enum):
            return f"{self.expression(kind, hint)}[{value.name!r}]"
        members = list(value.values() if kind is dict else value) if kind in (tuple, list, dict) else []
        if len(members) > 1 and all(type(each) is Tensor for each in members) and not all(map(_is_inline, members)):
            return self.stored(value, hint)
        if kind is Tensor and _is_inline(value):
            return bracketed(
                "torch.tensor(", [str(value.tolist()), *[f"dtype={value.dtype}"] * (value.dtype != torch.int64)]
            )
        if kind in (tuple, list) and len(value) <= _MOST_ITEMS:
            items = [self.expression(item, hint) for item in value]
            opening, closing = list(repr(kind()))
            return f"({items[0]},)" if kind is tuple and len(items) == 1 else bracketed(opening, items, closing)
        if kind is dict and len(value) <= _MOST_ITEMS:
            return bracketed(
                "{", (f"{self.expression(k, hint)}: {self.expression(v, hint)}" for k, v in value.items()), "}"
            )
        if kind is functools.partial:
            given = [self.expression(each, hint) for each in (value.func, *value.args)]
            given += self.arguments(value.keywords)
            return bracketed(f"{self.imported('functools', 'partial')}(", given)
        if isinstance(value, types.MethodType):
            return f"{self.name(value.__self__, f'{hint}_owner')}.{value.__name__}"
        if (settings := constructor_arguments(value)) is not None:
            return bracketed(f"{self.expression(kind, hint)}(", self.arguments(settings))
        return self.stored(value, hint)

    def stored(self, value: Any, hint: str) -> str:
        """An expression that reads it from a file. The script lists every class that the file may ask for."""
        try:
            torch.save(value, buffer := io.BytesIO())
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue()))
            classes = {name: pkgutil.resolve_name(":".join(name.rsplit(".", 1))) for name in sorted(names)}
        except Exception as error:
            raise ParityError(
                f"`{hint}`, a {type(value).__name__}, can be neither written as Python nor saved: {error}. "
                "Create it inside the function that uses it, and compare again."
            ) from error
        allowed = []
        for name, each in classes.items():
            home, spelled = homes.home_of(homes.namespace_of(each)), self.expression(each, name.rpartition(".")[2])
            allowed.append(spelled if home and not home.root else f"({spelled}, {name!r})")
        return bracketed("load(", [repr(self.add_file(hint, buffer.getvalue())), *allowed])

    def _copy(self, value: Any, wanted: str) -> str:
        is_class = isinstance(value, type)
        functions = syntax.methods_of(value) if is_class else [inspect.unwrap(value)]
        if not (found := syntax.class_source(value) if is_class else syntax.function_source(functions[0])):
            raise ParityError(
                f"The source of {value.__qualname__} cannot be found, so a reproducer cannot hold it. "
                "Define it in a file or a notebook cell, and compare again."
            )
        node, name = found.node, self.claim(id(value), wanted)
        written, namespace = ast.dump(node), functions[0].__globals__ if functions else homes.namespace_of(value)
        outer = _outer_values(functions)
        if is_class:
            outer = {base.__name__: base for base in value.__mro__[1:] if base.__name__ not in namespace} | outer
        if isinstance(node, ast.Lambda):
            node = ast.FunctionDef(name, node.args, [ast.Return(node.body)], [], lineno=1)
        node.name = name
        if not is_class and namespace["__name__"].startswith("paritylab."):
            node.returns = None
            for argument in node.args.args:
                argument.annotation = None
        self._take_out_of_modules(node, namespace, outer)
        uses = list(syntax.free_names(node))
        if not is_class and node.args.defaults:  # as they were when it was defined
            uses = [use for use in uses if not any(use[0] in ast.walk(each) for each in node.args.defaults)]
            given = zip(node.args.args[-len(node.args.defaults) :], functions[0].__defaults__ or ())
            node.args.defaults = [ast.parse(self.expression(each, at.arg), mode="eval").body for at, each in given]
        self._link(node, [use for use, later in uses if not later], namespace, outer)
        place = len(self.definitions)
        self._link(node, [use for use, later in uses if later], namespace, outer)
        # What only its calls need may in turn need it, as a subclass does, and must then come after it.
        needed = any(re.search(rf"\b{name}\b", each) for each in self.definitions[place:])
        text = found.text if ast.dump(node) == written else ast.unparse(node)
        self.definitions.insert(place if needed else len(self.definitions), text)
        if not namespace["__name__"].startswith("paritylab."):
            self.copied.append(name)
        return name

    def _take_out_of_modules(self, node: Any, namespace: homes.Namespace, outer: dict[str, Any]) -> None:
        """`models.Block` becomes `Block` if `models` is not to be imported. Submodules of the others are imported."""
        free = {id(use) for use, _ in syntax.free_names(node)}
        modules: dict[int, types.ModuleType] = {}
        for each in reversed(list(ast.walk(node))):  # the innermost first
            owner = modules.get(id(each.value)) if isinstance(each, ast.Attribute) else None
            value = getattr(owner, each.attr, None) if owner else None  # type: ignore[attr-defined]
            value = outer.get(each.id, namespace.get(each.id)) if id(each) in free else value  # type: ignore[attr-defined]
            if isinstance(value, types.ModuleType):
                modules[id(each)] = value
                depth = value.__name__.count(".")
                automatic = value.__name__.startswith(_LOADED_WITH_TORCH) or (owner is torch and depth == 1)
                if owner and not automatic and ast.unparse(each) == value.__name__ and self._home(vars(value)):
                    self.import_submodule(value.__name__)
            elif owner and not self._home(vars(owner)) and outer.setdefault(each.attr, value) is value:  # type: ignore[attr-defined]
                each.__class__, each.id = ast.Name, each.attr  # type: ignore[attr-defined]

    def _link(self, node: Any, uses: list[ast.Name], namespace: homes.Namespace, outer: dict[str, Any]) -> None:
        """Gives the script what these names stand for, and renames them where it already has another."""
        renamed = {}
        for use in uses:
            if use.id in outer:
                renamed[use.id] = self.name(outer[use.id], use.id, {"__name__": "__main__"})
            elif use.id in namespace:
                renamed[use.id] = self.name(namespace[use.id], use.id, namespace)
            use.id = renamed.get(use.id, use.id)
        for each in ast.walk(node):
            if isinstance(each, ast.Global | ast.Nonlocal) and renamed.keys() >= set(each.names):
                each.__class__, each.names = ast.Global, [renamed[name] for name in each.names]
