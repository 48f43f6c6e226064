"""A rank's part of a tensor, and where it lies in the whole."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from paritylab._core.torch_private import local_size_and_start, local_tensor
from paritylab._state.names import is_a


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


def shard_of(tensor: Any) -> Shard:
    """The local values of a plain tensor or a DTensor. They share memory with it."""
    if type(tensor) in (Tensor, nn.Parameter) or not is_a(tensor, "DTensor"):
        return Shard(tensor.detach() if tensor.requires_grad else tensor, _all_of(tensor.shape))
    shape, mesh, placements = tuple(tensor.shape), tensor.device_mesh, tensor.placements
    local = local_tensor(tensor).detach()
    partial = [dim for dim, placement in enumerate(placements) if placement.is_partial()]
    summand = mesh.get_local_rank(partial[0]) if partial else None
    if tuple(local.shape) == shape:
        return Shard(local, Region(shape, summand_of=summand))
    size, start = local_size_and_start(tensor)
    return Shard(local, Region(shape, tuple(start), tuple(size), summand_of=summand))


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

    @classmethod
    def flat(cls, name: str, holder: Tensor, gradient: Tensor | None, offset: int, region: Region) -> "Slot":
        def cut(tensor: Tensor) -> Shard:
            return Shard(tensor.detach().reshape(-1).narrow(0, offset, region.size[0]), region)

        return cls(name, holder, cut(holder), None if gradient is None else cut(gradient), offset)
