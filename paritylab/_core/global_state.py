"""Process-wide state. Both sides and every rerun share a process, so each keeps its own copy of it."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paritylab._core.torch_private import cublas_getter, get_fp32_precision, inductor_config, set_fp32_precision

_second_devices: dict[torch.device, torch.device] = {}


@contextlib.contextmanager
def paired(device: torch.device, second: torch.device) -> Iterator[None]:
    """While it lasts, a stream on `device` also holds the generator of `second`."""
    if second != device:
        _second_devices[device] = second
    try:
        yield
    finally:
        _second_devices.pop(device, None)


def _accelerators(device: torch.device) -> list[torch.device]:
    return [one for one in (device, _second_devices.get(device)) if one is not None and one.type != "cpu"]


def _as_state(saved: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(saved), dtype=torch.uint8)


@dataclass(frozen=True)
class RandomStream:
    """The state of torch's, Python's and NumPy's generators."""

    cpu: bytes
    gpus: tuple[bytes, ...]
    """The states of the rank's first and second GPU. They go by position, so that another rank can install them."""
    python: tuple[Any, ...]
    numpy: tuple[Any, ...]

    @classmethod
    def current(cls, device: torch.device) -> "RandomStream":
        gpus = tuple(torch.get_device_module(one).get_rng_state(one).numpy().tobytes() for one in _accelerators(device))
        kind, keys, *rest = np.random.get_state()
        return cls(torch.get_rng_state().numpy().tobytes(), gpus, random.getstate(), (kind, keys.tobytes(), *rest))  # type: ignore[attr-defined]

    @classmethod
    def seeded(cls, seed: int, device: torch.device) -> "RandomStream":
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed_all(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        return cls.current(device)

    def install(self, device: torch.device) -> None:
        torch.set_rng_state(_as_state(self.cpu))
        for one, saved in zip(_accelerators(device), self.gpus):
            torch.get_device_module(one).set_rng_state(_as_state(saved), one)
        random.setstate(self.python)
        kind, keys, *rest = self.numpy
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), *rest))  # type: ignore[arg-type]


_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _attributes(owner: Any, *names: str) -> list[_Switch]:
    """A switch for each of these attributes that this release and build of torch has."""
    return [_attribute(owner, name) for name in names if getattr(owner, name, None) is not None]


def _fp32_level(backend: str, operator: str) -> _Switch:
    # Not through torch.backends, where setting mkldnn's level sets the generic one.
    get, put = get_fp32_precision, set_fp32_precision
    return functools.partial(get, backend, operator), functools.partial(put, backend, operator)


def _fp32_precisions() -> _Switch:
    """All that decides on TF32, as one switch: the parts overwrite and inherit from each other."""
    older = [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _attribute(torch.backends.cudnn, "allow_tf32"),
    ]
    parents = [_fp32_level(backend, "all") for backend in ("generic", "cuda", "mkldnn")]
    children = [_fp32_level(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")]

    def readable(get: Callable[[], Any]) -> Any:
        try:
            return get()
        except RuntimeError:  # an older switch cannot be read while a newer one contradicts it
            return None

    def read() -> list[Any]:
        # A level that is not set reads as its parent's, so each parent is cleared while those below it are read.
        above = []
        for get, put in parents:
            above.append(get())
            if above[-1] != "none":
                put("none")
        values = [readable(get) for get, _ in older] + above + [get() for get, _ in children]
        for (_, put), value in zip(parents, above):
            if value != "none":
                put(value)
        return values

    def write(values: list[Any]) -> None:
        for (_, put), value in zip(older + parents + children, values):
            if value is not None:
                put(value)

    return read, write


def _reduced_precision_reduction(dtype: str) -> _Switch:
    """A pair of flags, of which the attribute reads only the first."""
    name = f"allow_{dtype}_reduced_precision_reduction"
    return cublas_getter(name), functools.partial(setattr, torch.backends.cuda.matmul, name)


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0  # torch has no getter, but the processor's flag holds for Python's floats too


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # even "cpu" would slow every call


@functools.cache
def _switches() -> list[_Switch]:
    backends, cuda = torch.backends, torch.backends.cuda
    per_device: list[Any] = [
        (torch.is_autocast_enabled, torch.set_autocast_enabled),
        (torch.get_autocast_dtype, torch.set_autocast_dtype),
    ]
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (lambda: torch.empty(0).device, _set_default_device),  # faster than get_default_device
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (_flushes_denormals, torch.set_flush_denormal),
        *(
            (functools.partial(get, kind), functools.partial(put, kind))
            for get, put in per_device
            for kind in ("cpu", "cuda")
        ),
        _fp32_precisions(),
        *map(_reduced_precision_reduction, ("fp16", "bf16")),
        _attribute(cuda.matmul, "allow_fp16_accumulation"),
        (cuda.preferred_blas_library, cuda.preferred_blas_library),
        (cuda.preferred_linalg_library, cuda.preferred_linalg_library),
        *_attributes(backends.mkldnn, "enabled", "deterministic"),
        *_attributes(backends.cudnn, "enabled", "deterministic", "benchmark", "benchmark_limit", "depthwise_kernel"),
        *_attributes(backends.opt_einsum, "enabled", "strategy"),
        *_attributes(torch.utils.deterministic, "fill_uninitialized_memory"),
        *_attributes(inductor_config(), "deterministic", "fallback_random", "emulate_precision_casts"),
        (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
        *(
            (getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        ),
    ]


def _open_autocasts() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _apply(values: list[Any], current: list[Any]) -> None:
    for (_, put), value, now in zip(_switches(), values, current) if values != current else ():
        if value != now:
            put(value)


def _read() -> list[Any]:
    return [get() for get, _ in _switches()]


class Switches:
    """torch's global switches as one run has left them, so that a hook which flips one affects only its own side."""

    def __init__(self) -> None:
        self._values = _read()
        self._left_open = 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        outside, open_before = _read(), _open_autocasts()
        _apply(self._values, outside)
        if open_before > self._left_open:
            # Another run holds an autocast open, so cached casts are never cleared. They must not serve this one.
            torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            self._left_open += _open_autocasts() - open_before
            self._values = _read()
            _apply(outside, self._values)
