import os

import pandas as pd
import pytest
import torch
from helpers import hooked

from paritylab import Hooks, ParityError, RecipeError, compare, sweep
from paritylab.engines import DDP, FairScaleOffload
from paritylab.examples import mlp


def test_invalid_and_crashing_cells_cost_only_themselves():
    grid = {"hooks": {"none": Hooks(), "crash": Hooks(after_step=lambda run: os._exit(9))}, "num_microbatches": [1, 2]}
    swept = sweep(mlp(), grid, 2, candidate=mlp().replace(engine=FairScaleOffload()), device="cpu")
    assert swept.matrix.to_numpy().tolist() == [["identical", "invalid"], ["error", "invalid"]]
    assert "needs checkpoint_activation" in swept.table.reason[1] and "exited with status 9" in swept.table.reason[2]
    with pytest.raises(ParityError, match="That cell is invalid"):
        swept.result(hooks="none", num_microbatches=2)
    with pytest.raises(RecipeError, match="must be a list"):
        sweep(mlp(), {"precision": "bf16"})


def test_the_reference_trains_once_and_cells_equal_single_comparisons(tmp_path):
    def note(run):
        with (tmp_path / ("steps" if torch.ones(1).half().dtype == torch.half else "upcast")).open("a") as log:
            log.write(str(run.step) * (run.rank == 0 and run.scheduler.last_epoch == run.step + 1))

    # Only the reference itself steps its scheduler; the judge's copies of it do not.
    base = mlp(dropout=0.2).replace(
        engine=DDP(), scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)
    )
    swept = sweep(
        hooked(base, after_step=note), {"precision": ["fp32", "bf16", "tf32"]}, 3, candidate=base, device="cpu"
    )
    assert (tmp_path / "steps").read_text() == "012"
    assert list(swept.table.verdict) == ["identical", "rounding", "rounding"]
    alone = compare(base, base.replace(precision="bf16"), 3, device="cpu")
    pd.testing.assert_frame_equal(swept.result(precision="bf16").table, alone.table)


def test_options_can_be_set_on_both_sides():
    swept = sweep(mlp(), {"seed": [0, 1], "precision": ["fp32", "bf16"]}, 1, both=["precision"])
    assert list(swept.table.verdict) == ["identical", "identical", "diverged", "diverged"]
