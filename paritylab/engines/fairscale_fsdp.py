import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paritylab._core import DTYPES, RecipeError, option, patched
from paritylab._core.options import HalfFormat
from paritylab._core.precision import autocast
from paritylab._core.torch_private import BatchNormBase
from paritylab.engines import stand_in
from paritylab.engines.base import DistributedEngine, Setup, ShardedGradients, Wrapped
from paritylab.engines.fairscale_import import fairscale_module
from paritylab.engines.fsdp2 import UNITS_HELP
from paritylab.engines.modules import shard_units

_FSDP = "nn.data_parallel.fully_sharded_data_parallel"


class _FairScaleFSDPWrapped(ShardedGradients):
    module: Any
    compute_format: str | None = None

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        # The library casts weights but not inputs, and expects autocast to reconcile them.
        forward = self.module.forward
        with patched(self.module, "forward", autocast(self.compute_format, self.setup.device)(forward)):
            yield

    def clip(self, max_norm: float) -> None:
        self.module.clip_grad_norm_(max_norm)

    def save(self, folder: Path) -> None:
        state = {"model": self.module.local_state_dict(), "optimizer": self.optimizer.state_dict()}
        state["outside"] = [parameter.detach() for parameter in self.reader.outside()]
        torch.save(state, folder / f"rank{self.setup.rank}.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / f"rank{self.setup.rank}.pt", weights_only=True)
        self.module._lazy_init()  # loading assumes that a forward pass has run
        self.module.load_local_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for parameter, values in zip(self.reader.outside(), state["outside"]):
            parameter.detach().copy_(values)


@dataclass(frozen=True, kw_only=True)
class FairScaleFSDP(DistributedEngine):
    """FairScale's FullyShardedDataParallel."""

    library = "fairscale"
    portable_checkpoints = False

    flatten_parameters: bool = option(True, "Join each unit's parameters into one flat tensor")
    mixed_precision: bool = option(False, "Compute with half-precision copies of the parameters")
    compute_dtype: HalfFormat = option("fp16", "The half format of mixed_precision")
    fp32_reduce_scatter: bool = option(False, "Reduce gradients in fp32; needs mixed_precision")
    reshard_after_forward: bool = option(True, "Free the gathered parameters between forward and backward")
    bucket_cap_mb: int = option(25, "Size of a gradient bucket in MiB; 0 turns buckets off")
    auto_wrap_bn: bool = option(False, "Give each BatchNorm an fp32 unit of its own")
    units: tuple[str, ...] | None = option(None, UNITS_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp32_reduce_scatter and not self.mixed_precision:
            raise RecipeError("FairScaleFSDP: fp32_reduce_scatter needs mixed_precision=True.")

    @property
    def compute_format(self) -> str | None:
        return self.compute_dtype if self.mixed_precision else None

    @property
    def reduce_format(self) -> str | None:
        return None if self.fp32_reduce_scatter else self.compute_format

    def stand_ins(self, device: str) -> list[str]:
        return [f"FairScale's FSDP {stand_in.LABEL}"] if device == "cpu" else []

    def environment(self, device: torch.device) -> AbstractContextManager[Any]:
        return stand_in.cuda_for(fairscale_module(_FSDP), device)

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        library = fairscale_module(_FSDP)
        placement = {
            "process_group": dist.group.WORLD,
            "process_group_reduce_scatter": library.ProcessGroupName.default,
            "compute_device": setup.device,
        }
        settings = placement | {
            "flatten_parameters": self.flatten_parameters,
            "mixed_precision": self.mixed_precision,
            "compute_dtype": DTYPES.get(self.compute_format or ""),
            "buffer_dtype": torch.float32 if self.auto_wrap_bn else None,
            "fp32_reduce_scatter": self.fp32_reduce_scatter,
            "reshard_after_forward": self.reshard_after_forward,
            "bucket_cap_mb": self.bucket_cap_mb,
        }
        units = shard_units(model, self.units)
        if self.auto_wrap_bn:
            units = {name: unit for name, unit in units.items() if not isinstance(unit, BatchNormBase)}
            own_unit = placement | {"flatten_parameters": False, "reshard_after_forward": False, "bucket_cap_mb": 0}
            model = library.auto_wrap_bn(model, fsdp_config=own_unit)
        for name, unit in units.items():
            model.set_submodule(name, library.FullyShardedDataParallel(unit, **settings))
        module = library.FullyShardedDataParallel(model, **settings)
        wrapped = _FairScaleFSDPWrapped(module, setup.make_optimizer(module), setup)
        wrapped.compute_format = self.compute_format
        return wrapped
