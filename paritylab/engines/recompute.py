"""Activation checkpointing that leaves every module and parameter under its own name."""

import functools
from collections.abc import Callable

from torch import nn
from torch.utils.checkpoint import checkpoint

from paritylab.engines.fairscale_import import fairscale_module
from paritylab.engines.modules import matching


def recompute(model: nn.Module, patterns: tuple[str, ...], kind: str) -> None:
    for module in matching(model, patterns, "checkpoint").values():
        if kind == "fairscale":
            fairscale_module("nn.checkpoint").checkpoint_wrapper(module)
        elif kind == "reentrant":
            module.forward = functools.partial(_reentrant, module.forward)
        else:
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def _reentrant(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=True)
