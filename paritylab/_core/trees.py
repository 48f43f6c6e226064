"""A batch is any nesting of tensors in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paritylab._core.digests import digest_of
from paritylab._core.errors import RecipeError


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each leaf. A list of strings or numbers is one leaf."""
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(tree, PackedSequence):  # its batch sizes are a shape, and must stay on the host
        fields = {name: function(getattr(tree, name)) for name in ("data", "sorted_indices", "unsorted_indices")}
        return tree._replace(**fields)
    if isinstance(tree, tuple | list) and not (tree and all(isinstance(item, str | int | float) for item in tree)):
        items = [map_leaves(function, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        clone = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(clone, field.name, map_leaves(function, getattr(tree, field.name)))
        return clone
    return function(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def named_tensors(tree: Any, path: str = "batch") -> dict[str, Tensor]:
    if isinstance(tree, Tensor):
        return {path: tree}
    if isinstance(tree, Mapping):
        children = list(tree.items())
    elif isinstance(tree, tuple | list):
        children = list(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    else:
        return {}
    return {name: leaf for key, child in children for name, leaf in named_tensors(child, f"{path}.{key}").items()}


def copied(batch: Any, device: torch.device | str) -> Any:
    """A copy that shares no memory, so that a loss which edits its batch cannot reach the other side."""
    return map_tensors(lambda leaf: leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad), batch)


def row_count(batch: Any) -> int:
    sizes = {name: len(leaf) for name, leaf in named_tensors(batch).items() if leaf.dim()}
    if len(set(sizes.values())) != 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items()) or "it holds no tensor"
        raise RecipeError(
            f"The batch cannot be split by rows: {found}. Give the recipe `split=lambda batch, index, parts: ...`."
        )
    return next(iter(sizes.values()))


def take_rows(batch: Any, rows: slice | list[int]) -> Any:
    count = row_count(batch)

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim and len(leaf) == count:
            return leaf[rows]
        if isinstance(leaf, list | tuple) and len(leaf) == count:
            return leaf[rows] if isinstance(rows, slice) else type(leaf)(leaf[row] for row in rows)
        return leaf

    return map_leaves(take, batch)


def split_rows(batch: Any, index: int, parts: int) -> Any:
    """Part `index` of `parts` along dimension 0. Earlier parts take the odd rows."""
    rows = row_count(batch)
    if rows < parts:
        raise RecipeError(
            f"The batch has {rows} rows, fewer than its {parts} parts (ranks x microbatches). "
            "Use a larger batch or fewer parts, or drop_last=True in a DataLoader."
        )
    size, extra = divmod(rows, parts)
    start = index * size + min(index, extra)
    return take_rows(batch, slice(start, start + size + (index < extra)))


def share_of_rows(part: Any, batch: Any) -> int:
    """The size of a part along whichever dimension was split."""
    for chunk, whole in zip(named_tensors(part).values(), named_tensors(batch).values()):
        for size, full in zip(chunk.shape, whole.shape):
            if size != full:
                return size
    return 1


def as_bytes(tensor: Tensor) -> Any:
    """A buffer over the tensor's bytes on the host; no copy for a contiguous CPU tensor."""
    if tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.requires_grad and not tensor.is_sparse:
        return tensor.numpy().reshape(-1).view(np.uint8) if tensor.is_contiguous() else as_bytes(tensor.contiguous())
    dense = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
    return dense.reshape(-1).view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)


def row_digests(batch: Any) -> dict[str, list[int]]:
    """A digest of each row of each tensor. They tell equal rows from unequal ones and reveal no values."""
    rows = {name: as_bytes(t).reshape(len(t), -1) for name, t in named_tensors(batch).items() if t.dim() and t.numel()}
    return {name: list(map(digest_of, own)) for name, own in rows.items()}


def accessors(tree: Any, path: str) -> dict[str, Tensor]:
    """Its floating-point tensors, each by the Python that takes it from a variable named `path`."""
    if isinstance(tree, Tensor):
        return {path: tree} if tree.is_floating_point() else {}
    members: dict[str, Any] = {}
    if isinstance(tree, Mapping | tuple | list):
        members = {f"[{key!r}]": each for key, each in (tree.items() if isinstance(tree, Mapping) else enumerate(tree))}
    elif dataclasses.is_dataclass(tree):
        members = {f".{field.name}": getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return {name: tensor for key, each in members.items() for name, tensor in accessors(each, path + key).items()}
