"""Every function that paritylab replaces inside a user's job, with the reason. Experiment trackers are the exception:
boot/paritylab_trackers.py switches them off before torch is imported.

To add a patch, add a row to `Patch`, and pass it to `patches.before` or `patches.around` in an action's `begin`.
A patch must not change what the job computes. torch finds some functions by identity and by name, so replace one only
if no public hook will do. A target that has gone missing is an error, since the job would otherwise run half unseen.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import torch

from paritylab._core import ParityError, patched
from paritylab._core.torch_private import (
    CAST_NAME,
    CLIP_WITH_NORM,
    COMPILER_BACKENDS,
    LOADER_ITERATOR,
    OPEN_FOR_SAVING,
    TOTAL_NORM,
    never_compile,
    set_frame_compiler,
    temporary_kernels,
    without_compiler,
)

Handler = Callable[..., Any]
_DEVICES = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


class Patch(Enum):
    """Each row is the reason, then its targets as "module:attribute".

    A target that starts with "?" is in a library that the script may not have imported, and is patched once it has.
    A class that ends in "+" includes those of its subclasses that override the method.
    """

    MODULE_CALL = "Global forward hooks do not see keyword arguments", "torch.nn:Module.__call__"
    BACKWARD = "The loss is read from its first argument", "torch.autograd:backward"
    TENSOR_BACKWARD = "`locate()` needs the loss before torch's function modes see it", "torch:Tensor.backward"
    OPTIMIZER_BUILT = "A job with an optimizer does not update its weights by hand", "torch.optim:Optimizer.__init__"
    DEEPSPEED_STEP = (
        "DeepSpeed frees the gradients before its inner optimizer steps",
        "?deepspeed.runtime.engine:DeepSpeedEngine._take_model_step",
    )
    CLIP = (
        "The raw gradients are read before clipping. clip_grad_norm_ is seen through the functions that it calls",
        f"torch.nn.utils.clip_grad:{TOTAL_NORM}",
        "torch.nn.utils:clip_grad_value_",
        "?torch.distributed.fsdp:FullyShardedDataParallel.clip_grad_norm_",
        "?fairscale.nn:FullyShardedDataParallel.clip_grad_norm_",
        "?fairscale.optim:OSS.clip_grad_norm",
    )
    CLIP_BY_GIVEN_NORM = (
        "The raw gradients are read before clipping, also where the script has computed the norm itself",
        f"torch.nn.utils.clip_grad:{CLIP_WITH_NORM}",
        "torch.nn.utils:clip_grads_with_norm_",
    )
    SCALE_LOSS = "The loss scale is divided out of what is read", "torch.amp:GradScaler+.scale"
    UNSCALE = "A follower replaces gradients that overflowed before this sees them", "torch.amp:GradScaler+.unscale_"
    SCALER_STEP = "It may skip the optimizer's step", "torch.amp:GradScaler+.step"
    SCALER_UPDATE = "By then it is known whether the step was skipped", "torch.amp:GradScaler+.update"
    GRAPH_CAPTURE = "No tensor can be read while a CUDA graph is captured", "torch.cuda:CUDAGraph.capture_begin"
    NEXT_BATCH = 'batches="taped" stores or replaces it', f"torch.utils.data.dataloader:{LOADER_ITERATOR}.__next__"
    JOIN_GROUP = "An unseeded rank gets its own seed once its number is known", "torch.distributed:init_process_group"
    INITIAL_SEED = "It must not show the mark that dropout leaves in the generator while off", "torch:initial_seed"
    SAVE_FILE = (
        "A save can end the last step, and these open their files in native code, which Python does not report",
        f"torch.serialization:{OPEN_FOR_SAVING}",
        "?safetensors.torch:serialize_file",
    )
    DROPOUT_KERNELS = (
        "Dropout is turned off in the dispatcher, since torch recognises the Python functions by identity",
        *(f"torch:ops.aten.{name}{in_place}" for name in _DROPOUTS for in_place in ("", "_")),
        "torch:ops.aten.scaled_dot_product_attention",
        "torch:ops.aten.native_dropout",
        "torch:ops.aten.native_dropout_backward",
    )
    CAST = "Only a cast shows that a module computes in float8", f"torch:ops.aten.{CAST_NAME}"
    AUTOCAST = "In an upcast run, autocast must cast to fp32", "torch.amp:autocast.__init__"
    DEFAULT_DTYPE = "In an upcast run, new tensors must be wide", "torch:set_default_dtype"
    GRADIENT_DTYPE = "In an upcast run, autograd must expect wide gradients. FSDP2 sets it", "torch:Tensor.grad_dtype"
    LITERAL = "These round their numbers before any operator sees them", "torch:tensor", "torch:as_tensor"
    COMPILE = "In an upcast run, code that cannot be traced must fall back to eager mode", "torch:compile"
    COMPILE_GRAPH = (
        "Casts inside a compiled kernel cannot be widened",
        *(f"torch:{backend}.__call__" for backend in COMPILER_BACKENDS),
    )

    def __init__(self, reason: str, *targets: str) -> None:
        self.reason, self.targets = reason, targets

    def resolve(self, target: str) -> Iterator[tuple[Any, str]]:
        """Yields the owner and the name of each attribute that one of the targets stands for."""
        module, _, path = target.removeprefix("?").partition(":")
        if target.startswith("?") and module not in sys.modules:
            return
        *owners, name = path.replace("+", "").split(".")
        try:
            getattr(owner := functools.reduce(getattr, owners, sys.modules[module]), name)
        except (AttributeError, KeyError):
            raise ParityError(
                f"paritylab cannot watch this job: this version of {module} has no {'.'.join([*owners, name])}. "
                "Upgrade paritylab, or use the version of that library in its constraints.txt."
            ) from None
        yield owner, name
        yield from ((kind, name) for kind in (owner.__subclasses__() if "+" in path else ()) if name in vars(kind))


class Patches(contextlib.ExitStack):
    """The patches that are in place. Closing it restores every original."""

    def __init__(self) -> None:
        super().__init__()
        self._late: list[tuple[Patch, str, Handler]] = []
        self._applied: set[tuple[int, str, Handler]] = set()

    def around(self, patch: Patch, handler: Handler, also_compiling: bool = False) -> None:
        """Call `handler(original, *args, **kwargs)` in place of each target, by default not within torch.compile."""
        for target in patch.targets:
            if target.startswith("?") or "+" in target:
                self._late.append((patch, target, handler))
            if not target.startswith("?"):
                self._apply(patch, target, handler, also_compiling)

    def before(self, patch: Patch, notice: Handler) -> None:
        """Call `notice(*args, **kwargs)` with each target's arguments, and then the target itself."""

        def handler(original: Handler, /, *args: Any, **kwargs: Any) -> Any:
            notice(*args, **kwargs)
            return original(*args, **kwargs)

        self.around(patch, handler)

    def before_setting(self, patch: Patch, change: Callable[[Any], Any]) -> None:
        """For targets that are attributes of instances: `change(value)` is stored in place of each value."""
        for owner, name in (found for target in patch.targets for found in patch.resolve(target)):
            own = getattr(owner, name)
            store = lambda instance, value, own=own: own.__set__(instance, change(value))
            self.enter_context(patched(owner, name, property(own.__get__, store)))

    def kernels(self, patch: Patch, handler: Handler, below_autograd: bool = False) -> None:
        """Call `handler(name, *args, **kwargs)` in place of each of these operators, on every kind of device.

        `below_autograd` it is only for the CPU and CUDA, since other devices may have kernels of their own there.
        """
        library = self.enter_context(temporary_kernels("aten"))
        for _, name in (found for target in patch.targets for found in patch.resolve(target)):
            for device in _DEVICES[: 2 if below_autograd else None]:
                library.impl(
                    name,
                    without_compiler(functools.partial(handler, name)),
                    device if below_autograd else f"Autograd{device}",
                )

    def apply_late(self) -> None:
        """Patch the libraries and subclasses that the script has imported by now. The observer calls this."""
        for late in self._late:
            self._apply(*late)

    def _apply(self, patch: Patch, target: str, handler: Handler, also_compiling: bool = False) -> None:
        for owner, name in patch.resolve(target):
            if (id(owner), name, handler) not in self._applied:
                self._applied.add((id(owner), name, handler))
                self.enter_context(patched(owner, name, _wrapped(getattr(owner, name), handler, also_compiling)))


def _wrapped(original: Handler, handler: Handler, also_compiling: bool) -> Handler:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The compiler must trace the job's own code, and none of paritylab's.
        if torch.compiler.is_dynamo_compiling() if also_compiling else torch.compiler.is_compiling():
            return original(*args, **kwargs)
        # After a graph break this runs for real, and the compiler would take on each function that is called here.
        if (compiler := set_frame_compiler(None)) is None:
            return handler(original, *args, **kwargs)
        try:
            return handler(functools.partial(_compiled_by, compiler, original), *args, **kwargs)
        finally:
            set_frame_compiler(compiler)

    never_compile(wrapper)
    return wrapper


def _compiled_by(compiler: Any, original: Handler, /, *args: Any, **kwargs: Any) -> Any:
    set_frame_compiler(compiler)
    try:
        return original(*args, **kwargs)
    finally:
        set_frame_compiler(None)
