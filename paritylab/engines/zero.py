import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paritylab._core import option
from paritylab._state import members_of
from paritylab._state.optimizers import map_members
from paritylab.engines.base import Setup, Wrapped
from paritylab.engines.ddp import DDP, NoSyncWrapped


def constructor_arguments(optimizer: Optimizer) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The groups and keyword arguments with which a sharded optimizer rebuilds this one."""
    accepted = inspect.signature(type(optimizer)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    groups = [{key: value for key, value in group.items() if key != "param_names"} for group in optimizer.param_groups]
    return groups, {key: value for key, value in optimizer.defaults.items() if takes_any or key in accepted}


class ShardedOptimizerWrapped(NoSyncWrapped):
    optimizer: Any

    def save(self, folder: Path) -> None:
        for member in members_of(self.optimizer):
            member.consolidate_state_dict()
        super().save(folder)


@dataclass(frozen=True, kw_only=True)
class ZeRO(DDP):
    """torch's ZeroRedundancyOptimizer under DistributedDataParallel."""

    parameters_as_bucket_view: bool = option(False, "Keep parameters inside the broadcast buckets")

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        module = self.replicate(model)
        return ShardedOptimizerWrapped(module, map_members(self._shard, setup.make_optimizer(module)), setup)

    def _shard(self, template: Optimizer) -> Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        groups, defaults = constructor_arguments(template)
        return ZeroRedundancyOptimizer(
            groups, type(template), parameters_as_bucket_view=self.parameters_as_bucket_view, **defaults
        )
