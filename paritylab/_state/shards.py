"""A rank's part of a tensor, and where it lies in the whole."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paritylab._core.torch_private import as_plain, local_size_and_start, local_tensor, without_torch_functions
from paritylab._state.names import is_a

PLAIN = Tensor, nn.Parameter
_SAMPLED = 256


class Region(NamedTuple):
    """A box within a tensor of `shape`, or with `flat` a range of its elements. No `start` means all of it."""

    shape: tuple[int, ...]
    start: tuple[int, ...] = ()
    size: tuple[int, ...] = ()
    flat: bool = False
    summand_of: int | None = None
    """Set where the ranks' shards add up to the tensor: the number of this summand."""

    @classmethod
    def span(cls, shape: Any, start: int, count: int) -> "Region":
        return cls(tuple(shape), (start,), (count,), flat=True)

    @property
    def whole(self) -> bool:
        return not self.start and self.summand_of is None

    def of(self, whole: Tensor) -> Tensor:
        """This region as a view of the contiguous whole tensor."""
        view = whole.reshape(-1) if self.flat else whole
        for dim, (start, size) in enumerate(zip(self.start, self.size)):
            view = view.narrow(dim, start, size)
        return view


class Shard(NamedTuple):
    values: Tensor
    region: Region


@functools.lru_cache(maxsize=4096)
def _all_of(shape: tuple[int, ...]) -> Region:
    return Region(tuple(shape))


def _plain_parts(tensor: Tensor) -> dict[str, Tensor]:
    """A subclass's own methods are not called, since they may dequantize, or move the layer as bitsandbytes' do."""
    if type(tensor) in PLAIN:
        return {"": tensor.detach() if tensor.requires_grad else tensor}
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return {"": as_plain(tensor)}
    inner = {name: each for name, each in vars(tensor).items() if isinstance(each, Tensor)}
    if not inner or is_a(tensor, "AsyncCollectiveTensor"):  # only using the latter waits for its values
        return {"": tensor.detach()}
    with without_torch_functions():
        whole = [each for each in inner.values() if (each.shape, each.dtype) == (tensor.shape, tensor.dtype)]
    if whole:
        return _plain_parts(whole[0])
    return {f"{name}_{part}".strip("_"): values for name in inner for part, values in _plain_parts(inner[name]).items()}


def shards_of(tensor: Any) -> dict[str, Shard]:
    """The local values under the name "". A quantized tensor has several parts instead, such as codes and scales.

    Where such a tensor is sharded, only the parts with its own shape have a known place in the whole.
    """
    if type(tensor) in PLAIN or not is_a(tensor, "DTensor"):
        return {name: Shard(values, _all_of(values.shape)) for name, values in _plain_parts(tensor).items()}
    local, region = local_tensor(tensor), _region_of(tensor)
    return {
        name: Shard(values, region if values.shape == local.shape else _all_of(values.shape))
        for name, values in _plain_parts(local).items()
        if values.shape == local.shape or region.whole
    }


def shard_of(tensor: Any) -> Shard:
    """The local values of any tensor, or the largest part of a quantized one. They share memory with it."""
    if type(tensor) in PLAIN:
        return Shard(tensor.detach() if tensor.requires_grad else tensor, _all_of(tensor.shape))
    nothing = lambda: Shard(torch.empty(0, dtype=torch.uint8), _all_of((0,)))
    return max(shards_of(tensor).values() or [nothing()], key=lambda shard: shard.values.numel())


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is kept in integers or float8, with scales beside it."""
    return any(name or values.itemsize == 1 for name, (values, _) in shards_of(tensor).items()) or not shards_of(tensor)


def is_packed(tensor: Tensor) -> bool:
    """Whether its class may give its elements a meaning of its own."""
    return type(tensor) not in PLAIN and not is_a(tensor, "DTensor")


def sample_of(values: Tensor) -> Tensor:
    """Some evenly spaced elements, which suffice to tell whether two tensors are copies of each other."""
    return values.reshape(-1)[:: values.numel() // _SAMPLED + 1 | 1]


def _region_of(tensor: Any) -> Region:
    shape, mesh, placements, local = tuple(tensor.shape), tensor.device_mesh, tensor.placements, local_tensor(tensor)
    partial = [dim for dim, placement in enumerate(placements) if placement.is_partial()]
    summand = mesh.get_local_rank(partial[0]) if partial else None
    if tuple(local.shape) == shape:
        return Region(shape, summand_of=summand)
    size, start = local_size_and_start(tensor)
    return Region(shape, tuple(start), tuple(size), summand_of=summand)


@dataclass(slots=True)
class Slot:
    """One named parameter on this rank, and the tensor through which the optimizer sees it."""

    name: str
    holder: Tensor
    value: Shard
    gradient: Shard | None
    offset: int | None = None
    """Where the values start in a flat `holder`. None where `holder` is the parameter itself."""
    group: dict[str, Any] | None = None
    """The optimizer's group, where it cannot be found from `holder`."""
    parameter: Any = None
    """The model's own parameter, where `holder` is a master copy of it."""

    @property
    def is_trained(self) -> bool:
        return bool(self.group) or (self.holder if self.parameter is None else self.parameter).requires_grad

    def within(self, flat: Tensor) -> Shard:
        """This parameter's part of a tensor that is laid out as its flat `holder` is."""
        return Slot.flat("", flat, None, self.offset or 0, self.value.region).value

    def working_copies(self) -> list[Shard]:
        """Where `holder` is a master copy: the tensors that the model computes with, and that a step refreshes."""
        if (parameter := self.parameter) is None:
            return []
        if not hasattr(parameter, "ds_tensor"):
            return [shard_of(parameter)]
        # ZeRO-3 keeps this rank's partition, and small parameters also stay gathered.
        own = Slot.flat("", parameter.ds_tensor, None, 0, self.value.region).value
        return [own, shard_of(parameter)] if parameter.numel() else [own]

    @property
    def is_refreshed(self) -> bool:
        """Whether the model's copies hold the master's values, as far as this rank has those."""
        values, region = self.value
        parts = (copy if at == region else region.of(copy) for copy, at in self.working_copies())
        return all(torch.equal(part.reshape(-1), values.reshape(-1).to(part)) for part in parts)

    @classmethod
    def flat(cls, name: str, holder: Tensor, gradient: Tensor | None, offset: int, region: Region) -> "Slot":
        def cut(tensor: Tensor) -> Shard:
            return Shard(tensor.detach().reshape(-1).narrow(0, offset, region.size[0]), region)

        return cls(name, holder, cut(holder), None if gradient is None else cut(gradient), offset)
