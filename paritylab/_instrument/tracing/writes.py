"""The history of one tensor outside the forward and backward passes: which line wrote what to it."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paritylab._core import Line
from paritylab._instrument.tracing.operators import name_of, tensors_in
from paritylab._instrument.tracing.stack import origin
from paritylab._instrument.tracing.values import host_copy, is_plain, unseen
from paritylab._measure.assembly import same_values
from paritylab._state import Shard, is_a, shard_of


class Write(NamedTuple):
    stage: str
    operator: str | None
    """The operator that wrote. None if only the effect of the write was seen."""
    stack: tuple[Line, ...]
    shard: Shard | None


def _memory(tensor: Tensor) -> int:
    local = shard_of(tensor).values if is_a(tensor, "DTensor") else tensor
    return local.untyped_storage().data_ptr() if is_plain(local) else 0


class Writes(TorchFunctionMode):
    def __init__(self, read: Callable[[str], Shard | None], stage: Callable[[], str | None]) -> None:
        """`read` gives this rank's shard of the tensor, if there is one by now. No `stage` means nothing to watch."""
        super().__init__()
        self._read, self._present_stage = read, stage
        self._watched, self._stage = 0, ""
        self.history: list[Write] = []

    def look(self, operator: str | None = None, stack: tuple[Line, ...] = ()) -> None:
        with unseen():
            shard = self._read(self._present_stage() or self._stage)
            self._watched = _memory(shard.values) if shard else 0
            now = shard and Shard(host_copy(shard.values), shard.region)
            last = self.history[-1].shard if self.history else None
            same = same_values(now.values, last.values) if now and last else bool(self.history) and now is last
        if not same:
            self.history.append(Write(self._stage, operator, stack, now))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or (stage := self._present_stage()) is None:
            return func(*args, **(kwargs or {}))
        if stage != self._stage:
            self.look()
            self._stage = stage
        output = func(*args, **(kwargs or {}))
        accessor = getattr(func, "__name__", "")
        if accessor == "__get__":
            return output
        with unseen():
            touches = self._watched and any(_memory(each) == self._watched for each in tensors_in((args, kwargs)))
        # State that the step creates is found as soon as something is written in place.
        may_be_new = not self._watched and accessor.endswith("_") and not accessor.endswith("__")
        if touches or may_be_new or accessor == "__set__":
            name = f"assigning .{func.__self__.__name__}" if accessor == "__set__" else name_of(func)
            self.look(name, origin(sys._getframe(1)).stack)
        return output
