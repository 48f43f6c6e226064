"""Half-precision pairs are judged in fp32 too, and fp32 suspects are settled in fp64."""

import json
import logging
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, hooked, needs, where
from torch import nn
from torch.nn import functional

import paritylab
from paritylab import engines
from paritylab.examples import mlp, plant

SCRIPT = ROOT / "tests/scripts/half_precision.py"
pytestmark = pytest.mark.usefixtures("forked")


def job(ranks=1, **variables):
    launcher = ["python"] if ranks == 1 else ["torchrun", f"--nproc-per-node={ranks}"]
    return paritylab.Script([*launcher, SCRIPT], env=variables)


def starts(result):
    return sum(map(int, re.findall(r"\d+", result.environment["runs"])))


def line_of(comment):
    return next(number for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if comment in text)


def slightly_scaled(recipe):
    return plant(recipe, "scaled-gradient", tensor="fc2.weight", step=1, size=1.001)


BF16 = mlp().replace(precision="bf16")


# Recipes


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"precision": "bf16"}, marks=pytest.mark.fast),
        {"precision": "fp16"},
        {"precision": "tf32"},
        {"engine": engines.FSDP2(param_dtype="bf16")},
        {"engine": engines.FSDP1(param_dtype="bf16", use_orig_params=True)},
        {"precision": "bf16", "compile": "aot_eager"},
        {"precision": "bf16", "engine": engines.DeepSpeed(stage=2)},
    ],
    ids=str,
)
def test_a_thousandth_in_one_gradient_is_found_in_every_narrow_format(changes):
    if isinstance(changes.get("engine"), engines.DeepSpeed):
        needs("deepspeed")
    result = paritylab.compare(mlp(), slightly_scaled(mlp().replace(**changes)), 3)
    assert where(result) == (1, "gradient", "fc2.weight") and len(result.findings) == 1
    assert result.upcast == "fp32" and result.first.upcast and result.first.ratio == pytest.approx(1.001, abs=2e-5)
    beside = r"too small to tell from \w+'s own rounding of [\d.]+%"
    assert re.search(rf"upcast to fp32 \(an error of 0\.1%, {beside}\)", result.summary)


def test_a_healthy_pair_says_how_far_each_run_sees_and_an_identical_one_is_not_upcast():
    result = paritylab.compare(BF16, BF16.replace(microbatches=2), 3)
    assert (result.verdict, result.upcast) == ("rounding", "fp32") and "agree when both are upcast" in result.summary
    reach = result.sensitivity()
    assert reach.any_error.max() < 1e-4 < 5e-3 < reach.half_only_error.min()
    assert paritylab.compare(BF16, BF16, 2).upcast is None


def test_without_upcasting_the_first_sentence_says_what_was_not_looked_for():
    result = paritylab.compare(BF16, slightly_scaled(BF16), 3, upcast=False)
    assert (result.verdict, result.upcast) == ("rounding", None)
    assert "smaller faults were not looked for, because upcasting was turned off" in result.summary.split(". ")[0]


def test_what_the_upcast_run_found_can_be_inspected_located_reproduced_saved_and_reported(tmp_path):
    def too_large(run):
        run.gradient("fc2.weight").mul_(1.001)

    result = paritylab.compare(BF16, hooked(BF16, after_backward=too_large), 2)
    seen = result.inspect()
    assert float(seen.difference.norm() / seen.reference.norm()) == pytest.approx(1e-3, rel=0.01)
    assert result.locate().line == too_large.__code__.co_firstlineno + 1
    assert sorted(result.explain()) == ["hooks.after_backward"]
    assert "1.001 times" in result.write_reproducer(tmp_path).output
    result.save(tmp_path / "saved")
    loaded = paritylab.load(tmp_path / "saved")
    assert (loaded.summary, loaded.upcast, loaded.findings) == (result.summary, "fp32", result.findings)
    assert loaded.table.equals(result.table) and json.loads(loaded.to_json())["upcast"] == "fp32"
    (row,) = result.table.query("departed and step == 0").itertuples()
    assert row.tensor == "fc2.weight" and row.error < row.limit and row.upcast_error > row.upcast_limit
    assert "Gradients, upcast to fp32" in result.to_html()
    assert "hides a fault" in result.with_tolerance("bf16").notes[0]


def test_an_fp32_pair_is_upcast_if_its_optimizer_rounds_too_much_to_be_judged():
    muon = with_activation().replace(
        model=lambda: nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in ((16, 256), (256, 256), (256, 2)))),
        data=lambda step: torch.randn(4, 16),
        optimizer=lambda model: torch.optim.Muon(model.parameters(), 0.01),
    )
    sharded = muon.replace(engine=engines.FSDP2())
    healthy = paritylab.compare(muon, sharded, 2)
    assert (healthy.verdict, healthy.upcast) == ("rounding", "fp32"), healthy
    faulty = plant(sharded, "extra-decay", tensor="0.weight", step=1, size=1e-3)
    assert where(paritylab.compare(muon, faulty, 2)) == (1, "parameter", "0.weight")


def test_a_sweep_upcasts_each_half_precision_cell():
    swept = paritylab.sweep(mlp(), {"precision": ["fp32", "bf16"]}, 2, candidate=slightly_scaled(mlp()), progress=False)
    assert [where(cell.result) for cell in swept.cells] == [(1, "gradient", "fc2.weight")] * 2
    assert [cell.result.first.upcast for cell in swept.cells] == [False, True]


@torch.library.custom_op("test_upcasting::steep_in_fp32", mutates_args=())
def steep_in_fp32(x: torch.Tensor) -> torch.Tensor:
    return x * (1.01 if x.dtype == torch.float32 else 1)


steep_in_fp32.register_autograd(lambda _, gradient: gradient)


class Activation(nn.Module):
    def __init__(self, mistake=None):
        super().__init__()
        self.mistake = mistake

    def forward(self, x):
        if self.mistake == "cast":
            x = x.half().float()
        if callable(self.mistake):
            x = self.mistake(x)
        if self.mistake == "slightly steep":
            x = x * 1.003
        if (self.mistake, x.dtype) in (("bf16 kernel", torch.bfloat16), ("fp32 kernel", torch.float32)):
            x = x.clamp(max=0.3) if x.dtype == torch.bfloat16 else x + 0.01 * x.abs()
        return functional.gelu(x)


def with_activation(mistake=None, **fields):
    return paritylab.Recipe(
        model=lambda: nn.Sequential(nn.Linear(16, 32), Activation(mistake), nn.Linear(32, 4)),
        data=lambda step: torch.randn(32, 16),
        loss=lambda model, batch: model(batch).float().square().mean(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        **fields,
    )


def test_a_path_that_only_bf16_takes_is_found_in_the_run_as_it_is():
    result = paritylab.compare(with_activation(precision="bf16"), with_activation("bf16 kernel", precision="bf16"), 2)
    assert where(result) == (0, "forward", "1") and not result.first.upcast
    assert "in the bf16 runs" in result.summary and "only half precision takes" in result.first.cause


@pytest.mark.parametrize("mistake", ["fp32 kernel", lambda x: torch.ops.test_upcasting.steep_in_fp32(x)])
def test_a_path_that_only_fp32_takes_is_not_cleared_in_fp64(mistake):
    assert where(paritylab.compare(with_activation(), with_activation(mistake), 2)) == (0, "forward", "1")


def test_the_reproducer_of_a_small_fault_in_a_bf16_module_needs_only_torch(tmp_path):
    sides = [with_activation(mistake, precision="bf16") for mistake in (None, "slightly steep")]
    result = paritylab.compare(*sides, 2)
    assert where(result) == (0, "forward", "1") and result.first.upcast
    reproducer = result.write_reproducer(tmp_path, standalone=True)
    assert reproducer.imports == ("torch",)
    assert subprocess.run([sys.executable, reproducer.path], capture_output=True).returncode == 1


def test_a_stray_cast_is_proved_and_located():
    result = paritylab.compare(with_activation(), with_activation("cast"), 2)
    assert where(result) == (0, "forward", "1") and result.first.signature == "lost precision"
    assert result.upcast == "fp32" and "goes away" in result.first.cause
    assert result.locate().line == Activation.forward.__code__.co_firstlineno + 2


class OnePassNorm(nn.Module):
    """The same maths as LayerNorm, but its variance cancels when the mean is large."""

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / (x.square().mean(-1, keepdim=True) - mean.square() + 1e-5).sqrt()


def test_a_port_that_is_less_accurate_is_cleared_in_fp64():
    class Port(nn.Module):
        def __init__(self, scale=1.0):
            super().__init__()
            self.norm, self.out, self.scale = OnePassNorm(), nn.Linear(32, 4), scale

        def forward(self, x):
            return self.out(self.scale * self.norm(x))

    reference = with_activation().replace(
        model=lambda: nn.Sequential(nn.LayerNorm(32, elementwise_affine=False), nn.Linear(32, 4)),
        data=lambda step: 150 + torch.randn(32, 32),
    )
    renamed = lambda tensors: {name.replace("out", "1"): tensor for name, tensor in tensors.items()}
    result = paritylab.compare(reference, reference.replace(model=Port), 3, convert=renamed)
    assert (result.verdict, result.upcast) == ("rounding", "fp64"), result
    assert "far less accurately" in " ".join(result.notes)
    cancelling = reference.replace(data=lambda step: 1000 + torch.randn(32, 32))
    result = paritylab.compare(cancelling, cancelling.replace(model=Port), 3, convert=renamed)
    assert result.reason_codes == ("only_in_fp32",), result
    # A fault far below that error still shows, in a hook as in the model.
    faulty = plant(reference.replace(model=Port), "scaled-gradient", tensor="out.weight", step=1, size=1.001)
    assert where(paritylab.compare(reference, faulty, 3, convert=renamed)) == (1, "gradient", "1.weight")
    faulty = reference.replace(model=lambda: Port(scale=1.001))
    assert where(paritylab.compare(reference, faulty, 3, convert=renamed))[0] == 0


def with_norm(eps, **fields):
    class Norm(nn.Module):
        def forward(self, x):
            return functional.rms_norm(0.03 * x, (32,), eps=eps(x.dtype))

    return with_activation(**fields).replace(model=lambda: nn.Sequential(nn.Linear(16, 32), Norm(), nn.Linear(32, 4)))


def test_an_epsilon_that_depends_on_the_dtype_hides_no_fault_and_raises_no_alarm():
    assert where(paritylab.compare(with_norm(lambda _: None), with_norm(lambda _: 6e-7), 2)) == (0, "forward", "1")
    fixed = with_norm(lambda _: torch.finfo(torch.bfloat16).eps, precision="bf16")
    by_dtype = with_norm(lambda dtype: torch.finfo(dtype).eps, precision="bf16", microbatches=2)
    result = paritylab.compare(fixed, by_dtype, 2)
    assert result.ok and "the sides differ only when upcast" in result.summary, result


def test_inputs_that_only_upcasting_parts_are_no_finding():
    drawn = lambda step: torch.randn(32, 16)
    in_torch = with_activation(precision="fp16").replace(data=lambda step: drawn(step).half())
    in_numpy = in_torch.replace(data=lambda step: torch.from_numpy(drawn(step).numpy().astype("f2")), microbatches=2)
    result = paritylab.compare(in_torch, in_numpy, 3)
    assert result.ok and "one side rounds its data" in result.summary, result
    other = in_torch.replace(data=lambda step: (1.002 * drawn(step)).half(), microbatches=2)
    assert where(paritylab.compare(in_torch, other, 3))[:2] == (0, "input")


# Scripts


@pytest.mark.parametrize(
    ("reference", "candidate", "most"),
    [
        (job(HOW="bf16"), job(HOW="bf16"), 2),
        (job(), job(PARTS=2), 3),
        (job(HOW="bf16"), job(HOW="bf16", PARTS=2), 5),
        (job(), job(HOW="fp16", PARTS=2), 5),
        (job(HOW="weights"), job(2, HOW="weights"), 5),
        (job(), job(2, HOW="fsdp2"), 5),
    ],
)
def test_healthy_scripts_are_clean_in_few_starts(reference, candidate, most):
    result = paritylab.compare(reference, candidate, 6)
    assert result.ok and "not looked for" not in result.summary and starts(result) <= most, result


def test_a_thousandth_in_a_script_under_fsdp2_is_found_and_located_in_six_starts():
    result = paritylab.compare(job(HOW="bf16"), job(2, HOW="fsdp2", FAULT="gradient"), 4)
    assert where(result) == (1, "gradient", "head.weight") and result.first.upcast and starts(result) <= 6
    assert result.locate().line == line_of("the scaled gradient")


def test_a_small_forward_fault_behind_a_relu_is_found_and_located_in_six_starts():
    result = paritylab.compare(job(ACTIVATION="relu"), job(HOW="bf16", ACTIVATION="relu", FAULT="activation"), 4)
    assert where(result)[:2] == (1, "forward") and result.first.upcast and starts(result) <= 6
    assert result.locate().line == line_of("the small fault")


def test_a_script_that_is_wrong_only_in_bf16_is_found():
    result = paritylab.compare(job(HOW="bf16"), job(HOW="bf16", FAULT="half only"), 3)
    assert where(result)[:2] == (1, "forward") and not result.first.upcast


def test_an_fp32_fault_stays_in_fp64_and_a_stray_cast_is_proved():
    result = paritylab.compare(job(), job(FAULT="activation"), 3)
    assert where(result)[:2] == (1, "forward") and result.upcast == "fp64" and starts(result) == 5
    result = paritylab.compare(job(), job(FAULT="cast"), 3)
    assert (where(result)[0], result.first.signature) == (1, "lost precision")
    assert result.locate().line == line_of("the stray cast")


def test_a_large_error_that_vanishes_in_fp64_is_cleared_only_if_the_same_code_ran():
    assert where(paritylab.compare(job(), job(FAULT="fp32 only"), 3))[:2] == (1, "forward")
    healthy = paritylab.compare(job(OFFSET=100), job(OFFSET=100, NORM="one pass"), 3)
    assert (healthy.verdict, healthy.upcast) == ("rounding", "fp64"), healthy


def test_a_race_that_does_not_recur_in_fp64_is_not_cleared():
    result = paritylab.compare(job(), job(FAULT="race"), 3)
    assert where(result) == (1, "gradient", "head.weight") and result.first.signature == "does not repeat"


def test_a_fallen_loss_excuses_another_formula_but_no_scale():
    fallen = {"FALLING": 1, "STEPS": 60}
    healthy = paritylab.compare(job(**fallen), job(**fallen, LOSS="logsumexp"), 50)
    assert (healthy.verdict, healthy.upcast) == ("rounding", "fp64"), healthy
    assert healthy.losses.candidate.iloc[45] < healthy.losses.candidate.iloc[0] / 500
    assert where(paritylab.compare(job(**fallen), job(**fallen, PARTS=2, FAULT="late"), 50))[:2] == (45, "gradient")


@pytest.mark.parametrize(("kernel", "why"), [("operator", "twice.default refuses fp32"), ("python", "Only bf16")])
def test_a_kernel_that_refuses_fp32_is_named_in_the_first_sentence(kernel, why):
    result = paritylab.compare(job(HOW="bf16", KERNEL=kernel), job(HOW="bf16", KERNEL=kernel, PARTS=2), 3)
    assert result.ok and re.match(f"Rounding: [^.]* smaller faults were not looked for.*{why}", result.summary)


def test_all_but_the_refusing_kernel_is_widened():
    shared = {"HOW": "bf16", "KERNEL": "operator"}
    assert where(paritylab.compare(job(**shared), job(**shared, FAULT="gradient"), 3)) == (1, "gradient", "head.weight")


def test_past_max_runs_the_verdict_is_inconclusive(caplog):
    caplog.set_level(logging.INFO, "paritylab")
    result = paritylab.compare(job(HOW="bf16"), job(HOW="bf16", FAULT="gradient"), 3, max_runs=3)
    assert result.reason_codes == ("out_of_runs",) and "upcast to fp32" in result.reason
    assert caplog.text.count("Starting run") == starts(result) == 3


def test_a_new_tape_holds_both_runs_and_one_without_says_so(tmp_path):
    faulty = job(HOW="bf16", FAULT="gradient")
    both = paritylab.tape(job(HOW="bf16"), tmp_path / "golden", 3)
    assert where(paritylab.compare(both, faulty)) == (1, "gradient", "head.weight")
    assert paritylab.compare(both, job(HOW="bf16", PARTS=2)).upcast == "fp32"
    one = paritylab.tape(job(HOW="bf16"), tmp_path / "golden", 3, upcast=False, overwrite=True)
    result = paritylab.compare(one, faulty)
    assert result.ok and "not looked for, because the reference's tape holds no upcast run" in result.summary
    assert where(paritylab.compare(paritylab.tape(job(), tmp_path / "fp32", 3), faulty))[0] == 1


def test_the_command_line_upcasts_unless_told_not_to():
    sides = [f"HOW=bf16 {more} {sys.executable} {SCRIPT}" for more in ("", "FAULT=gradient")]
    command = [sys.executable, "-m", "paritylab", "check", *sides, "--steps", "2"]
    assert [subprocess.run(command + more, capture_output=True).returncode for more in ([], ["--no-upcast"])] == [1, 0]


def test_a_tape_of_a_less_accurate_kernel_raises_no_false_alarm(tmp_path):
    paritylab.tape(job(OFFSET=30, NORM="one pass"), tmp_path / "golden", steps=1)
    assert paritylab.compare(tmp_path / "golden", job(OFFSET=30)).reason_codes == ("no_fp64",)
