"""Number formats in torch: dtypes, autocast, and TF32 on a GPU or emulated."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from paritylab._core.options import DTYPES, FORMATS
from paritylab._core.torch_private import TorchDispatchMode

TF32_LABEL = (
    "TF32 was emulated on CPU by rounding the inputs of matrix products and convolutions to 10 mantissa bits. "
    "Fused attention and LSTM kernels stayed in fp32."
)

_aten = torch.ops.aten
_ROUNDED_INPUTS: dict[Any, tuple[int, ...]] = dict.fromkeys((_aten.mm, _aten.bmm, _aten.convolution), (0, 1))
_ROUNDED_INPUTS |= dict.fromkeys((_aten.addmm, _aten.baddbmm, _aten.addbmm), (1, 2))
_ROUNDED_INPUTS[_aten.convolution_backward] = 0, 1, 2


tf32_allowed = True
"""False in an upcast run, in which a recipe that asks for TF32 gets fp32."""


def format_of(dtype: torch.dtype) -> str | None:
    return FORMATS.get(dtype.to_real() if dtype.is_complex else dtype)


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's MPS and some of Intel's GPUs have no fp64."""
    try:
        return torch.ones(1, device=device).double().dtype
    except (TypeError, RuntimeError):
        return torch.float32


def rounded(tensor: Tensor, name: str) -> Tensor:
    """`tensor` rounded to the nearest value of a format, in its own dtype."""
    if name != "tf32":
        return tensor.to(DTYPES[name]).to(tensor.dtype)
    bits = tensor.float().view(torch.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(torch.float32).to(tensor.dtype)


def autocast(precision: str | None, device: torch.device) -> Any:
    """Autocast for a half format; otherwise it changes nothing. Also a decorator."""
    if precision in ("bf16", "fp16"):
        return torch.autocast(device.type, DTYPES[precision])
    return _unchanged()


@contextlib.contextmanager
def _unchanged() -> Iterator[None]:
    yield


class _EmulatedTF32(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        positions = _ROUNDED_INPUTS.get(func.overloadpacket, ())
        if positions and types:
            return NotImplemented  # a DTensor unwraps itself first, and comes back as plain tensors
        if positions and args[positions[0]].dtype == torch.float32:
            args = [rounded(arg, "tf32") if index in positions else arg for index, arg in enumerate(args)]
        return func(*args, **(kwargs or {}))


def set_tf32(enabled: bool) -> None:
    """On a GPU, TF32 is on only where it is declared: cuDNN would otherwise use it for every convolution."""
    enabled &= tf32_allowed
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = enabled
    if not enabled:
        # As in a new process. The line above pins it, which would overrule a run's own torch.backends.fp32_precision.
        torch.backends.cuda.matmul.fp32_precision = "none"


def matmul_precision(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    emulates = precision == "tf32" and device.type == "cpu" and tf32_allowed
    return _EmulatedTF32() if emulates else contextlib.nullcontext()
