"""Keeping a large model's comparison to the memory that it really uses."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

from torch import nn

LARGE = 20_000_000
"""Parameters above which memory counts for more than time."""
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""For a process's environment. Blocks that are mapped anew for each tensor then cost far fewer page faults."""
_M_MMAP_THRESHOLD = -3


def spare_memory(model: nn.Module) -> None:
    """glibc reuses aligned blocks so poorly that its heap grows to twice what is live. Mapped ones go back at once."""
    if sum(parameter.numel() for parameter in model.parameters()) > LARGE:
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 * 1024)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Making thousands of tuples would set off Python's collector again and again, over all of torch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
