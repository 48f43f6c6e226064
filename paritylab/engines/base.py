"""What an engine is. The defaults here are plain single-process training."""

import contextlib
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paritylab._core import RecipeError, option, validate_options
from paritylab._core.errors import check_installed
from paritylab._state import StateReader
from paritylab.engines import checkpoints, scalers


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What an engine needs to know in order to wrap a model on one rank."""

    device: torch.device
    rank: int
    world_size: int
    precision: str
    microbatches: int
    clip_norm: float | None
    make_optimizer: Callable[[nn.Module], Optimizer]
    """Takes the wrapped module and returns the recipe's optimizer for it. A list of them comes as one optimizer."""
    scheduled: bool = False
    """Whether the recipe has a scheduler."""


class Wrapped:
    """One rank's wrapped model. Override the calls that a library does its own way."""

    clips_inside_step = False
    """True where the clipped gradients cannot be read, because the optimizer step makes them."""
    offloaded = False
    """True where gradients end up on the host."""

    def __init__(
        self, module: nn.Module, optimizer: Optimizer, setup: Setup, named_by: nn.Module | None = None
    ) -> None:
        """`named_by` is the original model, for a wrapper that shares its parameters under other names."""
        self.module = module
        self.optimizer = optimizer
        self.setup = setup
        self.reader = StateReader(module if named_by is None else named_by, optimizer)

    def make_scaler(self) -> Any:
        """Called under precision="fp16". None where the library scales the loss itself."""
        return scalers.make_scaler(self.setup.device, offloaded=self.offloaded)

    def loss_scale(self) -> float:
        """What the library itself multiplies this step's loss by. Gradients carry that factor until `step`."""
        return 1.0

    def skipped(self) -> bool:
        """Whether the library itself left out the last update, because the gradients had overflowed."""
        return False

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def clear_gradients(self) -> None:
        """Free the gradients of a pass that has only been measured."""
        for slot in self.reader.slots():
            slot.holder.grad = None

    def forget_backward(self) -> None:
        """Before a pass that is repeated without a step in between. For libraries that count backward passes."""

    def weights_written(self) -> None:
        """After the weights have been overwritten on all ranks. For libraries that compute with copies of them."""

    def set_loss_scale(self, scale: float) -> None:
        """For libraries that scale the loss themselves."""

    def microbatch(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds the forward and backward pass of one microbatch."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def after_last_backward(self) -> None:
        """Once a step, before the gradients are read."""

    def clip(self, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)

    def step(self, scaler: Any) -> None:
        if scaler is None:
            self.optimizer.step()
        else:
            scaler.step(self.optimizer)

    def metrics(self) -> dict[str, float]:
        """Numbers of the library's own, added to `result.losses` as columns."""
        return {}

    def save(self, folder: Path) -> None:
        if self.setup.rank == 0:
            checkpoints.write_plain(folder, self.reader, self.optimizer)

    def load(self, folder: Path) -> None:
        checkpoints.read_plain(folder, self.reader, self.optimizer)


class ShardedGradients(Wrapped):
    """For libraries where each rank holds only part of the gradients."""

    def make_scaler(self) -> Any:
        return scalers.make_scaler(self.setup.device, sharded=True, offloaded=self.offloaded)


@dataclass(frozen=True, kw_only=True, repr=False)
class Engine:
    """A way to wrap a model for training. Subclass it as a frozen dataclass: its fields are its options."""

    library: ClassVar[str | None] = None
    """The optional package that it needs."""
    places_model: ClassVar[bool] = False
    """Whether `wrap` wants the model on the CPU and moves it itself."""
    writable: ClassVar[bool] = False
    """Whether writing to the tensors that the reader returns changes the run. Anchoring needs that of a reference."""
    takes_cast_models: ClassVar[bool] = True
    """Whether it trains a model that has been cast to another format as it is. If not, fp64 reruns do without it."""
    portable_checkpoints: ClassVar[bool] = True
    """Whether another engine or world size can load what this one saves."""

    def __post_init__(self) -> None:
        validate_options(self)

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if field.name == "world_size" or getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __init_subclass__(cls) -> None:
        # Set on the subclass, so that @dataclass keeps it in place of one that lists every default.
        if "__repr__" not in vars(cls):
            cls.__repr__ = Engine.__repr__  # type: ignore[method-assign]

    def replace(self, **options: Any) -> Self:
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(options.keys() - set(known)):
            has = f"Its options are {', '.join(known)}." if known else "It has none: choose another engine."
            raise RecipeError(f"{type(self).__name__} has no option {unknown[0]!r}. {has}")
        return dataclasses.replace(self, **options)

    def at_precision(self, precision: str) -> Self:
        """This engine as a recipe of that precision holds it. For libraries whose formats follow the recipe's."""
        return self

    @property
    def ranks(self) -> int:
        return 1

    @property
    def data_ranks(self) -> int:
        """The number of parts into which the ranks split a batch."""
        return self.ranks

    def data_rank(self, rank: int) -> int:
        """Which of the `data_ranks` parts of a batch this rank gets."""
        return rank % self.data_ranks

    @property
    def reporting_ranks(self) -> tuple[int, ...]:
        """For each share of the batch in order, the first rank that gets it. That rank reports its loss."""
        parts = [self.data_rank(rank) for rank in range(self.ranks)]
        if set(parts) != set(range(self.data_ranks)):
            raise RecipeError(
                f"{type(self).__name__}: data_rank gives its ranks the parts {parts}, but with "
                f"data_ranks={self.data_ranks} it must give out every part from 0 to {self.data_ranks - 1}, "
                "and no other."
            )
        return tuple(map(parts.index, range(self.data_ranks)))

    @property
    def compute_format(self) -> str | None:
        """The half format to which the library casts the weights for the forward pass, if it does."""
        return getattr(self, "param_dtype", None)

    @property
    def reduce_format(self) -> str | None:
        """The half format in which gradients travel between ranks, if they do."""
        return getattr(self, "reduce_dtype", None) or self.compute_format

    @property
    def weight_format(self) -> str | None:
        """The half format to which updated weights are rounded, if they are."""
        return None

    @property
    def start_format(self) -> str | None:
        """The half format to which the weights are rounded once, as the model is wrapped, if they are."""
        return None

    def check(self, device: str, precision: str) -> None:
        """Raise if this engine cannot run here. Called before any worker starts."""
        if self.library:
            check_installed(self.library, self.library)

    def stand_ins(self, device: str) -> list[str]:
        """A sentence for each thing that is imitated, not real, on this kind of device."""
        return []

    def environment(self, device: torch.device) -> AbstractContextManager[Any]:
        """Surrounds wrapping and every step. The two sides share a process, so patches must not outlive it."""
        return contextlib.nullcontext()

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        raise NotImplementedError(f"{type(self).__name__} must define wrap(model, setup).")


@dataclass(frozen=True, kw_only=True)
class DistributedEngine(Engine):
    """An engine that runs on a process group. In `wrap`, torch.distributed's default group is its ranks."""

    world_size: int = option(2, "Number of ranks", minimum=1)

    @property
    def ranks(self) -> int:
        return self.world_size
