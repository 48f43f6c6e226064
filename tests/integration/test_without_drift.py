"""`drift=False`, which leaves out the free-running reference; and drift alone, where nothing can be anchored."""

import pandas as pd
import pytest
from helpers import where
from torch import nn
from torch.optim.lr_scheduler import StepLR

from paritylab import ParityError, RecipeError, Resume, RunError, compare, load
from paritylab.engines import FairScaleFSDP
from paritylab.examples import mlp, plant

pytestmark = pytest.mark.filterwarnings("ignore:.*FSDP is switching to use `NO_SHARD`")

MLP = mlp(width=8, rows=8)
SPLIT = MLP.replace(microbatches=2)


def without_drift(reference, candidate, steps=3):
    return compare(reference, candidate, steps, device="cpu", drift=False)


@pytest.fixture(scope="module")
def clean():
    return without_drift(MLP, SPLIT)


def test_it_measures_the_errors_of_an_ordinary_run_and_no_drift(clean):
    ordinary = compare(MLP, SPLIT, 3, device="cpu")
    assert (clean.verdict, clean.anchored, ordinary.anchored) == ("rounding", True, True)
    ours, theirs = (each.table.query("phase == 'gradient'") for each in (clean, ordinary))
    assert list(ours.error) == list(theirs.error) and ours.error.max() > 0
    assert ours.drift.isna().all() and theirs.drift.notna().all()
    assert list(clean.losses.candidate) == list(ordinary.losses.candidate)
    assert "Drift was not measured" in clean.to_html()


def test_equal_bits_are_identical_with_dropout_and_clipping():
    recipe = mlp(width=8, rows=8, dropout=0.2).replace(clip_norm=0.1)
    assert without_drift(recipe, recipe).verdict == "identical"


@pytest.mark.parametrize(("fault", "phase"), [("noisy-gradient", "gradient"), ("extra-decay", "parameter")])
def test_a_fault_is_found_at_its_step(fault, phase):
    result = without_drift(MLP, plant(SPLIT, fault, tensor="fc2.weight", step=1, size=1e-3))
    assert where(result) == (1, phase, "fc2.weight") and len(result.findings) == 1


def test_the_references_schedule_goes_on():
    def every(steps):
        return MLP.replace(scheduler=lambda optimizer: StepLR(optimizer, steps, 0.5))

    assert without_drift(every(1), every(1).replace(microbatches=2), 4).verdict == "rounding"
    late = without_drift(every(2), every(3), 4)
    assert (*where(late)[:2], late.first.signature) == (2, "optimizer", "different setting")


@pytest.mark.parametrize("resuming", ["reference", "candidate"])
def test_either_side_may_resume(resuming):
    recipe = mlp(width=8, rows=8, dropout=0.2).replace(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    sides = {"reference": recipe, "candidate": recipe} | {resuming: recipe.replace(resume=Resume(at=2))}
    result = without_drift(**sides, steps=4)
    assert result.verdict == "identical", result


def test_no_fixed_tolerance_can_be_applied(clean):
    with pytest.raises(RecipeError, match="drift=False leaves out"):
        compare(MLP, MLP, 1, drift=False, tolerance="fp32")
    assert "drift=False" in clean.with_tolerance("bf16").reason
    with pytest.raises(ParityError, match="drift=False"):
        clean.suggest_tolerance()


def test_it_is_saved_loaded_and_shown(clean, tmp_path):
    clean.save(tmp_path / "result")
    loaded = load(tmp_path / "result")
    pd.testing.assert_frame_equal(loaded.table, clean.table)
    assert (loaded.summary, loaded.notes, loaded.anchored) == (clean.summary, clean.notes, True)
    assert loaded.with_tolerance("bf16").verdict == "inconclusive"
    assert "drift=False" in loaded.to_html()


UNWRITABLE = MLP.replace(engine=FairScaleFSDP(world_size=1))


def test_a_reference_that_cannot_be_written_needs_its_drift():
    with pytest.raises(RunError, match="drift=False writes the candidate's state into the reference"):
        without_drift(UNWRITABLE, MLP)


def test_unanchored_rounding_says_that_only_drift_was_judged():
    result = compare(UNWRITABLE, SPLIT, 2, device="cpu")
    assert (result.verdict, result.anchored) == ("rounding", False), result
    assert "as far as drift can tell" in result.summary


def test_an_unanchored_error_beyond_rounding_is_only_within_tolerance():
    def with_relu():
        return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))

    noisy = plant(MLP.replace(model=with_relu), "noisy-gradient", tensor="0.weight", size=0.01)
    result = compare(UNWRITABLE.replace(model=with_relu), noisy, 1, device="cpu")
    assert (result.verdict, result.anchored) == ("within_tolerance", False), result
    row = result.table.query("phase == 'gradient' and tensor == '0.weight'").iloc[0]
    assert f"a limit of {100 * row.limit:.2g}%" in result.summary
    assert row.floor < 1e-3 < row.error < row.limit
