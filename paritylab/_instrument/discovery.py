"""Finding the model among the modules that a script calls."""

import traceback
import types
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from paritylab._core.torch_private import INSIDE_FSDP, own_modules
from paritylab._state import is_a, unwrapped

# How far the search for networks goes: a trainer's callback's average lies five objects deep.
_DEEPEST, _MOST_OBJECTS, _MOST_MEMBERS = 6, 2000, 256
_NOT_FOLLOWED = (type, types.ModuleType, types.FunctionType, Tensor)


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
        return max(map(self.top, holding), key=_weight, default=module)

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


def _members(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) in (list, tuple):
        return [(name, member) for member in value[:_MOST_MEMBERS]]
    if type(value) is not dict:
        if issubclass(type(value), _NOT_FOLLOWED) or not type(value).__dictoffset__:
            return ()
        try:
            value = dict(object.__getattribute__(value, "__dict__"))  # bypasses the user's __getattribute__
        except Exception:  # an asyncio.Task has room for attributes but no __dict__, and a proxy's may raise anything
            return ()
    return [(key if type(key) is str else name, member) for key, member in list(value.items())[:_MOST_MEMBERS]]


def modules_in_reach() -> dict[nn.Module, str]:
    """The modules that the script holds in variables, or in objects within them, each with its variable's name."""
    level: list[tuple[str, Any]] = []
    for frame, _ in reversed(list(traceback.walk_stack(None))):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "paritylab._instrument")):
            level += [(name, value) for name, value in list(frame.f_locals.items()) if not name.startswith("_")]
    found: dict[nn.Module, str] = {}
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        level, this = [], level[:_MOST_OBJECTS]
        for name, value in this:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if not issubclass(type(value), nn.Module):
                level += _members(name, value)
            elif type(value).__hash__ is not None:
                found[value] = name if name.isidentifier() and name != "self" else type(value).__name__
    return found
