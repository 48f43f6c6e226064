"""What the observer gathers during one sub-step: its inputs, losses, loss scale and optimizer settings."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritylab._core import GRADIENTS, Key, Kind, format_of, named_tensors
from paritylab._core.digests import digest_of
from paritylab._core.torch_private import (
    counted_targets,
    has_unscaled,
    in_functorch_transform,
    scale_on_device,
    uncompiled,
)
from paritylab._core.trees import row_digests
from paritylab._state import shard_of
from paritylab._store.downloads import Later
from paritylab._store.entries import Entry
from paritylab._store.packing import UNSCALED, Packer

_BINS = 61
_MOST_NODES = 24
"""The search for a cross-entropy covers this many autograd nodes, enough to get past some scaling and adding."""


def watch_token_weight(root: Tensor, note: Callable[[Tensor, Tensor], None]) -> None:
    """During the backward pass, `note` gets the weight of each target in `root`, and the number of targets."""
    nodes: list[Any] = [root.grad_fn] if root.grad_fn else []
    for node in itertools.islice(nodes, _MOST_NODES):
        if counted := counted_targets(node):
            count, averaged = counted
            node.register_prehook(uncompiled(lambda given: note(given[0] / count if averaged else given[0], count)))  # noqa: B023
            return
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]


def unpadded_rows(values: Tensor) -> list[list[int]]:
    """Digests of each row of token ids: whole, without left padding, and without right padding."""
    found = []
    for row in np.ascontiguousarray(values.numpy()):
        not_first, not_last = np.flatnonzero(row != row[0]), np.flatnonzero(row != row[-1])
        forms = [row, row[not_first[0] :], row[: not_last[-1] + 1]] if len(not_first) else [row[:1]]
        found.append([digest_of(form) for form in forms])
    return found


def _tokens(values: Tensor) -> tuple[list[list[int]], np.ndarray]:
    """The rows' digests, and a histogram of the ids, which stays the same however they are grouped into rows."""
    return unpadded_rows(values), np.bincount(values.numpy().ravel() % _BINS, minlength=_BINS)


def _rows(values: Tensor) -> list[int]:
    return row_digests(values).get("batch", [])


class Results:
    """What a job's models have returned. Detached and passed in again, as an LSTM's state is, it is still no data."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, output: Any) -> None:
        computed = (each for each in named_tensors(output).values() if _is_plain(each) and each.grad_fn is not None)
        self._storages.update(each.untyped_storage() for each in computed)

    def __contains__(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and tensor.untyped_storage() in self._storages


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not in_functorch_transform()


@dataclass
class SubStep:
    packer: Packer = field(default_factory=Packer)
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    calls: int = 0
    backward_passes: int = 0
    losses: list[Later] = field(default_factory=list)
    """The losses as they went into backward, and so already weighted for accumulation."""
    given_gradient: bool = False
    """The script called `backward(gradient)`, so the losses above lack that factor."""
    loss_format: str | None = None
    logged: dict[str, list[Later]] = field(default_factory=dict)
    random: set[str] = field(default_factory=set)
    """The kinds of device from whose generators the forward passes drew."""
    scaler: Any = None
    awaited: list[Any] = field(default_factory=list)
    """Optimizers that the scaler was asked to step, and that have not stepped."""
    loss_scale: Later = field(default_factory=lambda: UNSCALED)
    clipped: bool = False
    norm_taken: bool = False
    """The script took the norm itself, before the gradients were read."""
    scale_when_clipped: Later = field(default_factory=lambda: UNSCALED)
    clips_inside: bool = False
    stepped: list[Any] = field(default_factory=list)
    updating: bool = False
    steps_again: bool = False
    passes_in_update: bool = False
    """The optimizer ran its closure again, as L-BFGS does."""
    by_hand: bool = False
    overflowed: dict[Key, Entry] = field(default_factory=dict)
    """A follower's own gradients, if they overflowed and were replaced by the leader's before its scaler saw them."""
    borrowed_scale: float = 1.0
    """The leader's loss scale, which a follower without a scaler was made to use."""
    jitter: float = 1.0
    """A twin's further factor on the loss. The script sees neither of the two."""
    trained: set[str] = field(default_factory=set)
    """The parameters whose gradients an optimizer has been given."""
    streams: list[int] = field(default_factory=list)
    """A digest of the generators' states at each call."""
    tokens: list[tuple[Later, Later]] = field(default_factory=list)
    """For each backward pass of a cross-entropy: the weight of a target, and their number."""
    unpadded: list[Later] = field(default_factory=list)
    frames: int = 0
    taken_digests: dict[Key, int] = field(default_factory=dict)
    skipped: bool = False
    found_inf: Later = field(default_factory=Later)
    groups: list[dict[str, Any]] = field(default_factory=list)

    def add_inputs(self, arguments: list[Any], rank: int, keep_values: bool, results: Results) -> None:
        positional, keywords = arguments
        given = named_tensors({**dict(enumerate(positional)), **keywords}, "input")
        # Activations that pass between top-level modules are no data.
        data = {name: shard_of(t) for name, t in given.items() if t.grad_fn is None and not (t.is_nested or t.is_meta)}
        for name, (values, _) in data.items():
            kind = f"{values.dtype}{list(values.shape[1:])}"
            carried = {"carried": True} if values in results else {}
            entry = self.inputs.setdefault(
                f"{name} {kind} {carried}", {"name": name, "kind": kind, "rows": [], **carried}
            )
            entry["rows"].append(self.packer.downloads.add(values.to_dense(), _rows))
        ids = (t for t, _ in data.values() if t.dim() == 2 and t.dtype in (torch.int32, torch.int64))
        if (first := next(ids, None)) is not None and first.numel() and not first.is_sparse:
            self.unpadded.append(self.packer.downloads.add(first, _tokens))
        if keep_values:
            shards = {
                Key(Kind.INPUT, name.replace("input", f"rank{rank}.{self.calls}", 1)): shard
                for name, shard in data.items()
            }
            self.packer.add(shards, lambda key: True)
        self.calls += 1

    def add_loss(self, root: Tensor) -> None:
        self.loss_format = self.loss_format or format_of(root.dtype)
        self.losses.append(self.number(root))
        watch_token_weight(root, lambda weight, count: self.tokens.append((self.number(weight), self.number(count))))

    def add_settings(self, by_name: dict[str, dict[str, Any]]) -> None:
        groups: dict[int, dict[str, Any]] = {}
        for name, settings in by_name.items():
            groups.setdefault(id(settings), {"settings": settings, "names": []})["names"].append(name)
        self.groups = list(groups.values())

    def take_gradients_of(self, packer: Packer | None) -> None:
        """Take that packer's gradients, in place of any that were read before clipping."""
        self.packer.keep(lambda key: key.kind is Kind.INPUT)
        if packer:
            self.trained = self.packer.absorb(packer)

    def add_scaler(self, scaler: Any) -> None:
        scale = scale_on_device(scaler)
        self.scaler, self.loss_scale = scaler, self.number(scaler.get_scale() if scale is None else scale)

    def number(self, value: Any) -> Later:
        return self.packer.downloads.number(shard_of(value).values if isinstance(value, Tensor) else value)

    @property
    def pending_scale(self) -> Later:
        """The loss scale that is still in the gradients."""
        return UNSCALED if self.scaler and has_unscaled(self.scaler) else self.loss_scale

    def take_frame(self, dropout: bool) -> tuple[dict[str, Any], bytes]:
        """What has been gathered since the last frame."""
        rest = self.packer.keep(lambda key: key.kind not in GRADIENTS or key.name in self.trained)
        tensors, data = self.packer.pack()
        header = {"groups": self.groups} if self.frames else self.header(dropout)
        self.taken_digests, self.packer = self.packer.digests, rest
        self.frames += 1
        return header | {"tensors": tensors}, data

    def header(self, dropout: bool) -> dict[str, Any]:
        self.packer.downloads.finish()
        logged = {name: sum(number.value for number in values) / len(values) for name, values in self.logged.items()}
        seen = sum(loss.value for loss in self.losses) / self.loss_scale.value if self.losses else None
        inputs = [
            each | {"rows": [row for call in each["rows"] for row in call.value]} for each in self.inputs.values()
        ]
        return {
            "loss": logged.pop("loss", seen),
            "loss_format": self.loss_format or "fp32",
            "metrics": logged,
            "dropout": dropout,
            "random": sorted(self.random),
            "streams": self.streams,
            "inputs": inputs,
            "unpadded": [row for call in self.unpadded for row in call.value[0]],
            "histogram": np.sum([call.value[1] for call in self.unpadded], axis=0).tolist() or [],
            "tokens": [[weight.value / self.loss_scale.value, count.value] for weight, count in self.tokens],
            "backward_passes": self.backward_passes,
            "losses": len(self.losses),
            "part_losses": [loss.value / self.loss_scale.value for loss in self.losses] if self.tokens else [],
            "loss_scale": self.loss_scale.value,
            "skipped": self.skipped or bool(self.found_inf.value),
            "clipped_while_scaled": self.scale_when_clipped.value != 1,
            "clips_inside": self.clips_inside,
            "by_hand": self.by_hand,
            "groups": self.groups,
        }
