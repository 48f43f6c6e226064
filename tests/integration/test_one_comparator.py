"""A recipe and the same training as a script go through one comparator, and so get one verdict."""

import logging
import shutil
import sys

import pytest
from helpers import ROOT, run
from rejudge import rejudge
from scripts import same_training

from paritylab import RunError, Script, compare, tape

FAST = pytest.mark.fast


def script(*words):
    return Script([sys.executable, same_training.__file__, *words])


def outcome(result):
    return (result.verdict, result.first.step, *result.first.series) if result.first else (result.verdict,)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        pytest.param("", ("identical",), marks=FAST),
        ("rounding", ("rounding",)),
        ("start", ("diverged", 0, "init", "down.weight")),
        ("data", ("diverged", 2, "input", "batch.0")),
        ("forward", ("diverged", 2, "forward", "(model)")),
        ("loss alone", ("diverged", 2, "loss", "loss")),
        ("loss scale", ("diverged", 2, "loss", "loss")),
        pytest.param("gradient", ("diverged", 2, "gradient", "up.weight"), marks=FAST),
        ("detach", ("diverged", 2, "gradient", "norm.weight")),
        ("learning rate", ("diverged", 2, "optimizer", "up.weight.lr")),
        ("momentum", ("diverged", 2, "optimizer", "down.weight.momentum_buffer")),
        ("weight", ("diverged", 2, "parameter", "down.weight")),
        ("buffer", ("diverged", 2, "buffer", "norm.running_var")),
    ],
)
def test_a_recipe_and_its_script_get_the_same_verdict_step_and_tensor(fault, expected, forked):
    as_recipe = compare(same_training.recipe(), same_training.recipe(fault), same_training.STEPS, device="cpu")
    as_script = compare(script(), script(fault), same_training.STEPS)
    assert outcome(as_recipe) == expected, as_recipe
    # A recipe's input is named after its place in the batch, and a script's after the model's argument.
    assert outcome(as_script) == tuple("input.0" if each == "batch.0" else each for each in expected), as_script


@pytest.mark.parametrize("habit", ["scaled by hand", "negated by hand", "given a gradient"])
def test_a_loss_in_other_units_is_clean(habit, forked):
    result = compare(script(), script(habit), same_training.STEPS)
    assert result.verdict == "rounding" and "The losses" in " ".join(result.not_checked), result


@FAST
def test_the_log_names_each_run_and_kept_tapes_are_judged_again_offline(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PARITYLAB_KEEP_TAPES", str(tmp_path))
    with caplog.at_level(logging.INFO, logger="paritylab"):
        result = compare(script(), script("gradient"), same_training.STEPS)
    assert [line for line in caplog.messages if line.startswith("Starting run")][:3] == [
        "Starting run 1, of the candidate: it runs on its own, and writes a tape.",
        "Starting run 2, of the reference: it follows the candidate's tape.",
        "Starting run 3, of the reference: measuring rounding, to judge a difference at step 2.",
    ]
    assert "The rule beyond_floor found a difference at step 2, in the gradient of up.weight." in caplog.messages

    (kept,) = tmp_path.iterdir()
    moved = kept.rename(tmp_path / "sent to a maintainer")
    monkeypatch.setattr("paritylab._launch.commands.Command.start", None)
    again = rejudge(moved)
    assert again.findings == result.findings and again.table.equals(result.table)
    assert "Diverged at step 2" in run(sys.executable, ROOT / "benchmarks/rejudge.py", moved).stdout


def test_a_golden_tape_is_kept_too_and_a_bad_folder_is_refused(tmp_path, monkeypatch):
    tape(script(), golden := tmp_path / "golden", same_training.STEPS)
    monkeypatch.setenv("PARITYLAB_KEEP_TAPES", str(tmp_path / "kept"))
    result = compare(golden, script("loss alone"))
    shutil.rmtree(golden)
    assert outcome(rejudge(*(tmp_path / "kept").iterdir())) == outcome(result) == ("diverged", 2, "loss", "loss")
    monkeypatch.setenv("PARITYLAB_KEEP_TAPES", __file__)
    with pytest.raises(RunError, match="Change PARITYLAB_KEEP_TAPES"):
        compare(script(), script(), 1)


def test_a_job_imports_nothing_but_torch_numpy_and_a_hash_function():
    code = """
import sys, numpy, torch, torch._dynamo
before = set(sys.modules)
import paritylab._instrument.starting
print(*sorted({name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names))
"""
    assert run(sys.executable, "-c", code).stdout.split() == ["paritylab", "xxhash"]
