"""The 64-bit digest of some bytes, XXH3, which tapes and recordings hold."""

import ctypes
import functools
import json
import os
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


try:
    from xxhash import xxh3_64_intdigest as digest_of
except ImportError:
    digest_of = _lent_digest  # type: ignore[assignment]
