"""Faults that come after autograd: in communication, a hook, clipping, the optimizer or a resume."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paritylab._core import Key, Kind, Place
from paritylab._core.site import Part
from paritylab._instrument.tracing.distances import gap, size
from paritylab._instrument.tracing.stack import definition
from paritylab._instrument.tracing.writes import Write
from paritylab._result import Finding
from paritylab.engines import Engine, Plain
from paritylab.recipe import Recipe

AGREES = 0.2
"""A version of a tensor is right if it has at most this share of the final error."""
_MODULES_AGREE = "The modules agree, and autograd delivers the right gradient."


def _distance(write: Write, whole: Tensor | None) -> float:
    if write.shard is None or whole is None or write.shard.region.shape != tuple(whole.shape):
        return 0.0 if write.shard is whole else size(whole) or float("inf")
    values, region = write.shard
    return gap(values, region.of(whole) if region.start else whole)


@dataclass
class Afterwards:
    finding: Finding
    key: Key
    histories: list[list[Write]]
    """The writes to the candidate's tensor, by rank."""
    comparable: bool
    """Whether the tensor has the reference's layout."""

    def _place(self, part: Part, cause: str, **more: Any) -> Place:
        finding = self.finding
        more.setdefault("direction", "backward" if self.key.kind is Kind.GRADIENT else "update")
        return Place(step=finding.step, part=part, cause=cause, error=finding.error, limit=finding.limit, **more)

    def _spoiling(self, expected: Tensor | None) -> tuple[list[Write], bool]:
        """On the rank that ends furthest off, the writes since the tensor was last right, and whether it ever was."""
        histories = [history for history in self.histories if history]
        if not histories or not self.comparable:
            return max(histories, key=len, default=[])[1:], False
        history = max(histories, key=lambda history: _distance(history[-1], expected))
        allowed = AGREES * min(_distance(history[-1], expected), size(expected) or float("inf"))
        right = [index for index, write in enumerate(history[:-1]) if _distance(write, expected) <= allowed]
        return history[max(right, default=0) + 1 :], bool(right)

    def _in_pass(self, writes: list[Write], was_right: bool) -> Place | None:
        """The place of a wrong write by a module to its own state, such as BatchNorm's statistics."""
        if not (passes := [write for write in writes if write.stage in ("forward", "backward")]):
            return None
        write = passes[0] if was_right else passes[-1]
        again = " once more, when it is recomputed" * (write.stage == "backward")
        cause = f"{write.operator or 'The pass'} writes to {self.finding.tensor}{again}, and leaves it wrong."
        lines = {"operator": write.operator, "stack": write.stack}
        module = self.key.name.rpartition(".")[0] or None
        return self._place("module", cause, direction=write.stage, module=module, **lines)

    def _at(self, part: Part, cause: str, write: Write, others: list[Write]) -> Place:
        suspects = tuple(dict.fromkeys(other.stack[0] for other in others if other.stack[0] != write.stack[0]))
        return self._place(part, cause, operator=write.operator, stack=write.stack, suspects=suspects)


@dataclass
class InLoop(Afterwards):
    """Finds the wrong write in a script, whose own lines do what a recipe leaves to hooks."""

    wrapped: bool
    """Whether a wrapper such as DDP reduces the script's gradients."""

    def in_gradient(self, delivered: Tensor | None, expected: Tensor | None) -> Place:
        writes, was_right = self._spoiling(expected)
        own, several = [write for write in writes if write.stack], len(self.histories) > 1
        if own and (was_right or self._spoiling(delivered)[1]):
            return self._at("loop", f"{_MODULES_AGREE} The script then changes it.", own[0], own)
        versions = [write.shard for history in self.histories for write in history]
        if versions and all(shard and shard.values.any() for shard in versions if not shard or shard.values.numel()):
            return self._place("loop", f"{_MODULES_AGREE} But .grad was not cleared before. Look for zero_grad().")
        if several and own and not self.wrapped:
            cause = f"{_MODULES_AGREE} It is wrong once the script has reduced it."
            return self._at("communication", cause, own[0], own)
        if several:
            return self._place("communication", f"{_MODULES_AGREE} It is wrong once it has been reduced into .grad.")
        return self._place("unknown", f"{_MODULES_AGREE} It is changed as it is accumulated into .grad.")

    def in_update(self, expected: Tensor | None) -> Place:
        (writes, was_right), name = self._spoiling(expected), self.finding.tensor
        if place := self._in_pass(writes, was_right):
            return place
        if not (own := [write for write in writes if write.stack]):
            return self._place("unknown", f"No line of the candidate was seen to write to {name} in this step.")
        if self.key.kind is Kind.CLIPPED:
            return self._at("loop", "The gradients agree until they are clipped.", own[0], own)
        if not was_right or len({write.stack[0] for write in own}) > 1:
            cause = f"The lines marked ? write to {name}. Which of them is at fault, if any, could not be shown."
            return self._place("unknown", cause, suspects=tuple(dict.fromkeys(write.stack[0] for write in own)))
        cause = f"Both sides update from the same gradients. {name} is right before {own[0].operator}, and wrong after."
        return self._at("optimizer" if own[0].stage == "optimizer" else "loop", cause, own[0], own)


@dataclass
class InRecipe(Afterwards):
    recipe: Recipe
    engine: Engine

    def _in_hook(self, write: Write, others: list[Write], before: str) -> Place:
        name = write.stage.removesuffix(" hook")
        stack = write.stack or definition(getattr(self.recipe.hooks, name))
        suspects = tuple(dict.fromkeys(other.stack[0] for other in others if other.stack and other.stack != stack))
        cause = f"{before} The {name} hook then changes it."
        return self._place("hook", cause.strip(), operator=write.operator, stack=stack, suspects=suspects)

    def in_gradient(self, delivered: Tensor | None, expected: Tensor | None) -> Place:
        """`delivered` is the sum of what autograd gave the ranks."""
        writes, was_right = self._spoiling(expected)
        hooked = [write for write in writes if write.stage.endswith(" hook")]
        scaled = self.recipe.precision == "fp16"  # until it is unscaled, no version can be told to be right
        arrived = was_right or scaled or not self.comparable or self._spoiling(delivered)[1]
        if hooked and arrived:
            return self._in_hook(hooked[0], hooked, _MODULES_AGREE)
        if writes and arrived and self.recipe.clip_norm is not None:
            return self._place("optimizer", f"{_MODULES_AGREE} Clipping then changes it.", operator="clip_grad_norm_")
        if self.recipe.hooks.zero_grad and (self.engine == Plain() or self.finding.signature == "stale"):
            cause = f"{_MODULES_AGREE} But .grad holds something else, and the zero_grad hook is what clears it."
            return self._place("hook", cause, stack=definition(self.recipe.hooks.zero_grad))
        if self.engine == Plain():
            cause = f"{_MODULES_AGREE} It is changed as it is accumulated into .grad, or between microbatches."
            return self._place("unknown", cause)
        cause = f"{_MODULES_AGREE} It is wrong once {type(self.engine).__name__} has reduced it into .grad."
        return self._place("communication", cause)

    def in_loading(self) -> Place:
        cause = f"{self.finding.tensor} is right when it is saved, and wrong once the resume has loaded it."
        hook = self.recipe.hooks.after_wrap
        cause += " The after_wrap hook runs in between." * bool(hook)
        return self._place("start", cause, stack=definition(hook))

    def in_update(self, expected: Tensor | None, optimizer: str) -> Place:
        writes, was_right = self._spoiling(expected)
        name = self.finding.tensor
        hooked = [write for write in writes if write.stage.endswith(" hook")]
        if hooked and (was_right or writes[0] is hooked[0] or not self.comparable):
            return self._in_hook(hooked[0], hooked, f"{name} is right up to the hook." * was_right)
        if self.key.kind is Kind.CLIPPED:
            return self._place("optimizer", "The gradients agree until they are clipped.", operator="clip_grad_norm_")
        if place := self._in_pass(writes, was_right):
            return place
        if self.key.kind in (Kind.BUFFER, Kind.TRACKED):
            return self._place("unknown", f"The candidate does not write to {name} where the reference does.")
        given = "The modules agree, and both optimizers get the same gradients."
        if not (own := [write for write in writes if write.stack]):
            does = "updates it differently" if writes else "does not update it"
            cause = f"{given} {optimizer} {does}" + f", under {type(self.engine).__name__}" * (self.engine != Plain())
            stack = definition(self.recipe.optimizer)
            suspects = tuple(write.stack[0] for write in hooked if write.stack)
            return self._place("optimizer", f"{cause}.", operator=f"{optimizer}.step", stack=stack, suspects=suspects)
        stepped = [write for write in own if write not in hooked] or own
        write = stepped[0] if was_right else stepped[-1]
        cause = f"{given} {name} is wrong after {write.operator}, which may have been given a wrong value."
        return self._at("optimizer", cause, write, own)
