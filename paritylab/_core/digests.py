"""The 64-bit digest of some bytes, XXH3, which tapes and recordings hold."""

import ctypes
import functools
import importlib
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

LENT = "PARITYLAB_LENT"
"""The variable that tells a job where the caller's numpy and xxhash are, in case that its own Python lacks them."""


@functools.cache
def _lent_function() -> Any:
    """The caller's xxhash may be built for another version of Python, so its C function is called directly."""
    function = ctypes.CDLL(json.loads(os.environ[LENT])["xxhash"]).XXH3_64bits
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_uint64
    return function


def _lent_digest(data: Any) -> int:
    view = np.frombuffer(data, np.uint8)
    return _lent_function()(view.ctypes.data, view.size)


digest_of: Callable[[Any], int]
try:
    digest_of = importlib.import_module("xxhash").xxh3_64_intdigest
except ImportError:
    digest_of = _lent_digest
