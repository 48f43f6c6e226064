"""The lab in real JupyterLab, while the user changes tolerances, edits code, stops runs and restarts the kernel."""

import re
import textwrap

import nbformat
import pytest
from helpers import free_port
from lab_driver import PATIENCE, Lab, Notebook, jupyterlab

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser editing")

SETUP = """
import functools, importlib, torch, paritylab
from paritylab.engines import Plain
mine = paritylab.examples.mlp(width=8, rows=4)
"""
LAB, ASIDE = 1, 2
SEVERAL_JOBS = 4 * PATIENCE


@pytest.fixture(scope="module")
def notebook(browser, tmp_path_factory):
    with jupyterlab(folder := tmp_path_factory.mktemp("lab")) as address:
        opened = Notebook(browser, address, folder)
        opened.run(0, SETUP)
        yield opened


def open_lab(notebook, arguments):
    return Lab(notebook.run(LAB, f"lab = paritylab.lab({arguments}); lab"))


def aside(notebook, source):
    return notebook.run(ASIDE, textwrap.dedent(source))


def run(lab, verdict, button="Run", timeout=PATIENCE):
    lab.press(button)
    expect(lab.verdict).to_contain_text(verdict, timeout=timeout)
    expect(lab.root).to_contain_text("Finished", timeout=timeout)


def test_a_tolerance_that_the_stored_run_cannot_decide_asks_for_a_rerun(notebook):
    lab = open_lab(notebook, "'gpt', steps=10")
    run(lab, "Rounding")
    lab.choose("Tolerance", "custom")
    lab.type("rtol", 0.02)
    lab.type("atol", 1e-5)
    expect(lab.verdict).to_contain_text("stored too little to be judged by rtol=0.02, atol=1e-05")
    expect(lab.chart).to_contain_text("not known at this rtol")
    run(lab, "Diverged at step", "Rerun with this tolerance")
    expect(lab.button("Rerun with this tolerance")).to_have_count(0)


def test_the_default_reference_accuses_no_healthy_recipe_and_advice_names_the_control(notebook):
    aside(notebook, "dropping = paritylab.examples.mlp(width=8, rows=4, dropout=0.2)")
    lab = open_lab(notebook, "'gpt', steps=2")
    lab.choose("Recipe", "dropping")
    expect(lab.field("Reference").locator("option:checked")).to_have_text("split like the candidate")
    lab.button("Run").dblclick()
    expect(lab.verdict).to_contain_text("Identical")
    expect(lab.root).not_to_contain_text("under way")
    lab.choose("Reference", "in one process")
    run(lab, "batch split")
    expect(lab.verdict).to_contain_text("Set Reference to “split like the candidate”.")


def test_a_run_that_stopped_at_its_first_divergence_never_turns_clean(notebook):
    lab = open_lab(notebook, "mine, mine.replace(precision='bf16'), steps=14, tolerance='fp32'")
    lab.press("More options")
    lab.field("Stop at the first divergence").check()
    run(lab, "Diverged at step 0")
    lab.choose("Tolerance", "auto")
    expect(lab.verdict).to_contain_text("Inconclusive, because the run ended at its first divergence, after 1 of 14")
    expect(aside(notebook, "print(lab.result.to_json())")).to_contain_text('"ok": false')
    run(lab, "Rounding: over 14 steps", "Rerun with this tolerance")


def test_an_edited_function_is_noticed_behind_a_partial_and_as_a_helper(notebook):
    loss = "def scaled(model, batch, by): return {} * by * helper() * mine.loss(model, batch)"
    aside(
        notebook, f"def helper(): return 1\n{loss.format(1)}\nheld = mine.replace(loss=functools.partial(scaled, by=1))"
    )
    lab = open_lab(notebook, "mine, held, steps=1")
    run(lab, "Identical")
    aside(notebook, "def helper(): return 2")
    expect(lab.root).to_contain_text("The result below is from before helper changed")
    run(lab, "Diverged")
    aside(notebook, loss.format(3))
    expect(lab.root).to_contain_text("held still holds an earlier scaled. Run the cell that makes held again.")


def test_locate_shows_a_reloaded_module_as_it_is_now(notebook):
    hook = "def spoil(run):\n{}    run.gradient('fc2.weight').mul_({})\n"
    lab = None
    for comment, factor in (("", 2), ("    # A line that moves the next one.\n", 3)):
        (notebook.folder / "hooks.py").write_text(hook.format(comment, factor))
        if lab:
            expect(lab.root).to_contain_text("The result below is from before hooks.py changed")
        aside(
            notebook,
            "import hooks; importlib.reload(hooks); bad = "
            "mine.replace(hooks=paritylab.Hooks(after_backward=hooks.spoil))",
        )
        lab = lab or open_lab(notebook, "mine, bad, steps=1")
        run(lab, f"{factor} times the reference's")
        lab.press("Locate")
        expect(lab.part("site")).to_contain_text(f"mul_({factor})")
    expect(lab.part("site")).to_contain_text("hooks.py, line 3")
    aside(notebook, "lab.result.to_html('located.html')")
    assert "mul_(3)" in (page := (notebook.folder / "located.html").read_text()) and "mul_(2)" not in page


def test_the_scripts_tab_runs_its_own_example_and_a_rerun_can_be_stopped(notebook):
    aside(notebook, f"%env PET_MASTER_PORT={free_port()}")
    lab = open_lab(notebook, "steps=2, upcast=False")
    lab.choose("Compare", "scripts")
    expect(lab.field("Batches")).to_be_visible()
    example = {side: lab.field(side).get_attribute("placeholder") for side in ("Reference", "Candidate")}
    lab.type("Reference", f"cd . && {example['Reference']}")
    lab.type("Candidate", example["Candidate"])
    expect(lab.root).to_contain_text("set Folder under More options")
    lab.type("Reference", example["Reference"])
    run(lab, "Rounding: over 2 steps", timeout=SEVERAL_JOBS)
    lab.press("Job output")
    lab.choose("Output of", "run 1: candidate")
    expect(lab.part("printed")).to_contain_text("step 0: loss")

    source = (script := notebook.folder / "train.py").read_text()
    script.write_text(source.replace("lr=1e-3", "lr=1e-3 * ranks"))
    expect(lab.root).to_contain_text("The result below is from before train.py changed")
    run(lab, "Diverged at step 0, in the optimizer's lr", timeout=SEVERAL_JOBS)
    lab.press("Locate")
    expect(lab.button("Run")).to_be_disabled()
    lab.press("Stop")
    expect(lab.root).to_contain_text("Stopped.")
    expect(lab.button("Run")).to_be_enabled()
    jobs = "import psutil; print([p for p in psutil.Process().children(True) if 'train.py' in p.cmdline()])"
    expect(aside(notebook, jobs)).to_have_text("[]")


def test_the_code_of_a_stopped_run_repeats_only_its_steps_and_prints(notebook):
    lab = open_lab(notebook, "mine, mine.replace(), steps=5000")
    lab.press("Step")
    expect(lab.root).to_contain_text("Paused: 1 of 5000 steps")
    lab.press("Stop")
    expect(lab.verdict).to_contain_text("was stopped after 1 of")
    lab.press("Show Python")
    expect(aside(notebook, lab.part("code").inner_text())).to_contain_text("same bits over 1 step.")


def test_a_paused_run_is_saved_with_its_steps_and_the_quickstarts_cell_reopens_the_lab(notebook):
    lab = open_lab(notebook, "mine, mine.replace(), steps=150")
    for step in range(1, 4):
        lab.press("Step")
        expect(lab.root).to_contain_text(f"Paused: {step} of 150 steps")
    saved = notebook.cell(LAB).locator(".paritylab-standby")
    expect(saved).to_contain_text("had not ended when this output was saved, after 3 of 150 steps")
    notebook.save()
    notebook.restart()
    for _ in range(2):  # at once, and after a reload
        expect(saved).to_be_visible()
        expect(saved).to_contain_text(re.compile("after 3 of 150 steps.*To open the lab, run", re.DOTALL))
        expect(saved.locator("img")).to_be_visible()
        expect(notebook.page.get_by_text("Paused").locator("visible=true")).to_have_count(0)
        notebook.reload()

    cells = nbformat.read(notebook.folder / "00_quickstart.ipynb", 4).cells
    (source,) = (cell.source for cell in cells if cell.cell_type == "code" and "%parity_lab" in cell.source)
    expect(Lab(notebook.run(LAB, source)).button("Run")).to_be_enabled()
