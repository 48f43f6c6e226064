"""Waits, dropout masks and memory on a SIMULATED device, which proves nothing of real kernels or streams."""

import pytest
import simulated_device
import torch
from helpers import where

from paritylab import RunError, compare
from paritylab.engines import DDP
from paritylab.examples import mlp, plant

MLP = mlp(width=16, rows=8)
SPLIT = MLP.replace(microbatches=2)


@pytest.mark.parametrize(
    ("reference", "candidate", "drift", "verdict"),
    [
        (MLP, MLP, True, "identical"),
        (MLP, SPLIT, True, "rounding"),
        (MLP.replace(clip_norm=0.1), SPLIT.replace(clip_norm=0.1), True, "rounding"),
        (MLP, MLP.replace(precision="bf16"), True, "rounding"),
        (MLP, SPLIT, False, "rounding"),
    ],
    ids=["identical", "fp32", "clipped", "bf16", "without drift"],
)
def test_an_ordinary_step_waits_at_most_twice(reference, candidate, drift, verdict):
    with simulated_device.running() as usage:
        result = compare(reference, candidate, 4, drift=drift)
    assert (result.verdict, result.environment["device"]) == (verdict, "sim"), result
    runs = 1 + (result.upcast == "fp32")
    assert 0 < usage.per_step("wait")[2] <= 2 * runs, usage.sites(
        "wait", 2
    )  # floors come first, and the last step closes


def test_drift_is_not_judged_where_two_formats_would_draw_other_masks():
    reference = mlp(width=16, rows=8, dropout=0.2)
    with simulated_device.running():
        result = compare(reference, reference.replace(precision="bf16"), 2)
    assert result.verdict == "rounding", result
    assert "different dropout masks" in result.with_tolerance("bf16").reason
    on_the_host = compare(reference, reference.replace(precision="bf16"), 2, device="cpu")
    assert on_the_host.with_tolerance("bf16").verdict == "within_tolerance"


def short_of_memory(recipe, twins, rank=0):
    """Its loss fails in the fp64 twin, or in all twins: their weights are not those that the seed gave."""
    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        start = next(recipe.model().parameters()).detach()

    def loss(model, batch):
        first = next(model.parameters())
        fails = first.dtype == torch.float64 or (twins == "all" and not torch.equal(first, start))
        if fails and (not torch.distributed.is_initialized() or torch.distributed.get_rank() == rank):
            raise torch.OutOfMemoryError("SIMULATED: out of memory")
        return recipe.loss(model, batch)

    return recipe.replace(loss=loss)


def test_a_twin_that_runs_out_of_memory_leaves_a_note_and_the_others_judge():
    reference = short_of_memory(MLP, "fp64")
    candidate = plant(reference.replace(microbatches=2), "scaled-gradient", tensor="fc2.weight", step=1, size=1.001)
    result = compare(reference, candidate, 2, device="cpu")
    assert where(result) == (1, "gradient", "fc2.weight")
    assert any("twin ran out of memory" in note for note in result.notes)


def test_without_any_twin_the_verdict_is_open():
    reference = short_of_memory(MLP, "all")
    result = compare(reference, reference.replace(microbatches=2), 1, device="cpu")
    assert result.reason_codes == ("no_twin",) and "A twin ran out of memory" in " ".join(result.notes), result


@pytest.mark.parametrize("rank", [0, 1])
def test_a_twin_that_runs_out_of_memory_on_one_of_two_ranks_ends_the_run_with_the_cause(rank):
    reference = short_of_memory(MLP.replace(engine=DDP()), "fp64", rank)
    suspect = plant(SPLIT.replace(microbatches=4), "scaled-gradient", tensor="fc2.weight", step=0, size=1.001)
    with pytest.raises(RunError, match=f"on rank {rank} at step 0.*ran out of memory"):
        compare(reference, suspect, 1, device="cpu", timeout=30)
