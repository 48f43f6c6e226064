"""Undoing what wrappers do to names."""

import functools
from collections.abc import Mapping

from torch import nn

from paritylab._core.torch_private import INSIDE_CHECKPOINT, INSIDE_COMPILED, INSIDE_FSDP, own_modules

_WRAPPER_FRAGMENTS = {INSIDE_CHECKPOINT, INSIDE_COMPILED, INSIDE_FSDP, "_fpw_module"}  # the last is FairScale's
OUTSIDE = "outside_model"
"""Parameters that only the optimizer holds are numbered under this name."""
_ROOT_WRAPPERS = {"DistributedDataParallel", "ShardedDataParallel", "DeepSpeedEngine", "DataParallel"}


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by class name, which needs no import of an optional library."""
    kind: type = type(value)
    return _descends(kind, class_names)


@functools.lru_cache(maxsize=4096)
def _descends(kind: type, class_names: tuple[str, ...]) -> bool:
    return any(base.__name__ in class_names for base in kind.__mro__)


@functools.lru_cache(maxsize=65536)
def original_name(*parts: str) -> str:
    return ".".join(word for part in parts for word in part.split(".") if word and word not in _WRAPPER_FRAGMENTS)


def renamed(name: str, names: Mapping[str, str]) -> str:
    """The name with its longest dotted prefix that is in `names` replaced. The prefix "" fits every name."""
    words = name.split(".") if names else []
    for length in range(len(words), -1, -1):
        if (new := names.get(".".join(words[:length]))) is not None:
            return ".".join(filter(None, [new, *words[length:]]))
    return name


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside any wrappers that put a prefix on every name."""
    while is_a(module, "OptimizedModule", *_ROOT_WRAPPERS):
        module = own_modules(module)[INSIDE_COMPILED if is_a(module, "OptimizedModule") else "module"]
    return module


def wrapper_prefix(names: list[str], other: list[str]) -> str:
    """What a wrapper of the user's own has put before every name, so that `names` without it are `other`."""
    names, other = ([name for name in side if not name.startswith(f"{OUTSIDE}.")] for side in (names, other))
    prefix = min(names, key=len, default="").removesuffix(min(other, key=len, default=""))
    return prefix if prefix.endswith(".") and {name.removeprefix(prefix) for name in names} == set(other) else ""
