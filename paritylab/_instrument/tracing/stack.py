"""Reading from the Python stack which of the user's lines runs an operator."""

import contextlib
import dis
import functools
import inspect
import zlib
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from paritylab._core import Line

_TORCH, _OWN = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
_WRAPPERS = ("/torch/distributed/fsdp/", "/torch/nn/parallel/", "/deepspeed/runtime/", "/fairscale/nn/")
_GENERATED = ("<frozen", "<eval_with_key>")
"""Code without a file: the interpreter's own, and what torch.fx writes for a traced module."""
_MOST_CALLERS = 6


class _Code(Enum):
    USER = auto()
    LIBRARY = auto()
    WRAPPER = auto()
    HANDLER = auto()
    """A tensor subclass's or a mode's implementation of an operator."""
    MODULE_CALL = auto()
    STOCK_FORWARD = auto()
    END = auto()


@functools.lru_cache(maxsize=8192)
def _kind(code: CodeType) -> _Code:
    file, name = code.co_filename, code.co_name
    if file.startswith(_OWN) and not file.startswith(f"{_OWN}examples/"):
        return _Code.END if file.startswith(f"{_OWN}_backends/in_process/trainer") else _Code.LIBRARY
    if any(wrapper in file for wrapper in _WRAPPERS):
        return _Code.WRAPPER
    if not file.startswith(_TORCH):
        own_plumbing = file.startswith(_GENERATED) or file == contextlib.__file__
        return _Code.HANDLER if name == "__torch_function__" else _Code.LIBRARY if own_plumbing else _Code.USER
    within = file.removeprefix(_TORCH)
    if within == "nn/modules/module.py":
        return _Code.MODULE_CALL if name.endswith("call_impl") else _Code.LIBRARY
    if within.startswith("nn/modules/") and name == "forward":
        return _Code.STOCK_FORWARD
    if within == "autograd/graph.py" and name.endswith("run_backward"):
        return _Code.END
    return _Code.LIBRARY


@functools.lru_cache(maxsize=8192)
def _function_with(forward: CodeType) -> type | None:
    """The autograd.Function whose forward this is. Its `apply` has no frame of its own in newer releases of torch."""
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) is forward:
            return kind
        kinds += kind.__subclasses__()
    return None


class Origin(NamedTuple):
    stack: tuple[Line, ...]
    handler: FrameType | None
    """Where the operator is only a step in someone's implementation of another."""
    function: type | None
    """The autograd.Function whose forward runs it."""
    applied_from: tuple[Line, ...]
    direct: bool
    """The user's line calls it with no library in between."""
    by_wrapper: bool
    """The operator is a wrapper's own work, such as gathering parameters."""


def origin(frame: FrameType | None) -> Origin:
    lines: list[Line] = []
    handler, function, applied_at = None, None, 0
    innermost, in_stock_module = True, False
    first = _kind(frame.f_code) if frame else None
    by_wrapper = False
    while frame and (kind := _kind(frame.f_code)) is not _Code.END:
        code = frame.f_code
        if kind is _Code.USER:
            # A wrapper around the forward of one of torch's modules says less than the line that calls the module.
            if not in_stock_module or code.co_name == "forward":
                lines.append(Line(code.co_filename, frame.f_lineno, code.co_name))
            if not innermost and len(lines) > _MOST_CALLERS:
                break
        elif kind is _Code.MODULE_CALL:
            innermost = in_stock_module = False
        elif kind is _Code.STOCK_FORWARD:
            in_stock_module = not lines
        elif kind is _Code.WRAPPER:
            by_wrapper |= innermost and not lines and not in_stock_module
        elif kind is _Code.HANDLER and innermost:
            lines, handler, function = [], frame, None
        if function is None and code.co_name == "forward" and (function := _function_with(code)):
            applied_at = len(lines)
        frame = frame.f_back
    return Origin(tuple(lines), handler, function, tuple(lines[applied_at:]), first is _Code.USER, by_wrapper)


def call_site(frame: FrameType | None) -> int:
    """A digest of the user's innermost call. It tells two calls on one line apart, and is equal across processes."""
    while frame and (kind := _kind(frame.f_code)) is not _Code.END:
        if kind is _Code.USER:
            return zlib.crc32(f"{frame.f_code.co_name} {frame.f_lineno} {frame.f_lasti}".encode())
        frame = frame.f_back
    return 0


def handled_call(handler: FrameType) -> tuple[Any, Any, Any]:
    """The operator and arguments that a __torch_function__ was given."""
    given = [handler.f_locals.get(name) for name in handler.f_code.co_varnames[: handler.f_code.co_argcount]]
    _, operator, _, args, kwargs = [*given, None, None, None, None, None][:5]
    return operator, args or (), kwargs or {}


def _users_code(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code if code and _kind(code) is _Code.USER else None


def definition(function: Any) -> tuple[Line, ...]:
    """The first line of a function, unless it is torch's or paritylab's."""
    return (Line(code.co_filename, code.co_firstlineno, code.co_name),) if (code := _users_code(function)) else ()


def returns(function: Any) -> tuple[Line, ...]:
    """The lines at which a function of the user's returns."""
    if not (code := _users_code(function)):
        return ()
    offsets = [each.offset for each in dis.get_instructions(code) if each.opname in ("RETURN_VALUE", "RETURN_CONST")]
    numbers = sorted({line for start, end, line in code.co_lines() for at in offsets if line and start <= at < end})
    return tuple(Line(code.co_filename, number, code.co_name) for number in numbers)
