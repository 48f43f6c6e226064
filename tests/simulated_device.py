"""A SIMULATED second device, "sim". It proves nothing of real kernels, their rounding, streams or NCCL.

Its tensors are ordinary tensors on torch's spare backend, whose values lie in host memory and are computed by CPU
kernels. As CUDA does, it refuses mixed devices and `.numpy()`, and has a generator of its own. It counts kernels and
the times that the host would wait for a real device.

    with simulated_device.running() as usage:  # workers now take it for the machine's one GPU
        compare(reference, candidate)
    usage.per_step("wait")

A script calls `install()` and reads `counts`. That cannot be undone, so pytest's own process never calls it.
"""

import collections
import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
import threading
import types
import weakref
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import paritylab
from paritylab._core.world import World
from paritylab._launch import placement

KIND = "sim"
LABEL = "The device was SIMULATED on the CPU: this run says nothing of real kernels, streams or NCCL."
_LOG = "PARITYLAB_SIMULATED_LOG"

has_fp64 = True
"""Set it to False for a device like Apple's MPS."""
counts = collections.Counter()
"""Of this process: "kernel", "wait" (the host reads or synchronises) and "upload" (a blocking copy from the host)."""
memory = types.SimpleNamespace(live=0, peak=0, downloaded=0)
"""Of this process, in bytes: what its tensors take now and took at most, and what it has copied to the host."""


class Use(NamedTuple):
    rank: int
    side: str
    step: int
    phase: str
    what: str
    site: str
    """The innermost line of paritylab that led to it; empty for kernels."""


class Usage(list):
    """Every `Use` by the workers, once the block of `running()` has ended."""

    def per_step(self, what, rank=0):
        return collections.Counter(use.step for use in self if (use.what, use.rank) == (what, rank))

    def sites(self, what, step, rank=0):
        return collections.Counter(use.site for use in self if (use.what, use.step, use.rank) == (what, step, rank))


@contextlib.contextmanager
def running():
    hardware = placement.Hardware(KIND, lambda: 1, __name__, placement.STAGED, notes=(LABEL,))
    usage = Usage()
    with (
        tempfile.NamedTemporaryFile("r") as log,
        mock.patch.dict(os.environ, {_LOG: log.name}),
        mock.patch.object(placement, "HARDWARE", hardware),
    ):
        yield usage
        usage.extend(Use(*json.loads(line)) for line in log if line.endswith("\n"))


# Counting

_PACKAGE = str(Path(paritylab.__file__).parent) + os.sep
_position = [0, "", 0, "start"]


@functools.cache
def _log():
    return os.open(os.environ[_LOG], os.O_WRONLY | os.O_APPEND) if _LOG in os.environ else None


def _site():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}" if frame else ""


def _count(what):
    counts[what] += 1
    if _log():  # unbuffered, since workers end by being killed
        os.write(_log(), json.dumps([*_position, what, "" if what == "kernel" else _site()]).encode() + b"\n")


def _follow_reports():
    report = World.report

    def noting(world, side, step, phase):
        _position[:] = world.rank, side, step, phase
        report(world, side, step, phase)

    World.report = noting


# Memory: a storage on the device is a token, with an address that cannot be read. Its `host` holds the bytes.

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SPAN = 1 << 36
_addresses = itertools.count(1 << 50, _SPAN)
aten = torch.ops.aten


def _is_ours(value):
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == KIND


def _token(host):
    storage = torch._C._construct_storage_from_data_pointer(next(_addresses), torch.device(KIND, 0), _SPAN)
    storage.host = host
    memory.live += host.nbytes()
    memory.peak = max(memory.peak, memory.live)
    weakref.finalize(storage, _freed, host.nbytes())
    return storage


def _freed(size):
    memory.live -= size


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _point(tensor, storage, offset, shape, strides):
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, offset, shape, strides)


def _on_host(tensor):
    storage = tensor.untyped_storage().host
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError("A kernel was given a tensor whose memory on the simulated device has been freed.")
    return _point(torch.empty(0, dtype=tensor.dtype), storage, *_layout(tensor))


def _on_device(host):
    if host.dtype == torch.float64 and not has_fp64:
        raise TypeError("The simulated device has no float64.")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, _token(host.untyped_storage()), *_layout(host))


def _patch_storages():
    def forward(name, finish=lambda storage, result: result):
        original = getattr(torch.UntypedStorage, name)

        def method(storage, *args, **kwargs):
            if not _is_ours(storage):
                return original(storage, *args, **kwargs)
            return finish(storage, original(storage.host, *args, **kwargs))

        setattr(torch.UntypedStorage, name, method)

    def download(storage, host):
        _count("wait")
        return host.clone()

    forward("size")
    forward("nbytes")
    forward("_write_file", lambda *_: _count("wait"))
    forward("_set_from_file", lambda storage, _: storage)
    forward("resize_", lambda storage, _: storage)
    forward("clone", lambda _, host: _token(host))
    forward("cpu", download)
    torch.serialization.register_package(
        0,
        lambda storage: f"{KIND}:0" if _is_ours(storage) else None,
        lambda host, location: _token(host) if location.startswith(KIND) else None,
    )


# Kernels

_READ_BY_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
_generator = torch.Generator()
_generator_lock = threading.RLock()


@contextlib.contextmanager
def _own_generator():
    with _generator_lock, torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _check_devices(operator, name, args, kwargs):
    """As on CUDA, a host tensor may join in as a scalar that is only read, or as an index."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs
    for argument in operator._schema.arguments:
        if name in _INDEXING and argument.name == "indices" and _is_ours(args[0]):
            continue
        for leaf in tree_leaves(given.get(argument.name)):
            if isinstance(leaf, torch.Tensor) and not _is_ours(leaf) and (leaf.dim() or argument.is_write):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {operator} got `{argument.name}` on "
                    f"{leaf.device} beside tensors on the simulated device."
                )


def _numbers_as_tensors(operator, args):
    """torch hands a wrapped number over as a number, and takes it back for only some operators."""
    tensor = next(arg for arg in args if isinstance(arg, torch.Tensor))
    return [
        torch.tensor(arg, dtype=torch.result_type(tensor, arg))
        if isinstance(arg, int | float) and argument.type == torch.TensorType.get()
        else arg
        for arg, argument in zip(args, operator._schema.arguments)
    ]


def _kernel(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if any(isinstance(arg, torch.Tensor) for arg in args) and not torch._C._should_allow_numbers_as_tensors(name):
        args = _numbers_as_tensors(operator, args)
    _check_devices(operator, name, args, kwargs)
    seen = {}

    def lower(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_ours(value):
            return value
        host = _on_host(value)
        seen[id(host)] = value, host
        return host

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return seen[id(value)][0] if id(value) in seen else _on_device(value)

    host_args, host_kwargs = tree_map(lower, (args, kwargs))
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
        result = operator(*host_args, **host_kwargs)
    for tensor, host in seen.values():
        if _layout(tensor) != _layout(host):  # resized, as `out` arguments are
            _point(tensor, tensor.untyped_storage(), *_layout(host))
    if name not in _NO_KERNEL:
        _count("kernel")
    if name in _READ_BY_HOST or (name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])):
        _count("wait")
    return tree_map(lift, result)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    crosses = _is_ours(target) != _is_ours(source)
    _count("kernel" if non_blocking or not crosses else "upload" if _is_ours(target) else "wait")
    memory.downloaded += target.nbytes * (crosses and _is_ours(source))
    into, values = (_on_host(tensor) if _is_ours(tensor) else tensor for tensor in (target, source))
    into.copy_(values)
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    return _copy(target, tensor, non_blocking)


def _foreach_copy(targets, sources, non_blocking=False):
    if all(map(_is_ours, (*targets, *sources))):
        return _kernel(aten._foreach_copy_.default, targets, sources)
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking)


def _register_kernels(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    special = {
        "copy_": _copy,
        "_to_copy": _to_copy,
        "_foreach_copy_": _foreach_copy,
    }
    for name, kernel in special.items():
        library.impl(name, kernel, "PrivateUse1")
    # As with CUDA, `parameter.data = ...` may cross devices. Without this, Module.to would untie weights.
    library.impl("_has_compatible_shallow_copy_type", lambda *pair: pair[0].layout == pair[1].layout, "PrivateUse1")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name in special or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        # The others are built from these, on any device.
        if has_kernel(qualified, "CPU") or name.startswith(("_foreach_", "convolution")):
            operator = getattr(getattr(aten, name), overload or "default")
            only_fields = operator.is_view or name in ("set_", "is_set_to")
            kernel = (
                functools.partial(operator.redispatch, _CPU) if only_fields else functools.partial(_kernel, operator)
            )
            library.impl(full_name, kernel, "PrivateUse1")


def _register_autocast(library, fallbacks):
    """A small part of CUDA's lists: products run in the half format, and sums over many terms in fp32."""
    key = torch._C.DispatchKey.AutocastPrivateUse1

    def cast(operator, dtype, *args, **kwargs):
        def one(value):
            eligible = _is_ours(value) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype or torch.get_autocast_dtype(KIND)) if eligible else value

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return operator(*tree_map(one, args), **tree_map(one, kwargs))

    fallbacks.fallback(torch.library.fallthrough_kernel, key.name)
    half = "linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "scaled_dot_product_attention"
    full = "layer_norm", "group_norm", "mse_loss", "cross_entropy_loss", "nll_loss", "sum"
    for names, dtype in ((half, None), (full, torch.float32)):
        for name in names:
            library.impl(name, functools.partial(cast, getattr(aten, name).default, dtype), key.name)


# What torch expects of a device's module


class _Stream(torch.cpu.Stream):
    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        return event or _Event()

    def synchronize(self):
        _count("wait")


class _Event(torch.cpu.Event):
    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        _count("wait")


def _device_module():
    module = types.ModuleType(f"torch.{KIND}")
    vars(module).update(
        Stream=_Stream,
        Event=_Event,
        current_stream=lambda device=None: _Stream(),
        stream=lambda stream: contextlib.nullcontext(),
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: _count("wait"),
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
    )
    return module


@functools.cache
def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(KIND, _device_module())
    libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _register_kernels(libraries[0])
    _register_autocast(*libraries)
    _patch_storages()
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    torch.Tensor.record_stream = lambda tensor, stream: None
    _follow_reports()
    return libraries  # the cache keeps them, and so their kernels, alive
