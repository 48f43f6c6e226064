"""Averages of the weights that a script keeps in a list or dict of tensors, as diffusers' EMAModel does."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core.torch_private import own_buffers, own_parameters
from paritylab._instrument.discovery import Variable, variables_in_reach
from paritylab._state import original_name, shard_of
from paritylab._state.shards import sample_of

_NEAR = 0.5
"""An average is nearer to the weights than this share of their norm. A momentum or a gradient is not."""


class Shadow(nn.Module):
    """The tensors as a network of their own, each under the name of the parameter that it stands for."""

    def __init__(self, variable: Variable, keys: dict[str, Any]) -> None:
        """`keys` has, for each parameter's name, the index or key of its tensor."""
        super().__init__()
        self.variable, self._keys = variable, keys
        self.refresh()

    def refresh(self) -> None:
        """The script may have replaced a tensor, or the whole list."""
        tensors = _tensors(self.variable.current())
        own_parameters(self).update({name: tensors[key] for name, key in self._keys.items() if key in tensors})

    def distance(self, weights: Mapping[str, Tensor]) -> float:
        """How far it is from the weights, as a share of their norm."""
        pairs = [(_sample(weights[name]), _sample(own)) for name, own in own_parameters(self).items()]
        gaps = torch.cat([(weight - own.to(weight)).float().cpu() for weight, own in pairs])
        return float(gaps.norm() / torch.cat([weight.float().cpu() for weight, _ in pairs]).norm())

    def is_near(self, weights: Mapping[str, Tensor]) -> bool:
        return self.distance(weights) < _NEAR


def _sample(tensor: Tensor) -> Tensor:
    return sample_of(shard_of(tensor).values)


def _tensors(value: Any) -> dict[Any, Tensor]:
    """Those of a list or dict that holds nothing else. A module without parameters may keep them as its buffers."""
    if issubclass(type(value), nn.Module):
        value = {} if next(value.parameters(), None) is not None else own_buffers(value)
    if issubclass(type(value), dict):
        items = ((id(key) if issubclass(type(key), Tensor) else key, each) for key, each in dict.items(value))
    else:
        items = enumerate(value if type(value) in (list, tuple) else ())  # type: ignore[assignment]
    found = {}
    for key, each in items:
        if not issubclass(type(each), Tensor):
            return {}
        found[key] = each
    return found


def _keys(tensors: dict[Any, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The key of each parameter's tensor, if all trained parameters have one. They go by name, or else in order."""
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    named = {original_name(key).removeprefix("module.") if type(key) is str else key: key for key in tensors}
    by_key = {name: named[key] for name, weight in weights.items() for key in (name, id(weight)) if key in named}
    shaped = [key for key, tensor in tensors.items() if tensor.dim()]
    in_order = ([name for name, weight in chosen.items() if weight.dim()] for chosen in (weights, trained))
    options = [dict(zip(names, shaped)) for names in in_order if len(names) == len(shaped)]
    for keys in [by_key] * (by_key.keys() >= trained.keys()) + options:
        if all(_fits(tensors[key], weights[name]) for name, key in keys.items()):
            return keys
    return {}


def _fits(tensor: Tensor, weight: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return (
        is_dense
        and shard_of(tensor).region == shard_of(weight).region
        and tensor.is_floating_point() == weight.is_floating_point()
    )


def address(tensor: Tensor) -> int:
    values = shard_of(tensor).values
    return values.data_ptr() if values.layout == torch.strided else 0


def shadows_in_reach(weights: Mapping[str, Tensor], known: set[int], passed_over: set[Any]) -> Iterator[Shadow]:
    """Each list or dict with a tensor for every trained weight, unless it shares the `known` addresses.

    A variable that has once done so, such as a list of the gradients, is added to those that are `passed_over`.
    """
    for variable in variables_in_reach():
        place = variable.code, tuple(key if type(key) in (str, int) else id(key) for key in variable.path)
        if place not in passed_over and (tensors := _tensors(variable.value)) and (keys := _keys(tensors, weights)):
            own = {address(tensors[key]) for name, key in keys.items() if weights[name].requires_grad} - {0}
            if own and own.isdisjoint(known):
                known |= own
                yield Shadow(variable, keys)
            else:
                passed_over.add(place)
