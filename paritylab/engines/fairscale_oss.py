import math
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paritylab._core import RecipeError, option
from paritylab._state import members_of
from paritylab._state.optimizers import OptimizerList, map_members
from paritylab.engines.base import DistributedEngine, Setup, ShardedGradients, Wrapped
from paritylab.engines.fairscale_import import fairscale_module
from paritylab.engines.zero import ShardedOptimizerWrapped, constructor_arguments


@dataclass(frozen=True, kw_only=True)
class _OSSEngine(DistributedEngine):
    library = "fairscale"

    broadcast_fp16: bool = option(False, "Send updated parameters to the other ranks in fp16")

    @property
    def weight_format(self) -> str | None:
        return "fp16" if self.broadcast_fp16 else None

    def shard(self, template: Optimizer) -> Any:
        groups, defaults = constructor_arguments(template)
        return fairscale_module("optim").OSS(groups, type(template), broadcast_fp16=self.broadcast_fp16, **defaults)


class _AdaScaleWrapped(ShardedOptimizerWrapped):
    def __init__(self, module: nn.Module, optimizer: Optimizer, setup: Setup) -> None:
        if isinstance(optimizer, OptimizerList):
            raise RecipeError("AdaScale wraps one optimizer, but the recipe returns a list. Pass adascale=False.")
        super().__init__(module, optimizer, setup)
        self._adascale = fairscale_module("optim").AdaScale(optimizer, num_gradients_to_accumulate=setup.microbatches)

    def step(self, scaler: Any) -> None:
        self._adascale.step()

    def metrics(self) -> dict[str, float]:
        return {"adascale_gain": float(self._adascale.gain())}


@dataclass(frozen=True, kw_only=True)
class FairScaleOSS(_OSSEngine):
    """FairScale's sharded optimizer under torch's DistributedDataParallel."""

    adascale: bool = option(False, "Multiply the learning rate by AdaScale's gain, which changes the training")

    @property
    def writable(self) -> bool:  # type: ignore[override]
        return not self.adascale  # its running averages are out of the reader's sight

    def check(self, device: str, precision: str) -> None:
        super().check(device, precision)
        if self.adascale and precision == "fp16":
            raise RecipeError("AdaScale measures gradients before the loss scale is taken out. Use bf16 or fp32.")

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        module = nn.parallel.DistributedDataParallel(model)
        kind = _AdaScaleWrapped if self.adascale else ShardedOptimizerWrapped
        return kind(module, map_members(self.shard, setup.make_optimizer(module)), setup)


class _ShardedDDPWrapped(ShardedOptimizerWrapped, ShardedGradients):
    def clip(self, max_norm: float) -> None:
        if not isinstance(self.optimizer, OptimizerList):
            self.optimizer.clip_grad_norm(max_norm)
            return
        # Each member knows only its own norm, so each gets its share of the limit. The library adds 1e-6 to a norm.
        norms = [float(member.clip_grad_norm(math.inf)) for member in self.optimizer]
        for member, norm in zip(self.optimizer, norms):
            member.clip_grad_norm(max_norm * (norm + 1e-6) / (math.hypot(*norms) + 1e-6))


@dataclass(frozen=True, kw_only=True)
class FairScaleShardedDDP(_OSSEngine):
    """FairScale's ShardedDataParallel with its sharded optimizer."""

    reduce_buffer_size: int = option(2**23, "Elements in a gradient bucket; 0 turns buckets off")
    reduce_fp16: bool = option(False, "Reduce gradients in fp16; takes effect only with buckets off")
    broadcast_buffers: bool = option(True, "Copy rank 0's buffers to all ranks before each forward pass")

    @property
    def reduce_format(self) -> str | None:
        return "fp16" if self.reduce_fp16 and not self.reduce_buffer_size else None

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        optimizer = map_members(self.shard, setup.make_optimizer(model))
        module = fairscale_module("nn").ShardedDataParallel(
            model,
            list(members_of(optimizer)),
            broadcast_buffers=self.broadcast_buffers,
            reduce_buffer_size=self.reduce_buffer_size,
            reduce_fp16=self.reduce_fp16,
        )
        return _ShardedDDPWrapped(module, optimizer, setup)
