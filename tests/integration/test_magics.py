import asyncio
import html
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import paritylab
from paritylab._cli.main import main
from paritylab._launch.settings import Settings
from paritylab._notebook.lab import plan
from paritylab._views.grid import tensor_at
from paritylab.examples import mlp

PORT = """
import paritylab, torch

class Transposed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = torch.nn.Parameter(torch.randn(16, 8) / 4)

    def forward(self, inputs):
        return inputs @ self.kernel

original = paritylab.examples.mlp().replace(model=lambda: torch.nn.Linear(16, 8, bias=False))
port = original.replace(model=Transposed, track=lambda model, optimizer: {"steps": torch.ones(2)})
original = original.replace(track=port.track)
back = lambda tensors: {"weight": tensors["kernel"].T}
"""
PORTED = "original --candidate port --convert back --same-start --no-drift --steps 2"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance()
    shell.extension_manager.reload_extension("paritylab")
    shell.user_ns["mine"] = mlp(dropout=0.1)
    yield shell
    InteractiveShell.clear_instance()


def test_compare_first_and_report(shell, tmp_path):
    magic = shell.run_line_magic
    healthy = magic("parity_compare", "mine --engine FSDP2 --world-size 2 --offload --steps 3 --device cpu")
    assert (healthy.verdict, healthy.differences["engine"][0]) == ("identical", "DDP(world_size=2)")
    assert magic("parity_first", "") is None
    faulty = magic("parity_compare", "mine --precision BF16 --fault zero-gradient --fault-step 1 --steps 3")
    assert magic("parity_first", "") == faulty.first
    magic("parity_report", "'my réport.html'")
    assert "Diverged at step 1" in (tmp_path / "my réport.html").read_text()
    shell.run_cell(faulty._about.code).raise_error()
    assert shell.user_ns["result"].first == faulty.first


def test_follow_ups_take_the_latest_result(shell, tmp_path):
    magic = shell.run_line_magic
    result = magic("parity_compare", "mine --fault scaled-gradient --steps 1")
    case = magic("parity_inspect", "")
    assert case.tensor == result.first.tensor and torch.equal(case.candidate, 2 * case.reference)
    assert magic("parity_inspect", "--tensor head.bias --phase parameter").tensor == "head.bias"
    assert "after_backward" in repr(magic("parity_locate", ""))
    magic("parity_report", "located.html")
    assert 'data-role="site"' in (tmp_path / "located.html").read_text()
    assert list(magic("parity_explain", "")) == ["hooks.after_backward"]
    with mock.patch.object(paritylab.Result, "write_reproducer", autospec=True) as write:
        magic("parity_reproducer", "'my folder' --standalone")
    write.assert_called_once_with(result, "my folder", standalone=True)


def test_a_tape_is_a_side_for_the_magics_and_the_lab(shell):
    magic = shell.run_line_magic
    paritylab.tape(shell.user_ns["mine"], "golden", steps=2)
    checked = magic("parity_check", "golden mine --steps 2")
    assert checked.verdict == "identical" and "'golden',\n    mine,\n    steps=2,\n" in checked._about.code

    launched = []
    launch = lambda *given: launched.append(given[:3]) or mock.Mock()
    with mock.patch("paritylab._notebook.magics.launch", launch), mock.patch(f"{plan.__name__}.launch", launch):
        magic("parity_compare", "golden --candidate mine --steps 2 --seed 0")
        magic("parity_lab", "golden --candidate mine --steps 2")._scripts.plan().start("auto")
    assert launched == [("golden", shell.user_ns["mine"], Settings(steps=2, drift=False))] * 2
    with pytest.raises(UsageError, match="--engine changes a recipe"):
        magic("parity_compare", "mine --candidate golden --engine ddp")
    with pytest.raises(UsageError, match=r"must be a paritylab\.Recipe"):
        magic("parity_sweep", "golden --candidate mine --grid seed=1,2")


def test_a_report_replaces_no_file_of_another_kind(shell, tmp_path):
    shell.user_ns["old"] = paritylab.load(ROOT / "tests/fixtures/result-v2.parity")
    (script := tmp_path / "train.py").write_text("kept")
    with pytest.raises(UsageError, match=r"must end in \.html, \.md or \.json"):
        shell.run_line_magic("parity_report", "train.py old")
    assert script.read_text() == "kept"


@pytest.mark.parametrize(
    ("name", "conclusion"),
    [
        ("offload", "recomputed differently"),
        ("TF32", "only by tf32 rounding"),
        ("optimizer state", "step 3, in the optimizer's exp_avg for 1.weight: equal to another tensor"),
        ("empty shards", "own no parameter"),
        ("several forwards", "applied twice"),
    ],
)
def test_each_investigation_loads_whole_into_the_lab(name, conclusion, shell):
    lab = paritylab.lab()
    lab._recipes.load(name)
    lab._recipes.steps.value = 4
    result = lab.start().wait()
    assert conclusion in repr(result) and paritylab.examples.investigation(name).question in html.unescape(
        lab._standby.markup
    )
    assert "parity_investigation.reference,\n    parity_investigation.candidate,\n" in result._about.code


def test_rerunning_with_a_tolerance_repeats_the_run_on_screen_not_the_form(shell):
    lab = paritylab.lab("mine", "mine", steps=1)
    lab._recipes.recipe_fields.fields["precision"].widget.value = "tf32"
    first = lab.start().wait()
    lab._recipes.load("offload")
    lab._board.level.value, lab._board.rtol.value, lab._board.atol.value = "custom", 0.3, 1e-9
    lab._board.rerun.click()
    again = lab.run.wait()
    assert (again.differences, again.tolerance) == (first.differences, paritylab.Tolerance(rtol=0.3, atol=1e-9))


def test_the_lab_warns_of_a_recipe_that_holds_an_earlier_function(shell):
    definition = "def own_loss(model, batch): return model(batch[0]).sum()"
    shell.run_cell(f"{definition}\nmine = mine.replace(loss=own_loss)\n%parity_lab mine").raise_error()
    lab = shell.user_ns["_"]
    assert not lab._form_notice.markup
    shell.run_cell(definition)
    assert "mine still holds an earlier own_loss" in lab._form_notice.markup


def test_a_plan_can_be_typed_as_the_dict_that_its_message_shows(shell):
    form = paritylab.lab("mine")._recipes
    form.engine.value = "TensorParallel"
    form.engine_fields.fields["plan"].widget.value = "{'fc1': 'colwise', 'fc2': 'rowwise'}"
    assert form._candidate({}, {}).engine.plan == {"fc1": "colwise", "fc2": "rowwise"}


def test_sweep(shell, tmp_path):
    swept = shell.run_line_magic("parity_sweep", "mine --steps 2 --grid microbatches=1,2 precision=fp32,fp4")
    assert list(swept.table.verdict) == ["identical", "invalid"] * 2
    whole, split = (cell.result for cell in swept.cells[::2])
    assert not whole.notes and "Both sides split the batch into 2 parts" in split.notes[0]
    for name in ("swept.json", "swept.md", "swept.html"):
        shell.run_line_magic("parity_report", name)
        assert "4 cells: 2 identical, 2 invalid" in (tmp_path / name).read_text()
    assert "<h1>A sweep over microbatches, precision</h1>" in swept.to_html()
    cells = json.loads((tmp_path / "swept.json").read_text())["cells"]
    assert [cell["result"] and cell["result"]["steps"] for cell in cells] == [2, None] * 2


def test_a_port_is_compared_repeated_explained_and_drawn_without_drift(shell):
    shell.run_cell(PORT).raise_error()
    result = shell.run_line_magic("parity_compare", f"{PORTED} --fault scaled-gradient --fault-step 1")
    assert (result.first.step, result.first.tensor, result.first.candidate_tensor) == (1, "weight", "kernel")
    assert "plant(port, " in result._about.code
    assert "drift=False, same_start=True, convert=back," in result._about.code
    shell.run_cell(result._about.code).raise_error()
    assert shell.user_ns["result"].first == result.first
    explanation = result.explain()
    assert list(explanation) == ["hooks.after_backward"] and dict(explanation.trials)["model",] != "diverged"

    page = result.to_html()
    assert "Tracked tensors: error" in page and "the candidate&#39;s kernel" in page
    said = (page + result.to_markdown()).replace("Drift was not measured", "")
    assert not any(word in said for word in ("relative drift", "Drift", ">drift<"))
    assert "noise floor" in result.plot_heatmap().axes[0].get_title()
    assert "drift" not in [line.get_label() for line in result.plot_tensor().axes[0].lines]
    assert "relative drift" not in paritylab.lab(result)._board.plots.chart.markup
    with pytest.raises(paritylab.ParityError, match="no drift to draw"):
        result.plot_heatmap(value="drift")


def test_a_port_is_swept_and_opens_in_the_lab(shell):
    shell.run_cell(PORT).raise_error()
    swept = shell.run_line_magic("parity_sweep", f"{PORTED} --grid microbatches=1,2")
    assert swept.table.ok.all() and all(cell.result.table.drift.isna().any() for cell in swept.cells)

    lab = shell.run_line_magic("parity_lab", PORTED)
    result = lab.start().wait()
    assert result.verdict == "rounding" and "    port,\n" in result._about.code and "convert=back" in result._about.code
    assert "noise floor" in lab._board.plots.chart.markup
    lab._recipes.recipe.value = "mine"
    assert "back" not in lab._recipes.plan().named


def test_a_port_on_the_command_line(tmp_path, capsys):
    (file := tmp_path / "port.py").write_text(PORT)
    words = ["compare", f"{file}:original", f"--candidate={file}:port", "--same-start", "--steps=2"]
    assert main([*words, f"--convert={file}:back", f"--markdown={tmp_path / 'result.md'}"]) == 0
    assert "convert=back" in (tmp_path / "result.md").read_text()
    assert "Differs: data" not in capsys.readouterr().out
    assert main([*words, "--convert=back"]) == 2
    assert "--convert takes FILE.py:NAME" in capsys.readouterr().err


def test_a_different_start_is_marked_in_the_first_view(shell):
    result = shell.run_line_magic("parity_sweep", "mine --steps 2 --grid seed=1").cells[0].result
    plots = paritylab.lab(result)._board.plots
    grid, first = plots._overview.grid, result.first
    row = grid.labels.index(first.tensor)
    assert first.phase == "init" and list(grid.departed[row]) == [True, False]
    assert [tensor_at(result, grid, row, step)[0][0] for step in (0, 1)] == ["init", "parameter"]
    assert "<h1>Plain() with seed=1</h1>" in result.to_html()
    assert f'<span class="number">limit {first.limit:.3g}</span>' in plots.detail.markup


def test_record_cell(shell):
    with asyncio.Runner() as runner:  # a notebook's tasks are in reach of the search for networks, and have no __dict__
        shell.user_ns |= {"torch": torch, "task": runner.get_loop().create_task(asyncio.sleep(0))}
    setup = "torch.manual_seed(0); model = mine.model(); optimizer = mine.optimizer(model)"
    loop = "for step in range(3):\n    model.head(model.fc1(mine.data(step)[0])).sum().backward(); optimizer.step()"
    for folder in "ab":
        shell.run_cell(setup)
        shell.run_cell_magic("parity_record", folder, loop)
    result = paritylab.diff("a", "b")
    assert (result.verdict, result.steps) == ("identical", 3)
    assert "head.weight" in set(result.table.tensor)


@pytest.mark.parametrize(
    "name", ["lab", "compare", "check", "sweep", "first", "explain", "inspect", "locate", "report"]
)
def test_help(name, shell, capsys):
    shell.run_line_magic(f"parity_{name}", "--help")
    assert capsys.readouterr().out.startswith(f"usage: %parity_{name}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nothing", "no recipe named 'nothing'. Choose one of mine, mlp"),
        ("mine --engine fsdp9", "no engine 'fsdp9'"),
        ("mine --engine ddp --offload", "DDP has no option 'offload'"),
        ("mine --engine ddp --world-size two", "whole number"),
        ("mine --rtol 0.1", "both --rtol and --atol"),
        ("mine --candidate nothing", "no recipe named 'nothing'"),
        ("mine --convert nothing", "no function named 'nothing'"),
        ("mine --convert mine", "A Recipe is no function"),
        ("mine --no-drift --tolerance fp32", "fixed tolerance judges the drift"),
        ("mine --fault-step 1", "plant nothing without --fault"),
        ("mine --fault zero-gradient --fault-step 20", "from step 20, but the last step is 19"),
        ("mine --colour", "unrecognized arguments"),
        ("'mine", "No closing quotation"),
    ],
)
def test_mistakes(line, message, shell):
    with pytest.raises(UsageError, match=message):
        shell.run_line_magic("parity_compare", line)


def test_lab_offers_notebook_recipes_and_disables_what_cannot_work(shell):
    lab = shell.run_line_magic("parity_lab", "mine --steps 3")
    form = lab._recipes
    assert [label for label, _ in form.recipe.options][:2] == ["mine", "mlp (built in)"]
    form.engine.value = "FairScaleOffload"
    fields = form.engine_fields.fields
    assert fields["num_microbatches"].widget.disabled
    assert "needs checkpoint_activation" in fields["num_microbatches"].help.value
    fields["checkpoint_activation"].widget.value = True
    assert not fields["num_microbatches"].widget.disabled
    form.steps.value = 0
    assert lab._buttons["Run"].disabled and "steps must be" in lab._form_notice.markup
    form.steps.value = 3
    assert not lab._buttons["Run"].disabled and not lab._form_notice.markup


def test_command_line(tmp_path, capsys):
    (recipe := tmp_path / "my recipe.py").write_text("import paritylab\nmine = paritylab.examples.mlp()\n")
    report = tmp_path / "report.html"
    assert main(["compare", f"{recipe}:mine", "--precision=bf16", "--steps=2", f"--html={report}"]) == 0
    output = capsys.readouterr()
    assert output.out.startswith("Rounding") and "\r" not in output.err and "Rounding" in report.read_text()
    assert main(["compare", "mlp", "--fault=zero-gradient", "--steps=1"]) == 1
    assert main(["compare", f"{recipe}:other"]) == 2


def test_a_repeated_axis_keeps_all_its_values_and_a_comment_is_left_out(shell):
    line = "mine --steps 1 --grid precision=fp32 precision=bf16  # don't forget fp16"
    assert list(shell.run_line_magic("parity_sweep", line).table.precision) == ["fp32", "bf16"]
    shell.run_line_magic("parity_report", "run#1.md # for the bug report")
    assert Path("run#1.md").exists()


def test_an_engines_flag_goes_to_each_engine_of_the_grid_that_has_it(shell):
    swept = shell.run_line_magic(
        "parity_sweep", "mine --steps 1 --grid engine=plain,ddp,fsdp2 --world-size 2 --offload"
    )
    assert list(swept.table.engine) == ["Plain()", "DDP(world_size=2)", "FSDP2(world_size=2, offload=True)"]
    assert swept.table.ok.all()
    with pytest.raises(UsageError, match="No engine in the grid has the option 'offload'"):
        shell.run_line_magic("parity_sweep", "mine --grid engine=plain,ddp --offload")


def test_the_scripts_form_has_a_folder_and_commits(shell):
    form = paritylab.lab("python a.py", "python b.py")._scripts
    form.folder.value, form.commits[0].value = "project ", "main"
    with mock.patch(f"{plan.__name__}.launch") as launch:
        form.plan().start("auto")
    expected = [
        paritylab.Script("python a.py", cwd="project", revision="main"),
        paritylab.Script("python b.py", cwd="project"),
    ]
    assert list(launch.call_args.args[:2]) == expected
