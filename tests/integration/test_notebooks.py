"""Each notebook is executed, and then its conclusions are asserted in its own kernel."""

import nbformat
import pytest
from notebook_runner import NOTEBOOKS, execute

CONCLUSIONS = {
    "00_quickstart": """
assert healthy.verdict == "rounding"
assert (faulty.first.step, faulty.first.tensor) == (12, "blocks.1.0.weight")
""",
    "01_offload": """
assert len(synchronous.table) == 12 and synchronous.table.ok.all() and waiting.table.ok.all()
assert (waiting.table.loss_gap < 0.1).all() and (racing.table.phase == "forward").all()
assert any("Simulation" in label for label in late.stand_ins)
assert abs(late.losses.reference[0] - 75.6853) < 1e-3 and late.losses.candidate[0] == 64
assert untrained_passing == 20 and untrained.verdict == "diverged"
assert not late.locate().file or not late.locate().file.startswith("<eval")
for fault in (dropout_fault, two_forward_fault):
    assert fault.first.signature == "recomputed differently" and fault.losses.gap[0] == 0
""",
    "02_tf32": """
assert cases.table.ok.all() and list(cases.table.loss_gap > 1e-4) == [False, True, False, True]
assert tf32.verdict == "rounding" and 1e-5 < relative_gap < 1e-3
assert remedies["healthy passes"].all()
assert list(remedies["fault caught"]) == [False, False, False, True, True, True]
""",
    "03_optimizer_state": """
assert crossed.table.ok.all()
assert (mixed_up.first.step, mixed_up.first.tensor, mixed_up.first.other) == (3, "1.weight.exp_avg", "2.weight.exp_avg")
assert reported_gap > 100 * healthy_gap and faulty_gap < 1e-3
""",
    "04_empty_shards": """
assert shards.table.ok.all()
assert all(result.notes[0].endswith("2, 3.") for result in results.values())
assert abs(gains[0] - 2) < 1e-4 and abs(gains[1] - 4 / 3) < 1e-4
assert abs(with_bias.first.ratio - 4 / 3) < 1e-3
""",
    "05_several_forwards": """
for cell in [cell for each in fairscale_sweeps + fsdp2_sweeps for cell in each.cells]:
    checkpointed = cell.options["checkpoint"] == "on"
    assert "in the buffer" in cell.reason if checkpointed else cell.result and cell.result.ok, (cell.label, cell.reason)
assert recomputed.losses.gap.abs().max() < 1e-4 < statistics_gap
assert fsdp2_sweeps[0].cells[1].result.first.signature == "applied twice"
""",
    "06_check_your_own_script": """
assert tested.grep("Rounding: over 8 steps") and tested.grep("1 passed"), tested.n
assert (faulty.first.step, faulty.first.tensor) == (5, "0.weight.lr")
assert site.code == "scheduler.step()", site
""",
    "07_from_verdict_to_reproducer": """
assert (gather_site.module, gather_site.direction, gather_site.operator) == ("scores", "backward", "_AllGather")
assert "all_gather(keys)" in gather_site.code and gather_report.imports == ("torch",) and mended.ok
assert zero_site.operator == "RegisterPostBackwardFunction" and "reference: None" in zero_report.output
assert len(zero_report.source.splitlines()) < 60 and zero_report.imports == ("torch", "transformers")
""",
    "08_which_commit_changed_training": """
assert found.summary.endswith("(Count steps from 1).") and found.site.code.startswith("momentum ="), found
assert mended.verdict == "rounding" and updated.grep("1 passed") and failed.grep("Diverged at step 0"), failed.n
""",
}


def has_a_picture(notebook):
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return any("image/png" in data or "<img" in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CONCLUSIONS[path.stem]))
    execute(notebook, tmp_path)
    assert has_a_picture(notebook)
