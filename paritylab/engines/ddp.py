import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from paritylab._core import option
from paritylab._core.options import HalfFormat
from paritylab.engines.base import DistributedEngine, Setup, Wrapped


class NoSyncWrapped(Wrapped):
    """Reduces gradients once per step, on the last microbatch."""

    module: Any

    def microbatch(self, last: bool) -> AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else self.module.no_sync()


@dataclass(frozen=True, kw_only=True)
class DDP(DistributedEngine):
    """torch's DistributedDataParallel."""

    writable = True

    bucket_cap_mb: float = option(25.0, "Size of a gradient bucket in MiB")
    broadcast_buffers: bool = option(True, "Copy rank 0's buffers to all ranks before each forward pass")
    find_unused_parameters: bool = option(False, "Allow parameters that get no gradient")
    gradient_as_bucket_view: bool = option(False, "Keep gradients inside the buckets")
    static_graph: bool = option(False, "Promise the same graph at every step")
    reduce_dtype: HalfFormat | None = option(None, "Compress gradients to this format for the all-reduce")

    def replicate(self, model: nn.Module) -> nn.Module:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        module = nn.parallel.DistributedDataParallel(
            model,
            bucket_cap_mb=self.bucket_cap_mb,
            find_unused_parameters=self.find_unused_parameters,
            gradient_as_bucket_view=self.gradient_as_bucket_view,
            static_graph=self.static_graph,
            # The argument is deprecated in newer releases; its default needs no mention.
            **({} if self.broadcast_buffers else {"broadcast_buffers": False}),  # type: ignore[arg-type]
        )
        if self.reduce_dtype:
            hook = getattr(default_hooks, f"{self.reduce_dtype}_compress_hook")
            # DDP refuses bf16_compress_hook by name without NCCL, though gloo reduces bf16.
            module.register_comm_hook(dist.group.WORLD, lambda group, bucket: hook(group, bucket))
        return module

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        module = self.replicate(model)
        return NoSyncWrapped(module, setup.make_optimizer(module), setup)
