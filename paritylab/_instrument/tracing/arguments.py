"""What a module is called with, by name, so that position and keyword mean the same."""

import contextlib
import inspect
from typing import Any

from torch import Tensor, nn

from paritylab._instrument.tracing.trace import Call, Gate


def bound(module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The named parameters of its forward that are settings or tensors. A tensor is given as its gate."""
    gates: dict[int, Gate] = {}
    for path, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, Tensor):
            gates.setdefault(id(value), Gate(call, True, str(path)))
    with contextlib.suppress(TypeError, ValueError):  # the call itself will say what is wrong
        given = inspect.signature(module.forward).bind(*args, **kwargs)
        given.apply_defaults()
        return {
            name: gates.get(id(value), value)
            for name, value in given.arguments.items()
            if id(value) in gates or value is None or type(value) in (bool, int, float, str)
        }
    return {}
