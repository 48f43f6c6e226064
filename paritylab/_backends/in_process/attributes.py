"""Numbers and tensors that modules keep outside their parameters and buffers: masks, tables, hidden state."""

import copy
import dataclasses
from collections import OrderedDict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._backends.in_process.writing import Sources
from paritylab._core import Key, Kind
from paritylab._core.torch_private import is_view
from paritylab._measure.assembly import joined
from paritylab._state import Region, Shard, Shards, StateReader

Attributes = dict[tuple[str, str], Any]
"""By module and attribute. A value is a number, a tensor, or a container of them; or else `...`."""

_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_NUMBERS = (int, float, bool, type(None))
_FILLED_LATER = (list, dict, deque)
_DEEPEST = 6
"""The search stops at this depth, since a container can hold itself."""


def _is_plain_tensor(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_meta or value.is_nested:
        return False
    return value.untyped_storage().size() > 0 or not value.numel()  # sharding wrappers free what they leave behind


def _members(value: Any) -> dict[Any, Any] | None:
    """The members of a container that `_refilled` can rebuild. None for any other value."""
    kind = type(value)
    if kind in (tuple, list, deque) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(value))
    if kind in (dict, OrderedDict):
        return value
    is_record = kind is SimpleNamespace or (dataclasses.is_dataclass(kind) and not isinstance(value, (nn.Module, dict)))
    fields = getattr(value, "__dict__", {}) if is_record else {}
    return fields if any(type(field) is Tensor for field in fields.values()) else None  # else it is a configuration


def _refilled(container: Any, members: dict[Any, Any]) -> Any:
    kind = type(container)
    if kind is deque:
        return deque(members.values(), container.maxlen)
    if isinstance(container, (tuple, list)):
        return getattr(kind, "_make", kind)(members.values())
    if isinstance(container, dict):
        return kind(members)
    record = copy.copy(container)
    vars(record).update(members)
    return record


def _is_state(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in _NUMBERS or kind is Tensor:
        return kind is not Tensor or _is_plain_tensor(value)
    if kind in (tuple, list) and value and all(type(member) in _NUMBERS for member in value[:4]):
        return False  # perhaps a long table, which need not be read through
    if depth > _DEEPEST or (members := _members(value)) is None:
        return kind is str and depth > 0
    # Containers of numbers alone are settings. An empty one may be about to be filled.
    if not any(type(member) not in (*_NUMBERS, str) for member in members.values()):
        return not members and kind in _FILLED_LATER
    return all(_is_state(member, depth + 1) for member in members.values())


def _is_private_flag(name: str, value: Any) -> bool:
    """Libraries note in these what they have done to this very object, such as installing hooks."""
    return type(value) is bool and name.startswith("_")


def _mapped(value: Any, change: Callable[[Tensor, str], Any], path: str) -> Any:
    if type(value) is Tensor:
        return change(value, path)
    if (members := _members(value)) is None:
        return value
    return _refilled(value, {name: _mapped(member, change, f"{path}.{name}") for name, member in members.items()})


def map_attributes(attributes: Attributes, change: Callable[[Key, Tensor], Any]) -> Attributes:
    changed = dict(attributes)
    for (module, name), value in attributes.items():
        if value is not ... and type(value) not in _NUMBERS:
            with_key = lambda tensor, path: change(Key(Kind.ATTRIBUTE, module, path), tensor)  # noqa: B023
            changed[module, name] = _mapped(value, with_key, name)
    return changed


def current(reader: StateReader) -> Attributes:
    found: Attributes = {}
    for name, module in reader.modules().items():
        own = vars(module)
        for key in own.keys() - _MODULE_FIELDS:
            is_number = type(value := own[key]) in _NUMBERS
            found[name, key] = value if (not _is_private_flag(key, value) if is_number else _is_state(value)) else ...
    # Flattening wrappers leave views in place of the parameters.
    views = [place for place, value in found.items() if type(value) is Tensor and is_view(value)]
    parameters = reader.parameters() if views else {}
    return found | {place: ... for place in views if ".".join(filter(None, place)) in parameters}


def saved(reader: StateReader) -> Attributes:
    return map_attributes(current(reader), lambda _, tensor: tensor.detach().clone())


def shards(attributes: Attributes) -> Shards:
    found: Shards = {}
    map_attributes(attributes, lambda key, t: found.setdefault(key, Shard(t.detach(), Region(tuple(t.shape)))))
    return dict(sorted(found.items(), key=lambda entry: entry[0][1:]))


def with_values(attributes: Attributes, sources: Sources) -> Attributes:
    return map_attributes(attributes, lambda key, t: joined(sources[key]).to(t, copy=True) if key in sources else t)


def restore(reader: StateReader, attributes: Attributes) -> None:
    modules, now = reader.modules(), current(reader)
    for name, key in now.keys() - attributes.keys():
        if type(now[name, key]) is Tensor:
            del vars(modules[name])[key]  # made by the pass that is about to be repeated
    for (name, key), value in map_attributes(attributes, lambda _, tensor: tensor.clone()).items():
        own = vars(modules[name]) if name in modules else None
        if own is not None and value is not ... and (key in own or not hasattr(modules[name], key)):
            is_empty = type(value) in _FILLED_LATER and not value
            stays_empty = is_empty and type(own.get(key)) is type(value) and not own[key]
            own[key] = own[key] if stays_empty else value  # somebody else may hold the container too
