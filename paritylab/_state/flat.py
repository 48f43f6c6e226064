"""Slots for the FSDP libraries, which keep parameters inside flat shards."""

from collections.abc import Iterator
from typing import Any

from paritylab._core.torch_private import fsdp1_holders, fsdp1_parts, is_fsdp1, shared_in_flat
from paritylab._state.names import original_name
from paritylab._state.shards import Region, Slot


def torch_fsdp_slots(prefix: str, unit: Any) -> Iterator[Slot]:
    for part in fsdp1_parts(unit):
        region = Region.span(part.shape, part.start, part.size)
        yield Slot.flat(original_name(prefix, part.name), part.holder, part.holder.grad, part.offset, region)


def fairscale_fsdp_slots(prefix: str, unit: Any) -> Iterator[Slot]:
    for holder, names in zip(unit.params, unit._param_name_groups):
        shapes = [holder._orig_size]
        if hasattr(holder, "_param_infos"):
            names, shapes, _ = holder.metadata()
        shard_start = unit.rank * holder.numel() if holder._is_sharded else 0
        start = 0
        for name, shape in zip(names, shapes):
            low, high = max(start, shard_start), min(start + shape.numel(), shard_start + holder.numel())
            offset, within = (low - shard_start, low - start) if high > low else (0, 0)
            region = Region.span(shape, within, max(high - low, 0))
            yield Slot.flat(original_name(prefix, name), holder, holder.grad, offset, region)
            start += shape.numel()


def holders(unit: Any) -> list[Any]:
    """The tensors that the slots of this FSDP unit already account for."""
    return fsdp1_holders(unit) if is_fsdp1(unit) else list(unit.params)


def ties(prefix: str, holder: Any) -> dict[str, str]:
    found = {}
    for shared in shared_in_flat(holder):
        if hasattr(shared, "prim_param_name"):
            alias, first = (shared.module_name, shared.param_name), (shared.prim_module_name, shared.prim_param_name)
        else:
            alias, first = (shared[0], shared[3]), (shared[1], shared[5])
        found[original_name(prefix, *alias)] = original_name(prefix, *first)
    return found
