import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from paritylab._core import DTYPES, RecipeError, option
from paritylab._core.options import HalfFormat, ReduceFormat
from paritylab._state import members_of
from paritylab.engines import checkpoints, stand_in
from paritylab.engines.base import DistributedEngine, Setup, ShardedGradients, Wrapped
from paritylab.engines.fsdp2 import UNITS_HELP, StateDictWrapped
from paritylab.engines.modules import shard_units


class _FSDP1Wrapped(StateDictWrapped, ShardedGradients):
    module: Any

    def save(self, folder: Path) -> None:
        if len({type(member) for member in members_of(self.optimizer)}) > 1:
            raise RecipeError(
                "FSDP1 cannot save optimizers of different classes, since it gathers one kind of state for all the "
                "parameters of a unit. Leave resume unset, or use FSDP2."
            )
        super().save(folder)

    def load(self, folder: Path) -> None:
        with self._whole_model():
            checkpoints.read_flat(folder, self.module, self.optimizer)

    def _whole_model(self) -> AbstractContextManager[None]:
        return checkpoints.with_outside_parameters(self.module.module, self.reader)

    def clip(self, max_norm: float) -> None:
        self.module.clip_grad_norm_(max_norm)


@dataclass(frozen=True, kw_only=True)
class FSDP1(DistributedEngine):
    """torch's FullyShardedDataParallel."""

    writable = True
    takes_cast_models = False

    sharding_strategy: Literal["full_shard", "shard_grad_op"] = option("full_shard", "What is sharded")
    use_orig_params: bool = option(False, "Give the optimizer the original parameters in place of flat ones")
    offload: bool = option(False, "Keep parameters, gradients and optimizer state on the CPU")
    param_dtype: HalfFormat | None = option(None, "Format of the gathered parameters and of the computation")
    reduce_dtype: ReduceFormat | None = option(None, "Format of the gradient reduction; by default param_dtype")
    units: tuple[str, ...] | None = option(None, UNITS_HELP)

    def stand_ins(self, device: str) -> list[str]:
        if self.offload and device == "cpu":
            return ["FSDP1 offload ran from CPU to CPU, with a stand-in for pinned memory and stream waits."]
        return []

    def environment(self, device: torch.device) -> AbstractContextManager[Any]:
        return stand_in.host_only() if self.offload and device.type == "cpu" else contextlib.nullcontext()

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        from torch.distributed import fsdp

        if self.offload and setup.microbatches > 1:
            raise RecipeError("FSDP1 cannot accumulate offloaded gradients. Use microbatches=1, or FSDP2.")
        units = set(shard_units(model, self.units).values())
        formats = DTYPES.get(self.param_dtype or ""), DTYPES.get(self.reduce_dtype or "")
        module = fsdp.FullyShardedDataParallel(
            model,
            device_id=setup.device,
            sharding_strategy=fsdp.ShardingStrategy[self.sharding_strategy.upper()],
            auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in units),
            use_orig_params=self.use_orig_params,
            cpu_offload=fsdp.CPUOffload(self.offload),
            mixed_precision=fsdp.MixedPrecision(*formats) if any(formats) else None,
        )
        wrapped = _FSDP1Wrapped(module, setup.make_optimizer(module), setup)
        wrapped.offloaded = self.offload
        return wrapped
