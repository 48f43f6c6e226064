"""A stored result under another tolerance, against a fresh run with that tolerance."""

import functools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import paritylab
from paritylab import Tolerance
from paritylab._result.tolerance import CHOICES
from paritylab.examples import mlp, plant

HEALTHY = mlp(width=8, rows=8)
CANDIDATES = {
    "microbatches": HEALTHY.replace(microbatches=2),
    "bf16": HEALTHY.replace(precision="bf16"),
    "a late fault": plant(HEALTHY.replace(microbatches=2), "noisy-gradient", step=2, size=0.01),
}
POWERS = st.floats(-9, 0).map(lambda power: float(f"{10**power:.1g}"))
TOLERANCES = st.sampled_from(CHOICES) | st.builds(Tolerance, rtol=POWERS | st.just(0), atol=POWERS)


@functools.cache
def fresh(candidate, tolerance, stop_at_first):
    return paritylab.compare(HEALTHY, CANDIDATES[candidate], 4, tolerance=tolerance, stop_at_first=stop_at_first)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(CANDIDATES)),
    st.sampled_from(["auto", "exact", "fp32", Tolerance(rtol=0.3, atol=1e-7)]),
    TOLERANCES,
    st.booleans(),
)
@example("bf16", "fp32", "auto", True)
@example("bf16", "auto", Tolerance(rtol=0.02, atol=1e-5), False)
@example("a late fault", "exact", "auto", True)
def test_judging_again_gives_what_a_fresh_run_gives_or_is_inconclusive(candidate, stored, asked, stop_at_first):
    again, expected = (
        fresh(candidate, stored, stop_at_first).with_tolerance(asked),
        fresh(candidate, asked, stop_at_first),
    )
    assert expected.verdict != "inconclusive"
    if again.verdict == "inconclusive":
        assert set(again.reason_codes) <= {"needs_rerun", "unfinished"}
        assert stop_at_first or isinstance(asked, Tolerance), "a whole run decides every named level"
        return
    assert again.verdict == expected.verdict
    if again.first:
        assert (again.first.where, again.first.signature) == (expected.first.where, expected.first.signature)
        assert again.first.error == pytest.approx(expected.first.error, rel=1e-4)
    else:
        assert again.steps == expected.steps


def test_a_saved_run_that_stopped_early_stays_unfinished_under_every_other_tolerance(tmp_path):
    fresh("bf16", "fp32", True).save(tmp_path / "stopped.parity")
    loaded = paritylab.load(tmp_path / "stopped.parity")
    for again in (loaded.with_tolerance("auto"), loaded.with_tolerance("exact").with_tolerance("auto")):
        assert again.reason_codes == ("unfinished",)
    with pytest.raises(paritylab.ParityError, match="ended at its first divergence"):
        loaded.suggest_tolerance()
