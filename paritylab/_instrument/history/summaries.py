"""Summaries of a script's variables. Nothing here calls the script's code: no property, `__len__` or `__repr__`."""

import contextlib
import functools
import itertools
import math
import os
import pathlib
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paritylab._core.digests import digest_of
from paritylab._core.torch_private import named_modules, own_buffers, own_modules, own_parameters
from paritylab._instrument.history.events import Leaves, Numbers
from paritylab._instrument.history.statements import Access
from paritylab._instrument.tracing.values import is_plain
from paritylab._measure.sketch import as_real, sketch
from paritylab._state import Region, Shard, unwrapped

_MOST_LEAVES, _MOST_ITEMS, _DEPTH = 128, 48, 4
_MOST_ELEMENTS, _BLOCKS, _MOST_ROWS = 1 << 20, 16, 4096
"""A larger tensor, such as a data set, is represented by some blocks of its elements."""
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
_BOUND = (types.FunctionType, functools.partial)
"""Functions, which may have settings bound to them."""
_CODE = (types.ModuleType, types.BuiltinFunctionType, types.MethodType, type)
ABSENT = object()


class Leaf(NamedTuple):
    value: Any
    place: Any
    """The id of the container that holds it, with its key. None for a variable's own value."""
    memory: int = 0
    """For a tensor or array: what all views of its elements have in common."""


def members(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return owner
    own = {}
    with contextlib.suppress(AttributeError, TypeError):
        own = object.__getattribute__(owner, "__dict__")
    if isinstance(owner, nn.Module) and "training" in own:
        return own | own_modules(owner) | own_buffers(owner) | own_parameters(owner)
    return own if type(own) is dict else {}


def resolved(access: Access, variable: Any) -> tuple[str, Any, Any]:
    """The name, value and place of as much of an access as is stored data. Of `x.mean()` that is `x`."""
    name, value, place = access[0], variable, None
    for key in access[1:]:
        if isinstance(value, Tensor):
            if key != "grad" or not value.is_leaf:
                break
            inner = value.grad
        elif (inner := dict.get(members(value), key, ABSENT)) is ABSENT or isinstance(
            inner, (types.FunctionType, *_CODE[1:])
        ):
            break
        name, value, place = name + _spelled(value, key), inner, (id(value), key)
    return name, value, place


def _spelled(owner: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(owner, dict | list | tuple | deque) else f".{key}"


def _bound_in(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        return
    while inner := vars(function).get("__wrapped__"):  # as under torch.no_grad()
        function = inner
    yield from zip(function.__code__.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()))


def memory_of(value: Tensor | np.ndarray) -> int:
    if isinstance(value, Tensor):
        return value.untyped_storage().data_ptr() if is_plain(value) else 0
    return memory_of(value.base) if isinstance(value.base, np.ndarray | Tensor) else value.ctypes.data


def _sampled(value: Any) -> Any:
    if (count := math.prod(value.shape)) <= _MOST_ELEMENTS:
        return value
    if len(value) < _BLOCKS or count // len(value) * _BLOCKS > _MOST_ELEMENTS:
        value = value.reshape(-1)
    length = _MOST_ELEMENTS // _BLOCKS // (count // len(value)) // _BLOCKS or 1
    starts = range(0, len(value), len(value) // _BLOCKS)
    return (torch.cat if isinstance(value, Tensor) else np.concatenate)([value[at : at + length] for at in starts])


def _on_host(value: Tensor | np.ndarray) -> np.ndarray:
    """In one format for each kind of number, so that a cast or a move to a device changes no digest."""
    if isinstance(value, Tensor):
        value = as_real(Shard(value.detach(), Region(tuple(value.shape)))).values.cpu()
        value = (value.double() if value.is_floating_point() else value).resolve_neg().numpy()
    return np.array(value, np.float64 if value.dtype.kind == "f" else np.int64, order="C")


def whole_numbers(shard: Shard) -> Numbers:
    values = _on_host(shard.values)
    kept = values if shard.values.dtype == torch.float64 else values.astype(np.float32)
    return Numbers(digest_of(values.reshape(-1)), shard.region.shape, kept, region=shard.region)


def generator_states() -> dict[str, Numbers]:
    states: Any = np.random.get_state(legacy=False)
    digests = {
        "torch's random generator": digest_of(torch.get_rng_state().numpy()),
        "NumPy's random generator": _state_digest(states["state"]),
        "Python's random generator": hash(random.getstate()[1]),
    }
    if torch.cuda.is_initialized():
        digests["torch's CUDA generator"] = digest_of(torch.cuda.get_rng_state().numpy())
    return {name: Numbers(digest, ()) for name, digest in digests.items()}


def _state_digest(state: dict[str, Any]) -> int:
    return digest_of(b"".join(v.tobytes() if isinstance(v, np.ndarray) else b"%d" % v for v in state.values()))


class Summaries:
    def __init__(self, subject: str, entry: str) -> None:
        """Of a model or a checkpoint, only the tensor named `subject` is summed up; of an optimizer, that `entry`."""
        parts = subject.split(".")
        self._names, self._entry = [".".join(parts[at:]) for at in range(min(len(parts), 2))], entry
        self._known: dict[tuple[int, tuple[int, ...], bool], Numbers] = {}

    def of(self, value: Any, place: Any = None) -> dict[str, Leaf]:
        found: dict[str, Leaf] = {}
        if value is os.environ or value is sys.argv:  # these always differ, and the trail ends where they are read
            return found
        waiting, seen = deque([("", value, place, 0)]), set()
        while waiting and len(found) < _MOST_LEAVES:
            path, own, place, depth = waiting.popleft()
            with contextlib.suppress(Exception):  # such as a quantized tensor, or a dict that another thread fills
                if (leaf := self._leaf(own, place)) is not None:
                    found[path] = leaf
                elif depth < _DEPTH and id(own) not in seen and not isinstance(own, (*_CODE, Tensor, np.ndarray)):
                    seen.add(id(own))
                    waiting += [(path + name, each, (id(own), key), depth + 1) for name, key, each in self._within(own)]
        return found

    def _leaf(self, value: Any, place: Any) -> Leaf | None:
        kind = type(value)
        if issubclass(kind, np.generic | pathlib.PurePath | range):
            value = value.item() if issubclass(kind, np.generic) else str(value)
        if type(value) in _SCALARS:
            return Leaf("nan" if value != value else str(value) if kind is torch.dtype else value, place)
        if is_plain(value) or (issubclass(kind, np.ndarray) and value.dtype.kind in "biuf"):
            return Leaf(self._numbers(value), place, memory_of(value))
        if kind is torch.Generator:
            return Leaf(Numbers(digest_of(value.get_state().numpy()), ()), place, id(value))
        if kind is random.Random:
            return Leaf(Numbers(hash(value.getstate()[1]), ()), place, id(value))
        if kind in (np.random.Generator, np.random.RandomState):
            state = value.bit_generator.state if kind is np.random.Generator else value.get_state(legacy=False)
            return Leaf(Numbers(_state_digest(state["state"]), ()), place, id(value))
        return None

    def _numbers(self, value: Tensor | np.ndarray) -> Numbers:
        values, shape = _on_host(_sampled(value)), tuple(value.shape)
        if (
            key := (digest_of(values.reshape(-1)), shape, getattr(value, "grad_fn", None) is not None)
        ) not in self._known:
            whole = Shard(torch.from_numpy(values), Region(values.shape))
            sketched = sketch(whole).numpy() if values.dtype.kind == "f" else None
            has_rows = values.shape == shape and shape and values.size and len(values) <= _MOST_ROWS
            rows = tuple(map(digest_of, values.reshape(len(values), -1))) if has_rows else ()
            self._known[key] = Numbers(*key[:2], sketched, rows, key[2])
        return self._known[key]

    def _within(self, owner: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each member's path, key and value."""
        if isinstance(owner, nn.Module):
            yield from self._within_module(owner)
            return
        if isinstance(owner, _BOUND):
            yield "", callable, "a function"
            yield from ((f"'s {name}", name, each) for name, each in _bound_in(owner) if type(each) in _SCALARS)
            return
        if isinstance(owner, list | tuple | deque | dict):
            base: Any = next(kind for kind in (list, tuple, deque, dict) if isinstance(owner, kind))
            yield ".__len__()", len, base.__len__(owner)
            items: Any = dict.items(owner) if isinstance(owner, dict) else enumerate(base.__iter__(owner))
        else:
            yield ".__class__", type, type(owner).__name__
            items = members(owner).items()
        if isinstance(owner, torch.optim.Optimizer):
            groups = [group | {"params": len(group["params"])} for group in owner.param_groups]
            for at, (group, settings) in enumerate(zip(owner.param_groups, groups)):
                for key, each in settings.items():
                    yield f".param_groups[{at}][{key!r}]", (id(group), key), each
            for state in itertools.islice(members(owner).get("state", {}).values(), 1):
                yield f".state[...][{self._entry!r}]", "state", state.get(self._entry)
            return
        named = [(key, owner[key]) for key in self._names if type(owner) is not list and key in members(owner)]
        for key, each in (*named, *itertools.islice(items, _MOST_ITEMS)):
            if type(key) in (int, str):
                yield _spelled(owner, key), key, each

    def _within_module(self, module: nn.Module) -> Iterator[tuple[str, Any, Any]]:
        """Wrappers and sharding change most of a module's attributes, and none of these."""
        if "training" not in members(module):  # its __init__ has only just begun
            return
        modules = dict(named_modules(unwrapped(module)))
        yield ".training", "mode", all(each.training for each in modules.values())
        for key, each in vars(module).items():
            if type(each) in (*_SCALARS, *_BOUND) and not key.startswith("_") and key != "training":
                yield f".{key}", key, each
        for owner, _, attribute in (name.rpartition(".") for name in self._names):
            if isinstance(tensor := members(modules.get(owner)).get(attribute), Tensor):
                yield f".{owner}.{attribute}".replace("..", "."), (owner, attribute), tensor
                return


def values(leaves: dict[str, Leaf]) -> Leaves:
    return {path: leaf.value for path, leaf in leaves.items()}
