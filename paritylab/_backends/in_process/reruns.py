"""The anchored backward pass, and the experiments that vary it."""

import contextlib
import functools
import gc
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from paritylab._backends.in_process import attributes, writing
from paritylab._backends.in_process.anchor import Anchor, owns_storage
from paritylab._backends.in_process.building import cast, floats_as
from paritylab._backends.in_process.feed import Microbatch, cut
from paritylab._backends.in_process.recipe_side import LoopState, RecipeSide, other_input
from paritylab._backends.in_process.trainer import Trainer
from paritylab._core import (
    DTYPES,
    EPSILON,
    Kind,
    RecipeError,
    Shared,
    coarsest,
    format_of,
    muted,
    on_every_rank,
)
from paritylab._core.errors import is_out_of_memory
from paritylab._core.global_state import RandomStream
from paritylab._core.perturbation import jitter_factor, perturb
from paritylab._core.precision import set_tf32
from paritylab._core.torch_private import TorchDispatchMode
from paritylab._core.trees import row_count, take_rows
from paritylab._core.upcast import Upcast
from paritylab._instrument.upcast.mode import UpcastMode
from paritylab._judge.rules.inputs import OtherInput
from paritylab._measure import ROOT, Facts, Snapshot, Tracer, Variation
from paritylab._state import Shard, Shards, cloned
from paritylab._state.deepspeed import writing_gradients
from paritylab.engines import Plain
from paritylab.recipe import Hooks, Recipe

_Copy = tuple[RecipeSide, str | None]
"""Whose model it is, and the format that its weights are cast to."""


class _RefusingCoarser(TorchDispatchMode):
    """Code that lowers the precision unasked is no twin, however well it agrees in fp64."""

    def __init__(self, declared: str) -> None:
        super().__init__()
        self._unit = EPSILON[declared]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, Tensor):
            flags: Any = torch.backends
            tf32 = output.is_cuda and "tf32" in (flags.cuda.matmul.fp32_precision, flags.cudnn.conv.fp32_precision)
            if EPSILON[coarsest("tf32" if tf32 else "fp64", format_of(output.dtype))] > self._unit:
                raise RecipeError("It computes in a format that was not declared.")
        return output


def _bare(reference: Recipe, candidate: Recipe) -> Recipe:
    """The candidate's model and loss, run in one process on the reference's microbatches."""
    microbatches = reference.engine.data_ranks * reference.microbatches
    plain: dict[str, Any] = {"engine": Plain(), "hooks": Hooks(), "resume": None, "compile": None, "checkpoint": ()}
    shared = {name: getattr(reference, name) for name in ("split", "loss_weight", "clip_norm")}
    return candidate.replace(microbatches=microbatches, **plain, **shared)


class Reruns(Shared):
    """Implements `Experiments`."""

    def __init__(self, anchor: Anchor, candidate: RecipeSide, same_layout: bool, same_code: bool) -> None:
        """Unless both sides have the `same_layout` of tensors, the candidate's model cannot take the anchor's state."""
        super().__init__(anchor.world)
        self.anchor, self.reference, self.candidate = anchor, anchor.side, candidate
        self._same_layout, self.other_code = same_layout, not same_code
        self.convert: Callable[[Snapshot], Snapshot] | None = None
        """On rank 0: puts a port's tensors into the reference's layout."""
        self.tried_fp64 = False
        """Some suspect has been run in fp64 on both sides."""
        bare = functools.partial(_bare, self.reference.recipe)
        self._bare = RecipeSide("candidate's code", candidate.pickled, candidate.batches, bare)
        self._bare.prefix = candidate.prefix
        plain = functools.partial(_bare, self.reference.recipe)
        self._plain = RecipeSide(self.reference.name, self.reference.pickled, self.reference.batches, plain)
        """The reference without its engine, for formats that this would not take."""
        self._plain.prefix = self.reference.prefix
        self._copies: dict[_Copy, Trainer | None] = {}
        self._unable: set[_Copy] = set()
        self.out_of_memory = False
        """Some experiment was left out for want of memory."""
        self._loss_scale, self._clips = 1.0, False

    @property
    def _step(self) -> int:
        return self.reference.batches.step

    @on_every_rank
    def forget_copies(self, of_reference: bool) -> None:
        """Copies of the candidate's model serve for one step, and copies of the reference's until it resumes."""
        stale = [self.candidate, self.reference] if of_reference else [self.candidate]
        self._copies = {copy: trainer for copy, trainer in self._copies.items() if copy[0] not in stale}

    def _formats(self, variation: Variation) -> tuple[str | None, str]:
        """The format of the weights, if they are cast, and the precision to run at."""
        reference, candidate = self.reference, self.candidate
        if variation.precision:
            return ("fp64", "fp32") if variation.precision == "fp64" else (None, variation.precision)
        if self.world.upcast:
            return None, reference.recipe.precision
        precision = coarsest(candidate.recipe.precision, reference.recipe.precision)
        weights = candidate.engine.compute_format
        if weights is None or EPSILON[weights] <= EPSILON[reference.engine.compute_format or "fp32"]:
            return None, precision
        if (
            (reference, weights) in self._unable
            or reference.engine.compute_format
            or not reference.engine.takes_cast_models
        ):
            return None, coarsest(weights, precision)
        return weights, precision

    @property
    def at_own_precision(self) -> bool:
        """Whether the anchored pass runs as the reference itself does."""
        return self._formats(Variation()) == (None, self.reference.recipe.precision)

    @on_every_rank
    def anchored(self, loss_scale: float, clips: bool, trace: bool) -> Snapshot:
        """The step's anchored backward pass. Experiments use the same `loss_scale`, and clip if it `clips`."""
        self._loss_scale, self._clips = loss_scale, clips
        snapshot = self._backward(Variation(trace=trace), is_base=True)
        assert snapshot is not None
        return snapshot

    def backward(self, variation: Variation) -> Snapshot | None:
        snapshot = self._varied(variation)
        self.tried_fp64 |= bool(snapshot and variation.candidates_code and variation.upcast)
        return self.convert(snapshot) if snapshot and self.convert and variation.candidates_code else snapshot

    @on_every_rank
    @muted()
    def _varied(self, variation: Variation) -> Snapshot | None:
        return self._backward(variation, is_base=False)

    def _backward(self, variation: Variation, is_base: bool) -> Snapshot | None:
        weights, precision = self._formats(variation)
        side = self._bare if variation.candidates_code else self.reference
        if weights and side is self.reference and not side.engine.takes_cast_models:
            side = self._plain
        if (copy := (side, weights)) in self._unable:
            return None
        loop = self.anchor.loop
        if variation.microbatches is not None:
            loop = loop._replace(streams=self.candidate.all_streams(self.candidate.before.streams))
        elif side is self._plain:
            loop = loop._replace(streams=self.reference.all_streams(loop.streams))
        if variation.candidates_code:
            loop = LoopState(self.reference.all_streams(loop.streams), self.candidate.before.attributes)
        if variation.other_masks:
            seed = self.reference.recipe.seed + 2**31
            loop = loop._replace(streams={n: RandomStream.seeded(seed + n, self.world.device) for n in loop.streams})
        outcome: tuple[Shards, Facts | None, list[Any]] = {}, None, []
        failed = False
        with self._room_for(copy, kept=not variation.precision and not variation.candidates_code):
            sources = self._start_for(side)
            try:
                if trainer := self._trainer(copy):
                    outcome = self._run(trainer, variation, weights, precision, sources, loop, is_base)
            except Exception as error:
                # The anchored pass cannot be left out. Nor can a rank give up alone, while others wait for it.
                if (is_base and weights is None) or (is_out_of_memory(error) and (is_base or side.engine.ranks > 1)):
                    raise
                failed, self.out_of_memory = True, self.out_of_memory or is_out_of_memory(error)
            trainer = None
        self.world.report(self.reference.name, self._step, "waiting")
        if (is_base and weights is None) or not any(self.world.gather(failed)):
            snapshot = Snapshot.of(self.world, *outcome[:2])
            snapshot.own_traces = outcome[2]
            return snapshot
        if copy == (self.reference, None):
            self._rebuild_anchor()
            return None
        self._copies.pop(copy, None)
        self._unable.add(copy)
        return self._backward(variation, is_base) if is_base else None

    def _rebuild_anchor(self) -> None:
        """A wrapper such as DDP cannot go on after a failed pass, so the optimizer's state moves to a new trainer."""
        old, side = self.anchor.trainer, self.reference
        if side.engine == Plain():
            return
        side.trainer = new = side.copy_of_trainer(side.name, self._step)
        if old and new:
            source, target = (writing.OptimizerWriter(t.wrapped.reader, frozenset(), {}) for t in (old, new))
            for key, value in source.entries().items():
                target.put(key, value)
            writing.write_settings(new.wrapped.reader, old.wrapped.reader.settings())
            if old.scheduler and new.scheduler:
                new.scheduler.load_state_dict(old.scheduler.state_dict())

    @contextlib.contextmanager
    def _room_for(self, copy: _Copy, kept: bool) -> Iterator[None]:
        """A large model's copies are dropped after each use, unless every step needs them."""
        if kept or copy == (self.reference, None) or not self.anchor.large:
            yield
            return
        with self.anchor.parked():
            yield
            self._copies.pop(copy, None)
            gc.collect()  # wrappers hold models in cycles

    def _trainer(self, copy: _Copy) -> Trainer | None:
        side, weights = copy
        if copy == (self.reference, None):
            return self.anchor.trainer
        if copy not in self._copies:
            adjust = functools.partial(cast, dtype=DTYPES[weights]) if weights else lambda model: None
            self._copies[copy] = side.copy_of_trainer(self.reference.name, self._step, adjust)
        return self._copies[copy]

    def _start_for(self, side: RecipeSide) -> writing.Sources:
        if side is self.reference:
            return writing.single(self.anchor.start)
        # A port has not updated its weights yet, so they are the anchor's, in its own layout.
        origin = self.anchor.origin if self._same_layout or side is self._plain else self.candidate.state()
        keys = origin.keys(Kind.PARAMETER, Kind.BUFFER, Kind.TRACKED)
        return {k: v for sources in origin.deliver(keys, side.engine.ranks) for k, v in sources.items()}

    def _microbatches(self, trainer: Trainer, variation: Variation) -> list[Microbatch]:
        batch = self.reference.batch
        if variation.microbatches is None:
            microbatches = trainer.own_microbatches(batch)
        else:
            of_candidate = cut(self.candidate.recipe, batch, self.candidate.declared.total_microbatches)
            chosen, ranks = [of_candidate[number] for number in variation.microbatches], trainer.engine.data_ranks
            idle = [chosen[0]._replace(items=0) for _ in range(-len(chosen) % ranks)]  # all ranks must run alike
            microbatches = (chosen + idle)[trainer.engine.data_rank(self.world.rank) :: ranks]
        if variation.shuffle:
            orders = [random.Random(variation.seed).sample(range(n := row_count(p.batch)), n) for p in microbatches]
            microbatches = [
                microbatch._replace(batch=take_rows(microbatch.batch, order))
                for microbatch, order in zip(microbatches, orders)
            ]
        return microbatches

    def _load(self, trainer: Trainer, variation: Variation, sources: writing.Sources, loop: LoopState) -> None:
        if variation.stale is not None:
            inside = "" if variation.stale == ROOT else f"{variation.stale}."
            stale = {key: [old] for key, old in self.anchor.earlier.items() if key.name.startswith(inside)}
            sources = {**sources, **stale}
        trainer.wrapped.forget_backward()
        self.anchor.load(trainer, sources, loop)
        if variation.perturbation:
            perturb([s.value.values for s in trainer.wrapped.reader.slots()], variation.perturbation, variation.seed)
        trainer.wrapped.weights_written()

    def _run(
        self,
        trainer: Trainer,
        variation: Variation,
        weights: str | None,
        precision: str,
        sources: writing.Sources,
        loop: LoopState,
        is_base: bool,
    ) -> tuple[Shards, Facts, list[Any]]:
        anchor, reader, step = self.anchor, trainer.wrapped.reader, self._step
        microbatches = self._microbatches(trainer, variation)
        if weights == "fp64":
            microbatches = [
                microbatch._replace(batch=floats_as(torch.float64, microbatch.batch)) for microbatch in microbatches
            ]
            widened = attributes.map_attributes(loop.attributes, lambda _, tensor: floats_as(torch.float64, tensor))
            loop = loop._replace(attributes=widened)
        with trainer.running():
            self._load(trainer, variation, sources, loop)
            if weights == "fp64":
                torch.set_default_dtype(torch.float64)
            if self.candidate.recipe.precision == "tf32" or variation.precision or variation.candidates_code:
                set_tf32(precision == "tf32")
            scale = (self._loss_scale if "fp16" in (precision, weights) else 1.0) * variation.loss_scale_factor
            trainer.scaler = None
            if trainer.recipe.precision == "fp16" and weights is None:  # its hooks may expect a scaler
                trainer.scaler, scale = _scaler_at(trainer, scale), 1.0
            # Unscaled in place, fp16 gradients would underflow.
            late = scale if weights == "fp16" else 1.0
            scale *= jitter_factor(variation.seed) if variation.jitter else 1.0
            if (
                anchor.leftover
                and variation.microbatches is None
                and trainer.engine == self.reference.engine
                and not variation.candidates_code
            ):
                writing.write_gradients(reader, writing.single(anchor.leftover), anchor.sparse)
                _scale_gradients(trainer, scale)
            trainer.zero_grad(step, microbatches)
            device = self.world.device
            tracer = Tracer(reader.modules(), lambda: RandomStream.current(device)) if variation.trace else None
            tracer = self.reference.make_tracer(reader.modules()) if self.reference.make_tracer else tracer
            watched = variation.candidates_code and not variation.precision
            declared = coarsest(*(() if self.world.upcast else (precision, weights)), self.reference.declared.compute)
            mode: Any = _RefusingCoarser(declared) if watched else contextlib.nullcontext()
            if variation.upcast:  # a stray half cast stays, so that its error does not vanish
                half = "bf16" if self.world.upcast and variation.precision else None
                mode = UpcastMode(Upcast(variation.precision or "fp32", half))
            with mode:
                usable = tracer if tracer and tracer.usable else None
                facts = trainer.backward(step, microbatches, precision, scale, usable)
            facts.call_sites = frozenset(mode.call_sites if variation.upcast else ())
            _scale_gradients(trainer, late / scale)
            trainer.finish_backward(step)
            if self._clips:
                trainer.clip()
            if variation.precision == "tf32":
                set_tf32(False)  # tried only where no half format is declared
            with reader.unchanged():
                shards = trainer.loss_shard() | _detached(trainer, late)
                if self._same_layout or not variation.candidates_code:  # a port's buffers began a step ahead
                    shards |= cloned(trainer.carried())
                if is_base:
                    self._keep_for_update(trainer, shards, facts)
                trainer.wrapped.clear_gradients()
        return shards, facts, trainer.traces

    def _keep_for_update(self, trainer: Trainer, shards: Shards, facts: Facts) -> None:
        anchor, own = self.anchor, self.anchor.trainer
        assert own is not None
        gradients = {slot.name: slot.holder.grad for slot in trainer.wrapped.reader.slots()}
        anchor.sparse = {name: g.coalesce() for name, g in gradients.items() if g is not None and g.is_sparse}
        carried = {key: shard for key, shard in shards.items() if key.kind in (Kind.BUFFER, Kind.TRACKED)}
        anchor.after_forward, anchor.holds_forward = (carried, LoopState.of(trainer)), trainer is own
        own.keep_loss(trainer.loss)
        facts.settings = own.wrapped.reader.settings()

    @on_every_rank
    @muted()
    def repeat_candidate(self) -> Snapshot | None:
        side = self.candidate
        if not side.engine.writable or not self._same_layout:
            return None
        shards: Shards = {}
        with self._room_for((side, None), kept=False):
            if trainer := self._trainer((side, None)):
                with trainer.running():
                    trainer.wrapped.forget_backward()
                    self.anchor.load(trainer, {}, side.before)
            for sources in self.anchor.origin.deliver(list(self.anchor.origin.layout), side.engine.ranks):
                assert trainer is not None
                with trainer.running():
                    writing.write_parameters(trainer.wrapped.reader, sources)
                    self.anchor.write_carried(trainer, sources)
            if trainer:
                with trainer.running():
                    trainer.wrapped.weights_written()
                trainer.wrapped.set_loss_scale(self._loss_scale)
                if trainer.scaler:
                    trainer.scaler = _scaler_at(trainer, self._loss_scale)
                shards = trainer.own_backward(self._step, side.batch, traced=False)[0]
            trainer = None
        return Snapshot.of(self.world, shards)

    def other_input(self) -> OtherInput | None:
        return other_input(self.reference, self.candidate)

    def weighs_differently(self) -> bool:
        count, batch = self.candidate.declared.total_microbatches, self.reference.batches.reference
        weights = lambda side: [(each.items, each.total) for each in cut(side.recipe, batch, count)]
        same_count = count == self.reference.declared.total_microbatches
        return same_count and weights(self.reference) != weights(self.candidate)


def _scaler_at(trainer: Trainer, scale: float) -> Any:
    trainer.wrapped.set_loss_scale(scale)
    if (scaler := trainer.wrapped.make_scaler()) is None:  # the library scales the loss itself
        return None
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
    return scaler


def _scale_gradients(trainer: Trainer, factor: float) -> None:
    if factor != 1:
        with writing_gradients((reader := trainer.wrapped.reader).slots, reader.zero):
            for shard in reader.gradients().values():
                shard.values.mul_(factor)


def _detached(trainer: Trainer, scale: float) -> Shards:
    """Gradients that the next pass will not overwrite, as it does the buckets of some wrappers."""
    is_safe = lambda values: owns_storage(values) and not trainer.wrapped.clips_inside_step
    return {
        key: Shard(values.float() / scale if scale != 1 else values if is_safe(values) else values.clone(), at)
        for key, (values, at) in trainer.gradients().items()
    }
