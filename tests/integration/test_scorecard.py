"""A quick subset of benchmarks/scorecard.py: each kind of fault once, in the model families by turns."""

import pytest
from cases.families import FAMILIES
from cases.faults import FAULTS, Bed
from cases.healthy import HEALTHY
from cases.recorded import diff_of
from scorecard import score_fault, score_healthy, score_recorded

FAMILY = {family.name: family for family in FAMILIES}
TURNS = [FAMILY[name] for name in ("mlp", "transformer", "recurrent", "conv", "experts")]
SLOW = ("deepspeed", "four", "long sums")


def chosen(cases):
    kept = [case for case in cases if not any(word in case.name for word in SLOW)]
    return [pytest.param(case, turn, id=case.name) for turn, case in enumerate(kept)]


def bed(turn, precision):
    return Bed(TURNS[turn % len(TURNS)], 50 + turn, ("adamw", "sgd")[turn % 2], precision)


@pytest.mark.parametrize(("fault", "turn"), chosen(FAULTS))
def test_fault_is_found_at_its_step_and_tensor_with_its_signature(fault, turn):
    row = score_fault(fault, bed(turn, fault.precisions[turn % len(fault.precisions)]))
    assert row["exact"] and row["signature"], row["summary"]


@pytest.mark.parametrize(("healthy", "turn"), chosen(HEALTHY))
def test_healthy_pair_is_clean(healthy, turn):
    row = score_healthy(healthy, bed(turn, "fp32"), most_steps=12)
    assert row["as expected"], row["summary"]


@pytest.mark.parametrize(
    ("name", "family", "optimizer", "seed"),
    [
        ("high learning rate", "transformer", "adamw", 72584),
        ("two microbatches", "sparse-attention", "adamw", 3002250),
        ("two loss formulas near zero loss", "experts", "adamw", 3002646),
        ("two loss formulas near zero loss", "conv", "adamw", 3012643),
        ("two loss formulas near zero loss", "relu-mlp", "sgd", 3022641),
        ("two loss formulas near zero loss", "experts", "adamw", 3022646),
        ("bf16, three microbatches", "experts", "adamw", 3022686),
        ("bf16, zero-initialised head", "conv", "adamw", 3032723),
    ],
)
def test_recordings_that_drift_raise_no_false_alarm(name, family, optimizer, seed):
    healthy = next(case for case in HEALTHY if case.name == name)
    result = diff_of(*healthy.pair(Bed(FAMILY[family], seed, optimizer, "fp32")), min(healthy.steps, 100))
    # These runs are chaotic, so whether they drift out of sight depends on the processor's kernels.
    blind = {"jump_by_choice"} if healthy.half else {"drifted_apart", "jump_in_drift"}
    assert result.ok or set(result.reason_codes) <= blind, result


def test_a_recorded_resume_from_another_healthy_run_is_clean():
    resumed = next(case for case in HEALTHY if case.name == "resume on another engine")
    assert diff_of(*resumed.pair(Bed(FAMILY["transformer"], 72524, "sgd", "fp32")), 14).verdict == "rounding"


def test_recorded_column():
    fault = next(fault for fault in FAULTS if fault.name == "resume zeroes the moments")
    assert score_recorded("fault", fault, bed(0, "fp32"))["recorded exact"]
