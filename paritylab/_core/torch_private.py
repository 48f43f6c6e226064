"""All that paritylab uses of torch's private API: the first place to look when a release of torch breaks something."""

import contextlib
import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.futures import Future
from torch.utils import _python_dispatch, _pytree

# Tensors

foreach_abs, foreach_abs_ = torch._foreach_abs, torch._foreach_abs_
foreach_add, foreach_sub = torch._foreach_add, torch._foreach_sub
foreach_max, foreach_norm = torch._foreach_max, torch._foreach_norm

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""A count of the writes in place."""


def as_plain(tensor: Tensor) -> Tensor:
    """A subclass that holds its own values, as a plain tensor on the same memory. None of its methods is called."""
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor._make_subclass(Tensor, tensor, False)


def named_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `root.named_modules()`, without its nested generators, since each step walks a model many times."""
    found, seen, waiting = [], set(), [("", root)]
    while waiting:
        name, module = entry = waiting.pop()
        if type(module).named_modules is not nn.Module.named_modules:
            return list(root.named_modules())
        if id(module) not in seen:
            seen.add(id(module))
            found.append(entry)
            if children := module._modules:
                prefix = f"{name}." if name else ""
                waiting += [(prefix + key, child) for key, child in list(children.items())[::-1] if child is not None]
    return found


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The module's own buffers that are not persistent."""
    return module._non_persistent_buffers_set


def untyped(storage: Any) -> Any:
    """The public ways to look into a TypedStorage warn that the class is deprecated."""
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def saved_tensors(node: Any) -> list[Tensor]:
    """Those that a custom function holds as they are. `node.saved_tensors` would run hooks, such as a recomputation."""
    held = (getattr(saved, "data", None) for saved in node._raw_saved_tensors)
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


def function_of(node: Any) -> Any:
    """The autograd.Function that a node of the graph stands for."""
    return node._forward_cls


def backward_hooks(owner: Tensor | nn.Module) -> dict[int, Any]:
    return owner._backward_hooks or {}


def counted_targets(node: Any) -> tuple[Tensor, bool] | None:
    """Of the autograd node of a reduced cross-entropy: how many targets count, and whether it took their mean."""
    if node.name() not in ("NllLossBackward0", "NllLoss2DBackward0") or not node._saved_reduction:
        return None
    count = getattr(node._raw_saved_total_weight, "data", None)
    return (count, node._saved_reduction == 1) if type(count) is Tensor else None


# Modules

BatchNormBase = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
DropoutBase = nn.modules.dropout._DropoutNd

# A module's own registries. They hold None for an empty entry, and writing to them skips every check and hook.
own_parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")

# The names under which wrappers keep the module that they wrap.
INSIDE_CHECKPOINT, INSIDE_COMPILED, INSIDE_FSDP = "_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"

RESET_PARAMETERS = "_reset_parameters"
"""What attention and transformer modules have in place of `reset_parameters`."""

TOTAL_NORM, CLIP_WITH_NORM = "_get_total_norm", "_clip_grads_with_norm_"
"""The functions of `nn.utils.clip_grad` that `clip_grad_norm_` looks up at each call."""

OPEN_FOR_SAVING = "_open_zipfile_writer"
"""The function of `torch.serialization` that `torch.save` looks up at each call."""

# DataLoader

LOADER_ITERATOR = "_BaseDataLoaderIter"
dataset_of: Callable[[Any], Any] = operator.attrgetter("_dataset")

# Dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_autocast = torch._C._DisableAutocast
without_torch_functions = torch._C.DisableTorchFunction
in_functorch_transform = torch._C._are_functorch_transforms_active


def remove_function_mode(mode: Any) -> None:
    """Leave a TorchFunctionMode, also if the script has entered others since. Nothing happens if it is not active."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def run_cast(*args: Any, **kwargs: Any) -> Tensor:
    """The kernel of `CAST`, past any that stands in for it."""
    return CAST._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


CAST_NAME, SCALED_PRODUCT = "_to_copy", "_scaled_mm"
CAST = torch.ops.aten._to_copy.default
COPIES = "_to_copy", "_unsafe_view", "clone"
"""Operators that run or not depending on a tensor's format and layout."""
PACK_PADDED_SEQUENCE = "_pack_padded_sequence"
FUSED_ATTENTION = {
    "_scaled_dot_product_flash_attention": 3,
    "_scaled_dot_product_efficient_attention": 5,
    "_scaled_dot_product_cudnn_attention": 5,
}
"""A GPU's attention kernels, each with the position of `dropout_p` among its arguments."""
ATTENTION_BACKWARDS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)


GROUPED_PRODUCT = "_grouped_mm"


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and the name of each argument that an operator writes to."""
    given = enumerate(operator._schema.arguments)
    return [(at, each.name) for at, each in given if each.alias_info is not None and each.alias_info.is_write]


def stand_for_factory(wrapper: Callable[..., Any], operator: str) -> None:
    """TorchScript knows torch's functions by identity, and could not compile a wrapper of one."""
    from torch.jit._builtins import _register_builtin

    _register_builtin(wrapper, operator)


def note_factories() -> None:
    """`with torch.device(...)` lists torch's factory functions once. It must do so before any is wrapped."""
    from torch.utils._device import _device_constructors

    _device_constructors()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    if _python_dispatch._get_current_dispatch_mode():
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


def dispatch_keys_below(key: str, arguments: Any) -> Any:
    """The keys that a call with these arguments has left to visit after `key`."""
    keys = torch._C._dispatch_tls_local_include_set()  # how the compiler's fake tensors reach their meta kernels
    for leaf in _pytree.tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            keys |= torch._C._dispatch_keys(leaf)
    return keys & torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, key))


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the C++ function that builds this operator from others, past any kernel that stands in for it."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def in_backward() -> bool:
    """Whether autograd's engine is running this, as it does a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def temporary_kernels(namespace: str) -> AbstractContextManager[torch.library.Library]:
    """A library whose kernels are taken out again on exit."""
    return torch.library._scoped_library(namespace, "IMPL")


# Precision switches


def get_fp32_precision(backend: str, operation: str) -> str:
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_fp32_precision(backend: str, operation: str, precision: str) -> None:
    torch._C._set_fp32_precision_setter(backend, operation, precision)


def cublas_getter(switch: str) -> Callable[[], Any]:
    return getattr(torch._C, f"_get_cublas_{switch}")


# The compiler

COMPILER_MODULES = ("torch._dynamo", "torch._inductor.config")

without_compiler = torch._disable_dynamo
"""As `torch.compiler.disable`, but it imports the compiler only once the function is called."""


set_frame_compiler = torch._C._dynamo.eval_frame.set_eval_frame
"""Sets what compiles the Python functions that this thread calls, or None. Returns what did so before."""


def never_compile(function: Any) -> None:
    """Its own frame then always runs as it is. The functions that it calls may still be compiled."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook that autograd or Python itself calls, perhaps from within a compiled function."""

    def call(*args: Any) -> Any:
        compiler = set_frame_compiler(None)
        try:
            return function(*args)
        finally:
            set_frame_compiler(compiler)

    never_compile(call)
    return call


COMPILER_BACKENDS = ("_TorchCompileInductorWrapper", "_TorchCompileWrapper")
"""The classes in `torch` whose call compiles one graph for `torch.compile`."""


def eager_where_compiling_fails() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch(suppress_errors=True)


def frames_not_compiled() -> int:
    from torch._dynamo.utils import counters

    return counters["frames"]["total"] - counters["frames"]["ok"]


def inductor_config() -> Any:
    from torch._inductor import config  # slow to import, and only ranks need it

    return config


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


# Gradient scalers


def scale_on_device(scaler: Any) -> Tensor | None:
    """`get_scale` would wait for the device. None before the first loss is scaled."""
    return scaler._get_scale_async()


def has_unscaled(scaler: Any, optimizer: Any = None) -> bool:
    """Since the last update, for this optimizer or else for any."""
    states = scaler._per_optimizer_states
    asked = states.values() if optimizer is None else [states[id(optimizer)]]
    return any(state["stage"].name != "READY" for state in asked)


class ChoosesGradients:
    """Mixed into a GradScaler, which then unscales and inspects these in place of the optimizer's gradients."""

    def gradients_of(self, optimizer: Any) -> list[Tensor]:
        raise NotImplementedError

    def _unscale_grads_(self, optimizer: Any, *args: Any) -> Any:
        holders = [SimpleNamespace(grad=gradient) for gradient in self.gradients_of(optimizer)]
        return super()._unscale_grads_(SimpleNamespace(param_groups=[{"params": holders}]), *args)  # type: ignore[misc]


# Process groups


def transfers() -> list[str]:
    """This release's operators of c10d that move tensors. All but `send` leave their result in their first argument."""
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    return [name for name in names if "Work" in str(getattr(torch.ops.c10d, name).default._schema)]


RECEIVES = ("recv_", "recv_any_source_")
CONCATENATING = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)
"""Transfers that treat one tensor as the ranks' parts, one after another."""


def group_count() -> int:
    """The counter after which new groups are named."""
    return torch.distributed.distributed_c10d._world.group_count


def set_group_count(count: int) -> None:
    torch.distributed.distributed_c10d._world.group_count = count


def set_default_group(group: Any) -> None:
    torch.distributed.distributed_c10d._update_default_pg(group)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def boxed_work(future: Future[list[Tensor]]) -> Any:
    """The future as a Work object, in the form in which c10d's operators return one."""
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def unboxed_work(boxed: Any) -> Any:
    return torch.distributed.Work.unbox(boxed)


# DTensor

local_tensor: Callable[[Any], Tensor] = operator.attrgetter("_local_tensor")
"""`to_local` goes through autograd."""


def local_size_and_start(dtensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tuple(dtensor.shape), dtensor.device_mesh, dtensor.placements)


def silence_redistribution_advice() -> None:
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


# FSDP1


class FlatPart(NamedTuple):
    """`size` elements of a parameter from `start` on, which this rank keeps in `holder` from `offset` on."""

    name: str
    shape: torch.Size
    start: int
    size: int
    holder: Tensor
    offset: int


def is_fsdp1(unit: Any) -> bool:
    """FairScale's class has the same name."""
    return hasattr(unit, "_handle")


def fsdp1_parts(unit: Any) -> Iterator[FlatPart]:
    if unit._handle is None:
        return
    flat = unit._handle.flat_param
    for index, (name, shape, place) in enumerate(zip(flat._fqns, flat._shapes, flat._shard_param_infos)):
        holder, offset = (flat._params[index], 0) if unit._use_orig_params else (flat, place.offset_in_shard or 0)
        yield FlatPart(name, shape, place.intra_param_start_idx or 0, place.numel_in_shard or 0, holder, offset)


def fsdp1_holders(unit: Any) -> list[Tensor]:
    return [] if unit._handle is None else [unit._handle.flat_param, *(unit._handle.flat_param._params or ())]


def shared_in_flat(holder: Tensor) -> Any:
    """An entry for each further name of a parameter within. FairScale has the same attribute, with plain tuples."""
    return getattr(holder, "_shared_param_infos", ())
