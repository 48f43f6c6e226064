"""Real JupyterLab and the report, in Chromium. The tests share a page and a kernel, and the last restarts that."""

import re
import textwrap

import pytest
from helpers import HOSTILE_NAME, hostile_result
from lab_driver import PATIENCE, Lab, Notebook, jupyterlab

import paritylab

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")

SETUP = """
%load_ext paritylab
import torch, paritylab
from paritylab.engines import Plain
from helpers import hostile_recipe
hostile = hostile_recipe()
mine = paritylab.examples.mlp(width=8, rows=4)

def train(folder, steps, lr=0.1, leave_open=False, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    recorder = paritylab.record(folder, model, optimizer, **options).__enter__()
    def more(steps, close=True):
        for _ in range(steps):
            optimizer.zero_grad(); model(torch.ones(2, 4)).square().mean().backward(); optimizer.step()
        close and recorder.close()
    more(steps, not leave_open)
    return more
"""
DEFINITIONS, LAB, ASIDE = range(3)


@pytest.fixture(scope="module")
def notebook(browser, tmp_path_factory):
    with jupyterlab(folder := tmp_path_factory.mktemp("lab")) as address:
        assert (folder / "00_quickstart.ipynb").exists()
        opened = Notebook(browser, address, folder)
        opened.run(DEFINITIONS, SETUP)
        opened.run(DEFINITIONS, "pass")
        yield opened


def open_lab(notebook, arguments="mine, mine.replace(microbatches=2), steps=4"):
    return Lab(notebook.run(LAB, f"lab = paritylab.lab({arguments}); lab"))


def run(lab, verdict, button="Run"):
    lab.press(button)
    expect(lab.verdict).to_contain_text(verdict)
    expect(lab.root).to_contain_text("Finished")


def aside(notebook, source):
    return notebook.run(ASIDE, textwrap.dedent(source))


def test_a_bf16_pair_is_drawn_as_it_is_and_upcast(notebook):
    half = "mine.replace(precision='bf16')"
    lab = open_lab(
        notebook, f"{half}, paritylab.examples.plant({half}, 'scaled-gradient', step=2, size=1.001), steps=5"
    )
    run(lab, "seen with both runs upcast to fp32")
    expect(lab.field("Run").locator("option:checked")).to_have_text("upcast to fp32")
    expect(lab.chart).to_contain_text("Gradients, upcast to fp32")
    lab.choose("Run", "as it is")
    expect(lab.chart).to_contain_text("Gradients: error / noise floor")


def test_the_first_run_shows_drift_without_scrolling_and_one_click_plants_a_fault(notebook):
    lab = Lab(notebook.run(LAB, "paritylab.lab('gpt', steps=5)"))
    expect(lab.field("Device")).to_contain_text(re.compile("CPU|GPU"))
    run(lab, "Rounding: over 5 steps")
    expect(lab.verdict).to_contain_text("Trained separately, the runs drift apart")
    expect(lab.chart).to_contain_text("blocks.1.attention")
    run(lab, "Diverged at step 2", "Plant a fault")
    notebook.cell(LAB).evaluate("cell => cell.scrollIntoView()")
    for part in (lab.button("Plant a fault"), lab.verdict, lab.chart):
        expect(part).to_be_in_viewport(ratio=0.99)

    lab.chart.locator("[data-role=first-divergence]").hover()
    expect(lab.chart.locator(".paritylab-tip")).to_contain_text(re.compile(r"fc2.weight, step 2\s+error 1, floor"))
    lab.chart.focus()
    for key, words in [("ArrowUp", "fc2.weight at step 2"), ("ArrowUp", "fc1."), ("ArrowRight", "at step 3")]:
        notebook.page.keyboard.press(key)
        expect(lab.detail).to_contain_text(words)
    notebook.page.keyboard.press("Enter")
    expect(lab.chart).to_contain_text("blocks.0.fc1.bias")
    lab.button("Show all").press("Enter")
    expect(lab.chart).to_contain_text("blocks.1.attention")

    lab.press("Inspect")
    expect(lab.part("inspection")).to_contain_text(re.compile(r"Step 3, the gradient of blocks.0.fc1"))
    lab.press("Locate")
    expect(lab.part("site")).to_contain_text("after_backward")
    lab.press("Close")
    expect(lab.part("site")).to_have_count(0)


def test_pausing_zooming_and_names_that_stay_text(notebook):
    lab = open_lab(notebook, "hostile, hostile.replace(), steps=5000")
    lab.choose("Fault", "scaled-gradient")
    lab.press("Step")
    expect(lab.root).to_contain_text("Paused: 1 of 5000 steps")
    lab.press("Resume")
    expect(lab.verdict).to_contain_text(f"Diverged at step 5, in the gradient of {HOSTILE_NAME}.weight: constant ratio")
    expect(lab.root).to_contain_text(re.compile(r"Running: \d\d+ of 5000 steps, about .* left"))
    lab.press("Stop")
    expect(lab.verdict).to_contain_text("the run was stopped after")
    expect(lab.button("Step from the start")).to_be_enabled()
    expect(lab.chart).to_contain_text("層|é")
    expect(lab.detail).to_contain_text("Where the error lies")
    assert notebook.page.locator("img[src=x]").count() == notebook.page.locator("mjx-container").count() == 0

    heatmap = lab.chart.locator("image").first
    width = heatmap.bounding_box()["width"]
    assert width > 300
    heatmap.click(position={"x": 0.2, "y": 3}, force=True)
    expect(lab.detail).to_contain_text("gradient: 0.weight at step 0")
    ends = {"source_position": {"x": width * 0.8, "y": 3}, "target_position": {"x": width - 1, "y": 3}}
    heatmap.drag_to(heatmap, **ends, force=True)
    expect(lab.button("Show all")).to_be_visible()
    expect(lab.chart.locator("[data-role=first-divergence]")).to_have_count(0)


def test_a_tolerance_reaches_the_plots_the_code_the_magics_and_the_export(notebook):
    lab = open_lab(notebook, "mine, mine.replace(precision='bf16'), steps=2")
    run(lab, "Rounding")
    expect(lab.chart).not_to_contain_text("beyond its limit")
    lab.choose("Tolerance", "fp32")
    expect(lab.verdict).to_contain_text("and has atol=1e-05")
    sentence = lab.verdict.locator(".sentence").inner_text()
    expect(lab.chart).to_contain_text("beyond its limit")
    expect(lab.detail).to_contain_text("limit 1e-05")
    lab.press("Show Python")
    code = lab.part("code").inner_text()
    expect(aside(notebook, "%parity_first")).to_contain_text("beyond tolerance")
    aside(notebook, "%parity_report magic.md")
    lab.type("File", "pressed.md")
    lab.press("Export report")
    expect(lab.root).to_contain_text("Wrote")
    written = [(notebook.folder / name).read_text() for name in ("magic.md", "pressed.md")]
    assert written[0] == written[1] and sentence in written[0] and code in written[0]
    expect(aside(notebook, f"{code}\n{code}")).to_contain_text(sentence)

    lab.choose("Tolerance", "custom")
    lab.type("rtol", -1)
    expect(lab.root).to_contain_text("rtol must be a finite number")
    lab.type("File", "refused.html")
    lab.press("Export report")
    expect(lab.root.get_by_text("rtol must be a finite number")).to_have_count(2)
    expect(aside(notebook, "%parity_report refused.html")).to_contain_text("rtol must be a finite number")
    assert not (notebook.folder / "refused.html").exists()
    lab.type("rtol", 10)
    lab.type("atol", 1)
    expect(lab.verdict).to_contain_text("Within tolerance")
    expect(lab.chart).not_to_contain_text("beyond its limit")


def test_run_takes_the_recipes_as_they_are_now(notebook):
    aside(notebook, "edited = mine.replace(microbatches=2)")
    lab = open_lab(notebook, "mine, edited, steps=2")
    run(lab, "Rounding")
    broken = """
        def loud(model, batch):
            print("in the loss")
            return 2 * mine.loss(model, batch)
        edited = mine.replace(loss=loud)
        later = mine.replace(hooks=paritylab.Hooks(after_step=lambda run: None))
    """
    aside(notebook, broken)
    expect(lab.root).to_contain_text("The result below is from before edited changed")
    run(lab, "Diverged at step 0, in the loss")
    expect(lab.part("options")).to_have_text(re.compile(r"has\s+loss loud against classify\."))
    assert lab.part("printed").inner_text().count("in the loss") == 2

    lab.choose("Start from", "the same recipe")
    lab.choose("Candidate", "FSDP2")
    lab.field("Offload").check()
    lab.choose("Precision", "tf32")
    lab.choose("Recipe", "later")
    lab.choose("Fault", "zero-gradient")
    lab.type("from step", 2)
    expect(lab.root).to_contain_text("planted from step 2, but the last step is 1")
    expect(lab.button("Run")).to_be_disabled()
    expect(lab.field("Offload")).to_be_checked()
    expect(lab.field("Precision")).to_have_value("tf32")
    lab.choose("Fault", "none")
    lab.choose("Candidate", "Plain")
    expect(lab.root).not_to_contain_text("planted from step")
    run(lab, "Both sides run the hook after_step")


def test_a_generator_serves_twice_and_its_error_replaces_the_verdict(notebook):
    source = """
        def batches():
            yield from map(mine.data, range(2))
            raise OSError("the disk is gone")
        streamed = mine.replace(data=batches())
    """
    aside(notebook, source)
    lab = open_lab(notebook, "streamed, streamed.replace(), steps=2")
    run(lab, "Identical")
    lab.choose("Precision", "tf32")
    run(lab, "Rounding")
    lab.type("Steps", 3)
    lab.press("Run")
    expect(lab.root).to_contain_text("the disk is gone")
    expect(lab.verdict).to_have_count(0)


def test_running_the_labs_cell_again_ends_its_run_and_frees_its_widgets(notebook):
    lab = open_lab(notebook, "mine, mine.replace(), steps=100_000")
    lab.press("Run")
    expect(lab.root).to_contain_text("Running")
    count = "from ipywidgets.widgets.widget import _instances; print(len(_instances))"
    before = aside(notebook, f"first = lab; {count}").inner_text()
    notebook.run(LAB)
    expect(aside(notebook, count)).to_have_text(before)
    shown_again = Lab(aside(notebook, "first"))
    expect(shown_again.root).to_contain_text("Stopped")
    shown_again.type("Steps", 1)
    run(shown_again, "Identical")


def test_a_script_is_judged_against_a_recipe(notebook):
    source = """
        import sys, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(9):
            optimizer.zero_grad()
            model(torch.eye(4)).square().mean().backward()
            model.bias.grad *= 1 if step < 2 else 3
            optimizer.step()
    """
    (notebook.folder / "train.py").write_text(textwrap.dedent(source))
    recipe = """
        import sys
        same = paritylab.Recipe(
            model=lambda: torch.nn.Linear(4, 4), data=lambda step: torch.eye(4),
            loss=lambda model, batch: model(batch).square().mean(),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        )
    """
    aside(notebook, recipe)
    lab = open_lab(notebook, "same, paritylab.Script([sys.executable, 'train.py']), steps=3")
    lab.press("Run")
    expect(lab.root).to_contain_text(": candidate, ")
    several_starts = 4 * PATIENCE  # to confirm the suspect, the script runs again and again
    expect(lab.verdict).to_contain_text(
        "Diverged at step 2, in the gradient of bias: constant ratio", timeout=several_starts
    )
    expect(lab.root).to_contain_text("Finished")
    expect(lab.root).to_contain_text("train.py” against “same”")
    expect(lab.chart).to_contain_text("beyond its limit")
    expect(lab.button("Explain")).to_have_count(0)
    lab.press("Show Python")
    expect(lab.part("code")).to_contain_text(re.compile(r"same,\s+paritylab.Script\('.* train.py'\),\s+steps=3,\s+\)"))
    lab.choose("Tolerance", "fp32")
    expect(lab.button("Rerun with this tolerance")).to_be_visible()


NOTE_EVERY_CHART = """() => {
    window.charts = [];
    new MutationObserver(() => {
        const chart = document.querySelector('[data-role="jobs"]');
        const bars = [...chart?.querySelectorAll('[data-role="run"]') ?? []];
        const line = name => chart.querySelector(`[data-role="${name} ${bars.length}"]`)?.outerHTML ?? "";
        const text = chart?.closest(".jp-OutputArea").textContent;
        if (bars.length) charts.push([bars.length, +bars.at(-1).dataset.steps, line("loss"), line("error"), text]);
    }).observe(document.body, {childList: true, subtree: true});
}"""


def test_the_plots_grow_during_every_run_of_a_faulty_pair(notebook):
    source = """
        import sys, time, torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
        optimizer, parts = torch.optim.SGD(model.parameters(), lr=0.1), len(sys.argv)
        for step in range(99):
            optimizer.zero_grad()
            for rows in torch.randn(16, 8).chunk(parts):
                (model(rows).square().mean() / parts).backward()
            model[0].weight.grad *= 1.01 if step >= 4 and "faulty" in sys.argv else 1
            optimizer.step()
            time.sleep(0.5)
    """
    (notebook.folder / "slow.py").write_text(textwrap.dedent(source))
    aside(notebook, "import sys; slow = lambda *words: paritylab.Script([sys.executable, 'slow.py', *words])")
    lab = open_lab(notebook, "slow(), slow('faulty'), steps=8")
    notebook.page.evaluate(NOTE_EVERY_CHART)
    lab.press("Run")
    expect(lab.root).to_contain_text("Finished", timeout=4 * PATIENCE)
    expect(lab.verdict).to_contain_text("Diverged at step 4, in the gradient of 0.weight")
    expect(lab.part("options")).not_to_contain_text("against .")
    charts = notebook.page.evaluate("charts")
    counts = aside(notebook, "print('runs:', lab.result.environment['runs'])")
    expect(counts).to_contain_text("runs:")
    runs = sum(map(int, re.findall(r"\d+", counts.inner_text())))
    assert runs >= 4
    for number in range(1, runs + 1):
        _, steps, losses, errors, texts = zip(*(chart for chart in charts if chart[0] == number))
        assert len(set(steps)) >= 3 and list(steps) == sorted(steps) and len(set(losses)) >= 3, (number, steps)
        assert any(re.search(rf"run {number} of at most 16: .*, \d of \d steps; \w", text) for text in texts)
        if number == 2:
            suspected = {
                step for step, text in zip(steps, texts) if "Possible fault at step 4, being confirmed" in text
            }
            assert len(set(errors)) >= 3 and len(suspected) >= 2


def test_following_recordings(notebook):
    aside(notebook, "train('a', 2);")
    lab = open_lab(notebook, "recordings=('a', 'typo')")
    expect(lab.root).to_contain_text("Waiting. There is no recording in typo")
    lab.press("Stop")
    aside(notebook, "more = train('b', 2, leave_open=True)")
    lab.type("Candidate folder", "b ")
    lab.press("Run")
    expect(lab.root).to_contain_text("b has 2 steps, and has not grown for")
    aside(notebook, "more(2)")
    expect(lab.verdict).to_contain_text(
        re.compile("Inconclusive, because the reference's recording ends .* Steps to 2")
    )
    lab.type("Steps", 2)
    run(lab, "Identical")
    aside(notebook, "train('b', 2, lr=0.2, overwrite=True);")
    expect(lab.verdict).to_contain_text("Diverged at step 0, in the optimizer's")
    lab.choose("Show", "optimizer state")
    expect(lab.chart).to_contain_text("beyond its limit")
    expect(lab.chart).not_to_contain_text("missing")

    aside(notebook, "%%parity_record failing\n1 / 0")
    notebook.page.evaluate("jupyterapp.shell.currentWidget.content.widgets[3].model.sharedModel.setSource('ran = 1')")
    notebook.command("notebook:run-all-below")
    expect(notebook.cell(ASIDE)).to_contain_text("The cell failed")
    expect(aside(notebook, "print('ran' in dir())")).to_have_text("False")


def test_what_is_saved_after_a_reload_is_the_last_verdict_and_survives_a_restart(notebook):
    lab = open_lab(notebook, "mine, mine.replace(), steps=2")
    run(lab, "Identical")
    swept = Lab(notebook.run(3, "paritylab.sweep(mine, {'seed': [1, 0]}, 1)"))
    expect(notebook.cell(3)).not_to_contain_text("cell/s")
    expect(aside(notebook, "%parity_first")).to_contain_text("different start")
    notebook.save()
    notebook.reload()
    run(lab, "Diverged at step 0", "Plant a fault")
    swept.part("cell").first.press("Enter")
    expect(swept.part("cell").first).to_have_attribute("aria-pressed", "true")
    expect(swept.verdict).to_contain_text("different start")
    saved = notebook.page.locator(".paritylab-saved")
    expect(saved).to_have_count(2)
    expect(saved.first).to_contain_text("Diverged")
    expect(saved.first).to_be_hidden()
    assert "Diverged at step 0, in the gradient" in notebook.save().cells[LAB].outputs[-1].data["text/html"]

    notebook.restart()
    notebook.reload()
    for output, words in zip([saved.first, saved.last], ["constant ratio", "different start"]):
        expect(output).to_be_visible()
        expect(output).to_contain_text(words)
    assert saved.first.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 920
    expect(notebook.page.get_by_text("model not found").first).to_be_attached()
    expect(notebook.page.get_by_text("model not found").locator("visible=true")).to_have_count(0)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    hostile_result().to_html(path := tmp_path_factory.mktemp("report") / "report.html", title="<i>$x$</i> \\ отчёт")
    return path


def test_the_report_reads_offline_without_javascript(browser, report):
    page, requests = browser.new_context(offline=True, java_script_enabled=False).new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    expect(page.locator("h1")).to_have_text("<i>$x$</i> \\ отчёт")
    expect(page.locator("[data-role=verdict]")).to_contain_text(f"step 1, in the gradient of {HOSTILE_NAME}.weight")
    expect(page.locator("svg").first).to_be_visible()
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]


def test_reports_read_on_a_phone(browser, report, tmp_path):
    grid = {"precision": ["fp32", "fp4"], "seed": [0, 1], "checkpoint_kind": ["torch", "reentrant"]}
    paritylab.sweep(paritylab.examples.mlp(), grid, 1, progress=False).to_html(tmp_path / "sweep.html")
    page = browser.new_page(viewport={"width": 390, "height": 800})
    lines = "e => { const r = new Range(); r.selectNodeContents(e); return r.getClientRects().length }"
    for path in (tmp_path / "sweep.html", report):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert {cell.evaluate(lines) for cell in page.locator(".number, th div:visible").all()} <= {1}
        ends = page.locator(".matrix td, .words td").evaluate_all(
            "all => all.map(e => e.getBoundingClientRect().right)"
        )
        assert ends and max(ends) <= 390
    heights = page.locator("svg text:visible").evaluate_all("all => all.map(e => e.getBoundingClientRect().height)")
    assert len(heights) > 20 and min(heights) >= 11
