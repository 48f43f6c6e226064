"""From a recipe's model to the one that an engine wraps."""

import inspect
import types
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._backends.in_process.materialising import materialise
from paritylab._core import RecipeError, World, map_tensors
from paritylab._core.torch_private import NormBase
from paritylab.engines import Engine
from paritylab.engines.modules import matching
from paritylab.engines.recompute import recompute
from paritylab.engines.sync_batchnorm import synchronise_batchnorm
from paritylab.recipe import Recipe


def build_model(recipe: Recipe) -> nn.Module:
    model = recipe.model()
    if not isinstance(model, nn.Module):
        raise RecipeError(f"The recipe's `model` must return an nn.Module, but returned a {type(model).__name__}.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise RecipeError("The model has lazy parameters. Call it once on a sample batch inside the recipe's `model`.")
    materialise(model)
    return model


def prepare(model: nn.Module, recipe: Recipe, engine: Engine, world: World) -> nn.Module:
    if recipe.sync_batchnorm and engine.data_ranks > 1:
        model = synchronise_batchnorm(model, world.device)
    if not engine.places_model:
        model.to(world.device)
    for module in matching(model, recipe.second_device, "second_device").values():
        _visit(module.to(world.second_device), world)
    recompute(model, recipe.checkpoint, recipe.checkpoint_kind)
    if recipe.compile:
        _compile(model, recipe.compile)
    return model


def _compile(module: nn.Module, backend: str) -> None:
    """Compile in place, so that names stay. The compiler never starts at torch's own code, such as nn.Sequential's."""
    module.compile(backend=backend)
    own = module.forward
    if "forward" in vars(module) or not inspect.ismethod(own) or not own.__module__.startswith("torch."):
        return
    function = own.__func__

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # the compiler gives up on code that it has met in many forms
    module.forward = types.MethodType(forward, module)  # a method, so that a deep copy calls its own layers
    # An engine's hooks break the graph inside the loop over the layers, or it calls them one by one itself.
    for layer in module.children() if isinstance(module, nn.Sequential) else ():
        _compile(layer, backend)


def _visit(module: nn.Module, world: World) -> None:
    """Inputs go over to the second device, and outputs come back."""
    module.register_forward_pre_hook(
        lambda _, args, kwargs: map_tensors(lambda tensor: tensor.to(world.second_device), (args, kwargs)),
        with_kwargs=True,
    )
    module.register_forward_hook(lambda _, args, output: map_tensors(lambda tensor: tensor.to(world.device), output))


def floats_as(dtype: torch.dtype, tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Compute in `dtype` as a library's mixed precision does: weights and inputs, but not tables held in buffers."""
    if dtype == torch.float64:
        model.double()
        return
    for module in model.modules():
        own: list[Tensor] = list(module.parameters(recurse=False))
        if isinstance(module, NormBase):
            own += module.buffers(recurse=False)
        for tensor in own:
            tensor.data = floats_as(dtype, tensor.data)
        if own or module is model:
            module.register_forward_pre_hook(lambda _, args, kwargs: floats_as(dtype, (args, kwargs)), with_kwargs=True)
