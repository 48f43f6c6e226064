"""Slots for DeepSpeed, which updates fp32 copies that it keeps apart from the model."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from paritylab._core.errors import ParityError
from paritylab._state.names import is_a
from paritylab._state.shards import Region, Shard, Slot, shard_of


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def deepspeed_slot(name: str, parameter: Any, zero: Any) -> Slot:
    slot = _stage3(name, parameter, zero) if hasattr(parameter, "ds_id") else _stage1_or_2(name, parameter, zero)
    slot.parameter = parameter
    return slot


@contextlib.contextmanager
def writing_gradients(slots: Callable[[], list[Slot]], zero: Any) -> Iterator[None]:
    """Under offload, DeepSpeed clips by norms that it took as the gradients arrived. Those must follow a write."""
    cached = getattr(zero, "norm_for_param_grads", None) or {}
    known = (slot for slot in (slots() if cached else ()) if slot.gradient and slot.parameter is not None)
    gradients = {zero.get_param_id(slot.parameter): slot.gradient.values for slot in known if slot.gradient}
    before = {number: float(values.double().norm()) for number, values in gradients.items() if number in cached}
    yield
    for number, old in before.items():
        new = float(gradients[number].double().norm())
        cached[number] = (
            cached[number] * (new / old) if 0 < old < math.inf else cached[number].nan_to_num(0, 0, 0) + new
        )


def _stage1_or_2(name: str, parameter: Any, zero: Any) -> Slot:
    accumulates_in_fp32 = is_a(zero, "BF16_Optimizer")  # a class of its own, with other names
    partitions = zero.fp32_groups_flat_partition if accumulates_in_fp32 else zero.single_partition_of_fp32_groups
    mapping = parameter._hp_mapping
    if mapping is None:  # another rank updates all of it
        return Slot.flat(name, partitions[0].new_empty(0), None, 0, Region.span(parameter.shape, 0, 0))
    within, group = mapping.lp_fragment_address, mapping.param_group_index
    region = Region.span(parameter.shape, within.start, within.numel)
    gradients = zero.fp32_groups_gradient_flat_partition[group] if accumulates_in_fp32 else None
    slot = Slot.flat(name, partitions[group], gradients, mapping.hp_fragment_address.start, region)
    slot.group = zero.optimizer.param_groups[group]
    fragments = mapping.offload_gradient_dict if mapping.use_offload else mapping.gradient_dict
    if gradients is None and fragments.get(group) is not None:
        if mapping.use_offload:
            _wait_for_copies()
        gradient = mapping.get_lp_grad_fragment(parameter._index_in_param_group).detach().reshape(-1)
        slot.gradient = Shard(region.of(gradient) if gradient.numel() == parameter.numel() else gradient, region)
    return slot


def _wait_for_copies() -> None:
    """Stages 1 and 2 send gradients to the host without blocking, and wait only in their step. Stage 3 waits itself."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().synchronize()


def _stage3(name: str, parameter: Any, zero: Any) -> Slot:
    share = parameter.ds_tensor.ds_numel
    if parameter.ds_tensor.numel() < share:
        raise ParityError(
            "DeepSpeed keeps this job's parameters on NVMe, where paritylab cannot read them. "
            'Check it with "device": "cpu" under offload_param, on a smaller model if need be.'
        )
    start = min(parameter.ds_process_group.rank() * share, parameter.ds_numel)
    region = Region.span(parameter.ds_shape, start, min(share, parameter.ds_numel - start))
    position = zero.grad_position.get(zero.get_param_id(parameter)) if parameter.requires_grad else None
    if position is None:
        return Slot.flat(name, parameter.ds_tensor, None, 0, region)
    subgroup, offset, _ = position
    if zero._swappable_optimizer_subgroup(subgroup):
        raise ParityError(
            "DeepSpeed keeps this job's master weights, gradients and optimizer state on NVMe, where paritylab cannot "
            'read them. Check it with "device": "cpu" under offload_optimizer, on a smaller model if need be.'
        )
    slot = Slot.flat(name, zero.fp32_partitioned_groups_flat[subgroup], None, offset, region)
    slot.group = zero.optimizer.param_groups[zero.sub_group_to_group_id[subgroup]]
    if not zero.offload_optimizer or slot.holder.grad is not None:
        gradient, _ = zero._get_fp32_grad_state_partition(parameter, release_swap_buffers=True)
        slot.gradient = Shard(gradient.detach().reshape(-1)[: region.size[0]], region)
    return slot


def with_master_weights(slots: list[Slot], optimizer: Any) -> list[Slot]:
    """Stage 0 in half precision leaves no mark on the parameters, yet its optimizer knows only their fp32 copies."""
    masters: dict[int, tuple[Any, int | None]] = {}
    if is_a(optimizer, "FP16_UnfusedOptimizer"):
        for group, copies in zip(optimizer.fp16_groups, optimizer.fp32_groups):
            masters |= {id(parameter): (copy, None) for parameter, copy in zip(group, copies)}
    elif is_a(optimizer, "FP16_Optimizer") and hasattr(optimizer, "fp32_groups_flat"):
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat):
            offsets = itertools.accumulate((parameter.numel() for parameter in group), initial=0)
            masters |= {id(parameter): (flat, offset) for parameter, offset in zip(group, offsets)}
    return [_on_master(s, *masters[id(s.holder)]) if id(s.holder) in masters else s for s in slots]


def _on_master(slot: Slot, master: Any, offset: int | None) -> Slot:
    if offset is None:
        return Slot(slot.name, master, shard_of(master), slot.gradient, parameter=slot.holder)
    moved = Slot.flat(slot.name, master, None, offset, Region.span(slot.holder.shape, 0, slot.holder.numel()))
    moved.gradient, moved.parameter = slot.gradient, slot.holder
    return moved
