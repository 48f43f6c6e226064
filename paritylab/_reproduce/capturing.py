"""Rerunning a comparison to fetch what a reproducer is made of."""

import copy
from typing import Any, NamedTuple

from torch import Tensor

from paritylab._backends.in_process.building import build_model
from paritylab._backends.in_process.inquiry import Inquiry, RerunContext
from paritylab._backends.in_process.recipe_side import RecipeSide
from paritylab._core import Kind, map_tensors
from paritylab._core.trees import accessors, copied
from paritylab._locate.capture import whole_state
from paritylab._measure import Snapshot
from paritylab._reproduce.of_module import ModuleCall
from paritylab.engines.modules import matching, shard_units

Weights = dict[str, Tensor]


class History(NamedTuple):
    batches: list[Any]
    weights: dict[int, tuple[Weights, Weights]]
    """The candidate's weights as a step began, once under the reference's names and once under its own."""


def _weights(snapshot: Snapshot, prefix: str) -> Weights:
    state = whole_state(snapshot, (Kind.PARAMETER, Kind.BUFFER))
    return {prefix + key.name: tensor for key, tensor in state.items()}


class CapturingHistory(Inquiry):
    def __init__(self, last_step: int, weights_at: set[int]) -> None:
        self._last_step, self._weights_at = last_step, weights_at

    def answer(self, context: RerunContext) -> History:
        history = History([], {})
        for step in range(self._last_step + 1):
            context.fetch(step)
            history.batches.append(copied(context.reference.batch, "cpu"))
            if step in self._weights_at:
                own = _weights(state := context.candidate.state(), context.candidate.prefix)
                alike = not context.converted and context.candidate.prefix == context.reference.prefix
                state = context.converted.converted(state) if context.converted else state
                history.weights[step] = own if alike else _weights(state, context.reference.prefix), own
            if step < max(self._weights_at, default=0):
                context.take_step(step)
        return history


def _named_modules(side: RecipeSide) -> dict[str, Any]:
    assert side.trainer is not None
    with side.trainer.running():
        model, engine = build_model(side.recipe), side.recipe.engine
    found: dict[str, Any] = {"checkpoint": tuple(matching(model, side.recipe.checkpoint, "checkpoint"))}
    if type(engine).__module__.startswith("paritylab."):
        if hasattr(engine, "units"):
            found["units"] = tuple(shard_units(model, engine.units))
        if plan := getattr(engine, "plan", None):
            found["plan"] = {name: style for each, style in plan.items() for name in matching(model, (each,), "plan")}
    return found


class CapturingNames(Inquiry):
    """For each side, its options that choose modules, with names in place of patterns."""

    def answer(self, context: RerunContext) -> list[dict[str, Any]]:
        return [_named_modules(side) for side in (context.reference, context.candidate)]


class CapturingCall(Inquiry):
    """One call of one of a plain candidate's modules, at step 0."""

    def __init__(self, module: str, call: int) -> None:
        self._module, self._call = module, call

    def answer(self, context: RerunContext) -> ModuleCall | None:
        context.reach(0)
        assert context.candidate.trainer is not None
        module = context.candidate.trainer.wrapped.reader.modules()[self._module]
        inputs: list[Any] = []
        gradients: list[dict[str, Tensor | None]] = []

        def entered(_: Any, args: Any, kwargs: Any) -> None:
            copies: dict[int, Tensor] = {}  # a tensor that is given twice stays one tensor
            copy_once = lambda each: copies.setdefault(id(each), copied(each, each.device))
            inputs.append(map_tensors(copy_once, (args, kwargs)))

        def left(_: Any, args: Any, output: Any) -> None:
            tensors = accessors(output, "output")
            gradients.append(own := dict.fromkeys(tensors))
            for path, tensor in tensors.items():
                if tensor.requires_grad:
                    tensor.register_hook(lambda gradient, path=path: own.update({path: copy.deepcopy(gradient)}))

        module.register_forward_pre_hook(entered, with_kwargs=True)
        module.register_forward_hook(left)
        context.candidate.backward(0)
        trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        if self._call >= len(gradients):
            return None
        args, kwargs = inputs[self._call]
        return ModuleCall(args, kwargs, gradients[self._call], trained)
