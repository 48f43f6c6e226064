"""Faults to plant in a healthy recipe, to see what each looks like. They use only hooks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paritylab._core import RecipeError
from paritylab.recipe import Recipe


def _noise(values: Tensor, share: float) -> None:
    """Add noise at right angles to `values`, so that their slope stays 1."""
    flat = values.reshape(-1)
    noise = torch.randn(flat.shape, generator=torch.Generator().manual_seed(flat.numel())).to(flat)
    noise -= flat * (noise @ flat) / (flat @ flat).clamp(min=1e-30)
    values.add_((noise * share * flat.norm() / noise.norm().clamp(min=1e-30)).view_as(values))


def _reverse(values: Tensor) -> None:
    values.copy_(values.reshape(-1).flip(0).view_as(values))


# Each edits one parameter on one rank: (the hook, the edit, the default size).
_Edit = Callable[[Any, str, float], object]
FAULTS: dict[str, tuple[str, _Edit, float]] = {
    "scaled-gradient": ("after_backward", lambda run, name, size: run.gradient(name).mul_(size), 2.0),
    "noisy-gradient": ("after_backward", lambda run, name, size: _noise(run.gradient(name), size), 0.1),
    "zero-gradient": ("after_backward", lambda run, name, size: run.gradient(name).zero_(), 0.0),
    "permuted-gradient": ("after_backward", lambda run, name, size: _reverse(run.gradient(name)), 0.0),
    "nan-gradient": (
        "after_backward",
        lambda run, name, size: run.gradient(name).reshape(-1)[:1].fill_(torch.nan),
        0.0,
    ),
    "last-rank-gradient": (
        "after_backward",
        lambda run, name, size: run.gradient(name).mul_(size if run.rank == run.world_size - 1 else 1),
        2.0,
    ),
    "bf16-weights": ("after_step", lambda run, name, size: (p := run.parameter(name)).copy_(p.bfloat16()), 0.0),
    "extra-decay": ("after_step", lambda run, name, size: run.parameter(name).mul_(1 - size), 1e-3),
}


def _middle_weight(run: Any) -> str:
    """A default target that every model has."""
    names = [name for name, shape in run.shapes.items() if len(shape) > 1] or list(run.shapes)
    return names[len(names) // 2]


class Fault(NamedTuple):
    """What `plant` was given."""

    name: str
    tensor: str | None
    step: int
    size: float | None


def plant(recipe: Recipe, fault: str, *, tensor: str | None = None, step: int = 0, size: float | None = None) -> Recipe:
    """`recipe` with a fault in one parameter (by default a middle weight) from `step` on.

    >>> paritylab.compare(recipe, paritylab.examples.plant(recipe, "zero-gradient"), steps=1).first.signature
    'zero'
    """
    key = str(fault).lower().replace("_", "-").replace(" ", "-")
    if key not in FAULTS:
        raise RecipeError(f"There is no fault {fault!r}. Choose one of {', '.join(FAULTS)}.")
    if step < 0:
        raise RecipeError(f"A fault's step must be 0 or more, but got {step}.")
    hook, edit, default = FAULTS[key]
    earlier = getattr(recipe.hooks, hook)

    def planted(run: Any) -> None:
        if earlier:
            earlier(run)
        if run.step >= step:
            edit(run, tensor or _middle_weight(run), default if size is None else size)

    planted.__name__ = f"planted {key}" + (f" in {tensor}" if tensor else "") + f" from step {step}"
    vars(planted).update(fault=Fault(key, tensor, step, size), earlier=earlier)
    return recipe.replace(hooks=dataclasses.replace(recipe.hooks, **{hook: planted}))


def unplanted(recipe: Recipe) -> tuple[Recipe, Fault] | None:
    """The recipe without one of its planted faults, and that fault."""
    for name, hook in vars(recipe.hooks).items():
        if isinstance(fault := getattr(hook, "fault", None), Fault):
            return recipe.replace(hooks=dataclasses.replace(recipe.hooks, **{name: hook.earlier})), fault
    return None


def check_faults_are_reached(recipe: Any, steps: int) -> None:
    while isinstance(recipe, Recipe) and (found := unplanted(recipe)):
        recipe, fault = found
        if fault.step >= steps:
            raise RecipeError(
                f"The fault is planted from step {fault.step}, but the last step is {steps - 1}, since steps count "
                "from 0. Plant it earlier, or run more steps."
            )
