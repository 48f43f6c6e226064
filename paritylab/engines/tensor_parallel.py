from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from paritylab._core import RecipeError, option
from paritylab.engines import meshes
from paritylab.engines.base import DistributedEngine, Setup, ShardedGradients, Wrapped
from paritylab.engines.fsdp2 import StateDictWrapped


class _TensorParallelWrapped(StateDictWrapped, ShardedGradients):
    def clip(self, max_norm: float) -> None:
        meshes.clip_across_meshes(self.module, max_norm)


@dataclass(frozen=True, kw_only=True)
class TensorParallel(DistributedEngine):
    """torch's parallelize_module. Every rank gets the whole batch."""

    writable = True

    plan: Mapping[str, Any] | str = option("", meshes.PLAN_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "plan", meshes.parsed_plan(self.plan, "TensorParallel"))

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def data_ranks(self) -> int:
        return 1

    def check(self, device: str, precision: str) -> None:
        if not self.plan:
            raise RecipeError(f"TensorParallel needs a plan, such as {meshes.PLAN_EXAMPLE}.")

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        meshes.split_layers(model, meshes.device_mesh(setup.device, tensor=self.world_size), self.plan)
        return _TensorParallelWrapped(model, meshes.without_foreach(setup.make_optimizer(model)), setup)
