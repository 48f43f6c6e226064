from typing import Any

from torch import Tensor

from paritylab._core import RecipeError


class HookContext:
    """The `run` that a hook gets. Tensors are this rank's own shards, and editing them in place changes the run."""

    def __init__(self, trainer: Any, step: int) -> None:
        self.step = step
        self.rank = trainer.world.rank
        self.world_size = trainer.engine.ranks
        self.model: Any = trainer.model
        self.wrapper: Any = trainer.wrapped.module
        self.optimizer: Any = trainer.wrapped.optimizer
        self.scheduler = trainer.scheduler
        self.scaler = trainer.scaler
        self._reader = trainer.wrapped.reader

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter's original name and whole shape."""
        return {name: shard.region.shape for name, shard in self._reader.parameters().items()}

    def parameter(self, name: str) -> Tensor:
        parameters = self._reader.parameters()
        if name not in parameters:
            raise RecipeError(f"The model has no parameter {name!r}. It has {', '.join(list(parameters)[:8])}, ...")
        return parameters[name].values

    def gradient(self, name: str) -> Tensor:
        """This rank's shard of a gradient. It is empty if the rank holds none."""
        return self._shard(self._reader.gradients(), name, name)

    def state(self, name: str, key: str) -> Tensor:
        """An entry of the optimizer's state. Empty where this rank holds none of it."""
        return self._shard(self._reader.optimizer_state(), (name, key), name)

    def _shard(self, shards: dict[Any, Any], entry: object, name: str) -> Tensor:
        return shards[entry].values if entry in shards else self.parameter(name).new_empty(0)
