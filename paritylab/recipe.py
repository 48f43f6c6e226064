"""What to train, and how."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from paritylab._core import RecipeError, option, validate_options
from paritylab._core.batches import KeptBatches
from paritylab._core.errors import check_installed
from paritylab._core.precision import TF32_LABEL
from paritylab.engines import Engine, Plain, sync_batchnorm

Hook = Callable[[Any], object]


def _check_callable(owner: str, name: str, value: Any, example: str, arguments: int) -> None:
    if isinstance(value, nn.Module) or not callable(value):
        raise RecipeError(f"{owner}: {name} must be a function such as `{example}`, but got a {type(value).__name__}.")
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):  # builtins have none
        return
    try:
        signature.bind(*range(arguments))
    except TypeError as error:
        raise RecipeError(f"{owner}: {name} must be a function such as `{example}`, but: {error}.") from None


def _check_engine(owner: str, engine: Any) -> None:
    if not isinstance(engine, Engine):
        raise RecipeError(
            f"{owner}: engine must be an instance from paritylab.engines, such as DDP(world_size=2), "
            f"but got {engine!r}."
        )


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """Callbacks into the training loop. Each is called on every rank with the `run` described in the manual.

    A reference's hooks also run whenever a step is repeated for judging, so make them depend on `run.step`,
    not on a count of their own calls.
    """

    after_wrap: Hook | None = None
    """Once the model is wrapped and the optimizer built; again after a resume has loaded."""
    after_backward: Hook | None = None
    """After the step's last backward pass, before gradients are unscaled or clipped."""
    after_step: Hook | None = None
    """After the optimizer and the scheduler have stepped."""
    zero_grad: Hook | None = None
    """Replaces `optimizer.zero_grad()`, which begins each step."""

    def __post_init__(self) -> None:
        for name, hook in vars(self).items():
            if hook is not None:
                _check_callable("Hooks", name, hook, "lambda run: ...", 1)


@dataclass(frozen=True, kw_only=True)
class Resume:
    """Save before step `at`, rebuild (under `engine`, if given), load and go on."""

    at: int = option(1, "The first step after loading", minimum=1)
    engine: Engine | None = None

    def __post_init__(self) -> None:
        validate_options(self)
        if self.engine is not None:
            _check_engine("Resume", self.engine)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A training run. `replace` gives the same run with some fields changed."""

    model: Callable[[], nn.Module]
    """Builds the model, under the recipe's seed."""
    data: Callable[[int], Any] | Iterable[Any]
    """The global batch of a step, or any iterable of batches."""
    loss: Callable[[Any, Any], Tensor]
    """(model, batch) -> scalar. It may call the model as often as it likes."""
    optimizer: Callable[[Any], Optimizer | Sequence[Optimizer]]
    """model -> optimizer or a list of them, called after wrapping."""
    engine: Engine = field(default_factory=Plain)
    scheduler: Callable[[Any], Any] | Sequence[Callable[[Any], Any] | None] | None = None
    """optimizer -> scheduler or a list of them, stepped after each step. Or one such function for each optimizer."""
    precision: Literal["fp32", "tf32", "bf16", "fp16", "fp8"] = option(
        "fp32", "Half formats mean autocast over fp32 weights; fp8, that the model casts to float8"
    )
    microbatches: int = option(1, "Backward passes per rank and step", minimum=1)
    clip_norm: float | None = option(None, "Clip gradients to this global norm", minimum=1e-30)
    seed: int = option(0, "Seed for the model, the data and dropout")
    checkpoint: tuple[str, ...] = option((), "Name patterns of the modules to recompute")
    checkpoint_kind: Literal["torch", "reentrant", "fairscale"] = option("torch", "Which checkpointing to use")
    compile: Literal["inductor", "aot_eager", "eager"] | None = option(None, "torch.compile with this backend")
    sync_batchnorm: bool = option(False, "Take BatchNorm statistics over all ranks")
    second_device: tuple[str, ...] = option((), "Name patterns of the modules to put on each rank's second device")
    loss_weight: Literal["rows", "sum"] | Callable[[Any], Any] = "rows"
    """How the losses of a split batch combine: a mean over rows, a sum, or a mean over `part -> count` items."""
    split: Callable[[Any, int, int], Any] | None = None
    """(batch, index, parts) -> part. By default, dimension 0 of every tensor."""
    hooks: Hooks = field(default_factory=Hooks)
    resume: Resume | None = None
    track: Callable[[Any, Any], Mapping[str, Tensor]] | None = None
    """(model, optimizer) -> further tensors to compare, by name, such as EMA weights."""

    def __post_init__(self) -> None:
        if isinstance(self.compile, bool):
            object.__setattr__(self, "compile", "inductor" if self.compile else None)
        validate_options(self)
        _check_engine("Recipe", self.engine)
        object.__setattr__(self, "engine", self.engine.at_precision(self.precision))
        _check_callable("Recipe", "model", self.model, "lambda: MyNet()", 0)
        _check_callable("Recipe", "loss", self.loss, "lambda model, batch: ...", 2)
        _check_callable("Recipe", "optimizer", self.optimizer, "lambda model: AdamW(model.parameters())", 1)
        if isinstance(self.data, Iterator):
            object.__setattr__(self, "data", KeptBatches.of(self.data))
        if not isinstance(self.data, Iterable) and not hasattr(self.data, "__getitem__"):
            _check_callable("Recipe", "data", self.data, "lambda step: batches[step]", 1)
        if isinstance(self.scheduler, list):
            object.__setattr__(self, "scheduler", tuple(self.scheduler))
        for scheduler in self.scheduler if isinstance(self.scheduler, tuple) else (self.scheduler,):
            if scheduler is not None:
                _check_callable("Recipe", "scheduler", scheduler, "lambda optimizer: StepLR(optimizer, 10)", 1)
        if self.track is not None:
            _check_callable("Recipe", "track", self.track, "lambda model, optimizer: {'ema': ...}", 2)
        if self.split is not None:
            _check_callable("Recipe", "split", self.split, "lambda batch, index, parts: ...", 3)
        self._check_loss_weight()
        self._check_hooks()
        self._check_resume()

    def _check_loss_weight(self) -> None:
        if not isinstance(self.loss_weight, str):
            _check_callable("Recipe", "loss_weight", self.loss_weight, "lambda part: part['mask'].sum()", 1)
        elif self.loss_weight.lower() in ("rows", "sum"):
            object.__setattr__(self, "loss_weight", self.loss_weight.lower())
        else:
            raise RecipeError(f"Recipe: loss_weight must be 'rows', 'sum' or a function, but got {self.loss_weight!r}.")

    def _check_hooks(self) -> None:
        if not isinstance(self.hooks, Hooks):
            raise RecipeError(f"Recipe: hooks must be a paritylab.Hooks(after_backward=...), but got {self.hooks!r}.")

    def _check_resume(self) -> None:
        if self.resume is None:
            return
        if not isinstance(self.resume, Resume):
            raise RecipeError(f"Recipe: resume must be a paritylab.Resume(at=...), but got {self.resume!r}.")
        for engine in self.engines if len(set(map(repr, self.engines))) > 1 else ():
            if not engine.portable_checkpoints:
                raise RecipeError(
                    f"Resume: {type(engine).__name__} checkpoints load only under the same engine and options. "
                    "Leave Resume's engine unset."
                )

    def replace(self, **changes: Any) -> "Recipe":
        known = [spec.name for spec in dataclasses.fields(self)]
        if unknown := sorted(changes.keys() - set(known)):
            raise RecipeError(f"Recipe has no field {unknown[0]!r}. Its fields are {', '.join(known)}.")
        return dataclasses.replace(self, **changes)

    @property
    def engines(self) -> tuple[Engine, ...]:
        """The engine, then the one after a resume if that is another."""
        later = self.resume and self.resume.engine
        return (self.engine, later.at_precision(self.precision)) if later else (self.engine,)


def check_runnable(recipe: Recipe, device: str) -> None:
    for engine in recipe.engines:
        engine.check(device, recipe.precision)
        _ = engine.reporting_ranks  # raises if a part of the batch goes to no rank
        if recipe.sync_batchnorm and 1 < engine.data_ranks < engine.ranks:
            raise RecipeError(
                f"sync_batchnorm takes statistics over all ranks, and under {engine!r} several ranks get the same "
                "rows, which would count more than once. Turn it off, or convert the layers in your own engine."
            )
    if recipe.checkpoint and recipe.checkpoint_kind == "fairscale":
        check_installed("fairscale", "fairscale")


def stand_ins(recipe: Recipe, device: str) -> list[str]:
    """A sentence for each part of the recipe that is imitated on this kind of device."""
    labels = [label for engine in recipe.engines for label in engine.stand_ins(device)]
    if recipe.compile == "inductor":
        labels.append(
            "Compiled code drew its random numbers with eager kernels (inductor's fallback_random), so that dropout "
            "masks match. Inductor's own random kernels did not run."
        )
    if device == "cpu":
        if recipe.precision == "tf32":
            labels.append(TF32_LABEL)
        if recipe.sync_batchnorm and any(engine.data_ranks > 1 for engine in recipe.engines):
            labels.append(sync_batchnorm.LABEL)
        if recipe.second_device:
            labels.append("Both of each rank's devices were the CPU: the model was split, but no copy took place.")
    return labels
