"""Finding the model among the modules that a script calls."""

import dataclasses
import sys
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from paritylab._core.torch_private import INSIDE_FSDP, own_modules
from paritylab._state import is_a, unwrapped

# How far the search for networks goes: a trainer's callback's average lies five objects deep.
_DEEPEST, _MOST_OBJECTS, _MOST_MEMBERS = 6, 2000, 256
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, Tensor)
_LEAVES = (type, types.ModuleType, str, bytes, int, float, type(None))


def _weight(module: nn.Module) -> tuple[int, int]:
    """Counts tensors, not elements: a sharded parameter may be empty on this rank."""
    return sum(parameter.requires_grad for parameter in module.parameters()), sum(1 for _ in module.modules())


class Family:
    """Each module's parents. A framework may call only a model's submodules, yet names must start at the top."""

    def __init__(self, known: Iterable[Any] = ()) -> None:
        self._parents: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = weakref.WeakKeyDictionary()
        self._first_names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._regathered: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
        for root in known:
            for parent in root.modules() if isinstance(root, nn.Module) else ():
                for name, child in parent.named_children():
                    self.registered(parent, name, child)

    def registered(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and type(child).__hash__ is not None:
            self._parents.setdefault(child, []).append(weakref.ref(parent))
            self._first_names.setdefault(child, name)

    def _as_built(self, offload: Any) -> nn.Module:
        """FairScale's OffloadModel deals a model's layers into slices, under other names."""
        if offload not in self._regathered:
            layers = [layer for part in offload.model_slices for layer in part.model_shard]
            names = [self._first_names.get(layer, "") for layer in layers]
            self._regathered[offload] = model = nn.Module()
            names = names if len(set(names)) == len(names) else list(map(str, range(len(names))))
            own_modules(model).update(zip(names, layers))
        return self._regathered[offload]

    def top(self, module: nn.Module) -> nn.Module:
        if is_a(module, "OffloadModel"):
            return self._as_built(module)
        parents = (reference() for reference in self._parents.get(module, ()))
        holding = [parent for parent in parents if parent is not None and any(c is module for c in parent.children())]
        tops = list(map(self.top, holding)) or [module]
        return tops[0] if len(tops) == 1 else max(tops, key=_weight)

    def model(self, called: Iterable[nn.Module]) -> nn.Module | None:
        """Separate trained models are gathered under their class names."""
        roots = [root for root in dict.fromkeys(map(self.top, called)) if _weight(root)[0]]
        roots = [r for r in roots if not any(other is not r and r in set(other.modules()) for other in roots)]
        if len(roots) < 2:
            return next(iter(roots), None)
        seen: Counter[str] = Counter()
        gathered = nn.Module()
        for root in roots:
            inner = unwrapped(root)
            kind = type(getattr(inner, INSIDE_FSDP, inner)).__name__.removeprefix("FSDP")
            own_modules(gathered)[f"{kind}{seen[kind] or ''}"] = inner
            seen[kind] += 1
        return gathered


def has_parameters(module: nn.Module) -> bool:
    """Whether it has parameters with values. A lazy module gets them only in its first call."""
    parameters = list(module.parameters())
    return bool(parameters) and not any(p.is_meta or nn.parameter.is_lazy(p) for p in parameters)


def _shapes(module: nn.Module) -> Counter[tuple[int, ...]]:
    return Counter(tuple(parameter.shape) for parameter in module.parameters())


def is_copy(module: nn.Module, original: nn.Module) -> bool:
    """Whether it could be an average of the other, or a target network."""
    first, second = _shapes(module), _shapes(original)
    return first <= second or second <= first


def _filled(name: str, place: Any, owner: Any = None) -> list[tuple[str, Any]]:
    """What is in a closure's cell, or in a slot of `owner`. Either may be empty."""
    try:
        return [(name, place.cell_contents if owner is None else place.__get__(owner))]
    except (AttributeError, ValueError):
        return []


def _members(value: Any) -> list[tuple[Any, Any]]:
    """What a list, a dict or an object holds, each with its index, key or attribute name."""
    if type(value) in (list, tuple):
        return list(enumerate(value[:_MOST_MEMBERS]))
    if type(value) is types.MethodType:
        return [("self", value.__self__)]
    if type(value) is types.FunctionType and not str(value.__module__).startswith(("torch.", "paritylab._")):
        return [
            member for each in zip(value.__code__.co_freevars, value.__closure__ or ()) for member in _filled(*each)
        ]
    if "__slots__" in vars(type(value)) and not type(value).__dictoffset__:
        slots = (each for each in vars(type(value)).items() if type(each[1]) is types.MemberDescriptorType)
        return [member for name, slot in slots for member in _filled(name, slot, value)]
    if type(value) is not dict:
        is_own = str(type(value).__module__).startswith("paritylab._")
        if is_own or issubclass(type(value), _NOT_FOLLOWED) or not type(value).__dictoffset__:
            return []
        try:
            own = dict(object.__getattribute__(value, "__dict__"))  # bypasses the user's __getattribute__
        except Exception:  # an asyncio.Task has room for attributes but no __dict__, and a proxy's may raise anything
            return []
        is_module = issubclass(type(value), nn.Module)
        value = {name: each for name, each in own.items() if not (is_module and name.startswith("_"))}
    return list(value.items())[:_MOST_MEMBERS]


def _frames() -> list[types.FrameType]:
    frames = (frame for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))))
    return [f for f in frames if not f.f_globals.get("__name__", "").startswith(("torch.", "paritylab._instrument"))]


@dataclasses.dataclass
class Variable:
    """A value that the script holds, and the way to it from a function's local variable."""

    name: str
    value: Any
    code: types.CodeType
    path: tuple[Any, ...]

    def current(self) -> Any:
        """What lies there now. Once the function has returned, it is what lay there last."""
        for frame in (frame for frame in _frames() if frame.f_code is self.code):
            value = frame.f_locals.get(self.path[0])
            for key in self.path[1:]:
                value = next(
                    (each for own, each in _members(value) if own is key or (type(own) is str and own == key)), None
                )
            self.value = self.value if value is None else value
        return self.value


def variables_in_reach() -> Iterator[Variable]:
    """The script's variables and the objects within them, nearest first. Each is named after what holds it."""
    named = ((frame, name, value) for frame in _frames() for name, value in list(frame.f_locals.items()))
    level = [Variable(name, value, frame.f_code, (name,)) for frame, name, value in named if not name.startswith("_")]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        level, this = [], level[:_MOST_OBJECTS]
        for held in this:
            if id(held.value) not in seen:
                seen.add(id(held.value))
                yield held
                level += [
                    Variable(key if type(key) is str else held.name, each, held.code, (*held.path, key))
                    for key, each in _members(held.value)
                    if not issubclass(type(each), _LEAVES)
                ]


def modules_in_reach() -> dict[nn.Module, str]:
    """The modules that the script holds in variables, or in objects within them, each with its variable's name."""
    return {
        held.value: held.name if held.name.isidentifier() and held.name != "self" else type(held.value).__name__
        for held in variables_in_reach()
        if issubclass(type(held.value), nn.Module) and type(held.value).__hash__ is not None
    }
