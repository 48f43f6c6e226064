"""Tracing both recipes' operators, and the writes to one tensor, on every rank."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from paritylab._backends.in_process import writing
from paritylab._backends.in_process.recipe_side import LoopState, RecipeSide
from paritylab._backends.in_process.reruns import Reruns
from paritylab._backends.in_process.trainer import Trainer
from paritylab._core import CARRIED, GRADIENTS, Key, Shared, on_every_rank, patched
from paritylab._instrument.tracing.guide import Guide
from paritylab._instrument.tracing.trace import OperatorTrace
from paritylab._instrument.tracing.tracer import OperatorTracer
from paritylab._instrument.tracing.writes import Write, Writes
from paritylab._measure import Snapshot, Variation
from paritylab._state import Shard, cloned, read_buffers, read_gradients

_PASSES = ("input", "zero_grad hook", "forward", "backward")


def _read(trainer: Trainer, key: Key, stage: str) -> Shard | None:
    if key.kind in GRADIENTS:
        return read_gradients(trainer.wrapped.reader, key.kind).get(key)
    return (trainer.carried() if stage in _PASSES else trainer.state()).get(key)


def _compiled_alone(module: nn.Module, backend: str) -> Callable[..., Any]:
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs)

    # The compiler gives up on code that it has met in many forms.
    fresh = types.FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
    return torch.compiler.set_stance("default")(torch.compile(fresh, backend=backend))


class Watch(Shared):
    def __init__(self, candidate: RecipeSide) -> None:
        super().__init__(candidate.world)
        self.candidate = candidate
        self._writes: Writes | None = None
        self._start: tuple[LoopState, Any] | None = None

    def _traces(self, side: RecipeSide, tracers: list[OperatorTracer]) -> dict[int, OperatorTrace]:
        reports = self.world.rank in side.engine.reporting_ranks
        gathered = self.world.gather(tracers[-1].traces if tracers and reports else [])
        # A rank without a microbatch of its own repeats the first one, and its trace is dropped here.
        return {trace.microbatch: trace for own in reversed(gathered) for trace in reversed(own)}

    @contextlib.contextmanager
    def _traced(self, side: RecipeSide, **options: Any) -> Iterator[list[OperatorTracer]]:
        tracers: list[OperatorTracer] = []

        def tracer(modules: dict[str, nn.Module]) -> OperatorTracer:
            tracers.append(OperatorTracer(modules, **options))
            return tracers[-1]

        with patched(side, "make_tracer", tracer), torch.compiler.set_stance("force_eager"):
            yield tracers

    def _candidates_pass(self, step: int) -> Snapshot:
        """The candidate never goes on from here, so it can be put back and run again."""
        if (trainer := self.candidate.trainer) and self._start:
            self._start[0].restore(trainer)
            writing.write_buffers(trainer.wrapped.reader, writing.single(self._start[1]))
        elif trainer:
            self._start = LoopState.of(trainer), cloned(read_buffers(trainer.wrapped.reader))
        return self.candidate.backward(step)

    @on_every_rank
    def trace_candidate(
        self, step: int, parameters: frozenset[str], operators: bool = True
    ) -> tuple[Snapshot, dict[int, OperatorTrace]]:
        with self._traced(self.candidate, parameters=parameters, operators=operators) as tracers:
            snapshot = self._candidates_pass(step)
        self.traces = self._traces(self.candidate, tracers)
        return snapshot, self.traces

    @on_every_rank
    def trace_reference(
        self, reruns: Reruns, variation: Variation, groups: dict[int, list[int]], unit: float, **options: Any
    ) -> tuple[Snapshot | None, dict[int, OperatorTrace]]:
        """In each of its microbatches, the reference replays the candidate's microbatches that `groups` names."""
        guides = {own: Guide([self.traces[microbatch] for microbatch in group], unit) for own, group in groups.items()}
        with self._traced(reruns.reference, guides=guides, perturbation=variation.perturbation, **options) as tracers:
            snapshot = reruns.backward(variation)
        return snapshot, self._traces(reruns.reference, tracers)

    @on_every_rank
    def run_candidate(self, step: int, eager: bool, but: str | None = None, backend: str = "") -> Snapshot:
        """With `eager`, nothing is compiled `but` one module."""
        trainer = self.candidate.trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(self.candidate, "traced", False))
            stack.enter_context(torch.compiler.set_stance("force_eager" if eager else "default"))
            if trainer and but is not None:
                module = trainer.wrapped.reader.modules()[but]
                stack.enter_context(patched(module, "forward", _compiled_alone(module, backend)))
            return self._candidates_pass(step)

    @on_every_rank
    def watch_writes(self, key: Key) -> None:
        """Note each write to this tensor of the candidate from now on."""
        self.candidate.surrounding = functools.partial(self._watching, key)

    @contextlib.contextmanager
    def _watching(self, key: Key, trainer: Trainer) -> Iterator[None]:
        def stage() -> str | None:
            now = self.world.position[2]
            return None if now in _PASSES and key.kind not in CARRIED else now

        self._writes = writes = self._writes or Writes(functools.partial(_read, trainer, key), stage)
        with writes:
            yield
        writes.look()

    @on_every_rank
    def histories(self) -> list[list[Write]]:
        """Stop watching, and return each rank's writes."""
        self.candidate.surrounding = contextlib.nullcontext
        return self.world.gather(self._writes.history if self._writes else [])


@on_every_rank
def new_watch(candidate: RecipeSide) -> Watch:
    return Watch(candidate)
