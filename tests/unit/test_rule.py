"""The one rule, the settings and blindness, on plain numbers."""

import ast
import math
import sys

import numpy as np
import pytest
from helpers import ROOT

from paritylab._core.gaps import Gaps
from paritylab._core.keys import Key, Kind
from paritylab._judge import policy
from paritylab._judge.history import Blindness
from paritylab._judge.rule import Floors, judge
from paritylab._judge.rules.state import differing_settings

FP32, BF16 = policy.POLICIES["fp32"], policy.POLICIES["bf16"]
W, V = Key(Kind.GRADIENT, "w"), Key(Kind.GRADIENT, "v")


def ruled(rules, distance, noise, *, slope=0.0, count=1000, norm=1.0, **floors):
    gaps = Gaps.of([W], distance=distance, slope=slope, count=count, norm=norm)
    return judge(gaps, Floors(noise=np.array([noise]), **floors), rules)


def outcome(*numbers, **more):
    ruling = ruled(*numbers, **more)
    return "departed" if ruling.departed[0] else "suspect" if ruling.suspect[0] else "clear"


def test_the_judge_imports_no_tensor_or_process():
    def imported(module):
        nodes = list(ast.walk(ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text())))
        names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        return names | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}

    reached = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("paritylab/_judge/**/[a-z]*.py")
    ]
    libraries = set()
    for module in reached:
        for name in imported(module) - {"paritylab._judge", *reached}:
            reached.append(name) if name.startswith("paritylab") else libraries.add(name.partition(".")[0])
    assert {module.split(".")[1] for module in reached} == {"_judge", "_core"}
    assert libraries - sys.stdlib_module_names == {"numpy"}
    assert not libraries & {"subprocess", "multiprocessing", "threading", "os"}


@pytest.mark.parametrize("name", policy.POLICIES)
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_an_error_departs_at_the_margin_over_its_floor_at_any_magnitude(name, size):
    rules = policy.POLICIES[name]
    noise = rules.unit * size
    assert outcome(rules, 0.99 * rules.margin * noise, noise, norm=size) == "clear"
    assert outcome(rules, 1.01 * rules.margin * noise, noise, norm=size) == "departed"


def test_a_floor_of_zero_passes_only_equal_values_and_no_floor_passes_infinity():
    assert (outcome(FP32, 0.0, 0.0), outcome(FP32, 1e-30, 0.0)) == ("clear", "departed")
    assert outcome(FP32, math.inf, 1e30, ceiling=math.inf) == "departed"


def test_an_allowance_is_a_limit_and_gets_no_margin():
    assert [outcome(FP32, error, 1e-7, allowance=0.1) for error in (0.099, 0.101)] == ["clear", "departed"]


def test_below_the_ceiling_a_failure_is_only_a_suspect():
    assert [outcome(FP32, error, 1e-7, ceiling=0.1) for error in (1e-7, 0.05, 0.2)] == ["clear", "suspect", "departed"]


def test_a_tensor_of_few_elements_has_the_wide_margin_and_no_slope():
    few = policy.FEW_ELEMENTS - 1
    assert [outcome(BF16, 0.06, 0.01, count=count) for count in (few, few + 1)] == ["clear", "departed"]
    assert [outcome(FP32, 0.1, 1, slope=0.1, along=0, count=n) for n in (few, few + 1)] == ["clear", "departed"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_pure_scale_departs_below_a_floor_that_a_flip_has_raised(sign):
    ruling = ruled(FP32, 1e-3, 0.01, slope=sign * 1e-3, along=1e-7)
    assert ruling.departed[0] and ruling.by_scale[0]
    assert ruling.tightest[0] == pytest.approx(FP32.scale_margin * 1e-7) and ruling.tightest[0] < ruling.limit[0]


@pytest.mark.parametrize(
    "excuse",
    [{"along": 1e-3}, {"along": math.inf}, {"distance": 2e-3}, {"norm": 0.0}],
    ids=["twins scale it too", "no slope is judged", "it is impure", "nothing to scale"],
)
def test_what_excuses_a_slope(excuse):
    assert outcome(FP32, **{"distance": 1e-3, "noise": 0.01, "slope": 1e-3, "along": 1e-7} | excuse) == "clear"


def test_a_half_precision_slope_counts_only_beyond_a_few_roundings():
    found = [outcome(BF16, units * BF16.unit, 1, slope=units * BF16.unit, along=0) for units in (1, 8)]
    assert found == ["clear", "departed"]


def test_an_update_that_is_missing_departs_however_impure():
    assert outcome(policy.UPDATES, 3.0, 10.0, slope=-1.0, along=0) == "departed"
    assert outcome(policy.UPDATES, 3.0, 10.0, slope=-0.5, along=0) == "clear"


def settings_apart(seen, expected, trained=("w",)):
    found = differing_settings({"w": seen}, {"w": expected}, trained)
    return {key.entry: gap for key, gap in found.items()}


@pytest.mark.parametrize(
    ("seen", "expected", "gaps"),
    [
        ({"lr": 0.2}, {"lr": 0.1}, {"lr": 1.0}),
        ({"weight_decay": 0}, {"weight_decay": 1e-9}, {"weight_decay": 1.0}),
        ({"weight_decay": 0.01}, {"weight_decay": 0}, {"weight_decay": 1.0}),
        ({"betas": (0.9, 0.5)}, {"betas": (0.9, 1.0)}, {"betas": 0.5}),
        ({"amsgrad": True}, {"amsgrad": False}, {"amsgrad": 1.0}),
        ({"line_search_fn": "strong_wolfe"}, {"line_search_fn": None}, {"line_search_fn": math.inf}),
        ({"lr": float(np.float32(0.1))}, {"lr": 0.1}, {}),
        ({"fused": True, "initial_lr": 1}, {"fused": None, "initial_lr": 2}, {}),
        ({"bias_correction": True}, {"amsgrad": False}, {}),
    ],
)
def test_settings(seen, expected, gaps):
    assert settings_apart(seen, expected) == pytest.approx(gaps)


def test_a_setting_matters_only_where_it_acts():
    assert not settings_apart({"lr": 1}, {"lr": 2}, trained=())
    for decay in (0, 0.1):
        seen, expected = ({"weight_decay": decay, "decoupled_weight_decay": kind} for kind in (True, False))
        assert bool(settings_apart(seen, expected)) == bool(decay)


def test_a_parameter_in_the_wrong_group_is_named_alone():
    decayed, exempt = {"weight_decay": 0.1}, {"weight_decay": 0.0}
    found = differing_settings({"w": decayed, "b": decayed}, {"w": decayed, "b": exempt}, ["w", "b"])
    assert list(found) == [Key(Kind.SETTING, "b", "weight_decay")]


def one_step(blindness, floor, error=0.0, norm=1.0, count=100, along=math.inf):
    """`W` has this relative floor and error, beside a sound `V`."""
    gaps = Gaps.of([W, V], distance=[error * norm, 0], norm=[norm, 1.0], count=[count, 100])
    ruling = judge(gaps, Floors(noise=np.array([floor * norm, 1e-3]), along=along), BF16)
    return blindness.add(ruling, ~ruling.failed, BF16.margin)


def test_a_large_error_that_was_cleared_is_doubtful_unless_the_gradient_hardly_matters():
    assert one_step(Blindness(), 0.5, error=0.5) == [W]
    assert one_step(Blindness(), 0.5, error=0.01) == []
    assert one_step(Blindness(), 0.01, error=0.5) == []  # it departed
    assert one_step(Blindness(), 0.5, error=0.5, norm=1e-6) == []
    assert one_step(Blindness(), 0.5, error=0.5, count=1) == []
    assert one_step(Blindness(), 0.05, error=0.3, count=8) == [W]  # it passed only because it is small


@pytest.mark.parametrize(
    ("floors", "along", "blind"),
    [([0.5, 0.5, 0.01], math.inf, [W]), ([0.5, 0.01, 0.01], math.inf, []), ([0.5, 0.5, 0.5], 1e-3, [])],
)
def test_a_gradient_is_blind_if_doubling_it_would_pass_both_tests_at_most_steps(floors, along, blind):
    blindness = Blindness()
    for floor in floors:
        one_step(blindness, floor, along=along)
    assert blindness.mostly_blind() == blind
