"""Digests of a few of a network's weights, which suffice to show whether it has been updated."""

from collections.abc import Callable, Iterable

from torch import Tensor

from paritylab._measure.batching import chunk_for
from paritylab._measure.checksums import checksums
from paritylab._state import shard_of

_PROBED = 4


class WeightProbe:
    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self._parameters = parameters
        self._before = self._read()

    def _read(self) -> list[tuple[int, int]]:
        dense = [parameter for parameter in self._parameters() if not parameter.is_sparse]
        chosen = [shard_of(each).values for each in (*dense[:: len(dense) // _PROBED + 1], *dense[-1:])]
        return list(zip((values.numel() for values in chosen), checksums(chosen, chunk_for(chosen))))

    def has_changed(self) -> bool:
        """A weight of another size has only been gathered or released, as ZeRO-3 does between microbatches."""
        return any(old[0] == new[0] and old != new for old, new in zip(self._before, self._read()))
