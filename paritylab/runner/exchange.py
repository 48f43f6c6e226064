"""Moving the ranks' pieces to the ranks that need whole tensors. Equal replicas are never sent."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor

from paritylab.capture.assembly import Holding, add_to
from paritylab.capture.batches import as_bytes
from paritylab.capture.snapshot import LOSS, Key, Snapshot, scalar
from paritylab.engines.state import Piece, Region
from paritylab.runner.world import World

_ALIGNMENT = 16
_Label = tuple[Key, Region, int]
"""Names the values of a piece, whichever rank holds them."""


@dataclass
class Share:
    """One rank's part of a snapshot."""

    pieces: dict[Key, Piece] = field(default_factory=dict)
    loss: float | None = None
    """This rank's term of the loss."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the snapshot that are not tensors."""


def _bytes_of(values: Tensor) -> Tensor:
    return values.resolve_conj().contiguous().reshape(-1).view(torch.uint8)


def _checksums(tensors: list[Tensor]) -> list[int]:
    on_gpu = {index: tensor for index, tensor in enumerate(tensors) if not tensor.is_cpu and tensor.numel()}
    sums = dict(zip(on_gpu, device_checksums(list(on_gpu.values()))))
    return [sums[i] if i in sums else xxhash.xxh3_64_intdigest(as_bytes(tensor)) for i, tensor in enumerate(tensors)]


def device_checksums(tensors: list[Tensor]) -> list[int]:
    """Sums of the bit patterns, weighted by position so that order counts. One transfer for all."""
    sums = []
    for tensor in tensors:
        words = _bytes_of(tensor).view(torch.int32 if tensor.element_size() % 4 == 0 else torch.uint8)
        weights = torch.arange(1, 2 * len(words), 2, device=words.device).mul_(0x2545F4914F6CDD1D)
        sums.append(weights.bitwise_xor_(weights >> 29).bitwise_or_(1).mul_(words).sum().to(tensors[0].device))
    return torch.stack(sums).tolist() if sums else []


def _layout(labels: list[_Label], dtypes: dict[_Label, torch.dtype]) -> tuple[list[tuple[int, int]], int]:
    spans, end = [], 0
    for label in labels:
        region = label[1]
        size = math.prod(region.size if region.start else region.shape) * dtypes[label].itemsize
        spans.append((end, size))
        end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return spans, end


def _transfer(
    world: World,
    routes: dict[tuple[int, int], list[_Label]],
    held: dict[_Label, Tensor],
    dtypes: dict[_Label, torch.dtype],
) -> None:
    for (source, target), labels in sorted(routes.items()):
        if world.rank not in (source, target):
            continue
        spans, total = _layout(labels, dtypes)
        parcel = torch.empty(max(total, 1), dtype=torch.uint8, device=world.transport_device)
        if world.rank == source:
            for label, (start, size) in zip(labels, spans):
                if size:
                    parcel[start : start + size] = _bytes_of(held[label])
            world.send(parcel, target).wait()
            continue
        world.receive(parcel, source).wait()
        for label, (start, size) in zip(labels, spans):
            region = label[1]
            held[label] = (
                parcel[start : start + size].view(dtypes[label]).view(region.size if region.start else region.shape)
            )


def _merged_facts(all_facts: list[dict[str, Any]]) -> dict[str, Any]:
    facts = dict(all_facts[0])
    for other in all_facts[1:]:
        for name in {"skipped", "used_random", "number_keys"} & other.keys():
            facts[name] |= other[name]
        if "settings" in other:
            facts["settings"] = other["settings"] | facts["settings"]
        if "traces" in other:
            facts["traces"] = facts["traces"] + other["traces"]
    return facts


def assemble(world: World, share: Share, holders: int, receivers: int) -> Snapshot:
    """The whole snapshot on the first `receivers` ranks, from the shares of the first `holders`. All ranks call it."""
    values = [piece.values for piece in share.pieces.values()]
    checksums = _checksums(values) if holders > 1 else [0] * len(values)
    labels = [(key, piece.region, checksum) for (key, piece), checksum in zip(share.pieces.items(), checksums)]
    manifest = labels, [tensor.dtype for tensor in values], share.loss, share.facts
    alone = holders == receivers == 1
    manifests = [manifest] if alone else world.gather(manifest)[:holders]
    if alone and not world.leader:
        return Snapshot()

    owners: dict[_Label, list[int]] = defaultdict(list)
    dtypes: dict[_Label, torch.dtype] = {}
    by_key: dict[Key, list[tuple[int, _Label]]] = defaultdict(list)
    for rank, (their_labels, their_dtypes, _, _) in enumerate(manifests):
        dtypes.update(zip(their_labels, their_dtypes))
        for label in their_labels:
            owners[label].append(rank)
            by_key[label[0]].append((rank, label))
    routes: dict[tuple[int, int], list[_Label]] = defaultdict(list)
    for label, ranks in owners.items():
        for target in range(receivers):
            if target not in ranks:
                routes[ranks[0], target].append(label)
    held = dict(zip(labels, values))
    _transfer(world, routes, held, dtypes)

    snapshot = Snapshot(**_merged_facts([facts for *_, facts in manifests]))
    if world.rank >= receivers:
        return snapshot
    if terms := [loss for _, _, loss, _ in manifests if loss is not None]:
        snapshot.tensors[LOSS] = scalar(sum(terms))
    position = {key[1]: place for place, key in enumerate(key for key in by_key if key[0] == "parameter")}
    # Ranks own optimizer state in no useful order; the model's order is the one that people read.
    for key in sorted(
        by_key, key=lambda key: position.get(key[1].rpartition(".")[0], -1) if key[0] == "optimizer" else -1
    ):
        add_to(snapshot, key, [Holding(rank, label[1], label[2], held[label]) for rank, label in by_key[key]])
    snapshot.parameter_names = frozenset(position)
    return snapshot
