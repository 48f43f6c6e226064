"""Judging two runs that go their own way, on plain numbers. The cases lie well clear of the constants."""

import numpy as np
import pytest

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps
from paritylab._core.keys import LOSS, Key, Kind
from paritylab._judge import drift_floors, policy
from paritylab._judge.rule import judge
from paritylab._judge.rules.backward import loss_reported_differently
from paritylab._judge.rules.drift import drifted_apart
from paritylab._judge.terms import Declared, Terms

GRADIENTS, WEIGHTS = ([Key(kind, name) for name in "abcde"] for kind in (Kind.GRADIENT, Kind.PARAMETER))
FIRST = GRADIENTS[0]


def terms(**candidate):
    return Terms(Declared(), Declared(**candidate))


def step(errors=0.0, *, slopes=0.0, loss=0.0, weights=0.0, norms=1.0, rank=np.nan):
    """The gaps of a loss, five gradients and their weights. `errors` are relative to the gradients' `norms`."""

    def column(of_loss, of_gradients, of_weights):
        return np.concatenate([[of_loss], np.broadcast_to(of_gradients, 5), np.full(5, of_weights)])

    return Gaps.of(
        [LOSS, *GRADIENTS, *WEIGHTS],
        distance=column(loss, np.multiply(errors, norms), weights),
        slope=column(0, slopes, 0),
        norm=column(1, norms, 1),
        count=column(1, 1000, 1000),
        rank=column(np.nan, rank, np.nan),
    )


def in_first(value, others=0.0):
    return [value, *[others] * 4]


def last_ruling(*steps, twin=None, **declared):
    history, under = drift_floors.DriftHistory(Gaps.of(WEIGHTS, count=1000)), terms(**declared)
    for gaps in steps:
        ruling = judge(gaps, history.floors(gaps, under, twin, EPSILON["fp32"]), under.policy)
        history.advance(gaps, under.policy.noise_share)
    return ruling


def outcome(*steps, key=FIRST, **more):
    ruling = last_ruling(*steps, **more)
    at = ruling.gaps.positions[key]
    return "departed" if ruling.departed[at] else "suspect" if ruling.suspect[at] else "clear"


DRIFTED = step(1e-3, weights=1e-4)


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize("compute", ["fp32", "fp16", "bf16"])
def test_rounding_is_clear_and_a_doubled_gradient_departs(compute, smooth):
    unit = EPSILON[compute]
    healthy = step(2 * unit, loss=unit / 2)
    assert not last_ruling(healthy, healthy, compute=compute, smooth=smooth).failed.any()
    doubled = step(in_first(1.0, unit), slopes=in_first(1.0))
    assert outcome(healthy, doubled, compute=compute, smooth=smooth) == "departed"


def test_half_precision_noise_in_most_gradients_may_scale_one_at_the_first_step():
    half = {"compute": "bf16", "smooth": True}
    assert outcome(step(in_first(0.36, 0.08), slopes=in_first(-0.35)), **half) == "suspect"
    assert outcome(step(in_first(0.36, 0.01), slopes=in_first(-0.35)), **half) == "departed"
    assert outcome(step(in_first(1.0, 0.08), slopes=in_first(1.0)), **half) == "departed"
    assert outcome(step(0.4), **half) == "departed"


def test_what_a_flip_could_do_is_allowed_for_but_is_no_floor():
    ruling = last_ruling(step(in_first(0.01)))
    assert not ruling.failed.any() and ruling.floors.noise[1] < 1e-3 < ruling.limit[1]
    assert outcome(step(in_first(0.01)), smooth=True) == "departed"


def test_a_small_pure_scale_departs_within_the_allowance_for_flips():
    assert outcome(step(in_first(0.01), slopes=in_first(0.01))) == "departed"


@pytest.mark.parametrize("smooth", [True, False])
def test_drift_may_grow_steadily_to_any_size_but_not_jump(smooth):
    growing = [step(error, weights=error / 10) for error in 1e-7 * 2.0 ** np.arange(22)]
    assert {outcome(*growing[:count], smooth=smooth) for count in range(1, 23)} == {"clear"}
    assert outcome(*growing[:3], growing[-1], smooth=smooth) == ("departed" if smooth else "suspect")


def test_a_jump_in_many_gradients_of_drifted_runs_may_be_a_flip_but_not_one_in_a_single_gradient():
    assert outcome(DRIFTED, step(0.4)) == "suspect"
    assert outcome(DRIFTED, step(in_first(0.4, 1e-3))) == "departed"


def test_no_flip_scales_every_gradient_or_parts_the_replicas():
    assert outcome(DRIFTED, step(0.5, slopes=0.5)) == "departed"
    assert outcome(DRIFTED, step(0.4, rank=1)) == "departed"


def test_a_twins_drift_is_a_measured_floor():
    assert outcome(step(0.4)) == "departed"
    ruling = last_ruling(step(0.4), twin=step(0.2))
    assert not ruling.failed.any() and ruling.floors.noise[1] == pytest.approx(0.2)


def test_a_gradient_that_is_truly_zero_may_be_all_error_but_not_as_large_as_the_others():
    assert outcome(step(in_first(3.0), norms=in_first(1e-9, 1.0)), smooth=True) == "clear"
    assert outcome(step(in_first(1e8), norms=in_first(1e-9, 1.0)), smooth=True) == "departed"


def test_the_loss_may_move_as_far_as_the_weights_drift_can_move_it():
    apart = step(1e-3, loss=5e-4)
    assert outcome(apart, key=LOSS) == "departed"
    assert outcome(DRIFTED, apart, key=LOSS) == "clear"
    assert outcome(DRIFTED, step(1e-3, loss=0.5), key=LOSS) == "departed"


def test_a_counter_must_be_exact():
    counter = Key(Kind.OPTIMIZER, "a", "step")
    assert outcome(Gaps.of([counter], distance=1.0, norm=1e5), key=counter) == "departed"


def test_losses_that_differ_beside_equal_gradients_are_only_reported_otherwise():
    assert loss_reported_differently(step(1e-7, loss=0.5))
    assert not loss_reported_differently(step(0.3, loss=0.5))
    assert not loss_reported_differently(Gaps.of([LOSS], distance=0.5))


def test_runs_that_have_drifted_far_are_blind():
    assert [drifted_apart(last_ruling(step(error), step(error))) for error in (0.01, 0.6)] == [False, True]


def test_each_kind_of_tensor_is_padded_by_its_own_kind():
    keys = [*GRADIENTS[:2], Key(Kind.OPTIMIZER, "a", "exp_avg"), Key(Kind.OPTIMIZER, "a", "exp_avg_sq"), WEIGHTS[0]]
    padded = drift_floors.padded_norms(Gaps.of(keys, norm=[0.0, 100.0, 1.0, 0.0, 5.0]), 0.01)
    assert list(padded) == [1.0, 101.0, 1.01, 0.0, 5.0]


def test_an_update_is_judged_only_where_the_gradient_is_real_and_agrees():
    gaps = step([1e-6, 0.3, 1e-6, 1e-6, 1e-6], norms=[1, 1, 1e-9, 1, 1])
    assert drift_floors.settled_gradients(gaps, terms()) == {"a": True, "b": False, "c": False, "d": True, "e": True}


@pytest.mark.parametrize(
    ("error", "slope", "settled", "fails"),
    [(1.0, -1.0, True, True), (0.1, 0.1, True, True), (0.1, 0.0, True, False), (2.0, -2.0, False, False)],
    ids=["missing", "longer", "noise that Adam magnified", "unsettled"],
)
def test_only_a_gross_or_scaled_update_departs(error, slope, settled, fails):
    updates = Gaps.of(WEIGHTS[:1], distance=error * 0.01, norm=0.01, slope=slope, count=1000)
    floors = drift_floors.update_floors(updates, np.ones(1), np.array([settled]), terms())
    assert judge(updates, floors, policy.UPDATES).departed[0] == fails
