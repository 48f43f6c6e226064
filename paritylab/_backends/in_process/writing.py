"""Writing state into a copy of a run. The candidate itself is never written to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paritylab._core import Key, Kind
from paritylab._core.torch_private import own_buffers
from paritylab._measure.assembly import joined
from paritylab._state import Shard, StateReader, shard_of
from paritylab._state.deepspeed import writing_gradients
from paritylab._state.shards import Slot, shards_of

Sources = Mapping[Key, Sequence[Shard]]
"""For each tensor, shards that cover what this rank holds of it."""


def single(shards: Mapping[Key, Shard]) -> Sources:
    return {key: [shard] for key, shard in shards.items()}


@torch.no_grad()
def fill(target: Shard, sources: Sequence[Shard]) -> None:
    values, region = target
    towards_device = not values.is_cpu  # such a copy needs no wait
    if same := [source for source in sources if source.region == region and region.summand_of is None]:
        values.copy_(same[0].values, non_blocking=towards_device)
    elif region.whole and values.is_contiguous() and all(at.start and at.summand_of is None for _, at in sources):
        for part, at in sources:
            if part.numel():
                at.of(values).copy_(part, non_blocking=towards_device)
    else:
        whole = joined(sources)
        values.copy_(region.of(whole) if region.start else whole)


def _fill_tensor(target: Tensor, sources: Sequence[Shard]) -> None:
    if target.is_sparse:
        target.detach().copy_(joined(sources).to(target.dtype).to_sparse(target.sparse_dim()))
    else:
        fill(shard_of(target), sources)


def write_parameters(reader: StateReader, sources: Sources) -> None:
    for slot in reader.slots():
        if shards := sources.get(Key(Kind.PARAMETER, slot.name)):
            fill(slot.value, shards)


def write_buffers(reader: StateReader, sources: Sources) -> None:
    for prefix, module in reader.model.named_modules() if any(key.kind is Kind.BUFFER for key in sources) else ():
        for name, buffer in own_buffers(module).items():
            shards = sources.get(Key(Kind.BUFFER, reader.name(prefix, name)))
            if shards and buffer is not None and tuple(buffer.shape) == shards[0].region.shape:
                _fill_tensor(buffer, shards)
            elif shards:  # a cache that grows
                own_buffers(module)[name] = joined(shards).clone()


def write_gradients(reader: StateReader, sources: Sources, sparse: Mapping[str, Tensor], scale: float = 1.0) -> None:
    """`sparse` holds, for the parameters whose gradients are sparse, one with the right entries.

    `scale` is a loss scale that the library expects to find on them.
    """
    by_name = {key.name: [Shard(v if scale == 1 else v * scale, at) for v, at in own] for key, own in sources.items()}
    with writing_gradients(reader.slots, reader.zero):
        for slot in reader.slots():
            holder = slot.holder
            if slot.name not in by_name or not slot.is_trained:
                continue
            if slot.parameter is not None:  # DeepSpeed's own buffers. A rank has none for another's parameter
                if slot.gradient:
                    fill(slot.gradient, by_name[slot.name])
            elif slot.offset is not None:
                holder.grad = torch.zeros_like(holder) if holder.grad is None else holder.grad
                fill(slot.within(holder.grad), by_name[slot.name])
            elif slot.name in sparse:
                holder.grad = joined(by_name[slot.name]).to(holder).sparse_mask(sparse[slot.name].to(holder.dtype))
            else:
                covered = len(by_name[slot.name]) == 1 and by_name[slot.name][0].region.whole
                holder.grad = torch.empty_like(holder) if covered else torch.zeros_like(holder)
                _fill_tensor(holder.grad, by_name[slot.name])


def _groups(reader: StateReader, optimizer: Any) -> Iterator[tuple[Slot, dict[str, Any]]]:
    """Each parameter that the optimizer updates on this rank, with its group."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    return ((slot, group) for slot in reader.slots() if (group := slot.group or groups.get(id(slot.holder))))


def write_settings(reader: StateReader, settings: dict[str, dict[str, Any]]) -> None:
    firsts = {id(group): (slot.name, group) for slot, group in reversed(list(_groups(reader, reader.optimizer)))}
    for name, group in firsts.values():
        for key, value in settings.get(name, {}).items():
            if isinstance(group.get(key), Tensor) and isinstance(value, int | float):
                group[key].fill_(value)
            elif isinstance(value, int | float | tuple) and isinstance(group.get(key), int | float | tuple):
                group[key] = value


class OptimizerWriter:
    """Reads and writes the optimizer's entries for the parameters that this rank updates."""

    def __init__(self, reader: StateReader, number_entries: frozenset[str], sparse: Mapping[str, Tensor]) -> None:
        self._state, self._numbers, self._sparse = reader.local_optimizer.state, number_entries, sparse
        held = list(_groups(reader, reader.local_optimizer))
        self._held = {slot.name: (slot.holder, group) for slot, group in held}
        self._flat = {slot.name: slot for slot, _ in held if slot.offset is not None}

    def entries(self) -> dict[Key, Any]:
        states = {name: self._state.get(holder, {}) for name, (holder, _) in self._held.items()}
        return {Key(Kind.OPTIMIZER, name, entry): value for name in states for entry, value in states[name].items()}

    def put(self, key: Key, value: Any) -> None:
        if key.name in self._held:
            self._state[self._held[key.name][0]][key.entry] = value

    def take_layout(self, other: "OptimizerWriter") -> None:
        """Copy the entries that only the other has made so far. Quantized ones cannot be built from their values."""
        own = self.entries()
        for key, value in other.entries().items():
            if key not in own:
                self.put(key, value.clone() if isinstance(value, Tensor) else value)

    def keep_only(self, keys: Iterable[Key]) -> None:
        """Remove the other entries. Parameters in one flat tensor share theirs, which stay if any needs them."""
        entries, keys = self.entries(), {key._replace(entry=key.entry.partition(":")[0]) for key in keys}
        needed = {(id(self._held[key.name][0]), key.entry) for key in entries if key in keys}
        for key, value in entries.items():
            holder = self._held[key.name][0]
            if (id(holder), key.entry) not in needed and isinstance(value, Tensor | int | float):
                self._state[holder].pop(key.entry, None)

    def write(self, sources: Sources, may_add: bool) -> None:
        for key, shards in sources.items():
            if key.kind is not Kind.OPTIMIZER or key.name not in self._held:
                continue
            state = self._state[self._held[key.name][0]]
            entry, _, part = key.entry.partition(":")
            if part and key.entry not in state:  # of a quantized tensor, which only its own optimizer can make
                own = shards_of(state[entry]).get(part) if entry in state else None
                if own and own.region.shape == shards[0].region.shape:
                    fill(own, shards)
                continue
            if key.entry not in state and not may_add:
                continue
            # Another optimizer in a list may keep a tensor under the same word.
            if key.entry in self._numbers and shards[0].values.dtype in (torch.int64, torch.float64):
                state[key.entry] = shards[0].values.item()
                continue
            if not isinstance(state.get(key.entry), Tensor):
                state[key.entry] = self._new_entry(key, shards)
            if key.name in self._flat and state[key.entry].dim() and not key.is_counter:
                fill(self._flat[key.name].within(state[key.entry]), shards)
            elif tuple(state[key.entry].shape) == shards[0].region.shape:
                _fill_tensor(state[key.entry], shards)

    def _new_entry(self, key: Key, shards: Sequence[Shard]) -> Tensor:
        (holder, group), (values, region) = self._held[key.name], shards[0]
        if key.is_counter or (not region.shape and self._shape(key.name)):
            return values.to(holder.device if group.get("fused") or group.get("capturable") else "cpu", copy=True)
        if key.name in self._sparse and key.entry == "momentum_buffer":
            return self._sparse[key.name].clone()
        if region.shape == self._shape(key.name):
            return torch.zeros_like(holder)
        return joined(shards).to(holder.device, copy=True)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._flat[name].value.region.shape if name in self._flat else tuple(self._held[name][0].shape)
