"""Averages of the weights that are no module: a list as in diffusers' EMAModel, a dict, a vector, or attributes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core.torch_private import own_buffers, own_parameters
from paritylab._instrument.discovery import Variable, variables_in_reach
from paritylab._state import original_name, shard_of
from paritylab._state.masters import attached
from paritylab._state.shards import PLAIN, sample_of

Weights = Mapping[str, Tensor]
_NEAR = 0.5
"""An average is nearer to the weights than this share of their norm. A momentum or a gradient is not."""


class Shadow(nn.Module):
    """The tensors as a network of their own, each under the name of the parameter that it stands for."""

    def __init__(self, label: str, read: Callable[[], Weights]) -> None:
        super().__init__()
        self.label, self._read = label, read
        self.refresh()

    def refresh(self) -> None:
        """The script may have replaced a tensor, or the whole list."""
        own_parameters(self).update(self._read())

    def distance(self, weights: Weights) -> float:
        """How far it is from the weights, as a share of their norm."""
        pairs = [(_sample(weights[name]), _sample(own)) for name, own in own_parameters(self).items()]
        gaps = torch.cat([(weight - own.to(weight)).float().cpu() for weight, own in pairs])
        return float(gaps.norm() / torch.cat([weight.float().cpu() for weight, _ in pairs]).norm())

    def is_near(self, weights: Weights) -> bool:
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


def _fits(tensor: Tensor, weight: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    is_alike = tensor.is_floating_point() == weight.is_floating_point()
    return is_dense and is_alike and shard_of(tensor).region == shard_of(weight).region


def _standing_for(weights: Weights, value: Any) -> Weights:
    """The tensor in `value` for each weight. They go by name, or else in order, for all weights or the trained ones."""
    if not (tensors := _tensors(value)) and not (type(value) in PLAIN and value.dim() == 1 and value.numel() > 1):
        return {}
    choices = weights, {name: weight for name, weight in weights.items() if weight.requires_grad}
    options: list[Weights] = []
    if tensors:
        named = {original_name(key).removeprefix("module.") if type(key) is str else key: key for key in tensors}
        options.append({n: tensors[named[key]] for n, w in weights.items() for key in (n, id(w)) if key in named})
        shaped = [tensor for tensor in tensors.values() if tensor.dim()]
        in_order = ([name for name, weight in chosen.items() if weight.dim()] for chosen in choices)
        options += [dict(zip(names, shaped)) for names in in_order if len(names) == len(shaped)]
    for chosen in () if tensors else choices:
        if len(chosen) > 1 and sum(sizes := [weight.numel() for weight in chosen.values()]) == value.numel():
            parts = zip(chosen.items(), value.detach().split(sizes))
            options.append({name: part.view(weight.shape) for (name, weight), part in parts})
    return next((own for own in options if own and all(_fits(own[name], weights[name]) for name in own)), {})


def address(tensor: Tensor) -> int:
    values = shard_of(tensor).values
    return values.data_ptr() if values.layout == torch.strided else 0


def _in_variable(weights: Weights, variable: Variable) -> Weights:
    return _standing_for(weights, variable.current())


def _in_attribute(weights: Weights, attribute: str) -> Weights:
    return {name: own[attribute] for name, weight in weights.items() if attribute in (own := attached(weight))}


def shadows_in_reach(weights: Weights, known: set[int], passed_over: set[Any]) -> Iterator[Shadow]:
    """Each collection of tensors that could stand for the weights, unless it shares the `known` addresses.

    A variable that has once done so, such as a list of the gradients, is added to those that are `passed_over`.
    """

    def is_new(tensors: Weights) -> bool:
        own = {address(tensor) for name, tensor in tensors.items() if weights[name].requires_grad} - {0}
        was_unknown = bool(own) and own.isdisjoint(known)
        known.update(own)
        return was_unknown

    for attribute in dict.fromkeys(name for weight in weights.values() for name in attached(weight)):
        shadow = Shadow(attribute, read := functools.partial(_in_attribute, weights, attribute))
        if is_new(read()) and shadow.is_near(weights):  # any other is a gradient
            yield shadow
    for variable in variables_in_reach():
        place = variable.code, tuple(key if type(key) in (str, int) else id(key) for key in variable.path)
        if place not in passed_over and (tensors := _standing_for(weights, variable.value)):
            if is_new(tensors):
                yield Shadow(variable.name, functools.partial(_in_variable, weights, variable))
            else:
                passed_over.add(place)
