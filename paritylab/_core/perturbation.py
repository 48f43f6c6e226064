"""Changing the rounding of a computation, and nothing else."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paritylab._core.formats import EPSILON
from paritylab._core.precision import format_of
from paritylab._core.torch_private import CAST, TorchDispatchMode


@torch.no_grad()
def perturb(tensors: Sequence[Tensor], amount: float, seed: int) -> None:
    """Move each value by a random share of itself. Opposite amounts under neighbouring seeds move opposite ways."""
    generators: dict[torch.device, torch.Generator] = {}
    for tensor in tensors if amount else ():
        if format_of(tensor.dtype) not in (None, "fp8"):
            if tensor.device not in generators:
                generators[tensor.device] = torch.Generator(tensor.device).manual_seed(seed // 2)
            dtype = torch.float64 if abs(amount) < EPSILON["fp32"] else torch.float32
            noise = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
            tensor.addcmul_(tensor, noise.uniform_(-1, 1, generator=generators[tensor.device]), value=amount)


def jitter_factor(seed: int) -> float:
    """A factor for the loss that is no power of two, so that the backward pass alone rounds differently."""
    return random.Random(seed).uniform(0.55, 0.95)


class WithoutHalfCasts(TorchDispatchMode):
    """An optimizer that computes in a half format for speed, as Muon does, then stays in fp32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is CAST and kwargs.get("dtype") in (torch.bfloat16, torch.float16):
            kwargs = kwargs | {"dtype": torch.promote_types(args[0].dtype, torch.float32)}
        return func(*args, **kwargs)
