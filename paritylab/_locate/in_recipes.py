"""Rerunning as far as a finding's step, to find the code at fault."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from paritylab._backends.in_process.inquiry import Inquiry, RerunContext
from paritylab._core import LOSS, Key, Kind, Place
from paritylab._diagnose.patterns import Pattern
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.stack import definition
from paritylab._instrument.tracing.trace import OperatorTrace, total
from paritylab._locate.afterwards import InRecipe
from paritylab._locate.capture import Capturer, on_host
from paritylab._locate.departures import Pair
from paritylab._locate.passes import SHOWS, Gradient, place_in_passes
from paritylab._locate.replay import Replay
from paritylab._locate.watching import new_watch
from paritylab._measure import ROOT, Snapshot, Tracer
from paritylab._result import Finding


def _own_key(context: RerunContext, key: Key) -> list[Key]:
    """The candidate's tensors that one of the reference's is made from."""
    names = context.converter.sources.get(key.name, []) if context.converter else [key.name]
    return [key._replace(name=name) for name in names] or [key]


def _afterwards(context: RerunContext, finding: Finding, key: Key, histories: Any) -> InRecipe:
    side = context.candidate
    return InRecipe(finding, key, histories, context.converter is None, side.recipe, side.engine)


class InUpdate(Capturer):
    """Locates a finding in a parameter, optimizer entry, buffer, tracked tensor or clipped gradient."""

    def __init__(self, finding: Finding, key: Key) -> None:
        super().__init__(finding.step, key, with_state=False)
        self._finding, self._key = finding, key

    def answer(self, context: RerunContext) -> Place:
        context.reach(step := self._finding.step)
        watch = new_watch(context.candidate)
        watch.watch_writes(_own_key(context, self._key)[0])
        context.take_step(step)
        capture, trainer = self.captured, context.candidate.trainer
        assert trainer is not None
        afterwards = _afterwards(context, self._finding, self._key, watch.histories())
        if capture.stage == "loaded" and capture.distance:
            return afterwards.in_loading()
        return afterwards.in_update(capture.reference, trainer.wrapped.reader.optimizer_kind.rpartition(".")[2])


class InPasses(Inquiry):
    """Locates a finding in a module's output, the loss or a gradient."""

    def __init__(self, finding: Finding, key: Key) -> None:
        self._finding, self._step = finding, finding.step
        self._key = key if key.kind is Kind.GRADIENT else LOSS
        self._error = min(finding.error, 1.0) if key == self._key else 0.0

    def answer(self, context: RerunContext) -> Place:
        context.reach(self._step)
        self._context, self._watch = context, new_watch(context.candidate)
        self._replay = Replay(context, self._watch, self._step)
        assert context.candidate.trainer is not None
        self._modules = context.candidate.trainer.wrapped.reader.modules()
        if Tracer(self._modules).usable:
            place = self._in_eager_code()
            # A compiled function shows in no module.
            return (self._in_compiled_code() or place) if place.part == "unknown" else place
        if compiled := self._in_compiled_code():
            return compiled
        place = self._in_eager_code()
        note = "Eager mode gives what the compiled code gives, so the compiler is not at fault."
        return dataclasses.replace(place, cause=f"{note} {place.cause}")

    def _tensor(self, snapshot: Snapshot | None, key: Key) -> Tensor | None:
        whole = snapshot.fetch([key]).get(key) if snapshot else None
        return on_host(whole.replicas.get(self._finding.rank or 0, whole.values)) if whole else None

    def _delivered(self, pairs: list[Pair]) -> list[Tensor | None] | None:
        """For each pair, the candidate's gradient as autograd gave it. None if it is sharded while it is in use."""
        converter, names = self._context.converter, [key.name for key in _own_key(self._context, self._key)]

        def own(trace: OperatorTrace) -> Tensor | None:
            trace.parameters[self._key.name] = [v for name in names for v in trace.parameters.get(name, ())]
            return found.get(self._key.name) if (found := gradients[id(trace)]) else None

        microbatches = [microbatch for pair in pairs for microbatch in pair.guide.microbatches]
        if not any(microbatch.parameters for microbatch in microbatches):
            return None
        gradients = {}
        for microbatch in microbatches:
            found = {name: each for name in names if (each := microbatch.gradient_of(name)) is not None}
            gradients[id(microbatch)] = converter.apply(found) if converter and found else found
        return [total([each for each in map(own, pair.guide.microbatches) if each is not None]) for pair in pairs]

    def _in_eager_code(self) -> Place:
        finding, key, is_gradient = self._finding, self._key, self._key.kind is Kind.GRADIENT
        own_keys = _own_key(self._context, key) * is_gradient
        if is_gradient:
            self._watch.watch_writes(own_keys[0])
        snapshot, _ = self._replay.trace(frozenset(own.name for own in own_keys))
        seen, histories = self._tensor(snapshot, key), self._watch.histories()
        replayed, pairs = self._replay.replay(frozenset([key.name] * is_gradient))
        if replayed is None:
            cause = "The reference fails when its modules are given the candidate's inputs."
            return Place(step=self._step, part="unknown", cause=cause)
        if not is_gradient:
            return place_in_passes(finding, pairs, None)
        afterwards = _afterwards(self._context, finding, key, histories).in_gradient
        gradient = Gradient(key, seen, self._tensor(replayed, key), self._delivered(pairs), afterwards)
        return place_in_passes(finding, pairs, gradient)

    def _outcome(self, **how: Any) -> tuple[Tensor | None, Tensor | None]:
        snapshot = self._replay.as_compared(self._watch.run_candidate(self._step, **how))
        return self._tensor(snapshot, LOSS), self._tensor(snapshot, self._key)

    def _in_compiled_code(self) -> Place | None:
        """If eager mode does not show the finding, the innermost module that shows it when it alone is compiled."""
        compiled, eager, unit = self._outcome(eager=False), self._outcome(eager=True), self._replay.unit
        least = max(SHOWS * self._error, 8 * unit) * size(eager[1])
        if gap(compiled[1], eager[1]) <= least or self._finding.signature == Pattern.DOES_NOT_REPEAT.value:
            return None
        backend, name = self._context.candidate.recipe.compile or "inductor", ""

        def shows(child: str) -> bool:
            return gap(self._outcome(eager=True, but=child, backend=backend)[1], eager[1]) > least

        while (inner := next(filter(shows, _called_children(self._modules, name)), None)) is not None:
            name = inner
        alone = f" Compiling {name} alone brings it back, and compiling one of its children does not." * bool(name)
        alone, module = alone or " No submodule brings it back when it alone is compiled.", self._modules[name]
        return Place(
            step=self._step,
            part="compiler",
            direction="forward" if gap(compiled[0], eager[0]) > 8 * unit * size(eager[0]) else "backward",
            cause=f"The difference goes away in eager mode.{alone}",
            module=name or ROOT,
            module_class=type(module).__name__.removeprefix("FSDP"),
            stack=definition(type(module).forward),
            error=gap(compiled[1], eager[1]) / (size(eager[1]) or 1),
            limit=self._finding.limit,
        )


def _called_children(modules: dict[str, nn.Module], parent: str) -> list[str]:
    """A list, which is never called, stands for its members."""
    children = [name for name in modules if name and name.rpartition(".")[0] == parent]
    is_list = lambda name: isinstance(modules[name], nn.ModuleList | nn.ModuleDict)
    return [inner for name in children for inner in (_called_children(modules, name) if is_list(name) else [name])]
