"""Sketches and checksums taken for many tensors at once."""

import pytest
import torch

from paritylab._measure import checksums
from paritylab._measure.sketch import sketch, sketches
from paritylab._state import Region, Shard


def shards_of_every_layout():
    generator, found = torch.Generator().manual_seed(0), []
    for shape in [(6, 7), (60, 70), (600, 500)]:
        rows, columns = shape
        regions = [
            Region(shape),
            Region(shape),
            Region(shape, (2, 0), (rows - 3, columns)),
            Region(shape, (1, 3), (rows - 1, 2)),
            Region(shape, (rows, 0), (0, columns)),
            Region(shape, (0, columns), (rows, 0)),
            Region.span(shape, 5, rows * columns - 9),
            Region.span(shape, 0, 0),
        ]
        for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64):
            found += [Shard(at.of((3 * torch.randn(shape, generator=generator)).to(dtype)), at) for at in regions]
        found.append(Shard(torch.randn(columns, rows, generator=generator).T, Region(shape)))
    return [*found, Shard(torch.tensor(2.0), Region(())), Shard(torch.empty(0, 3), Region((0, 3)))]


def test_sketches_on_the_host_are_those_of_each_shard_and_share_no_memory_with_it():
    shards = shards_of_every_layout()
    expected, found = [sketch(shard).clone() for shard in shards], sketches(shards)
    for shard in shards:
        shard.values.zero_()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def bit_sum_by_definition(tensor):
    word = torch.uint8 if tensor.element_size() % 4 else torch.int32
    total = 0
    for position, bits in enumerate(tensor.contiguous().view(-1).view(word).tolist(), 1):
        weight = (position * 0x2545F4914F6CDD1D + 2**63) % 2**64 - 2**63
        total += ((weight ^ (weight >> 29)) * 0x1B03738712FAD5C9 | 1) * bits
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("chunk", [16, 256, 2**24])
def test_bit_sums_do_not_depend_on_how_tensors_are_stacked(chunk, monkeypatch):
    monkeypatch.setattr(checksums, "CHUNK", chunk)
    values = 9 * torch.randn(5, 6, 7, generator=torch.Generator().manual_seed(0))
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.bool, torch.complex64
    tensors = [
        part for dtype in dtypes for part in (*values.to(dtype), values.to(dtype)[0].T, values.to(dtype)[0, 0, 0])
    ]
    assert checksums.device_checksums(tensors) == list(map(bit_sum_by_definition, tensors))
