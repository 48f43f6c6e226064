"""Where the floors of anchored steps come from, on plain numbers."""

import math

import numpy as np
import pytest

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps
from paritylab._core.keys import LOSS, Key, Kind
from paritylab._judge import policy
from paritylab._judge.floors import FloorCache, Noise, least_floors, means_the_same
from paritylab._judge.rule import judge
from paritylab._judge.rules.state import undeclared_formats
from paritylab._judge.state_floors import (
    copy_floors,
    decay_gain,
    norm_rounding,
    repeats_exactly,
    start_floors,
    update_floors,
)
from paritylab._judge.terms import Declared, Terms

U64, U32, U16 = EPSILON["fp64"], EPSILON["fp32"], EPSILON["bf16"]
W, V = Key(Kind.GRADIENT, "w"), Key(Kind.GRADIENT, "v")
WEIGHT, BUFFER = Key(Kind.PARAMETER, "w"), Key(Kind.BUFFER, "b")


def terms(**candidate):
    return Terms(Declared(), Declared(**candidate))


def gaps_of(keys=(W,), **columns):
    return Gaps.of(keys, **{"count": 1000} | columns)


def noise_of(gaps, *twins, under=None, same_forward=False):
    under = under or terms()
    least = least_floors(gaps, under, np.full(len(gaps.keys), U32), 1.0)
    return Noise(gaps, under, least, same_forward, list(twins))


def test_terms_take_the_coarser_side_and_keep_reduction_apart_from_compute():
    for both in (terms(compute="bf16"), Terms(Declared(compute="bf16"), Declared(compute="fp16"))):
        assert (both.compute, both.coarse, both.half_compute, both.policy.unit) == ("bf16", "bf16", True, U16)
    reduced = terms(reduce="fp16")
    assert (reduced.compute, reduced.coarse, reduced.half_compute, reduced.fp16) == ("fp32", "fp16", False, True)
    assert not terms(compute="tf32").fp16 and terms(compute="tf32").policy.half


def test_ranks_and_microbatches_split_alike_and_clipping_needs_both_sides():
    assert Terms(Declared(microbatches=4), Declared(ranks=2, microbatches=2)).same_split
    assert not terms(ranks=2).same_split
    one, both = terms(clips=True), Terms(Declared(clips=True), Declared(clips=True))
    assert [(each.one_clips, each.both_clip) for each in (terms(), one, both)] == [(0, 0), (1, 0), (0, 1)]


@pytest.mark.parametrize(
    ("reference", "candidate", "same"),
    [
        ("cpu fp32", "cpu bf16", True),
        ("cuda fp32", "cuda tf32", True),
        ("cuda fp16", "cuda bf16", True),
        ("cuda fp32", "cuda bf16", False),
        ("cuda fp16", "cuda tf32", False),
        ("cpu fp32", "cuda fp32", False),
    ],
)
def test_dropout_masks_on_a_gpu_depend_on_the_width_of_the_format(reference, candidate, same):
    sides = [Declared(device=side.split()[0], compute=side.split()[1]) for side in (reference, candidate)]
    assert Terms(*sides).same_masks == Terms(*reversed(sides)).same_masks == same


def test_the_least_floor_is_about_one_rounding_and_none_for_integers():
    gaps = gaps_of([W, LOSS, BUFFER, Key(Kind.BUFFER, "count")], norm=10.0)
    for compute in ("fp32", "bf16"):
        *floats, integer = least_floors(gaps, terms(compute=compute), np.array([U32, U32, U32, 0]), 1.0)
        assert all(0.1 <= floor / (10 * EPSILON[compute]) <= 4 for floor in floats) and integer == 0


def test_fp16_underflow_is_a_floor_that_loss_scaling_lowers():
    def floor(compute, scale):
        return least_floors(gaps_of(norm=0.0), terms(compute=compute), np.array([U32]), scale)[0]

    assert floor("fp16", 1.0) == 1024 * floor("fp16", 1024.0) > 0 == floor("bf16", 1.0)


@pytest.mark.parametrize(
    ("shuffled", "unshuffled", "same"), [(1e-6, None, True), (0.01, 1e-6, False), (0.01, 0.008, True)]
)
def test_a_shuffled_twin_counts_only_if_it_is_as_close_as_another(shuffled, unshuffled, same):
    assert means_the_same(gaps_of(distance=shuffled), unshuffled and gaps_of(distance=unshuffled), U32) == same


def test_carried_rows_in_another_order_rule_a_twin_out_before_the_gradients_show_it():
    keys = [W, Key(Kind.ATTRIBUTE, "lstm", "state.0")]
    reordered, plain = gaps_of(keys, distance=[1e-7, 1.0]), gaps_of(keys, distance=1e-7)
    assert not means_the_same(reordered, plain, U32)
    assert means_the_same(reordered, reordered, U32)  # state that is all noise


def test_the_floor_is_the_furthest_twin_and_never_below_the_least():
    noise = noise_of(gaps_of([W, V]), gaps_of([W, V], distance=[3e-6, 0]), gaps_of([W, V], distance=[1e-6, 0]))
    assert list(noise.floors(confirmed=True).noise) == [3e-6, noise.least[1]]


def test_only_confirmed_floors_accuse():
    gaps = gaps_of(distance=0.5)
    noise = noise_of(gaps, gaps_of(distance=1e-6))
    open_floors = noise.floors(confirmed=False)
    assert judge(gaps, open_floors, terms().policy).suspect[0]
    assert judge(gaps, noise.floors(confirmed=True), terms().policy).departed[0]


def test_a_flip_in_a_twin_excuses_noise_but_no_scale_unless_the_flip_was_one():
    def fails(candidate, twin):
        return judge(candidate, noise_of(candidate, twin).floors(confirmed=True), terms().policy).departed[0]

    changed_choice, scaled = gaps_of(distance=0.01, slope=1e-3), gaps_of(distance=0.01, slope=0.01)
    assert not fails(changed_choice, changed_choice) and fails(scaled, changed_choice) and not fails(scaled, scaled)


def test_a_gradient_that_is_all_noise_is_measured_against_the_others():
    gaps = gaps_of([W, V], norm=[1e-12, 1.0], distance=[1e-8, 0])
    for twin_distance, fails in ((1e-12, False), (1e-19, True)):
        floors = noise_of(gaps, gaps_of([W, V], distance=[twin_distance, 0], norm=gaps.norm)).floors(confirmed=True)
        assert judge(gaps, floors, terms().policy).departed[0] == fails


def test_parts_that_cancel_raise_the_floor_by_their_own_rounding():
    noise = noise_of(gaps_of([W, BUFFER]))
    before = noise.least
    noise.allow_for_microbatches([np.array([1.0, 1.0])] * 2)
    assert list(noise.least) == list(before)
    noise.allow_for_microbatches([np.array([1e4, 1e4])] * 2)
    assert 1e3 * U32 < noise.least[0] < 2e4 * U32 and noise.least[1] == before[1]


def test_a_loss_must_be_further_out_where_gradients_can_speak_for_it():
    for keys, fails in (([LOSS, W], False), ([LOSS], True)):
        gaps = gaps_of(keys, distance=[2e-5, 0][: len(keys)], count=1)
        floors = noise_of(gaps, gaps_of(keys, distance=1e-6)).floors(confirmed=True)
        assert judge(gaps, floors, terms().policy).departed[0] == fails


def cache_with(floor, norm=1.0, wide=()):
    cache, noise = FloorCache(), noise_of(gaps_of(norm=norm), gaps_of(distance=floor, norm=norm))
    noise.wide += wide
    cache.store(3, noise)
    return cache


def test_an_earlier_floor_follows_the_norm_and_accuses_nothing():
    gaps = gaps_of(norm=5.0, distance=4.0)
    floors = cache_with(1e-6).recall(4, gaps, terms())
    assert floors.noise[0] == pytest.approx(5e-6)
    assert judge(gaps, floors, terms().policy).suspect[0]


def test_the_floor_of_pure_noise_does_not_grow_with_it():
    assert [cache_with(0.5).recall(4, gaps_of(norm=norm), terms()).noise[0] for norm in (100.0, 0.5)] == [0.5, 0.25]


def test_widely_nudged_twins_speak_only_for_their_own_step():
    assert cache_with(1e-6, wide=[gaps_of(distance=0.1)]).recall(4, gaps_of(), terms()).noise[0] == 1e-6


def test_floors_are_measured_again_when_old_or_for_a_new_or_no_longer_zero_gradient():
    assert FloorCache().recall(0, gaps_of(), terms()) is None
    assert cache_with(1e-6).recall(3 + policy.FLOOR_LIFETIME, gaps_of(), terms()) is None
    assert cache_with(1e-6).recall(4, gaps_of([W, V]), terms()) is None
    assert cache_with(0.0, norm=0.0).recall(4, gaps_of(), terms()) is None
    assert cache_with(0.0, norm=0.0).recall(4, gaps_of(norm=0.0), terms()) is not None


@pytest.mark.parametrize(
    ("errors", "count", "jumped"),
    [
        ([1e-6, 1e-3], 1000, True),
        ([1e-6, 1e-3], 1, False),
        ([1e-3], 1000, False),
        ([0.0, 2e-7], 1000, False),
        ([1e-3, 1e-7, 1e-3], 1000, False),
    ],
)
def test_a_jump_is_measured_from_the_recent_errors(errors, count, jumped):
    cache = FloorCache()
    assert [cache.jumped(gaps_of(distance=error, count=count))[0] for error in errors][-1] == jumped


@pytest.mark.parametrize(
    ("key", "seen", "expected", "declared", "undeclared"),
    [
        (WEIGHT, U32, U64, {}, True),
        (WEIGHT, U16, U32, {"compute": "bf16"}, True),
        (WEIGHT, U16, U32, {"weights": "bf16"}, False),
        (WEIGHT, U64, U32, {}, False),
        (BUFFER, U16, U32, {"compute": "bf16"}, False),
        (BUFFER, U32, 0.0, {}, False),
    ],
)
def test_a_coarser_format_must_be_declared(key, seen, expected, declared, undeclared):
    assert (
        undeclared_formats(gaps_of([key]), np.array([seen]), np.array([expected]), terms(**declared))[0] == undeclared
    )


@pytest.mark.parametrize(
    ("floors", "seen", "passes", "fails"),
    [(copy_floors, U32, 0.0, 1e-12), (copy_floors, U16, U16 / 2, 2 * U16), (start_floors, U32, 2 * U32, 1e-4)],
)
def test_a_copy_is_exact_but_for_a_cast_and_a_start_but_for_its_initialiser(floors, seen, passes, fails):
    gaps = gaps_of([WEIGHT] * 2, distance=[passes, fails])
    ruling = judge(gaps, floors(gaps, np.full(2, seen), np.full(2, U32)), terms().policy)
    assert list(ruling.departed) == [False, True]


def test_a_global_norms_rounding_grows_with_its_terms_until_the_format_is_coarser():
    assert U32 < norm_rounding(U32, 10) < norm_rounding(U32, 1e6) < norm_rounding(U32, 1e9) < 1e-3
    assert norm_rounding(U16, 1e9) == U16


def test_the_gain_covers_one_minus_beta_formed_in_fp32():
    for beta in (0.9, 0.999, 0.9999):
        error = abs((1 - float(np.float32(beta))) / (1 - beta) - 1)
        assert error <= policy.UPDATES.margin * decay_gain([0.0, beta, 1.0]) * U32 < 1e-2
    assert decay_gain([]) == decay_gain([0.5])


def update_fails(unit, change, slope, *, shares=0.0, noise=0.0, spread=100, aligned=1e-4, under=None):
    """For a weight of norm 1, whose error is a `slope` along its `change`, and `noise` across it."""
    distance = math.hypot(slope * change, noise)
    gaps = gaps_of([WEIGHT], distance=distance, span=change, slope=slope, peak=distance / spread, aligned=aligned)
    floors = update_floors(gaps, np.array([unit]), np.array([change]), under or terms(), 2.0, shares)
    return judge(gaps, floors, policy.UPDATES).failed[0]


@pytest.mark.parametrize("slope", [-1.0, -2.0, 1.0], ids=["still", "uphill", "doubled"])
def test_a_wrong_update_within_one_rounding_of_a_bf16_weight_shows_in_its_slope(slope):
    assert update_fails(U16, U16 / 4, slope)
    assert not update_fails(U16, U16 / 4, slope, spread=1)  # one element, which may have been rounded the other way


def test_rounding_of_the_weight_or_of_a_decay_factor_is_no_wrong_update():
    assert not update_fails(U16, U16 / 4, 0.01, noise=U16 / 4)
    assert not update_fails(U32, 1e-5, U32 / 1e-5, aligned=1.0)
    assert update_fails(U32, 1e-5, U32 / 1e-5)


def test_noise_that_twins_found_in_an_update_excuses_only_as_much():
    assert update_fails(U32, 0.01, 0.0, noise=1e-4)
    assert not update_fails(U32, 0.01, 0.0, noise=1e-4, shares=0.01)
    assert update_fails(U32, 0.01, 0.05, noise=1e-4, shares=0.01)


def test_declared_half_weights_may_be_rounded_though_stored_in_fp32():
    assert update_fails(U32, 1e-3, 0.0, noise=U16 / 4)
    assert not update_fails(U32, 1e-3, 0.0, noise=U16 / 4, under=terms(weights="bf16"))


@pytest.mark.parametrize(
    ("distances", "whole", "exact"),
    [
        ([0.01, 0, 0, 0], True, True),
        ([0.01, 0, 0, 0], False, False),
        ([0.01, 0, 0, 1e-8], True, False),
        ([0.01, 0.01, 0.01, 0], True, False),
    ],
    ids=["alone", "sharded", "other momentum", "other kernels"],
)
def test_a_noisy_optimizer_gets_no_floor_where_it_repeats_its_bits(distances, whole, exact):
    keys = [WEIGHT, Key(Kind.PARAMETER, "u"), Key(Kind.PARAMETER, "v"), Key(Kind.OPTIMIZER, "w", "momentum")]
    shares = np.array([0.02, 0.02, 0.02, 0])
    assert repeats_exactly(gaps_of(keys, distance=distances), np.full(4, whole), shares)[0] == exact


def test_running_statistics_in_fp16_may_be_off_by_one_rounding_but_not_by_half_a_percent():
    half = terms(compute="fp16")
    for error, departs in ((EPSILON["fp16"], False), (0.005, True)):
        gaps = gaps_of([BUFFER], distance=error, norm=1.0, count=4)
        noise = Noise(gaps, half, least_floors(gaps, half, np.array([EPSILON["fp16"]]), 1.0), True)
        assert judge(gaps, noise.floors(confirmed=True), half.policy).departed[0] == departs
