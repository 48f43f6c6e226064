"""Parameters that an optimizer holds and the model does not, such as a temperature in the loss's closure."""

import math
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch import Tensor

from paritylab._state.optimizers import held_by
from paritylab._state.shards import Slot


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
