"""Turning calls into torch into the observer's events. Each hook passes its call through unchanged."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils.data import get_worker_info

from paritylab._core import named_tensors
from paritylab._core.torch_private import uncompiled, without_compiler
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler, Patch


def attach(job: Observer) -> None:
    """Start observing. `job.patches.close()` removes all hooks and patches again."""
    patches, tell = job.patches, job.tell
    for handle in (
        module_hooks.register_module_module_registration_hook(
            uncompiled(functools.partial(job.guarded, job.family.registered))
        ),
        optimizer_hooks.register_optimizer_step_pre_hook(without_compiler(functools.partial(_before_step, job))),
        optimizer_hooks.register_optimizer_step_post_hook(without_compiler(functools.partial(_after_step, job))),
    ):
        patches.callback(handle.remove)
    patches.around(Patch.MODULE_CALL, functools.partial(_forward, job))
    patches.around(Patch.BACKWARD, functools.partial(_backward, job))
    patches.around(Patch.DEEPSPEED_STEP, functools.partial(_deepspeed_step, job))
    patches.before(Patch.OPTIMIZER_BUILT, lambda optimizer, *_, **__: tell(job.optimizer_built, optimizer))
    patches.before(Patch.GRAPH_CAPTURE, lambda *_, **__: tell(job.close_substep_if_over))
    patches.before(Patch.CLIP, lambda given=None, *_, **__: tell(job.clipping, False, given))
    patches.before(Patch.CLIP_BY_GIVEN_NORM, lambda given=None, *_, **__: tell(job.clipping, True, given))
    patches.before(Patch.SCALE_LOSS, lambda scaler, *_, **__: tell(job.loss_scaled, scaler))
    patches.before(Patch.UNSCALE, lambda *_, **__: tell(job.scaler_inspecting))
    patches.before(Patch.SCALER_STEP, lambda _, optimizer, *args, **kwargs: tell(job.scaler_stepping, optimizer))
    patches.before(Patch.SCALER_UPDATE, lambda *_, **__: tell(job.scaler_updating))
    job.begin()


def _forward(job: Observer, original: Handler, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if job.depth["forward"] or job.depth["backward"]:
        job.tell(job.module_called, module)
        output = original(module, *args, **kwargs)
        job.tell(job.module_returned, module, (args, kwargs), output)
        return output
    if get_worker_info() is not None:  # a DataLoader's worker process has inherited the hooks
        return original(module, *args, **kwargs)
    with_gradients = torch.is_grad_enabled()
    arguments: list[Any] = [args, kwargs]
    job.tell(job.model_called, module, arguments, with_gradients)
    args, kwargs = arguments
    if with_gradients:
        job.tell(job.module_called, module)
    with job.inside("forward"):
        output = job.wrapped("run_model", original)(module, *args, **kwargs)
    job.tell(job.module_returned, module, (args, kwargs), output)
    job.tell(job.model_returned, output)
    return output


def _backward(job: Observer, original: Handler, /, *args: Any, **kwargs: Any) -> Any:
    if job.depth["backward"]:  # reentrant checkpointing calls backward() within backward()
        return original(*args, **kwargs)
    roots = args[0] if args else kwargs.get("tensors")
    root = roots[0] if isinstance(roots, tuple | list) and len(roots) == 1 else roots
    has_gradient = bool(named_tensors([args[1:2], kwargs.get("grad_tensors")]))
    job.tell(job.backward_called, root if isinstance(root, Tensor) else None, has_gradient)
    with job.inside("backward"), job.noting_gradients():
        outcome = job.wrapped("run_backward", original)(*args, **kwargs)
    job.tell(job.backward_returned)
    return outcome


def _deepspeed_step(job: Observer, original: Handler, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    job.tell(job.stepping, engine.optimizer, engine)
    with job.inside("step"):
        outcome = original(engine, *args, **kwargs)
    job.tell(job.stepped, engine.optimizer)
    return outcome


def _before_step(job: Observer, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    job.depth["step"] += 1
    if job.depth["step"] > 1:  # a sharded optimizer steps an inner one, which is not a step of its own
        return None
    closure = kwargs.get("closure") or next(iter(args[1:]), None)
    if not callable(closure):
        job.tell(job.stepping, optimizer, None)
        return None

    def closure_then_look() -> Any:
        """Lightning runs the whole forward and backward pass in the closure, so the gradients come only after it."""
        loss = closure()
        job.tell(job.stepping, optimizer, None)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": closure_then_look}
    return (args[0], closure_then_look, *args[2:]), kwargs


def _after_step(job: Observer, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    job.depth["step"] = max(job.depth["step"] - 1, 0)
    if not job.depth["step"]:
        job.tell(job.stepped, optimizer)
