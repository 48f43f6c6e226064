"""State that a recipe keeps beyond its model and optimizer. It is not compared, so it must at least be named."""

import contextlib
import functools
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from paritylab._measure.checksums import checksums
from paritylab._state import held_by, shard_of

_MOST_OBJECTS = 20_000
_NOT_FOLLOWED = (type, types.ModuleType, types.BuiltinFunctionType, str, bytes, int, float)


def _members(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """What an object refers to. A function's variables start a new path, since people know them by name."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not filled yet
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()))
        if not (value.__module__ or "").startswith(("torch.", "paritylab._")):
            yield from ((name, value.__globals__[name]) for name in code.co_names if name in value.__globals__)
    elif isinstance(value, types.MethodType):
        yield from ((type(value.__self__).__name__, value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((path, member) for member in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, nn.Module):
        yield from ((path, member) for member in (*value.parameters(), *value.buffers()))
    elif isinstance(value, Mapping | list | tuple):
        yield from ((path, member) for member in (value.values() if isinstance(value, Mapping) else value))
    else:
        yield from ((path, member) for member in getattr(value, "__dict__", {}).values())


def storage_of(tensor: Tensor) -> int:
    values = shard_of(tensor).values
    return 0 if values.is_sparse else values.untyped_storage().data_ptr()


def fingerprints(roots: Mapping[str, Any], compared: Collection[int], own: Collection[Any]) -> dict[str, list[int]]:
    """By variable, digests of the tensors within reach of `roots`, but for `compared` storages and `own` objects."""
    found: dict[str, list[Tensor]] = {}
    seen, waiting = {id(value) for value in own}, list(roots.items())
    for path, value in waiting:
        if id(value) in seen or isinstance(value, _NOT_FOLLOWED) or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(value))
        if not isinstance(value, Tensor):
            waiting += _members(value, path)
        elif storage_of(value) and storage_of(value) not in compared:
            found.setdefault(path, []).append(shard_of(value).values)
    return {path: checksums(tensors) for path, tensors in found.items()}


def noting_optimizers(stepped: list[Any]) -> Any:
    """A context in which each optimizer that steps is added to the list."""
    return register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer))


def unread_optimizers(stepped: list[Any], compared: Collection[int]) -> frozenset[str]:
    """The classes of those that hold a tensor whose storage is not `compared`."""
    is_unread = lambda held: storage_of(held) and storage_of(held) not in compared
    return frozenset(type(optimizer).__name__ for optimizer in stepped if any(map(is_unread, held_by(optimizer))))
