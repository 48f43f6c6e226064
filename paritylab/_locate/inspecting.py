"""Rerunning as far as one step, to fetch one of its tensors from both sides."""

import torch

from paritylab._backends.in_process.inquiry import RerunContext
from paritylab._core import Key, Kind, ParityError, listed, named_tensors
from paritylab._core.trees import copied
from paritylab._instrument.tracing.distances import joined
from paritylab._locate.capture import Capture, Capturer, outputs_of
from paritylab._locate.replay import Replay
from paritylab._locate.watching import new_watch


class Inspecting(Capturer):
    def __init__(self, step: int, key: Key, least_error: float = 0.0) -> None:
        """Of a module's calls, the first that is off by `least_error` is taken."""
        self._step, self._key, self._least_error = step, key, least_error
        super().__init__(step, key)

    def answer(self, context: RerunContext) -> Capture:
        context.reach(self._step)
        batch, kind = copied(context.candidate.batch, "cpu"), self._key.kind
        if kind not in (Kind.START, Kind.INPUT, Kind.OUTPUT):
            context.take_step(self._step)
        capture = self.captured
        if kind is Kind.OUTPUT:
            capture.candidate, capture.reference = self._outputs(context)
        elif kind is Kind.INPUT:
            capture.candidate, capture.reference = self._inputs(context)
        capture.batch = batch
        return capture

    def _inputs(self, context: RerunContext) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The candidate's input is joined from its microbatches, so that a wrong `split` shows."""
        recipe, name = context.candidate.recipe, self._key.name
        microbatches = context.candidate.declared.total_microbatches
        seen, expected = (named_tensors(side.batch) for side in (context.candidate, context.reference))
        if name not in expected:
            raise ParityError(f"The batch has no tensor {name!r}. It has {listed(list(expected), 8)}.")
        batch = context.candidate.batch
        cut = [recipe.split(batch, index, microbatches) for index in range(microbatches)] if recipe.split else []
        chunks = [named_tensors(microbatch).get(name) for microbatch in cut]
        fed = joined(chunks, expected[name].shape, [1.0] * microbatches) if microbatches > 1 else None
        return seen.get(name) if fed is None else fed, expected[name]

    def _outputs(self, context: RerunContext) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        replay = Replay(context, new_watch(context.candidate), self._step)
        replay.trace(frozenset(), operators=False)
        return outputs_of(self._key.name, replay.alone(), self._least_error)
