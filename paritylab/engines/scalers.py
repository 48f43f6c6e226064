"""Gradient scalers for gradients that torch's own would mishandle."""

from typing import Any

import torch
import torch.distributed as dist

from paritylab._core.torch_private import ChoosesGradients
from paritylab._state import held_by, shard_of


class _ScaleOnHost:
    """torch keeps the scale on the loss's device, and reads its copy on the host without waiting for it to land."""

    def scale(self, outputs: Any) -> Any:
        return super().scale(outputs.cpu() if isinstance(outputs, torch.Tensor) else outputs)  # type: ignore[misc]


class _LocalShards(ChoosesGradients):
    """torch's kernel cannot take DTensors beside plain tensors, and looks for overflow on the first one's mesh only."""

    def gradients_of(self, optimizer: Any) -> list[torch.Tensor]:
        return [shard_of(p.grad).values for p in held_by(optimizer) if p.grad is not None]


def make_scaler(device: torch.device, *, sharded: bool = False, offloaded: bool = False) -> Any:
    """If `sharded`, ranks hold different gradients and must agree on an overflow. If `offloaded`, on the host."""
    bases: tuple[type, ...] = (torch.amp.GradScaler,)
    options: dict[str, Any] = {}
    if sharded:
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        bases, options = (_LocalShards, ShardedGradScaler), {"process_group": dist.group.WORLD}
    if offloaded:
        bases = (_ScaleOnHost, *bases)
    kind = type(bases[-1].__name__, bases, {}) if len(bases) > 1 else bases[0]
    return kind(device.type, **options)
