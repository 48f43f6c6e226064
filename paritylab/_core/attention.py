"""Noting which of a GPU's attention kernels draw dropout masks. From one seed, each kernel draws different ones."""

from contextlib import AbstractContextManager
from typing import Any

from paritylab._core.interception import intercepted, run_kernel
from paritylab._core.torch_private import FUSED_ATTENTION

_drew: set[str] = set()


def _noted(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name = operator.overloadpacket.__name__
    if len(args) > FUSED_ATTENTION[name] and args[FUSED_ATTENTION[name]]:  # the dispatcher leaves out a default of 0
        _drew.add(name)
    return run_kernel(operator, *args, **kwargs)


def noting_mask_kernels() -> AbstractContextManager[None]:
    return intercepted("aten", FUSED_ATTENTION, _noted)


def take_mask_kernels() -> frozenset[str]:
    """The kernels that have drawn masks since the last call."""
    found = frozenset(_drew)
    _drew.clear()
    return found
