"""The dispatch mode that widens every operator's operands, and every format that an operator is asked for.

`torch.bfloat16` itself keeps its meaning, so that checkpoints are read correctly. A tensor from a file therefore stays
narrow until an operator uses it.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core.errors import is_out_of_memory
from paritylab._core.options import DTYPES, FLOAT8
from paritylab._core.site import Line
from paritylab._core.torch_private import (
    CAST,
    COPIES,
    GROUPED_PRODUCT,
    SCALED_PRODUCT,
    TorchDispatchMode,
    written_arguments,
)
from paritylab._core.upcast import PASSES, UPDATE, Obstacle, Upcast
from paritylab._instrument.tracing.stack import call_site, origin

HALF = frozenset({torch.bfloat16, torch.float16, *FLOAT8})
_DRAWS = {"bernoulli", "exponential", "multinomial", "normal", "rand", "rand_like", "randn", "randn_like", "uniform"}
"""Operators that draw other numbers in fp64 than in fp32 from the same seed."""
_TORCH_NAMESPACES = "aten", "prim", "profiler", "higher_order", "c10d", "fsdp", "dtensor"
_BIT_CAST = Obstacle(UPDATE, "the job builds numbers from their bits, as stochastic rounding does")
_FLOAT8_BITS = Obstacle(PASSES, "the job builds float8 values from their bits")
Casts = dict[torch.dtype, torch.dtype]


def _cast(casts: Casts, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(casts[value.dtype]) if value.dtype in casts else value
    if isinstance(value, torch.dtype):
        return casts.get(value, value)
    return [_cast(casts, each) for each in value] if isinstance(value, list) else value


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]


def _unwraps(kind: type[Tensor]) -> bool:
    """Whether this subclass wraps plain tensors. A FakeTensor does not."""
    return hasattr(kind, "__tensor_flatten__")


@functools.cache
def _describe(operator: Any) -> tuple[str, list[tuple[int, str]] | None]:
    """An operator's name, and the arguments that it writes to. None if it must get its tensors as they are."""
    if not hasattr(operator, "overloadpacket"):  # a higher-order operator, such as flex_attention
        return operator.name(), []
    name = operator.overloadpacket.__name__
    shares_memory = operator.is_view or operator.namespace == "c10d" or name in ("set_", "record_stream")
    return name, None if shares_memory else written_arguments(operator)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """torch's grouped matrix product, which mixtures of experts use, as plain ones. Its kernels take few formats."""
    if offs is None:
        return left @ right
    ends = offs.tolist()
    groups = list(map(slice, [0, *ends], ends))
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.dim() == 3:
        return _grouped_product(right.mT, left.mT, offs).mT
    unused = left.new_zeros(len(left) - ends[-1], right.shape[-1])
    return torch.cat([*(left[group] @ matrix for group, matrix in zip(groups, right)), unused])


def _scaled_product(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    """torch's float8 matrix product, with a scale for each tensor or row. Scales for blocks do not fit, and fail."""
    product = (left * scale_a) @ (right * scale_b)
    return product if bias is None else product + bias


class UpcastMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, upcast: Upcast, paused: Callable[[], object] = bool) -> None:
        """While `paused()` is true, operators are paritylab's own and pass unchanged."""
        super().__init__()
        self.upcast, self.wide, self._paused = upcast, DTYPES[upcast.to], paused
        narrow = {torch.float32, *(HALF if upcast.half else ())} - {self.wide}
        self.casts: Casts = dict.fromkeys(narrow, self.wide)
        self.casts |= {torch.complex64: torch.complex128} if upcast.to == "fp64" else {}
        self.half_casts: dict[Line, None] = {}
        """The user's lines that have asked for a half format, in order."""
        self.obstacles: dict[Obstacle, None] = {}
        self.call_sites: set[int] = set()
        """Where operators were called. They show whether code takes another path in fp64 than in fp32."""
        self._last_empty: tuple[Callable[[], Tensor | None], torch.dtype] = lambda: None, self.wide
        self._notes_call_sites = upcast.to == "fp64" or not upcast.half

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.compile would otherwise run everything eagerly, and hide its own faults

    def note_half_cast(self) -> None:
        if (found := origin(sys._getframe())).stack and not found.by_wrapper:
            self.half_casts[found.stack[0]] = None

    def widened(self, value: Any) -> Any:
        return _cast(self.casts, value)

    def widen_in_place(self, tensor: Tensor | None) -> None:
        """For a parameter or buffer that came from a file. Others hold on to it, so it must stay the same object."""
        if tensor is not None and type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in self.casts:
            tensor.data = tensor.data.to(self.casts[tensor.dtype])

    def widen_module(self, module: nn.Module) -> None:
        for tensor in (*module.parameters(), *nn.Module.buffers(module)):  # Megatron's wrapper hides that method
            self.widen_in_place(tensor)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, written) = kwargs or {}, _describe(operator)
        if self._paused():
            return operator(*args, **kwargs)
        if operator is CAST and kwargs.get("dtype") in HALF and args[0].dtype not in HALF:
            self.note_half_cast()
        if name == "set_" and len(args) > 1 and not isinstance(args[1], Tensor):
            self._restore_dtype(args[0])
        if written is None:
            if name == "view" and args[1] == self.wide and args[0].dtype == torch.int32:
                self.obstacles[_BIT_CAST] = None
            if name == "view" and args[1] in FLOAT8 and args[0].dtype != args[1]:
                self.obstacles[_FLOAT8_BITS] = None
            return operator(*args, **kwargs)
        if self._notes_call_sites and name not in COPIES:
            # A custom operator chooses its path out of sight, so it counts as another place in each format.
            is_custom = not getattr(operator, "namespace", "aten").lstrip("_").startswith(_TORCH_NAMESPACES)
            self.call_sites.add(call_site(sys._getframe()) + is_custom * self.wide.itemsize)
        if any(map(_unwraps, types)) and kwargs.get("dtype") not in self.casts:
            return NotImplemented  # a DTensor unwraps itself first, and its plain tensors come back here
        targets = [t for at, keyword in written for t in _tensors(args[at] if at < len(args) else kwargs.get(keyword))]
        if any(target.dtype in self.casts for target in targets):  # a wider copy would lose what is written
            return operator(*args, **kwargs)
        if name in ("empty", "new_empty"):
            return self._empty(operator, args, kwargs)
        args, kwargs = self.widened(list(args)), {keyword: self.widened(each) for keyword, each in kwargs.items()}
        if name == GROUPED_PRODUCT:
            return _grouped_product(*args, **kwargs)
        if name == SCALED_PRODUCT and args[0].dtype == self.wide:
            return _scaled_product(*args, **kwargs)
        if self.wide == torch.float64 and name.rstrip("_") in _DRAWS:
            is_factory = not any(map(_tensors, args))
            kwargs |= {"dtype": torch.float32} if is_factory and "out" not in kwargs else {}
            return self._in_format(torch.float32, operator, args, kwargs, targets)
        try:
            return operator(*args, **kwargs)
        except Exception as refusal:
            return self._after_refusal(refusal, operator, args, kwargs, targets)

    def _empty(self, operator: Any, args: Any, kwargs: Any) -> Tensor:
        asked = kwargs.get("dtype") or (args[0].dtype if isinstance(args[0], Tensor) else torch.get_default_dtype())
        if isinstance(args[0], Tensor) and not args[1] and not kwargs.get("dtype"):
            return operator(*args, **kwargs)  # deepcopy checks the dtype of this one before it sets a storage
        output = operator(*args, **kwargs | {"dtype": self.widened(asked)})
        self._last_empty = weakref.ref(output), asked
        return output

    def _restore_dtype(self, tensor: Tensor) -> None:
        """torch.load and DataLoader workers point a new empty tensor at bytes of the format asked for."""
        made, asked = self._last_empty
        if made() is tensor and asked != tensor.dtype:
            tensor.data = tensor.new_empty(0, dtype=asked)

    def _after_refusal(self, refusal: Exception, operator: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        """Run this one operator in a narrower format, so that the rest of the run can stay wide."""
        narrower = ["fp32"] * (self.wide == torch.float64) + [self.upcast.half or "fp32"]
        for name in () if is_out_of_memory(refusal) else narrower:
            try:
                output = self._in_format(DTYPES[name], operator, args, kwargs, targets)
            except Exception:
                continue
            self.obstacles[Obstacle(PASSES, f"the kernel {operator} refuses {self.upcast.to}")] = None
            return output
        raise refusal

    def _in_format(self, dtype: torch.dtype, operator: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        copies = {id(target): _cast({self.wide: dtype}, target) for target in targets}

        def narrowed(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(narrowed, value))
            return copies[id(value)] if id(value) in copies else _cast({self.wide: dtype}, value)

        output = operator(*narrowed(args), **{keyword: narrowed(each) for keyword, each in kwargs.items()})
        originals = {id(copies[id(target)]): target.copy_(copies[id(target)]) for target in targets}
        restored = lambda each: originals[id(each)] if id(each) in originals else _cast({dtype: self.wide}, each)
        return tuple(map(restored, output)) if isinstance(output, tuple) else restored(output)
