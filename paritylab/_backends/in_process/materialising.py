"""Giving values to a model that was built on the meta device."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core import RecipeError
from paritylab._core.torch_private import RESET_PARAMETERS

_UNWRITTEN_BYTE = 0xA5


def materialise(model: nn.Module) -> None:
    """This runs on the host and before any wrapping, so that one seed gives one start under every engine.

    As in a constructor, layers take their defaults first and the model's own initialisation follows.
    Tensors that already have values keep them.
    """
    tensors = [*model.parameters(), *model.buffers()]
    if not any(tensor.is_meta for tensor in tensors):
        return
    with torch.no_grad():
        kept = [(tensor, tensor.clone()) for tensor in tensors if not tensor.is_meta]
        _allocate(model)
        for module in dict.fromkeys(_children_first(model)):
            vars(module).pop("_is_hf_initialized", None)  # transformers would skip what it initialised on meta
            if reset := _method(module, "reset_parameters", RESET_PARAMETERS):
                reset()
        _initialise(model)
        for tensor, values in kept:
            tensor.copy_(values)
    if names := _unwritten(model, {id(tensor) for tensor, _ in kept}):
        raise RecipeError(
            f"The model was built on the meta device, and nothing gives a value to {', '.join(names[:6])}"
            f"{f' and {len(names) - 6} more' if len(names) > 6 else ''}. Set each in its module's "
            "reset_parameters() or in the model's init_weights(), or build the model on the CPU."
        )


def _allocate(model: nn.Module) -> None:
    """Like `to_empty`, which would cut ties and wipe the tensors that are real."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        for key, tensor in [*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)]:
            if tensor.is_meta:
                if tensor not in made:
                    made[tensor] = _marked_unwritten(tensor)
                setattr(module, key, made[tensor])


def _marked_unwritten(meta: Tensor) -> Tensor:
    tensor = torch.empty_like(meta, device="cpu")
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.untyped_storage().fill_(_UNWRITTEN_BYTE)  # type: ignore[attr-defined]
    if isinstance(meta, nn.Parameter):
        tensor = nn.Parameter(tensor, meta.requires_grad)
    vars(tensor).update({key: value for key, value in vars(meta).items() if key != "_is_hf_initialized"})
    return tensor


def _is_unwritten(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.reshape(-1).view(torch.uint8) == _UNWRITTEN_BYTE).all())


def _unwritten(model: nn.Module, kept: set[int]) -> list[str]:
    registered = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in registered if id(tensor) not in kept and _is_unwritten(tensor)] + [
        f"{prefix}.{key}".lstrip(".")
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    ]


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _initialise(module: nn.Module) -> None:
    """Call only the outermost initialisers, since each covers all the modules inside it."""
    if whole := _method(module, "init_weights", "_init_weights"):
        whole()
    elif each := _method(module, "_init_weights", arguments=1):  # written for `self.apply`
        module.apply(each)
    else:
        for child in module.children():
            _initialise(child)


def _method(module: nn.Module, *names: str, arguments: int = 0) -> Callable[..., Any] | None:
    """The first of these methods that needs exactly so many arguments."""
    for name in names:
        if callable(method := getattr(module, name, None)):
            parameters = inspect.signature(method).parameters.values()
            needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
            if len(needed) == arguments:
                return method
    return None
