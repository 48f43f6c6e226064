"""One copy of a recipe on one rank: the training loop that a user would write, with reads in between."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paritylab._backends.in_process import attributes, outside
from paritylab._backends.in_process.building import build_model, prepare
from paritylab._backends.in_process.feed import Microbatch, cut
from paritylab._backends.in_process.hook_context import HookContext
from paritylab._backends.in_process.model_view import ModelView
from paritylab._backends.in_process.optimizing import build_optimizer, build_scheduler
from paritylab._core import LOSS, Key, Kind, RecipeError, World, format_of, muted, patched
from paritylab._core.attention import take_mask_kernels
from paritylab._core.global_state import RandomStream, Switches
from paritylab._core.precision import autocast, matmul_precision, set_tf32
from paritylab._core.torch_private import has_unscaled, version_of
from paritylab._core.trees import copied
from paritylab._measure import Facts, Trace, Tracer
from paritylab._measure.batching import Pending
from paritylab._state import (
    Region,
    Shard,
    Shards,
    cloned,
    held_by,
    members_of,
    read_buffers,
    read_gradients,
    read_state,
    shard_of,
)
from paritylab._state.keyed import GradientOrder
from paritylab._state.optimizers import takes_closure
from paritylab.engines import DistributedEngine, Engine, Setup, Wrapped
from paritylab.recipe import Recipe

Streams = dict[int, RandomStream]
"""A random stream for each microbatch. Runs that split a batch alike therefore draw the same dropout masks."""


def group_size(engine: Engine) -> int | None:
    return engine.ranks if isinstance(engine, DistributedEngine) or engine.ranks > 1 else None


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        engine: Engine,
        world: World,
        side: str,
        step: int,
        adjust: Callable[[nn.Module], None] = lambda model: None,
    ) -> None:
        """`adjust` sees the model as the recipe built it, before anything else does."""
        self.recipe, self.engine, self.world, self.side = recipe, engine, world, side
        self.traces: list[Trace] = []
        self.microbatches: list[Microbatch] = []
        self.reports = world.rank in engine.reporting_ranks
        """Of the ranks that get the same rows, as under tensor parallelism, only one reports the loss and traces."""
        self.gradient_order = GradientOrder()
        self.has_stepped = False
        self._switches = Switches()
        world.report(side, step, "init")
        with self.running():
            set_tf32(recipe.precision == "tf32")
            RandomStream.seeded(recipe.seed, world.device)
            model = build_model(recipe)
            self.streams: Streams = {0: RandomStream.current(world.device)}
            with world.widening(side) as mode:
                if mode:  # a copy of a model that was loaded beforehand has registered no parameter
                    mode.widen_module(model)
            adjust(model)
            self._wrap(prepare(model, recipe, engine, world))

    def _wrap(self, model: nn.Module) -> None:
        recipe = self.recipe

        def view(wrapper: nn.Module) -> Any:
            return model if wrapper is model else ModelView(model, wrapper)

        setup = Setup(
            device=self.world.device,
            rank=self.world.rank,
            world_size=self.engine.ranks,
            precision=recipe.precision,
            microbatches=recipe.microbatches,
            clip_norm=recipe.clip_norm,
            scheduled=recipe.scheduler is not None,
            make_optimizer=lambda wrapper: build_optimizer(recipe, view(wrapper)),
        )
        self.wrapped = self.engine.wrap(model, setup)
        self.model = view(self.wrapped.module)
        self.scheduler = build_scheduler(recipe, self.wrapped.optimizer)
        self.scaler = self.wrapped.make_scaler() if recipe.precision == "fp16" else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Give the process this side's own process group and global switches, as if it ran alone."""
        voice = contextlib.nullcontext() if self.side in ("reference", "candidate") else muted()
        with self.world.narrowed(group_size(self.engine)), self._switches.applied():  # noqa: SIM117
            with self.engine.environment(self.world.device), voice, self.world.widening(self.side):
                yield

    def call(self, hook: str, step: int) -> bool:
        if function := getattr(self.recipe.hooks, hook):
            self.world.report(self.side, step, f"{hook} hook")
            function(HookContext(self, step))
        return function is not None

    def call_on_stream(self, hook: str, step: int, microbatch: int) -> bool:
        """For hooks that run between steps, when the generators hold the other side's state."""
        if getattr(self.recipe.hooks, hook) is None:
            return False
        self.stream(microbatch).install(self.world.device)
        self.call(hook, step)
        self.streams[microbatch] = RandomStream.current(self.world.device)
        return True

    @property
    def first_microbatch(self) -> int:
        return self.engine.data_rank(self.world.rank) * self.recipe.microbatches

    def own_microbatches(self, batch: Any) -> list[Microbatch]:
        count = self.recipe.microbatches
        return cut(self.recipe, batch, self.engine.data_ranks * count)[self.first_microbatch :][:count]

    def stream(self, microbatch: int) -> RandomStream:
        return self.streams.get(microbatch) or RandomStream.seeded(self.recipe.seed + microbatch, self.world.device)

    def zero_grad(self, step: int, microbatches: list[Microbatch]) -> None:
        if not self.call_on_stream("zero_grad", step, microbatches[0].number):
            self.wrapped.zero_grad()

    def backward(
        self,
        step: int,
        microbatches: list[Microbatch],
        precision: str,
        scale: float = 1.0,
        tracer: Tracer | None = None,
    ) -> Facts:
        """All forward and backward passes of a step. `scale` multiplies the loss, on top of any scaler's."""
        device, ranks = self.world.device, self.engine.data_ranks
        loss_scale = self.scaler.get_scale() if self.scaler else self.wrapped.loss_scale()
        self.microbatches, self.traces, terms, used_random = microbatches, [], [], False
        take_mask_kernels()  # those of an earlier evaluation
        for microbatch in microbatches:
            (before := self.stream(microbatch.number)).install(device)
            trace = Trace(microbatch.number)
            tracing = tracer.tracing(trace, ranks * scale * loss_scale) if tracer else contextlib.nullcontext()
            is_last = microbatch is microbatches[-1]
            with self.wrapped.microbatch(last=is_last), tracing, matmul_precision(precision, device):
                self.world.report(self.side, step, "forward")
                with autocast(precision, device):
                    loss = _checked_loss(self.recipe.loss(self.model, copied(microbatch.batch, device)))
                if tracer:
                    loss = tracer.at_loss(loss)
                self.world.report(self.side, step, "backward")
                factor = microbatch.items * ranks / microbatch.total * scale  # the engine averages over ranks
                weighted = loss if factor == 1 else loss * factor
                with self.gradient_order.noting(self.wrapped.reader):
                    self.wrapped.backward(self.scaler.scale(weighted) if self.scaler else weighted)
            self.streams[microbatch.number] = RandomStream.current(device)
            used_random |= self.streams[microbatch.number] != before
            if microbatch.items:  # a microbatch of nothing but padding has no loss
                terms.append(shard_of(loss).values.double() * (microbatch.items / microbatch.total))
                self.traces += [trace] if tracer and self.reports else []
        self.wrapped.after_last_backward()
        self.loss = sum(terms[1:], terms[0]) if terms else torch.zeros((), dtype=torch.float64)
        loss_format, may_overflow = format_of(loss.dtype) or "fp32", self.scaler is not None or loss_scale != 1
        return Facts(
            used_random=used_random,
            mask_kernels=take_mask_kernels(),
            loss_scale=loss_scale,
            loss_format=loss_format,
            may_overflow=may_overflow,
        )

    def finish_backward(self, step: int) -> None:
        self.call_on_stream("after_backward", step, self.microbatches[-1].number)
        # A hook may have unscaled already, in order to clip.
        if self.scaler and not has_unscaled(self.scaler, self.wrapped.optimizer):
            self.scaler.unscale_(self.wrapped.optimizer)

    def keep_loss(self, loss: Tensor) -> None:
        """Keep this as the step's loss. It reaches the host with the next measurement."""
        self.own_loss, self._pending_loss = loss, Pending(loss)

    def loss_on_host(self) -> float | None:
        return float(self._pending_loss.get()) if self.reports else None

    def loss_shard(self) -> Shards:
        term = self.engine.data_rank(self.world.rank) if self.engine.data_ranks > 1 else None
        return {LOSS: Shard(self.loss, Region((), summand_of=term))} if self.reports else {}

    def gradients(self, kind: Kind = Kind.GRADIENT) -> Shards:
        """The gradients, nearest the loss first, and without any loss scale that the library keeps on them."""
        shards, scale = read_gradients(self.wrapped.reader, kind), self.wrapped.loss_scale()
        keys = self.gradient_order.sorted(reversed(shards))
        return {
            key: shards[key] if scale == 1 else Shard(shards[key].values.float() / scale, shards[key].region)
            for key in keys
        }

    def tracked(self) -> Shards:
        if self.recipe.track is None:
            return {}
        try:
            found = self.recipe.track(self.model, self.wrapped.optimizer)
        except (LookupError, AttributeError):
            if self.has_stepped:
                raise
            return {}  # what it asks for may come into being with the first step
        if not isinstance(found, Mapping) or not all(isinstance(tensor, Tensor) for tensor in found.values()):
            raise RecipeError("The recipe's `track` must return a dict from names to tensors, such as a state_dict().")
        return {Key(Kind.TRACKED, str(name)): shard_of(tensor) for name, tensor in found.items()}

    def carried(self) -> Shards:
        """Views of the state that a forward pass may change."""
        reader = self.wrapped.reader
        return read_buffers(reader) | attributes.shards(attributes.current(reader)) | self.tracked()

    def state(self) -> Shards:
        reader = self.wrapped.reader
        return read_state(reader) | attributes.shards(attributes.current(reader)) | self.tracked()

    def clip(self) -> bool:
        """Clip, if the recipe does. Returns whether there are now clipped gradients to read."""
        if self.recipe.clip_norm is not None:
            self.wrapped.clip(self.recipe.clip_norm)
        return self.recipe.clip_norm is not None and not self.wrapped.clips_inside_step

    def step_optimizer(self, step: int, scaler: Any, stale: bool = False) -> None:
        """`stale` gradients are not those of the present weights, so a closure computes them anew."""
        self.world.report(self.side, step, "optimizer")
        last = self.microbatches[-1].number
        self.stream(last).install(self.world.device)
        optimizer = self.wrapped.optimizer
        # A scaler refuses closures, and a library that steps its own way would not pass one on.
        offered = takes_closure(optimizer) and scaler is None and type(self.wrapped).step is Wrapped.step
        with_closure = functools.partial(optimizer.step, self._closure(step, stale)) if offered else None
        with patched(optimizer, "step", with_closure) if offered else contextlib.nullcontext():
            self.wrapped.step(scaler)
        self.streams[last] = RandomStream.current(self.world.device)
        self.has_stepped = True

    def _closure(self, step: int, stale: bool) -> Callable[[], Tensor]:
        """The closure for `optimizer.step`. It recomputes the loss and gradients only once the weights have changed."""

        def versions() -> list[tuple[int, int | None]]:
            held = held_by(self.wrapped.optimizer)
            return [(version_of(shard_of(p).values), None if p.grad is None else version_of(p.grad)) for p in held]

        fresh = [] if stale else [versions()]

        def closure() -> Tensor:
            loss = self.own_loss
            if not fresh or fresh.pop() != versions():
                with torch.enable_grad():
                    self.zero_grad(step, self.microbatches)
                    self.backward(step, self.microbatches, self.recipe.precision)
                self.finish_backward(step)
                self.clip()
                loss = self.loss
            total = loss * self.reports
            if self.engine.ranks > 1:
                dist.all_reduce(total)  # the ranks' line searches must agree
            return total

        return closure

    def own_backward(self, step: int, batch: Any, traced: bool, make_tracer: Any = None) -> tuple[Shards, Facts]:
        """The first half of the recipe's step: the forward and backward passes, and clipping."""
        reader = self.wrapped.reader
        with self.running():
            self.world.report(self.side, step, "input")
            microbatches = self.own_microbatches(batch)
            self.zero_grad(step, microbatches)
            tracer = (make_tracer or Tracer)(reader.modules()) if traced else None
            facts = self.backward(
                step, microbatches, self.recipe.precision, 1.0, tracer if tracer and tracer.usable else None
            )
            self.finish_backward(step)
            self.world.report(self.side, step, "gradient")
            with reader.unchanged():
                gradients, facts.settings = self.gradients(), reader.settings()
            if self.recipe.clip_norm is not None:
                gradients = cloned(gradients)
            if self.clip():
                gradients |= self.gradients(Kind.CLIPPED)
            self._scale_before = facts.loss_scale
            self.keep_loss(self.loss)
            return self.loss_shard() | gradients | self.carried(), facts

    def own_update(self, step: int) -> tuple[Shards, Facts]:
        """The second half of the recipe's step: the optimizer, the scheduler and the after_step hook."""
        stepped: list[Any] = []
        with self.running(), outside.noting_optimizers(stepped):
            self.step_optimizer(step, self.scaler)
            if self.scaler:
                self.scaler.update()
            if self.scheduler:
                self.scheduler.step()
            self.call_on_stream("after_step", step, self.microbatches[-1].number)
            state = self.state()
            lowered = self.scaler is not None and self.scaler.get_scale() < self._scale_before
            own = set(map(id, (*members_of(self.wrapped.optimizer), *members_of(self.wrapped.reader.local_optimizer))))
            others = [optimizer for optimizer in stepped if id(optimizer) not in own and self.recipe.hooks.after_step]
            return state, Facts(
                loss=self.loss_on_host(),
                skipped=lowered or self.wrapped.skipped(),
                metrics=self.wrapped.metrics(),
                number_entries=self.wrapped.reader.number_keys(),
                quantized=frozenset(self.wrapped.reader.quantized_state()),
                other_optimizers=outside.unread_optimizers(others, storages(state)) if others else frozenset(),
            )


def storages(shards: Shards) -> set[int]:
    return {outside.storage_of(shard.values) for shard in shards.values()}


def _checked_loss(loss: Any) -> Tensor:
    if loss is None:
        raise RecipeError("The recipe's `loss` returned None. Add a `return` for the loss that it computes.")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise RecipeError(
            f"The recipe's `loss` must return a scalar tensor, but returned {got}. "
            "Reduce it with .mean() or .sum(), or return the output's .loss."
        )
    if not loss.requires_grad:
        raise RecipeError("The loss does not depend on any trainable parameter. Look for detach, item or no_grad.")
    return loss.reshape(()) if loss.dim() else loss
