"""The verdict that made-up rows earn under each tolerance."""

import numpy as np
import pytest

from paritylab import Tolerance
from paritylab._core.keys import Key, Kind
from paritylab._judge.reasons import Doubt
from paritylab._result import About, Outcome
from paritylab._result.finding import Finding
from paritylab._result.log import EXCESS, Log, Remarks, StepRows
from paritylab._result.tolerance import stored_rtols

GRADIENT, WEIGHT = Key(Kind.GRADIENT, "w"), Key(Kind.PARAMETER, "w")
VALUES = np.array([0.0, 1.0, 10.0])
ROUNDING = {"error": 1e-7, "floor": 1e-7, "limit": 8e-7}


def doubting(scope, text="why"):
    return Remarks(doubts=[Doubt("made_up", scope, text)])


def finding(step, phase="gradient"):
    return Finding(step=step, detected_at=step, phase=phase, tensor="w", error=1, limit=0, signature="zero")


def outcome(
    *offsets, tolerance="auto", findings=(), remarks=None, unfinished="", judged=ROUNDING, key=GRADIENT, **about
):
    """At each step, both tensors are off from VALUES by that step's offsets."""
    log = Log(stored_rtols("auto"))
    for step, offset in enumerate(offsets):
        rows, apart, norm = StepRows(), np.broadcast_to(offset, 3), np.linalg.norm(VALUES)
        excess = {column: (apart - rtol * VALUES).max() for column, rtol in zip(EXCESS, log.rtols)}
        drift = {"drift": np.linalg.norm(apart) / norm, "norm": norm, "elements": 3, "max_abs": apart.max()}
        rows.put([WEIGHT, key], **drift, **excess, **judged)
        rows.remarks = remarks or Remarks()
        own = [found for found in findings if found.step == step]
        log.add(rows.record(step, {"reference": 1.0, "candidate": 1.0}, not apart.any(), own))
    nothing = {"reference": {}, "candidate": {}, "differing": [], "environment": {}, "anchored": True}
    return Outcome(log, About(steps=len(offsets), **nothing | about), tolerance, unfinished)


@pytest.mark.parametrize(
    ("offset", "verdicts"),
    [
        (0.0, "identical identical identical identical"),
        (1e-6, "rounding diverged within_tolerance within_tolerance"),
        (1e-3, "rounding diverged diverged within_tolerance"),
        (0.1, "rounding diverged diverged diverged"),
    ],
)
def test_auto_judges_the_findings_and_the_levels_judge_the_drift(offset, verdicts):
    found = [outcome(0.0, offset, tolerance=name).verdict for name in ("auto", "exact", "fp32", "bf16")]
    assert found == verdicts.split()


@pytest.mark.parametrize("seed", range(5))
def test_any_tolerance_agrees_with_allclose_or_asks_for_a_rerun(seed):
    generator, verdicts = np.random.default_rng(seed), []
    for _ in range(30):
        offset, (rtol, atol) = 10 ** generator.uniform(-5, -1, 3), 10 ** generator.uniform(-5, -1, 2)
        result = outcome(offset, tolerance=Tolerance(rtol=rtol, atol=atol))
        right = "within_tolerance" if np.allclose(VALUES + offset, VALUES, rtol, atol) else "diverged"
        assert result.verdict == right or result.reason_codes == ("needs_rerun",)
        is_known_to_fail = "It fails by step 0" in result.reason
        assert right == "diverged" or not is_known_to_fail
        verdicts.append("diverged" if is_known_to_fail else result.verdict)
    assert {"within_tolerance", "diverged"} <= set(verdicts) and verdicts.count("inconclusive") < 8


def test_findings_come_by_step_and_then_in_the_order_of_a_step():
    given = [finding(1, "parameter"), finding(1, "forward"), finding(0, "buffer")]
    assert outcome(1.0, 1.0, findings=given).findings == tuple(reversed(given))


def test_a_level_says_where_and_the_floors_say_why():
    followed = outcome(0.0, 1e-6, 1.0, tolerance="fp32", findings=[finding(1)]).first
    assert (followed.step, followed.phase, followed.signature) == (2, "gradient", "zero")
    assert "It follows from step 1" in followed.cause
    healthy = outcome(1.0, tolerance="fp32").first
    assert healthy.signature == "beyond tolerance" and "the difference is rounding" in healthy.advice
    assert "rounding" not in outcome(1.0, tolerance="fp32", remarks=doubting("auto")).first.advice


def test_a_level_that_hides_a_fault_says_so():
    result = outcome(1e-6, tolerance="fp32", findings=[finding(0)])
    assert result.verdict == "within_tolerance" and "hides a fault" in result.notes[0]


@pytest.mark.parametrize(
    ("circumstances", "auto", "level"),
    [
        ({"remarks": doubting("any")}, "inconclusive", "inconclusive"),
        ({"unfinished": "why"}, "inconclusive", "inconclusive"),
        ({"remarks": doubting("auto")}, "inconclusive", "within_tolerance"),
        ({"remarks": doubting("fixed")}, "rounding", "inconclusive"),
        ({"drift": False}, "rounding", "inconclusive"),
        ({"sketched": True}, "rounding", "inconclusive"),
        ({"remarks": Remarks(unchecked=["why"], notes=["why"])}, "rounding", "within_tolerance"),
    ],
)
def test_what_leaves_which_verdict_open_and_that_a_finding_outranks_it(circumstances, auto, level):
    assert [outcome(1e-6, tolerance=name, **circumstances).verdict for name in ("auto", "fp32")] == [auto, level]
    assert outcome(1e-6, findings=[finding(0)], **circumstances).verdict == "diverged"


def test_equal_bits_do_not_outrank_a_doubt():
    result = outcome(0.0, remarks=doubting("any", "half was not compared"))
    assert (result.ok, result.reason, result.reason_codes) == (False, "half was not compared", ("made_up",))


@pytest.mark.parametrize(
    "key",
    [GRADIENT, Key(Kind.OPTIMIZER, "w", "exp_avg"), Key(Kind.BUFFER, "running_var")],
    ids=lambda key: key.kind.value,
)
def test_unanchored_only_an_error_at_its_floor_is_rounding(key):
    close, wide = (
        outcome(1e-6, anchored=False, key=key, judged={"error": error, "floor": 1e-4, "limit": 0.1})
        for error in (2e-4, 0.05)
    )
    assert close.verdict == "rounding"
    assert (wide.verdict, wide.anchored) == ("within_tolerance", False) and "a limit of 10%" in wide.summary


def test_only_a_half_precision_verdict_states_its_reach():
    half = outcome(1e-3, coarsest_format="bf16", judged={"error": 0.005, "floor": 0.005, "limit": 0.02})
    assert "An error of 2.5% in a typical gradient would have been found." in half.summary
    assert "An error of" not in outcome(1e-6).summary
