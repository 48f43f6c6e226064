"""For any result and tolerance, every view gives the same verdict, step, tensor and limit. Nothing is trained."""

import html
import json
import re

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from IPython.core.interactiveshell import InteractiveShell

import paritylab
from paritylab import Finding, Result, Tolerance
from paritylab._api.code_generation import repeat_code
from paritylab._core.keys import Key, Kind
from paritylab._judge.reasons import Reason
from paritylab._launch.settings import Settings
from paritylab._notebook.lab.wording import for_the_lab
from paritylab._result import About
from paritylab._result.log import EXCESS, Log, Remarks, StepRows
from paritylab._result.tolerance import CHOICES, stored_rtols
from paritylab._views.grid import PHASES, View, layer_grid

KEYS = [Key(kind, name) for kind in (Kind.GRADIENT, Kind.PARAMETER) for name in ("a.weight", "b.weight")]
VALUES = np.array([0.0, 1.0, 10.0])
DOUBTS = Reason.ALL_SKIPPED(), Reason.DRIFT_OF_OTHER_MASKS()
RECIPE = paritylab.examples.mlp()
sizes = st.just(0.0) | st.floats(-8, 0).map(lambda power: 10**power)
tolerances = st.sampled_from(CHOICES) | st.builds(Tolerance, rtol=sizes, atol=sizes)


@st.composite
def constructed(draw):
    own, steps, drift = draw(tolerances), draw(st.integers(1, 4)), draw(st.sampled_from([True, True, True, False]))
    own = own if drift else "auto"
    log, faulty, onset = (
        Log(stored_rtols(own)),
        draw(st.none() | st.sampled_from(KEYS)),
        draw(st.integers(0, steps - 1)),
    )
    for step in range(steps):
        rows, apart = StepRows(), np.array([draw(sizes) for _ in KEYS])
        excess = {column: apart - rtol * VALUES.min() for column, rtol in zip(EXCESS, log.rtols)}
        if drift:
            rows.put(KEYS, drift=apart * 3**0.5 / np.linalg.norm(VALUES), max_abs=apart, **excess)
        rows.put(KEYS, error=1e-7, floor=1e-7, limit=8e-7, norm=np.linalg.norm(VALUES), elements=3)
        findings = []
        if faulty and step == onset:  # its own limit is not its row's, as when a slope has lasted
            place = dict(zip(("phase", "tensor"), faulty.shown))
            findings.append(Finding(step=step, detected_at=step, error=0.5, limit=draw(sizes) / 4, **place))
        rows.remarks = draw(st.sampled_from([Remarks()] * 8 + [Remarks([doubt]) for doubt in DOUBTS]))
        log.add(rows.record(step, {"reference": 1.0, "candidate": 1.0}, not (apart.any() or findings), findings))
    code = repeat_code(RECIPE, RECIPE, Settings(steps=steps, tolerance=own, drift=drift), {})
    nothing = {"reference": {}, "candidate": {}, "differing": [], "environment": {}}
    return Result(log, About(steps=steps, anchored=True, drift=drift, code=code, **nothing), own)


stored = st.sampled_from([paritylab.load(path) for path in sorted(ROOT.glob("tests/fixtures/*.parity"))])


def words(markup, role):
    inner = re.search(rf'data-role="{role}">(.*?)</(?:div|pre|table)>', markup, re.DOTALL)[1]
    return html.unescape(re.sub(r"<[^>]*>", "", inner.replace("<td", " <td")))


@pytest.fixture(scope="module")
def shell():
    shell = InteractiveShell.instance()
    shell.extension_manager.reload_extension("paritylab")
    yield shell
    InteractiveShell.clear_instance()


@given(constructed() | stored, st.lists(tolerances, min_size=1, max_size=2))
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_all_views_agree(shell, tmp_path_factory, measured, chosen):
    viewer, folder = paritylab.lab(measured), tmp_path_factory.mktemp("views")
    board = viewer._board
    for tolerance in chosen:
        if isinstance(tolerance, Tolerance):
            board.rtol.value, board.atol.value = tolerance.rtol, tolerance.atol
        board.level.value = tolerance if isinstance(tolerance, str) else "custom"
    truth = Result(measured._log, measured._about, tolerance)
    first = truth.first

    for name in ("report.html", "report.json"):
        shell.run_line_magic("parity_report", str(folder / name))
    page, summary = (folder / "report.html").read_text(), json.loads((folder / "report.json").read_text())
    for markup in (board.verdict.markup, viewer._standby.markup, page):
        assert for_the_lab(truth.summary) in for_the_lab(words(markup, "verdict"))
        assert not first or " ".join(first.details) in words(markup, "verdict")
    assert (summary["verdict"], shell.run_line_magic("parity_first", "")) == (truth.verdict, first)

    marked = [layer_grid(viewer.result, View(phase, "floor")).departed.any(axis=0) for phase in PHASES]
    departed = truth.table.query("departed")
    # The loss has no row in the heatmap. Its own panel marks it.
    in_heatmap = {int(step) for steps in marked for step in steps.nonzero()[0]}
    assert in_heatmap == set(departed.query("phase != 'loss'").step)
    assert bool(len(departed)) == bool(first or "It fails by step" in truth.reason)
    if first:
        assert departed.step.min() == first.step and f"first divergence, step {first.step}" in page
        for markup in (board.plots.detail.markup, page):
            name = "loss" if first.phase == "loss" else f"{first.phase}: {first.tensor}"
            place = re.escape(f"{name} at step {first.step}: error {first.error:.3g},")
            assert re.search(rf"{place}.* limit {re.escape(f'{first.limit:.3g}')}\b", words(markup, "tensor"))
        assert f"{first.step} {first.phase}: {first.tensor} {first.error:.3g} {first.limit:.3g}" in " ".join(
            words(page, "worst").split()
        )
        assert summary["worst"][0]["limit"] == summary["first"]["limit"] == first.limit

    board.tools.show_code()
    code = words(board.tools.notice.markup, "code")
    assert code == words(page, "code")
    with pytest.MonkeyPatch.context() as patch:  # the same measurements come back, as from a deterministic run
        again = lambda *_, tolerance="auto", **__: Result(measured._log, measured._about, tolerance)
        patch.setattr(paritylab, "compare", again)
        patch.setattr(paritylab, "diff", again)
        exec(code, pasted := {"your_recipe": RECIPE, "your_hooks": RECIPE.hooks, "your_scheduler": None})
    assert (pasted["result"].summary, pasted["result"].first) == (truth.summary, first)
