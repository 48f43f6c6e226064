"""Dataclass fields as user-facing options: one description serves validation, widgets and flags."""

import ast
import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from paritylab._core.errors import RecipeError

HalfFormat = Literal["bf16", "fp16"]
ReduceFormat = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORMATS = {dtype: name for name, dtype in DTYPES.items()}
FLOAT8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz
FORMATS |= dict.fromkeys(FLOAT8, "fp8")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8": "fp8"}


def option(default: Any, help: str, *, minimum: float | None = None) -> Any:
    """A dataclass field with the help text that widgets and flags show."""
    return dataclasses.field(default=default, metadata={"help": help, "minimum": minimum})


@dataclass(frozen=True)
class Option:
    name: str
    kind: Literal["bool", "int", "float", "choice", "text", "names", "object"]
    default: Any
    help: str
    optional: bool
    choices: tuple[Any, ...] = ()
    minimum: float | None = None

    def checked(self, value: Any, owner: str) -> Any:
        """`value` in its canonical spelling."""
        if self.kind == "object" or (value is None and self.optional):
            return value
        if self.kind == "choice":
            spelled = str(FORMATS.get(value, value) if isinstance(value, torch.dtype) else value).lower()
            for choice in self.choices:
                if str(choice).lower() == _SPELLINGS.get(spelled, spelled):
                    return choice
            if self.optional and spelled == "none":
                return None
        elif self.kind == "names":
            names = (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else (value,)
            if all(isinstance(name, str) for name in names):
                return names
        elif self.kind in ("bool", "text"):
            if isinstance(value, bool if self.kind == "bool" else str):
                return value
        elif isinstance(value, numbers.Integral if self.kind == "int" else numbers.Real):
            number = int(value) if self.kind == "int" else float(value)  # type: ignore[call-overload]
            if not isinstance(value, bool) and math.isfinite(number) and number >= (self.minimum or 0):
                return number
        raise RecipeError(f"{owner}: {self.name} must be {self._accepted()}, but got {value!r}.")

    def parsed(self, text: str) -> Any:
        """The value that a flag or a text box spells. Text that spells none is left for `checked` to refuse."""
        text = text.strip()
        if self.optional and text.lower() in ("", "none"):
            return None
        if self.kind == "names":
            return tuple(name.strip() for name in text.split(",") if name.strip())
        readers: dict[str, Any] = {"int": int, "float": float, "bool": lambda word: _TRUTH[word.lower()]}
        readers |= {"object": ast.literal_eval} if text.startswith("{") else {}
        try:
            return readers.get(self.kind, str)(text)
        except (KeyError, ValueError, SyntaxError, TypeError):
            return text

    def _accepted(self) -> str:
        accepted = {
            "bool": "True or False",
            "int": f"a whole number of at least {self.minimum or 0:g}",
            "float": f"a number of at least {self.minimum or 0:g}",
            "choice": "one of " + ", ".join(map(repr, self.choices)),
            "text": "a string",
            "names": "a module name pattern such as 'blocks.*', or a list of them",
        }[self.kind]
        return accepted + (" or None" if self.optional else "")


def _describe(field: dataclasses.Field[Any], annotation: Any) -> Option:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    kinds = [member for member in members if member is not type(None)]
    simple: dict[Any, Any] = {bool: "bool", int: "int", float: "float", str: "text", tuple[str, ...]: "names"}
    is_choice = len(kinds) == 1 and typing.get_origin(kinds[0]) is Literal
    return Option(
        name=field.name,
        kind="choice" if is_choice else simple.get(kinds[0], "object") if len(kinds) == 1 else "object",
        default=field.default,
        help=field.metadata.get("help", ""),
        optional=len(kinds) < len(members),
        choices=typing.get_args(kinds[0]) if is_choice else (),
        minimum=field.metadata.get("minimum", -math.inf if "help" not in field.metadata else None),
    )


def options_of(owner: type) -> tuple[Option, ...]:
    annotations = typing.get_type_hints(owner)
    return tuple(_describe(field, annotations[field.name]) for field in dataclasses.fields(owner))


def validate_options(instance: Any) -> None:
    """Check every field of a frozen dataclass, and store it in its canonical spelling."""
    owner: type = type(instance)
    for spec in options_of(owner):
        object.__setattr__(instance, spec.name, spec.checked(getattr(instance, spec.name), owner.__name__))
