import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from paritylab._core import DTYPES, RecipeError, option
from paritylab._core.options import HalfFormat, ReduceFormat
from paritylab.engines import checkpoints, meshes
from paritylab.engines.base import DistributedEngine, Setup, ShardedGradients, Wrapped
from paritylab.engines.modules import shard_units

UNITS_HELP = "Name patterns of the modules to shard on their own; by default the blocks in lists and sequences"


class StateDictWrapped(Wrapped):
    """Saves and loads through torch.distributed.checkpoint's state-dict calls."""

    def _whole_model(self) -> contextlib.AbstractContextManager[None]:
        return checkpoints.with_outside_parameters(self.module, self.reader)

    def save(self, folder: Path) -> None:
        with self._whole_model():
            checkpoints.write_distributed(folder, self.module, self.optimizer)

    def load(self, folder: Path) -> None:
        with self._whole_model():
            checkpoints.read_distributed(folder, self.module, self.optimizer)


class _FSDP2Wrapped(StateDictWrapped):
    module: Any

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        self.module.set_requires_gradient_sync(last)
        yield


class _TwoMeshWrapped(_FSDP2Wrapped, ShardedGradients):
    def clip(self, max_norm: float) -> None:
        meshes.clip_across_meshes(self.module, max_norm)


@dataclass(frozen=True, kw_only=True)
class FSDP2(DistributedEngine):
    """torch's fully_shard, alone or over tensor parallelism."""

    writable = True

    offload: bool = option(False, "Keep parameters, gradients and optimizer state on the CPU")
    reshard_after_forward: bool = option(True, "Free the gathered parameters between forward and backward")
    param_dtype: HalfFormat | None = option(None, "Format of the gathered parameters and of the computation")
    reduce_dtype: ReduceFormat | None = option(None, "Format of the gradient reduction; by default param_dtype")
    replicas: int = option(1, "Hybrid sharding: copies of the model, each sharded over its share of ranks", minimum=1)
    units: tuple[str, ...] | None = option(None, UNITS_HELP)
    tensor_parallel: int = option(1, "Neighbouring ranks that share rows and split the layers in plan", minimum=1)
    plan: Mapping[str, Any] | str = option("", meshes.PLAN_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.world_size % self.replicas:
            raise RecipeError(f"FSDP2: replicas={self.replicas} must divide world_size={self.world_size}.")
        if self.world_size % (self.replicas * self.tensor_parallel):
            raise RecipeError(
                f"FSDP2: tensor_parallel={self.tensor_parallel} times replicas={self.replicas} must divide "
                f"world_size={self.world_size}."
            )
        object.__setattr__(self, "plan", meshes.parsed_plan(self.plan, "FSDP2") or "")

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def data_ranks(self) -> int:
        return self.world_size // self.tensor_parallel

    def data_rank(self, rank: int) -> int:
        return rank // self.tensor_parallel

    def check(self, device: str, precision: str) -> None:
        if self.tensor_parallel > 1 and not self.plan:
            raise RecipeError(
                f"FSDP2: tensor_parallel={self.tensor_parallel} needs a plan, such as {meshes.PLAN_EXAMPLE}."
            )

    def stand_ins(self, device: str) -> list[str]:
        if self.offload and device == "cpu":
            return ["FSDP2 offload ran from CPU to CPU without pinned memory: no device copy took place."]
        return []

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        units = shard_units(model, self.units)
        data = ({"replicate": self.replicas} if self.replicas > 1 else {}) | {"shard": self.data_ranks // self.replicas}
        if self.plan:
            whole = meshes.device_mesh(setup.device, **data, tensor=self.tensor_parallel)
            meshes.split_layers(model, whole["tensor"], self.plan)
            mesh = whole[tuple(data)]
        else:
            mesh = meshes.device_mesh(setup.device, **data)
        shared: dict[str, Any] = {
            "mesh": mesh,
            "mp_policy": MixedPrecisionPolicy(DTYPES.get(self.param_dtype or ""), DTYPES.get(self.reduce_dtype or "")),
            "offload_policy": CPUOffloadPolicy(setup.device.type == "cuda") if self.offload else OffloadPolicy(),
        }
        for unit in units.values():
            fully_shard(unit, reshard_after_forward=self.reshard_after_forward, **shared)
        fully_shard(model, **shared)
        optimizer = setup.make_optimizer(model)
        if self.plan:
            wrapped: Wrapped = _TwoMeshWrapped(model, meshes.without_foreach(optimizer), setup)
        else:
            wrapped = _FSDP2Wrapped(model, optimizer, setup)
        wrapped.offloaded = self.offload
        return wrapped
