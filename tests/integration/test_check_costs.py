"""What a check takes of disk, memory and runs. These are counts of bytes and steps, not times."""

import logging
import re
import shutil
import sys
from pathlib import Path

import pytest
from checking import SCRIPT, simulated_counts
from helpers import run, where

import paritylab
from paritylab import ParityError, RunError, Script, compare
from paritylab._launch import budget
from paritylab._launch.workspace import Workspace

pytestmark = pytest.mark.usefixtures("in_tmp_path", "forked")
COPY = 4 * 4_203_008
"""The bytes of the parameters of the model below."""


def job(flags="", ranks=1):
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks > 1 else ["python"]
    return Script([*launcher, SCRIPT, "--layers=1", "--width=512", "--rows=2", "--steps=99", *flags.split()])


def written(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setenv("PARITYLAB_KEEP_TAPES", "kept")
    caplog.set_level(logging.INFO, "paritylab")
    return caplog


@pytest.mark.parametrize("candidate", [("--parts=2",), ("", 2), ("--fsdp", 2)], ids=["parts", "ddp", "fsdp"])
def test_a_healthy_check_takes_little_more_than_its_gradients_and_says_so_first(log, candidate):
    assert compare(job(), job(*candidate), 8).verdict == "rounding"
    assert 8 * COPY < written("kept") < 1.3 * 8 * COPY
    assert float(re.search(r"will take about ([\d.]+) MB", log.text)[1]) == pytest.approx(written("kept") / 1e6, 0.2)


def test_a_refusal_says_how_many_steps_fit(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10 * COPY))
    with pytest.raises(RunError, match=r"tapes of 90 steps need about 1\.\d+ GB.*room for 1?[01239] steps"):
        compare(job(), job("--parts=2"), 90)


def test_optimizers_that_round_differently_start_over_with_the_weights(log):
    assert compare(job(), job("--fused"), 3).verdict == "rounding"
    assert "so the tape must hold the weights" in log.text


@pytest.mark.parametrize("change", ["*= 1.0001", "[3, 5] += 1e-3", "[3, 4:6] *= -1"])
def test_a_changed_weight_is_found_although_the_tape_leaves_weights_out(change):
    line = f"    if step == 2: layers[0].linear1.weight.data{change}\n"
    Path("changed.py").write_text(SCRIPT.read_text() + line)
    changed = Script(["python", "changed.py", *job().command[2:]])
    assert where(compare(job(), changed, 4)) == (2, "parameter", "1.linear1.weight")


def test_reruns_stop_at_the_step_that_they_are_needed_for(log):
    assert where(compare(job(), job("--parts=2 --fault=2"), 8))[:2] == (2, "gradient")
    steps = [index.read_text().count('{"step":') for index in Path("kept").rglob("rank00000.paritytape")]
    assert len(steps) >= 4 and sorted(steps)[:2] == [3, 3] and max(steps) == 8, steps


@pytest.mark.parametrize(("frozen", "most"), [(0, 1.3), (1, 0.4)])
def test_watching_adds_little_to_the_simulated_device_and_sends_only_the_gradients(frozen, most):
    flags = f"--simulated --frozen={frozen}"
    assert compare(job(flags), job(f"{flags} --parts=2"), 8, keep_files="trials").ok
    for name, more in (("01-candidate", "--parts=2"), ("02-reference", "")):
        watched = simulated_counts(Path("trials", name, "output.log").read_text())[-1]
        alone = simulated_counts(run(sys.executable, *job(f"{flags} {more} --steps=3").command[1:]).stdout)[-1]
        assert watched["peak"] <= 1.05 * alone["peak"]
        assert watched["downloaded"] <= most * watched["step"] * COPY


FREEING = """
import time, sys, weakref, torch
torch.manual_seed(0)
model, held = torch.nn.Linear(64, 64), []
optimizer = torch.optim.AdamW(model.parameters())
for step in range(60):
    assert not any(storage() is not None for storage in held), "gradients outlive zero_grad()"
    model(torch.randn(8, 64)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    held = [weakref.ref(each.grad.untyped_storage()) for each in model.parameters()]
    optimizer.zero_grad()
    time.sleep(float(sys.argv[1]))
"""


def test_gradients_are_freed_when_the_job_frees_them():
    Path("train.py").write_text(FREEING)
    assert compare(*[Script("python train.py 0")] * 2, 4).verdict == "identical"
    with paritylab.record("recorded"):
        exec(FREEING.replace("sys.argv[1]", "0"), {})
    assert paritylab.load("recorded").steps == 60


def test_the_steps_before_from_step_are_progress():
    Path("train.py").write_text(FREEING)
    result = compare(Script("python train.py 0"), Script("python train.py 0.3"), 52, from_step=50, timeout=12)
    assert result.verdict == "identical"


def test_locate_refuses_what_will_not_fit_before_it_reruns(log, monkeypatch):
    result = compare(job(), job("--fault=0"), 1)
    monkeypatch.setattr(budget, "free_host_memory", lambda: 2 * COPY)
    log.clear()
    with pytest.raises(ParityError, match=r"would need about .* fewer layers"):
        result.locate()
    assert "Starting run" not in log.text


@pytest.mark.parametrize(("line", "verdict"), [("", "rounding"), ("layers[0].extra = nn.LayerNorm(2)", "inconclusive")])
def test_a_late_start_may_have_drifted_but_must_have_the_same_parameters(log, line, verdict):
    """Adam magnifies the rounding in the gradient of the keys' bias, which is truly zero."""
    source = SCRIPT.read_text().replace("lr=1e-5", "lr=1e-3")
    Path("a.py").write_text(source)
    Path("b.py").write_text(source.replace("optimizer = ", f"{line}\noptimizer = "))
    sides = (Script(f"python {each} --layers=1 --width=256") for each in ("a.py", "b.py --parts=2"))
    result = compare(*sides, 6, from_step=2)
    assert result.verdict == verdict and any("in which the runs differ" in each for each in result.not_checked)
    assert float(re.search(r"will take about ([\d.]+) MB", log.text)[1]) == pytest.approx(written("kept") / 1e6, 0.2)


def test_a_disk_that_is_full_between_two_runs_is_named(monkeypatch):
    monkeypatch.setattr(Workspace, "for_run", lambda *_: Path("/dev/full").write_text("more"))
    with pytest.raises(RunError, match=r"^The disk is full"):
        compare(job(), job(), 2)


def test_a_step_of_several_files_is_taped_whole_also_while_the_job_exits():
    large = lambda flags="": job(f"--layers=2 --width=1024 --steps=2 {flags}")
    assert paritylab.tape(large(), "golden", 2).steps == 2
    assert where(compare("golden", large("--fault=1"), upcast=False)) == (1, "gradient", "2.linear1.weight")
