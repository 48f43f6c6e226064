"""Seeded properties of the measurements and the sketches."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from paritylab._core.keys import Key, Kind
from paritylab._core.world import World
from paritylab._measure import sums
from paritylab._measure.checksums import device_checksums
from paritylab._measure.measuring import Meter
from paritylab._measure.sketch import SIZE, host_sketch, sketch
from paritylab._measure.snapshot import Facts, Holding, Snapshot
from paritylab._measure.sums import Pair, Wanted, distance
from paritylab._measure.trace import Trace, Tracer
from paritylab._state import Region, Shard

seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)
seeds = st.integers(0, 2**31)
# Small CPU tensors take another path than large ones, which go in chunks.
sizes = st.sampled_from([1, 7, 4096, 4097, 140_000])


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def whole(tensor):
    return sketch(Shard(tensor, Region(tuple(tensor.shape))))


KEY = Key(Kind.GRADIENT, "w")


def snapshot(tensors, regions=None, key=KEY):
    """One tensor, or one for each rank, of which each rank holds its region."""
    tensors = tensors if isinstance(tensors, list) else [tensors] * len(regions or [0])
    regions = regions or [Region(tuple(tensor.shape)) for tensor in tensors]
    holdings = [Holding(rank, region, tensors[0].dtype, True, 0) for rank, region in enumerate(regions)]
    values = {(key, rank): region.of(tensors[rank]) for rank, region in enumerate(regions)}
    return Snapshot(World.alone(), {key: holdings}, values, Facts())


def measure(candidate, reference, key=KEY, **options):
    sides = [side if isinstance(side, Snapshot) else snapshot(side, key=key) for side in (candidate, reference)]
    return Meter(World.alone())(*sides, [key], **options)


@seeded
@given(seeds, sizes, st.sampled_from([1e-25, 1e-6, 1.0, 1e22]))
def test_distances_match_float64_at_any_magnitude(seed, size, magnitude):
    reference = normal(seed, size) * magnitude
    candidate = reference + 0.01 * magnitude * normal(seed + 1, size)
    gaps = measure(candidate, reference)
    difference = candidate.double() - reference.double()
    assert gaps.distance[0] == pytest.approx(float(difference.norm()), rel=1e-4, abs=0)
    assert gaps.norm[0] == pytest.approx(float(reference.double().norm()), rel=1e-4, abs=0)
    assert gaps.peak[0] == pytest.approx(float(difference.abs().max()), rel=1e-5, abs=0)


@seeded
@given(seeds, sizes, st.floats(1e-4, 2.0))
def test_a_pure_scale_is_all_slope(seed, size, excess):
    reference = normal(seed, size)
    gaps = measure(reference * (1 + excess), reference)
    assert gaps.slope[0] == pytest.approx(excess, rel=2e-3)
    assert gaps.residual[0] <= 2e-3 * gaps.distance[0]  # the root of a difference of fp32 sums


@seeded
@given(seeds, sizes, st.sampled_from([0.0, 1e-4, 1e-2]))
def test_excess_is_the_atol_at_which_allclose_turns(seed, size, rtol):
    reference = normal(seed, size)
    candidate = reference + 0.1 + 0.01 * normal(seed + 1, size)
    needed = measure(candidate, reference, wanted=Wanted([rtol])).excess[0, 0]
    assert torch.allclose(candidate, reference, rtol, needed * 1.001)
    assert not torch.allclose(candidate, reference, rtol, needed * 0.999)


@seeded
@given(seeds, sizes, st.sampled_from([0.0, -1.0, 2.0]))
def test_with_an_origin_the_slope_is_that_of_the_change(seed, size, factor):
    origin, change = normal(seed, size), 0.01 * normal(seed + 1, size).sign()
    gaps = measure(origin + factor * change, origin + change, origin=snapshot(origin))
    assert gaps.slope[0] == pytest.approx(factor - 1, abs=1e-3)
    assert gaps.span[0] == pytest.approx(float(change.norm()), rel=1e-3)


@st.composite
def shardings(draw, shape):
    """Whole, or cut by rows, columns or flat ranges, with empty shards too; perhaps with two replicas of each."""
    dim = draw(st.sampled_from([None, 0, 1, "flat"]))
    regions = [Region(shape)]
    if dim is not None:
        length = math.prod(shape) if dim == "flat" else shape[dim]
        cuts = [0, *sorted(draw(st.lists(st.integers(0, length), min_size=1, max_size=3))), length]
        regions = [
            Region.span(shape, a, b - a)
            if dim == "flat"
            else Region(shape, *[[(a, 0), (b - a, shape[1])], [(0, a), (shape[0], b - a)]][dim])
            for a, b in itertools.pairwise(cuts)
        ]
    return regions * draw(st.integers(1, 2))


@settings(seeded, max_examples=100)
@given(seeds, st.sampled_from([(5, 3), (110, 90)]), st.data())
def test_sums_over_any_sharding_equal_those_of_the_whole(seed, shape, data):
    origin = normal(seed, *shape)
    reference = origin + 0.1 * normal(seed + 1, *shape)
    candidate = 1.01 * reference + 0.01 * normal(seed + 2, *shape)
    ours, theirs, wanted = data.draw(shardings(shape)), data.draw(shardings(shape)), Wanted([1e-3, 0.1])
    theirs = data.draw(st.sampled_from([ours, theirs]))
    expected = measure(candidate, reference, origin=snapshot(origin), wanted=wanted)
    found = measure(
        snapshot(candidate, ours), snapshot(reference, theirs), origin=snapshot(origin, theirs), wanted=wanted
    )
    for column in ("distance", "norm", "count", "peak", "span", "slope", "aligned", "excess", "rank"):
        np.testing.assert_allclose(getattr(found, column), getattr(expected, column), 1e-4, 1e-6, err_msg=column)


def test_terms_of_a_sum_are_added_before_they_are_measured():
    terms = [normal(0, 6), normal(1, 6)]
    partial = snapshot(terms, [Region((6,), summand_of=number) for number in range(2)])
    assert measure(partial, sum(terms)).distance[0] == 0


@pytest.mark.parametrize("wrong", [0, 1, 2])
def test_the_replica_that_is_furthest_off_counts_and_is_named(wrong):
    gaps = measure([torch.ones(4) + (rank == wrong) for rank in range(3)], torch.ones(4))
    assert (gaps.distance[0], gaps.norm[0], gaps.rank[0]) == (2, 2, wrong)


@pytest.mark.parametrize("size", [4, 5000])
def test_the_side_that_is_not_finite_is_known(size):
    sound, spoiled = torch.ones(size), torch.ones(size).index_fill(0, torch.tensor([2]), math.nan)
    for candidate, reference in ((sound, spoiled), (spoiled, sound)):
        gaps = measure(candidate, reference)
        assert (gaps.candidate_finite[0], gaps.reference_finite[0]) == (candidate is sound, reference is sound)
        assert gaps.error[0] == gaps.peak[0] == math.inf and gaps.slope[0] == 0


def test_other_shapes_are_infinitely_far_and_empty_tensors_agree():
    assert measure(torch.ones(2, 3), torch.ones(3, 2)).distance[0] == math.inf
    assert measure(torch.ones(0, 3), torch.ones(0, 3)).distance[0] == 0


@seeded
@given(seeds, st.booleans(), st.sampled_from([0.0, 1e-6, 0.1]))
def test_the_formulas_for_devices_give_the_hosts_sums(seed, from_origin, error):
    origin, wanted = normal(seed, 300), Wanted([1e-2])
    reference = origin + 0.01 * normal(seed + 1, 300)
    pair = Pair(reference * (1 + error), reference, origin if from_origin else None)
    on_device = sums._on_device([pair], wanted).numpy()[0]
    on_host = sums._small_on_host([sums._as_arrays(pair)], wanted)[0]
    np.testing.assert_allclose(on_device, on_host, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("size", [4, 5000])
def test_non_finite_values_agree_only_with_their_like(size):
    masked = torch.ones(size).index_fill(0, torch.tensor([1]), -math.inf).index_fill(0, torch.tensor([2]), math.nan)
    assert distance(masked, masked.clone()) == 0
    assert distance(masked, torch.ones(size)) == distance(torch.ones(size), torch.ones(size + 1)) == math.inf


def test_other_dtypes():
    assert distance(torch.tensor([2**40 + 1]), torch.tensor([2**40])) == 1
    assert distance(torch.tensor([3 + 4j]), torch.tensor([0j])) == 5
    assert distance(torch.tensor([True]), torch.tensor([False])) == 1
    assert distance(torch.empty(0, 3), torch.empty(0, 3)) == 0


@settings(seeded, max_examples=10)
@given(seeds, st.integers(1, 599), st.integers(1, 699))
def test_sketches_of_shards_add_up(seed, row, column):
    tensor, cut = normal(seed, 600, 700), row * column
    shape = tuple(tensor.shape)
    layouts = [
        [Region(shape, (0, 0), (row, 700)), Region(shape, (row, 0), (600 - row, 700))],
        [Region(shape, (0, 0), (600, column)), Region(shape, (0, column), (600, 700 - column))],
        [Region.span(shape, 0, cut), Region.span(shape, cut, tensor.numel() - cut)],
    ]
    for regions in layouts:
        torch.testing.assert_close(
            sum(sketch(Shard(at.of(tensor), at)) for at in regions), whole(tensor), rtol=0, atol=1e-3
        )
    flat = tensor.numpy().reshape(-1)
    np.testing.assert_allclose(host_sketch(flat[:cut], 0) + host_sketch(flat[cut:], cut), whole(tensor), atol=1e-3)


@pytest.mark.parametrize("kind", ["noise", "shift", "rank one", "single element"])
def test_a_sketch_keeps_the_size_of_any_kind_of_error(kind):
    error = {
        "noise": normal(1, 1024, SIZE),
        "shift": torch.ones(1024, SIZE),
        "rank one": normal(1, 1024, 1) * normal(2, 1, SIZE),
        "single element": torch.zeros(1024 * SIZE).index_fill(0, torch.tensor([654_321]), 1),
    }[kind]
    assert float(whole(error).norm()) == pytest.approx(float(error.norm()), rel=0.12)


def test_device_checksums_tell_sign_and_order():
    tensor = normal(0, 8, 8)
    assert len(set(device_checksums([tensor, -tensor, tensor.T, tensor.flip(0), tensor.clone()]))) == 4


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__.strip("_"))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("shape", [(4, 32), (4, 3, 32), (4, 3, 5, 5)])
def test_module_traces_use_no_matrix_product_on_a_device_where_it_could_run_in_tf32(shape):
    def products(device):
        tracer, trace = Tracer({"": (module := torch.nn.Identity())}), Trace(0)
        with Calls() as calls, tracer.tracing(trace, 1.0):
            module(torch.ones(shape, device=device))
        assert trace.outputs
        return calls.names & {"linear", "matmul", "mm", "bmm", "addmm", "mv", "einsum", "tensordot", "inner"}

    assert products("cpu") and not products("meta")
