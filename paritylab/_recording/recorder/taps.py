"""The points in torch at which the recorder looks in. Each tap passes its call through unchanged."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils.data import get_worker_info

from paritylab._core.patching import patched
from paritylab._core.torch_private import CLIP_WITH_NORM, TOTAL_NORM
from paritylab._state.names import is_a


class Listener(Protocol):
    def module_registered(self, parent: nn.Module, name: str, child: nn.Module | None) -> None: ...
    def optimizer_built(self) -> None: ...
    def model_called(self, module: nn.Module, arguments: tuple[Any, ...], with_gradients: bool) -> None: ...
    def model_returned(self) -> None: ...
    def module_called(self, module: nn.Module) -> None: ...
    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None: ...
    def backward_called(self, root: Any) -> None: ...
    def backward_returned(self) -> None: ...
    def scaler_inspecting(self) -> None: ...
    def loss_scaled(self, scaler: Any) -> None: ...
    def scaler_stepping(self, optimizer: Any) -> None: ...
    def scaler_updating(self) -> None: ...
    def clipping(self, norm_taken: bool = False) -> None: ...
    def stepping(self, optimizer: Any, engine: Any) -> None: ...
    def stepped(self, optimizer: Any) -> None: ...
    def capture_beginning(self) -> None: ...
    def graph_captured(self, with_step: bool) -> None: ...


def _capturing() -> bool:
    """Whether kernels go into a CUDA graph instead of running. Ours would join it, and a wait would break it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Taps(contextlib.ExitStack):
    def __init__(self, listener: Listener, guard: Callable[..., None]) -> None:
        """Every call to the listener goes through `guard(method, *arguments)`."""
        super().__init__()
        self._listener, self._guard = listener, guard
        self._depth = {"forward": 0, "backward": 0, "step": 0}
        self.run_model: Callable[..., Any] = operator.call
        self.run_backward: Callable[..., Any] = operator.call
        """They make the outermost calls. A twin puts its own here, to round otherwise."""
        self._tapped: set[tuple[int, str]] = set()
        handles = [
            module_hooks.register_module_module_registration_hook(functools.partial(guard, listener.module_registered)),
            optimizer_hooks.register_optimizer_step_pre_hook(self._before_step),
            optimizer_hooks.register_optimizer_step_post_hook(self._after_step),
        ]
        for handle in handles:
            self.callback(handle.remove)
        # Global forward hooks do not see keyword arguments, which is how most models get their inputs.
        self._around(nn.Module, "__call__", self._forward)
        self._around(torch.autograd, "backward", self._backward)
        self._before(torch.optim.Optimizer, "__init__", lambda *_: listener.optimizer_built())
        self._before(torch.cuda.CUDAGraph, "capture_begin", lambda *_: listener.capture_beginning())
        # clip_grad_norm_ looks these up at each call, so it is seen however the script imported that.
        for owner, name in ((nn.utils.clip_grad, TOTAL_NORM), (nn.utils, "clip_grad_value_")):
            self._before(owner, name, lambda *_: listener.clipping())
        for owner, name in ((nn.utils.clip_grad, CLIP_WITH_NORM), (nn.utils, "clip_grads_with_norm_")):
            self._before(owner, name, lambda *_: listener.clipping(norm_taken=True))
        self._tap_late_imports()

    @property
    def in_forward(self) -> bool:
        return self._depth["forward"] > 0

    @property
    def in_call(self) -> bool:
        """Whether a forward pass, a backward pass or an optimizer's step is under way."""
        return any(self._depth.values())

    def tell(self, method: Callable[..., None], *arguments: Any) -> None:
        if not _capturing():
            self._guard(method, *arguments)
        elif (stepping := method == self._listener.stepping) or torch.is_grad_enabled():  # inference is no concern
            self._guard(self._listener.graph_captured, stepping)

    def _around(self, owner: Any, name: str, tap: Callable[..., Any]) -> None:
        if (id(owner), name) in self._tapped or not hasattr(owner, name):
            return
        self._tapped.add((id(owner), name))
        original = getattr(owner, name)

        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return tap(original, args, kwargs)

        self.enter_context(patched(owner, name, tapped))

    def _before(self, owner: Any, name: str, notice: Callable[..., None]) -> None:
        def tap(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.tell(notice, *args)
            return original(*args, **kwargs)

        self._around(owner, name, tap)

    def _tap_late_imports(self) -> None:
        """Classes that exist only once the script has imported them."""
        for scaler in (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()):
            if "scale" in vars(scaler):
                self._before(scaler, "scale", lambda own, *_: self._listener.loss_scaled(own))
            if "step" in vars(scaler):
                self._before(scaler, "step", lambda own, optimizer, *_: self._listener.scaler_stepping(optimizer))
            if "unscale_" in vars(scaler):
                self._before(scaler, "unscale_", lambda *_: self._listener.scaler_inspecting())
            if "update" in vars(scaler):
                self._before(scaler, "update", lambda *_: self._listener.scaler_updating())
        for module, kind, method in (
            ("torch.distributed.fsdp", "FullyShardedDataParallel", "clip_grad_norm_"),
            ("fairscale.nn", "FullyShardedDataParallel", "clip_grad_norm_"),
            ("fairscale.optim", "OSS", "clip_grad_norm"),
        ):
            if owner := getattr(sys.modules.get(module), kind, None):
                self._before(owner, method, lambda *_: self._listener.clipping())

    @contextlib.contextmanager
    def _inside(self, activity: str) -> Iterator[None]:
        self._depth[activity] += 1
        try:
            yield
        finally:
            self._depth[activity] -= 1

    def _forward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, listener = args[0], self._listener
        if self._depth["forward"] or self._depth["backward"]:
            self.tell(listener.module_called, module)
            output = original(*args, **kwargs)
            self.tell(listener.module_returned, module, (args[1:], kwargs), output)
            return output
        if get_worker_info() is not None:  # a DataLoader's worker has inherited the taps
            return original(*args, **kwargs)
        if with_gradients := torch.is_grad_enabled():
            self.tell(self._tap_late_imports)
            if is_a(module, "DeepSpeedEngine"):
                self._around(module, "_take_model_step", functools.partial(self._deepspeed_step, module))
        self.tell(listener.model_called, module, (args[1:], kwargs), with_gradients)
        if with_gradients:
            self.tell(listener.module_called, module)
        with self._inside("forward"):
            output = self.run_model(original, *args, **kwargs)
        self.tell(listener.module_returned, module, (args[1:], kwargs), output)
        self.tell(listener.model_returned)
        return output

    def _backward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._depth["backward"]:
            return original(*args, **kwargs)
        roots = args[0] if args else kwargs.get("tensors")
        root = roots[0] if isinstance(roots, tuple | list) and len(roots) == 1 else roots
        self.tell(self._listener.backward_called, root if isinstance(root, Tensor) else None)
        with self._inside("backward"):
            outcome = self.run_backward(original, *args, **kwargs)
        self.tell(self._listener.backward_returned)
        return outcome

    def _deepspeed_step(self, engine: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """DeepSpeed steps its inner optimizer once for each group, after it has freed the gradients."""
        self.tell(self._listener.stepping, engine.optimizer, engine)
        with self._inside("step"):
            outcome = original(*args, **kwargs)
        self.tell(self._listener.stepped, engine.optimizer)
        return outcome

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth["step"] += 1
        if self._depth["step"] > 1:  # a sharded optimizer's inner one
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self.tell(self._listener.stepping, optimizer, None)
            return None

        def closure_then_look() -> Any:
            """Lightning runs the whole forward and backward pass in here."""
            loss = closure()
            self.tell(self._listener.stepping, optimizer, None)
            return loss

        return (
            (args, kwargs | {"closure": closure_then_look})
            if "closure" in kwargs
            else ((args[0], closure_then_look, *args[2:]), kwargs)
        )

    def _after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth["step"] = max(self._depth["step"] - 1, 0)
        if not self._depth["step"]:
            self.tell(self._listener.stepped, optimizer)
