import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core.torch_private import is_fsdp1, named_modules, own_buffers, own_parameters
from paritylab._state import flat
from paritylab._state.deepspeed import deepspeed_slot, is_partitioned, with_master_weights
from paritylab._state.names import OUTSIDE, is_a, original_name, unwrapped
from paritylab._state.optimizers import groups_in_force, innermost, members_of, outside_parameters
from paritylab._state.shards import PLAIN, Shard, Slot, is_quantized, shard_of, shards_of

_NOT_SETTINGS = {"params", "param_names"}


def _plain_value(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, tuple | list):
        return tuple(map(_plain_value, value))
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def _further_parts(slot: Slot) -> list[Slot]:
    """A quantized weight's slot holds its codes. Its scales get slots of their own."""
    parts = {
        name: shard for name, shard in shards_of(slot.holder).items() if name and shard.region != slot.value.region
    }
    return [Slot(f"{slot.name}.{name}", shard.values, shard, None) for name, shard in parts.items()]


class StateReader:
    """Views of this rank's parameters, gradients, optimizer state and buffers. Reading changes nothing."""

    def __init__(self, module: nn.Module, optimizer: Any) -> None:
        self.model = unwrapped(module)
        self.optimizer = optimizer
        self.local_optimizer = innermost(optimizer)
        self.zero = module.optimizer if is_a(module, "DeepSpeedEngine") else optimizer
        """Under DeepSpeed, the wrapper that holds the master weights."""
        self._slots: list[Slot] | None = None
        self.prefix = ""
        """Put on every name by a wrapper of the user's own, and taken off again here."""
        self._owner_holds_gradient = is_a(module, "ShardedDataParallel")

    @property
    def optimizer_kind(self) -> str:
        """The qualified name of the class that updates; for a list, each class once, in alphabetical order."""
        kinds = {type(member) for member in members_of(self.local_optimizer)}
        return " + ".join(sorted(f"{kind.__module__}.{kind.__qualname__}" for kind in kinds))

    @contextlib.contextmanager
    def unchanged(self, slots: list[Slot] | None = None) -> Iterator[None]:
        """A promise that no tensor is replaced meanwhile, so that the model is walked only once, or not at all."""
        outer, self._slots = self._slots, self.slots() if slots is None else slots
        try:
            yield
        finally:
            self._slots = outer

    def slots(self) -> list[Slot]:
        if self._slots is not None:
            return self._slots
        found = self._model_slots()
        return found + [
            Slot(f"{OUTSIDE}.{index}", p, shard_of(p), None if p.grad is None else shard_of(p.grad))
            for index, p in enumerate(self._outside(found))
        ]

    def outside(self) -> list[Tensor]:
        """The parameters that the optimizer holds and the model does not."""
        return self._outside(self._model_slots())

    def _outside(self, slots: list[Slot]) -> list[Tensor]:
        # DeepSpeed fills the optimizer with partitions of its own.
        return [] if any(slot.group for slot in slots) else outside_parameters(self.optimizer, slots)

    def _model_slots(self) -> list[Slot]:
        found: list[Slot] = []
        seen: set[int] = set()
        groups = self.local_optimizer.param_groups if self._owner_holds_gradient else ()
        owned = {id(p) for group in groups for p in group["params"]}
        for prefix, module in named_modules(self.model):
            if is_a(module, "FullyShardedDataParallel"):
                read = flat.torch_fsdp_slots if is_fsdp1(module) else flat.fairscale_fsdp_slots
                found.extend(read(prefix, module))
                seen.update(map(id, flat.holders(module)))
            for key, parameter in own_parameters(module).items():
                if parameter is None or id(parameter) in seen:
                    continue
                seen.add(id(parameter))
                name = original_name(prefix, key)
                if is_partitioned(parameter):
                    found.append(deepspeed_slot(name, parameter, self.zero))
                    continue
                gradient = parameter.grad
                valid = gradient is not None and (not self._owner_holds_gradient or id(parameter) in owned)
                found.append(Slot(name, parameter, shard_of(parameter), shard_of(gradient) if valid else None))
                if type(parameter) not in PLAIN:
                    found += _further_parts(found[-1])
        for slot in found if self.prefix else ():
            slot.name = slot.name.removeprefix(self.prefix)
        return with_master_weights(found, self.zero)

    def name(self, *parts: str) -> str:
        return f"{original_name(*parts)}.".removeprefix(self.prefix)[:-1]

    def parameters(self) -> dict[str, Shard]:
        return {slot.name: slot.value for slot in self.slots()}

    def gradients(self) -> dict[str, Shard]:
        return {slot.name: slot.gradient for slot in self.slots() if slot.gradient is not None}

    def optimizer_state(self) -> dict[tuple[str, str], Shard]:
        """The optimizer's state by parameter and entry, for the parameters that this rank updates."""
        found: dict[tuple[str, str], Shard] = {}
        for slot in self.slots():
            # An empty shard gets no gradient, so a counter that was made beforehand stands still.
            idle = slot.offset is not None and not slot.holder.numel() and all(slot.value.region.shape)
            for key, entry in self.local_optimizer.state.get(slot.holder, {}).items():
                if isinstance(entry, int | float):
                    entry = torch.tensor(entry, dtype=torch.float64 if isinstance(entry, float) else torch.int64)
                if not isinstance(entry, Tensor) or (idle and entry.dim() == 0):
                    continue
                if type(entry) is Tensor and slot.offset is None:
                    found[slot.name, str(key)] = shard_of(entry)
                elif slot.offset is None or entry.dim() == 0:
                    found |= {
                        (slot.name, f"{key}:{part}" if part else str(key)): shard
                        for part, shard in shards_of(entry).items()
                    }
                elif entry.numel() == slot.holder.numel():
                    found[slot.name, str(key)] = slot.within(entry)
        return found

    def quantized_state(self) -> list[str]:
        """The parameters whose moments the optimizer keeps in 8 bits or fewer."""
        kinds = {
            (type(e), e.dtype)
            for own in self.local_optimizer.state.values()
            if isinstance(own, dict)
            for e in own.values()
            if isinstance(e, Tensor)
        }
        if all(kind in PLAIN and dtype.itemsize > 1 for kind, dtype in kinds):  # spares most jobs a walk over the model
            return []
        states = {slot.name: self.local_optimizer.state.get(slot.holder, {}).values() for slot in self.slots()}
        is_coarse = lambda entry: isinstance(entry, Tensor) and entry.dtype != torch.bool and is_quantized(entry)
        return [name for name, entries in states.items() if any(map(is_coarse, entries))]

    def number_keys(self) -> frozenset[str]:
        """The state keys under which the optimizer keeps Python numbers, not tensors."""
        states = (state for state in self.local_optimizer.state.values() if isinstance(state, dict))
        return frozenset(key for state in states for key, entry in state.items() if isinstance(entry, int | float))

    def modules(self) -> dict[str, nn.Module]:
        """A wrapper and the module inside it share a name; the inner one comes later and wins."""
        return {self.name(name): module for name, module in named_modules(self.model)}

    def settings(self) -> dict[str, dict[str, Any]]:
        """Each optimized parameter's hyperparameters."""
        plain: dict[int, dict[str, Any]] = {}
        groups = {id(p): group for group in groups_in_force(self.optimizer) for p in group["params"]}
        found = {}
        for slot in self.slots():
            if (group := slot.group or groups.get(id(slot.holder))) is not None:
                if id(group) not in plain:
                    plain[id(group)] = {k: _plain_value(v) for k, v in group.items() if k not in _NOT_SETTINGS}
                found[slot.name] = plain[id(group)]
        return found

    def buffers(self) -> dict[str, Shard]:
        """All buffers, including those that are not persistent."""
        if not any(own_buffers(module) for _, module in named_modules(self.model)):  # as in most transformers
            return {}
        return {self.name(name): shard_of(buffer) for name, buffer in self.model.named_buffers()}

    def owned(self) -> list[str]:
        """The parameters of which this rank updates at least one element."""
        held = {id(p) for group in self.local_optimizer.param_groups for p in group["params"]}
        return [s.name for s in self.slots() if (s.group or id(s.holder) in held) and s.value.values.numel()]

    def ties(self) -> dict[str, str]:
        """Each further name of a shared parameter, with its first name."""
        first: dict[int, str] = {}
        found: dict[str, str] = {}
        for prefix, module in self.model.named_modules(remove_duplicate=False):
            # Between steps, flattening wrappers leave plain tensors or nothing in place of the parameters.
            for holder in flat.holders(module) if is_a(module, "FullyShardedDataParallel") else ():
                found |= flat.ties(prefix, holder)
            for key, parameter in own_parameters(module).items():
                name = original_name(prefix, key)
                if parameter is not None and first.setdefault(id(parameter), name) != name:
                    found[name] = first[id(parameter)]
        return {self.name(alias): self.name(name) for alias, name in found.items()}
