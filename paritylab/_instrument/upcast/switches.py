"""The choices of format that are made before any operator runs, and that the dispatch mode therefore cannot see."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from paritylab._core import precision
from paritylab._core.patching import patched
from paritylab._core.torch_private import (
    eager_where_compiling_fails,
    frames_not_compiled,
    note_factories,
    stand_for_factory,
)
from paritylab._core.trees import named_tensors
from paritylab._core.upcast import COMPILER, Obstacle
from paritylab._instrument.patches import Handler, Patch, Patches
from paritylab._instrument.upcast.mode import UpcastMode

_EAGER = Obstacle(COMPILER, "compiled code that casts to a narrower format had to run in eager mode")


class WideSwitches:
    """It acts until `patches` are closed. `mode()` gives the mode of the code that is running, or None."""

    def __init__(self, patches: Patches, mode: Callable[[], UpcastMode | None]) -> None:
        self._patches, self._mode = patches, mode
        self._frames_not_compiled: int | None = None
        note_factories()
        patches.enter_context(patched(precision, "tf32_allowed", False))
        patches.around(Patch.AUTOCAST, self._autocast, also_compiling=True)
        for patch, handler in (
            (Patch.DEFAULT_DTYPE, self._default_dtype),
            (Patch.LITERAL, self._literal),
            (Patch.COMPILE, self._compile),
        ):
            patches.around(patch, handler)
        patches.around(Patch.COMPILE_GRAPH, self._compile_graph, also_compiling=True)
        patches.before_setting(Patch.GRADIENT_DTYPE, lambda dtype: own.widened(dtype) if (own := mode()) else dtype)
        stand_for_factory(torch.tensor, "aten::tensor")
        stand_for_factory(torch.as_tensor, "aten::as_tensor")
        for register in (
            module_hooks.register_module_parameter_registration_hook,
            module_hooks.register_module_buffer_registration_hook,
        ):
            patches.callback(register(self._registered).remove)

    def _registered(self, module: Any, name: str, tensor: Any) -> None:
        if mode := self._mode():
            mode.widen_in_place(tensor)

    def _autocast(
        self, original: Handler, autocast: Any, /, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Autocast stays on, with fp32 as its format, so that code which asks whether it is on takes the same path."""
        if not ((mode := self._mode()) and mode.upcast.half):
            return original(autocast, device_type, dtype, *args, **kwargs)
        original(autocast, device_type, torch.bfloat16 if device_type == "cpu" else torch.float16, *args, **kwargs)
        autocast.fast_dtype = torch.float32
        if dtype != torch.float32 and next(iter(args), kwargs.get("enabled", True)):
            mode.note_half_cast()
        return None

    def _default_dtype(self, original: Handler, dtype: torch.dtype) -> None:
        original(mode.widened(dtype) if (mode := self._mode()) else dtype)

    def _literal(self, original: Handler, /, *args: Any, **kwargs: Any) -> Any:
        holds_a_storage_next = args and isinstance(args[0], list) and not args[0]
        if (mode := self._mode()) and "dtype" in kwargs and not holds_a_storage_next:
            kwargs["dtype"] = mode.widened(kwargs["dtype"])
        return original(*args, **kwargs)

    def _compile(self, original: Handler, /, *args: Any, **kwargs: Any) -> Any:
        """The compiler traces without the mode, so it can meet a narrow cast next to wide weights, and fail."""
        if self._frames_not_compiled is None:
            self._frames_not_compiled = frames_not_compiled()
            self._patches.enter_context(eager_where_compiling_fails())
        return original(*args, **kwargs | {"fullgraph": False})

    def _compile_graph(self, original: Handler, backend: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled kernel would round where the mode cannot stop it, so a graph with a narrow value runs eagerly."""
        graphs = (module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
        values = named_tensors([node.meta.get("example_value") for each in graphs for node in each.nodes]).values()
        if (mode := self._mode()) and any(value.dtype in mode.casts for value in values):
            mode.obstacles[_EAGER] = None
            return graph.forward
        return original(backend, graph, *args, **kwargs)

    def obstacles(self, mode: UpcastMode) -> list[Obstacle]:
        fell_back = self._frames_not_compiled is not None and frames_not_compiled() > self._frames_not_compiled
        return list(dict.fromkeys([*mode.obstacles, *[_EAGER] * fell_back]))
