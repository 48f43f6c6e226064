"""Digests of a tensor's bits, taken where the tensor lives."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from paritylab._core.digests import digest_of
from paritylab._core.trees import as_bytes
from paritylab._measure.batching import CHUNK, joined, stacks


def bytes_of(values: Tensor) -> Tensor:
    dense = values.resolve_conj().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # a single element may have any stride


def _word(tensor: Tensor) -> torch.dtype:
    return torch.uint8 if tensor.element_size() % 4 else torch.int32


def _weights(start: int, count: int, device: torch.device) -> Tensor:
    weights = torch.arange(start + 1, start + 1 + count, device=device).mul_(0x2545F4914F6CDD1D)
    return weights.bitwise_xor_(weights >> 29).mul_(0x1B03738712FAD5C9).bitwise_or_(1)


def _weighted_sums(groups: list[list[Tensor]], chunk: int) -> list[Tensor]:
    """For each group of like tensors, a vector of their sums. All are on one device, and share the weights."""
    lengths = [group[0].nbytes // _word(group[0]).itemsize for group in groups]
    totals: dict[int, Tensor] = {}
    for start in range(0, max(lengths), chunk):
        weights = _weights(start, min(chunk, max(lengths) - start), groups[0][0].device)
        for index, (group, length) in enumerate(zip(groups, lengths)):
            if start < length:
                each, word = length // group[0].numel(), _word(group[0])
                words = (bytes_of(s).view(word).view(len(s), -1) for s in stacks(group, start // each, chunk // each))
                sums = joined([(rows * weights[: rows.shape[1]]).sum(1) for rows in words])
                totals[index] = totals[index].add_(sums) if start else sums
    return [totals[i] if i in totals else g[0].new_zeros(len(g), dtype=torch.int64) for i, g in enumerate(groups)]


@torch.no_grad()
def bit_sums(tensors: Sequence[Tensor], chunk: int = 0) -> list[Tensor]:
    """Sums of the bit patterns under odd, scrambled weights, so that order counts. They stay on their devices."""
    alike: dict[torch.device, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, tensor in enumerate(tensors):
        alike[tensor.device][tensor.dtype, tensor.shape].append(index)
    found: dict[int, Tensor] = {}
    for groups in alike.values():
        sums = _weighted_sums([[tensors[index] for index in indices] for indices in groups.values()], chunk or CHUNK)
        for indices, vector in zip(groups.values(), sums):
            found.update(zip(indices, vector))
    return [found[index] for index in range(len(tensors))]


def device_checksums(tensors: list[Tensor], chunk: int = 0) -> list[int]:
    """`bit_sums` on the host, with one transfer for all."""
    return torch.stack([total.to(tensors[0].device) for total in bit_sums(tensors, chunk)]).tolist() if tensors else []


def is_summed(tensor: Tensor) -> bool:
    """Whether its checksum is its bit sum. Otherwise it is its `host_digest`."""
    return not tensor.is_cpu and tensor.numel() > 0


def host_digest(tensor: Tensor) -> int:
    return digest_of(as_bytes(tensor) if tensor.numel() else b"")


def checksums(tensors: list[Tensor], chunk: int = 0) -> list[int]:
    summed = {index: tensor for index, tensor in enumerate(tensors) if is_summed(tensor)}
    sums = dict(zip(summed, device_checksums(list(summed.values()), chunk)))
    return [sums[index] if index in sums else host_digest(tensor) for index, tensor in enumerate(tensors)]
