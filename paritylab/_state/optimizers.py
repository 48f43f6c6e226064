"""Several optimizers as one, and optimizers that delegate to others."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from paritylab._state.shards import Slot


def held_by(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _JointState(MutableMapping[Any, Any]):
    """The members' own entries, each found through the member that holds its parameter."""

    def __init__(self, members: tuple[Any, ...]) -> None:
        self._members = members
        self._owners: dict[int, Any] = {}

    def _state(self, parameter: Any) -> Any:
        if id(parameter) not in self._owners:
            self._owners = {id(p): member for member in self._members for p in held_by(member)}
        return self._owners[id(parameter)].state

    def __getitem__(self, parameter: Any) -> Any:
        return self._state(parameter)[parameter]

    def __setitem__(self, parameter: Any, entries: Any) -> None:
        self._state(parameter)[parameter] = entries

    def __delitem__(self, parameter: Any) -> None:
        del self._state(parameter)[parameter]

    # The inherited pair would index a defaultdict, which adds an entry.
    def __contains__(self, parameter: object) -> bool:
        return any(parameter in member.state for member in self._members)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return (parameter for member in self._members for parameter in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)


class OptimizerList(Optimizer):
    """One optimizer to a scheduler, a scaler or a checkpoint, and a sequence of its members to everybody else.

    It keeps nothing itself, so it skips Optimizer's constructor, and global step hooks see only the members.
    """

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = tuple(members)
        self.state = _JointState(self.members)  # type: ignore[assignment]
        first, *others = (getattr(member, "defaults", {}) for member in self.members)
        self.defaults = {key: first[key] for key in first if all(key in other for other in others)}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def __getitem__(self, index: Any) -> Any:
        return self.members[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"OptimizerList({list(self.members)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerList, (self.members,)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError("There are several optimizers. Choose one, as in optimizer[0].add_param_group(...).")

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for member in self.members:
            member.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """In order. Only members that need the closure get it; the others use the gradients that they find."""
        loss = None
        if closure is not None and not needs_closure(self.members[0]):
            with torch.enable_grad():
                loss = closure()
        for member in self.members:
            if closure is not None and needs_closure(member):
                returned = member.step(closure)
                loss = returned if loss is None else loss
            else:
                member.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state dict that one optimizer with all the members' groups would have."""
        joint: dict[str, Any] = {"state": {}, "param_groups": []}
        first = 0
        for member in self.members:
            own = member.state_dict()
            joint["state"] |= {first + index: entries for index, entries in own["state"].items()}
            joint["param_groups"] += [g | {"params": [first + i for i in g["params"]]} for g in own["param_groups"]]
            first += len(held_by(member))
        return joint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"]
        if len(saved) != len(self.param_groups):
            raise ValueError(f"The state has {len(saved)} groups, and the optimizers have {len(self.param_groups)}.")
        for member in self.members:
            groups, saved = saved[: len(member.param_groups)], saved[len(member.param_groups) :]
            index = {key: place for place, key in enumerate(key for group in groups for key in group["params"])}
            member.load_state_dict({
                "state": {index[key]: entries for key, entries in state_dict["state"].items() if key in index},
                "param_groups": [group | {"params": [index[key] for key in group["params"]]} for group in groups],
            })  # fmt: skip


def members_of(optimizer: Any) -> tuple[Any, ...]:
    return optimizer.members if isinstance(optimizer, OptimizerList) else (optimizer,)


def map_members(change: Callable[[Any], Any], optimizer: Any) -> Any:
    return OptimizerList(map(change, optimizer)) if isinstance(optimizer, OptimizerList) else change(optimizer)


def needs_closure(optimizer: Any) -> bool:
    """Whether `step` cannot be called without one, as LBFGS's cannot."""
    closures = (inspect.signature(type(member).step).parameters.get("closure") for member in members_of(optimizer))
    return any(closure is not None and closure.default is closure.empty for closure in closures)


def delegates(optimizer: Any) -> list[Any]:
    """The optimizers that this one holds, alone or in a list or dict, under whatever name."""
    if isinstance(optimizer, OptimizerList):
        return list(optimizer)
    held = (value for name, value in vars(optimizer).items() if name not in ("state", "param_groups"))
    nested = (each.values() if type(each) is dict else each if type(each) in (list, tuple) else [each] for each in held)
    found = {id(each): each for values in nested for each in values if isinstance(each, Optimizer)}
    return [each for each in found.values() if each is not optimizer]


def innermost(optimizer: Any) -> Any:
    """The optimizer or optimizers to which this one delegates the update on this rank, or itself."""
    inner = [member for each in delegates(optimizer) for member in members_of(innermost(each))]
    if len(inner) > 1 or isinstance(optimizer, OptimizerList):
        return OptimizerList(inner)
    return inner[0] if inner else optimizer


def groups_in_force(optimizer: Any) -> list[dict[str, Any]]:
    """A wrapper passes its own settings on as it steps. A container, such as torchtitan's, has none in force."""
    members = delegates(optimizer)
    if len(members) > 1 or (members and "lr" not in next(iter(optimizer.param_groups), {"lr"})):
        return [group for member in members for group in groups_in_force(member)]
    return optimizer.param_groups


def takes_closure(optimizer: Any) -> bool:
    """Whether `step` may have a use for one. torch's own call an optional one only to pass its loss on."""
    kinds = [type(member) for member in members_of(optimizer)]
    foreign = (kind for kind in kinds if not kind.step.__module__.startswith(("torch.", "fairscale.")))
    return needs_closure(optimizer) or any("closure" in inspect.signature(kind.step).parameters for kind in foreign)


def outside_parameters(optimizer: Any, slots: list[Slot]) -> list[Tensor]:
    """In the optimizer's order. Master weights and stale copies stand for the model's own, and are left out."""
    held, inside = held_by(optimizer), {id(slot.holder) for slot in slots}
    strangers = [parameter for parameter in held if id(parameter) not in inside]
    if not strangers:
        return []
    ids = set(map(id, held))
    unheld = Counter(s.value.region.shape for s in slots if s.holder.requires_grad and id(s.holder) not in ids)
    if len(strangers) == len(held) and _are_flat_copies(strangers, unheld):
        return []
    unpaired = []
    for parameter in strangers:
        if unheld[shape := tuple(parameter.shape)]:
            unheld[shape] -= 1
        else:
            unpaired.append(parameter)
    # Copies stand for every parameter that the optimizer lacks. Short of that, equal shapes are chance.
    return strangers if unheld.total() else unpaired


def _are_flat_copies(strangers: list[Tensor], shapes: Counter[tuple[int, ...]]) -> bool:
    """Whether they are vectors large enough to be this rank's share of those parameters, however uneven the split."""
    share = sum(map(math.prod, shapes.elements())) / (dist.get_world_size() if dist.is_initialized() else 1)
    return all(p.dim() == 1 for p in strangers) and sum(p.numel() for p in strangers) >= share / 2 > 0
