import asyncio
import time

import pytest
import torch
from helpers import hooked, wait_until, where
from torch import nn

import paritylab
from paritylab import ParityError, Tolerance, compare
from paritylab.engines import DDP, FSDP2, FairScaleOffload
from paritylab.examples import gpt, mlp, plant

REFERENCE = mlp()
SPLIT = REFERENCE.replace(microbatches=2)


@pytest.fixture(scope="module")
def healthy():
    return compare(REFERENCE, SPLIT, 10)


def test_table_and_losses(healthy):
    assert (healthy.verdict, healthy.ok, healthy.first) == ("rounding", True, None)
    assert list(healthy.losses.step) == list(range(10))
    assert set(healthy.table.phase) == {"init", "loss", "gradient", "optimizer", "parameter"}
    gradients = healthy.table.query("phase == 'gradient' and step == 9")
    assert gradients.tensor.iloc[0].startswith("head.") and gradients.tensor.iloc[-1].startswith("fc1.")
    assert ((gradients.error <= gradients.limit) & (gradients.floor < 1e-5)).all()
    assert healthy.environment["deterministic"] == "True"


def test_fixed_levels_judge_drift(healthy):
    assert healthy.with_tolerance("FP32").verdict == "within_tolerance"
    exact = healthy.with_tolerance("exact")
    assert exact.first.step == 0 and "is rounding" in exact.first.advice
    lower = compare(REFERENCE, REFERENCE.replace(precision="bf16"), 2)
    assert [lower.with_tolerance(level).verdict for level in ("auto", "fp32", "bf16")] == [
        "rounding",
        "diverged",
        "within_tolerance",
    ]
    assert compare(REFERENCE, REFERENCE, 2, tolerance="bf16").verdict == "identical"


def test_tolerance_means_what_allclose_means():
    reference = REFERENCE.replace(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.0))
    candidate = plant(reference, "scaled-gradient", tensor="fc2.weight", size=1.03)
    passing = compare(reference, candidate, 1, tolerance=Tolerance(rtol=0.031, atol=1e-9))
    assert passing.verdict == "within_tolerance"
    assert "hides a fault" in passing.notes[0]
    failing = compare(reference, candidate, 1, tolerance=Tolerance(rtol=0.029, atol=1e-9))
    assert where(failing) == (0, "gradient", "fc2.weight")
    assert "needs_rerun" in failing.with_tolerance(Tolerance(rtol=0.0301, atol=1e-9)).reason_codes


def test_a_run_goes_on_after_a_divergence_unless_asked_to_stop():
    faulty = plant(SPLIT, "scaled-gradient", step=2)
    assert compare(REFERENCE, faulty, 5).steps == 5
    assert compare(REFERENCE, faulty, 5, stop_at_first=True).steps == 3


def test_later_independent_faults_are_listed_and_effects_are_folded():
    def bend_backward(run):
        if run.step == 1:
            run.model.act2.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 0.5,))

    faulty = plant(hooked(SPLIT, after_step=bend_backward), "extra-decay", tensor="head.weight", step=5)
    result = compare(REFERENCE, faulty, 7)
    first, later = result.findings
    assert (first.step, first.tensor[:3], first.module, first.ratio) == (2, "fc2", None, pytest.approx(0.5))
    assert {"gradient: fc1.weight", "gradient: fc1.bias"} < set(first.effects)
    assert (later.step, later.phase, later.tensor, later.signature) == (5, "parameter", "head.weight", "weight decay")


def test_worst_element_rows_and_shard():
    def spoil(run):
        if run.rank == 1:
            run.gradient("fc2.weight")[3:6] += 0.01
            run.gradient("fc2.weight")[4, 9] += 0.05

    first = compare(REFERENCE, hooked(REFERENCE.replace(engine=FSDP2()), after_backward=spoil), 1, device="cpu").first
    assert (first.rank, first.signature, first.index, first.rows) == (1, "one shard", (36, 9), (35, 37))


def test_the_module_is_named_through_repeated_calls_and_recomputation():
    def second_call_is_off(run):
        run.model.act2.register_forward_hook(lambda _, args, output: output * (1.01 if len(output) == 6 else 1))

    twice = REFERENCE.replace(
        loss=lambda model, batch: model(batch[0]).square().mean() + model(batch[0][:6]).square().mean()
    )
    result = compare(twice, hooked(twice.replace(checkpoint="fc2"), after_wrap=second_call_is_off), 1)
    assert where(result) == (0, "forward", "act2")
    assert "call 2" in result.first.cause


def test_a_model_stored_in_half_precision_must_be_declared_by_the_reference():
    half = REFERENCE.replace(
        model=lambda: REFERENCE.model().bfloat16(),
        loss=lambda model, batch: REFERENCE.loss(model, (batch[0].bfloat16(), batch[1])),
    )
    undeclared = compare(REFERENCE, half, 1)
    assert (undeclared.first.phase, undeclared.first.signature) == ("init", "lost precision")
    assert compare(half, half.replace(microbatches=2), 3).verdict == "rounding"


def test_a_switch_that_one_side_flips_does_not_reach_the_other():
    def flip(run):
        torch.backends.mkldnn.enabled = False
        torch.set_float32_matmul_precision("high")

    def check(run):
        assert torch.backends.mkldnn.enabled and torch.get_float32_matmul_precision() == "highest"

    assert (
        compare(hooked(REFERENCE, after_backward=check), hooked(SPLIT, after_wrap=flip), 2, device="cpu").verdict
        == "rounding"
    )


def test_fp16_overflow_is_healthy_only_where_the_reference_overflows_too():
    steep = REFERENCE.replace(loss=lambda model, batch: 300 * REFERENCE.loss(model, batch))
    skipping = compare(steep, steep.replace(precision="fp16"), 12)
    assert skipping.verdict == "rounding" and "skipped for fp16 overflow: steps 0, 1" in skipping.not_checked[0]
    assert "skipped every step" in compare(steep, steep.replace(precision="fp16"), 2).reason
    gentle = REFERENCE.replace(loss=lambda model, batch: 0.01 * REFERENCE.loss(model, batch))
    spoiled = compare(gentle, plant(gentle.replace(precision="fp16"), "nan-gradient", tensor="fc2.weight", step=1), 2)
    assert (*where(spoiled), spoiled.first.signature) == (1, "gradient", "fc2.weight", "non-finite")


def test_unmatched_tensors_are_inconclusive():
    def with_extra():
        model = REFERENCE.model()
        model.fc1.extra = nn.Parameter(torch.ones(2))
        return model

    result = compare(REFERENCE, REFERENCE.replace(model=with_extra), 2)
    assert (result.verdict, result.ok) == ("inconclusive", False)
    assert "fc1.extra" in result.reason
    with pytest.raises(AssertionError, match="Inconclusive, because only the candidate"):
        paritylab.assert_parity(REFERENCE, REFERENCE.replace(model=with_extra), 2)


def test_assert_parity_fails_with_the_finding():
    assert paritylab.assert_parity(REFERENCE, SPLIT, 2).verdict == "rounding"
    with pytest.raises(AssertionError, match=r"step 1, in the gradient of fc2.weight: sign flipped"):
        paritylab.assert_parity(REFERENCE, plant(SPLIT, "scaled-gradient", tensor="fc2.weight", step=1, size=-1), 3)


def test_explain_finds_the_smallest_set_of_options():
    reference = mlp(dropout=0.2)
    engine = FairScaleOffload(num_slices=8, checkpoint_activation=True, wait_for_copies=True)
    twice = reference.replace(
        loss=lambda model, batch: reference.loss(model, batch) + reference.loss(model, (-batch[0], batch[1]))
    )
    explanation = compare(twice, twice.replace(engine=engine, precision="tf32"), 2, device="cpu").explain()
    assert explanation == {"engine", "engine.checkpoint_activation"}
    result = compare(REFERENCE, plant(SPLIT.replace(checkpoint="fc1"), "zero-gradient"), 1)
    assert result.explain() == {"hooks.after_backward"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sensitivity_is_confirmed_by_planting_faults(precision):
    candidate = SPLIT.replace(precision=precision)
    figures = compare(REFERENCE, candidate, 4).sensitivity().loc["fc2.weight"]
    assert figures.scale_error <= figures.any_error < {"fp32": 1e-4, "bf16": 0.05}[precision]
    for share, verdict in ((1.5, "diverged"), (0.2, "rounding")):
        faulty = plant(candidate, "noisy-gradient", tensor="fc2.weight", step=3, size=share * figures.any_error)
        assert compare(REFERENCE, faulty, 4).verdict == verdict


def test_sensitivity_of_identical_runs_and_of_a_gradient_that_is_all_noise():
    recipe = gpt(width=16, context=8, layers=1)
    figures = compare(recipe, recipe, 2).sensitivity()
    assert figures.loc["head.weight"].any_error < 1e-4
    assert figures.loc["blocks.0.attention.key.bias"].note.startswith("all noise")


def test_a_one_percent_scale_in_bf16_is_found_at_once():
    faulty = plant(SPLIT.replace(precision="bf16"), "scaled-gradient", tensor="fc2.weight", step=12, size=1.01)
    first = compare(REFERENCE, faulty, 32, stop_at_first=True).first
    assert (first.step, first.tensor, first.signature) == (12, "fc2.weight", "constant ratio")
    assert first.detected_at == 12


def test_suggested_tolerance_passes_and_is_tight(healthy):
    suggestion = healthy.suggest_tolerance()
    assert "fp32 rounding" in suggestion.reason and suggestion.warning is None
    assert compare(REFERENCE, SPLIT, 10, tolerance=suggestion).verdict == "within_tolerance"
    tighter = Tolerance(rtol=suggestion.rtol / 20, atol=suggestion.atol / 20)
    assert compare(REFERENCE, SPLIT, 10, tolerance=tighter).verdict == "diverged"


def test_suggested_tolerance_warns_of_an_untrained_model_and_refuses_a_faulty_run():
    slow = REFERENCE.replace(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1e-4))
    with pytest.warns(UserWarning, match="untrained model would pass too, in 8 of its 8"):
        compare(slow, slow.replace(precision="bf16"), 2).suggest_tolerance()
    with pytest.raises(ParityError, match="Only a healthy run"):
        compare(slow, plant(slow, "zero-gradient"), 1).suggest_tolerance()


def test_a_run_can_be_stepped_resumed_stopped_and_awaited():
    run = paritylab.start(REFERENCE, REFERENCE.replace(engine=DDP()), 100_000, device="cpu")
    run.step()
    run.step()
    wait_until(lambda: run.steps_done == 2)
    time.sleep(0.3)
    assert (run.state, run.steps_done, run.result.verdict) == ("paused", 2, "inconclusive")
    run.resume()
    wait_until(lambda: run.steps_done > 4)
    run.stop()

    async def finish():
        return await run

    result = asyncio.run(finish())
    assert result.steps == run.steps_done > 4
    assert f"stopped after {result.steps} of 100000" in result.reason
