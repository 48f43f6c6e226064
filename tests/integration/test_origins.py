"""Where a script's wrong value was made, its known cause, and a reproducer that stands alone."""

import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import ROOT, run

from paritylab import ParityError, Script, compare

FILE = ROOT / "tests/scripts/distilling.py"
pytestmark = pytest.mark.usefixtures("forked", "in_tmp_path")


def job(*flags, file=FILE, **variables):
    return Script(["python", file, *flags], variables)


def edited(old, new, *more):
    text = FILE.read_text()
    for before, after in ((old, new), *more):
        assert before in text
        text = text.replace(before, after)
    Path("edited.py").write_text(text)
    return compare(job(), job(file="edited.py"), 2, stop_at_first=True)


@pytest.mark.parametrize(
    ("mistake", "known_cause"),
    [("inputs", ""), ("labels", ""), ("weights", ""), ("coupled", "coupled weight decay"), ("rate", "scheduler rate")],
)
def test_a_wrong_value_is_followed_back_to_its_line(mistake, known_cause):
    result = compare(job(), job(MISTAKE=mistake), 5)
    assert result.first.known_cause == known_cause, result
    assert result.locate().code.endswith(f"# {mistake}"), result.locate()


def test_the_same_line_on_other_values_names_the_value_and_not_the_optimizer():
    site = compare(job(), job(DECAY=0.8), 2).locate()
    assert site.code.endswith("# decay") and "`DECAY` was already different (0.8, against 0.9" in site.cause, site


def test_a_secret_on_the_trail_is_not_shown():
    reading = "api_token = open(sys.argv[1]).read()\nDECAY = len(api_token) / 20"
    Path("train.py").write_text(FILE.read_text().replace('DECAY = float(os.environ.get("DECAY", 0.9))', reading))
    for name, token in (("a", "hunter2hunter2"), ("b", "hunter2hunter222")):
        Path(name).write_text(token)
    told = repr(compare(job("a", file="train.py"), job("b", file="train.py"), 1).locate())
    assert "`api_token` was already different" in told and "hunter2" not in told


def test_skipped_clipping_is_proved_and_the_line_that_is_left_out_is_shown():
    result = compare(job(), job(MISTAKE="unclipped"), 2)
    assert result.first.known_cause == "clipping skipped", result
    assert result.locate().line is None and "clip_grad_norm_(model.parameters(), 0.05)" in repr(result.locate())


def test_clipping_that_leaves_only_some_gradients_alone_is_not_called_skipped():
    first = compare(job(), job(MISTAKE="by value"), 1).first
    assert (first.tensor, first.known_cause) == ("2.bias.clipped", "")


def test_clipping_by_hand_is_held_against_the_clipped_gradient_and_its_earlier_lines_are_suspects():
    by_hand = (
        "norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.ndim > 1])\n"
        "        torch._foreach_mul_([p.grad for p in model.parameters()], 0.05 / norm)"
    )
    file = Path("train.py")
    clipping = "nn.utils.clip_grad_norm_(model.parameters(), 0.05)"
    switch = f'{clipping}\n    if MISTAKE == "unclipped":\n        {by_hand}'
    file.write_text(FILE.read_text().replace(clipping, switch))
    result = compare(job(file=file), job(file=file, MISTAKE="unclipped"), 1)
    assert "compared after any clipping" in result.first.cause, result
    told = repr(site := result.locate())
    assert float(re.search(r"off by ([\d.]+)\)", site.cause)[1]) == pytest.approx(1 - 1 / result.first.ratio, rel=0.01)
    assert "_foreach_mul_" in site.code and re.search(r"\? +\d+ +norm = ", told) and clipping in told, told


def test_a_mean_of_means_is_proved_from_the_losses():
    assert compare(job("--labels-only"), job("--parts"), 2).first.known_cause == "mean of means"


def test_a_mean_of_means_is_located_at_its_weights_and_not_where_the_model_computes_its_loss():
    source = """
        import sys, torch
        class Model(torch.nn.Sequential):
            def forward(self, inputs, labels):
                logits = self[0](inputs)
                return logits, torch.nn.functional.cross_entropy(logits, labels)
        torch.manual_seed(0)
        model = Model(torch.nn.Linear(4, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        inputs, labels = torch.randn(6, 4), torch.tensor([0, 1, 2, -100, -100, 1])
        if "--parts" in sys.argv:
            for part, own in zip(inputs.chunk(2), labels.chunk(2)):
                logits, loss = model(part, own)
                loss = loss / 2
                loss.backward()
        else:
            model(inputs, labels)[1].backward()
        optimizer.step()
    """
    Path("train.py").write_text(textwrap.dedent(source))
    result = compare(job(file="train.py"), job("--parts", file="train.py"), 1)
    assert result.first.known_cause == "mean of means", result
    told = repr(site := result.locate())
    assert site.module is None and re.search(r"[>?] +\d+ +loss = loss / 2", told), told
    assert not re.search(r"[>?] +\d+ .*cross_entropy", told), told


def test_a_norm_that_is_local_to_a_stage_is_proved_and_located():
    script = ROOT / "tests/scripts/clipped_stages.py"
    result = compare(Script(["python", script]), Script(["torchrun", "--nproc-per-node=2", script]), 2)
    assert result.first.known_cause == "local clipping norm", result
    assert "clip_grad_norm_" in result.locate().code


def test_state_that_a_resume_loads_wrongly_is_followed_to_its_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--save"])
    runpy.run_path(str(FILE))
    assert compare(job(), job("--resume"), 3).verdict == "identical"
    result = compare(job(), job("--resume", MISTAKE="loaded"), 4)
    assert result.first.step == 2 and result.locate().code.endswith("# loaded"), result.locate()


def test_a_lost_optimizer_state_is_no_earlier_step_if_both_sides_resume(monkeypatch):
    """The average comes into view after its first update, by when the two sides' differ."""
    text = FILE.read_text().replace(
        "for step in", "kept = [1.01 * each.data for each in model.parameters()]\nfor step in"
    )
    text = text.replace(
        "    scheduler.step()\n    if",
        "    torch._foreach_lerp_(kept, [p.data for p in model.parameters()], 0.5)\n    if",
    )
    Path("right.py").write_text(text)
    Path("wrong.py").write_text(text.replace('("optimizer", optimizer), ', ""))
    monkeypatch.setattr(sys, "argv", ["", "--save"])
    runpy.run_path("right.py")
    result = compare(job("--resume", file="right.py"), job("--resume", file="wrong.py"), 3)
    assert (result.first.step, result.first.rule) == (0, "one_sided_state") and "resumes" not in repr(result), result


def test_other_class_weights_in_a_loss_module_are_found():
    for name, weight in (("a.py", 2.0), ("b.py", 3.0)):
        built = f"criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, {weight}]))\nfor step in"
        Path(name).write_text(FILE.read_text().replace("for step in", built).replace("F.cross_entropy", "criterion"))
    assert (
        compare(job(file="a.py"), job(file="b.py"), 1).first.where
        == "step 0, in the starting value of criterion.weight"
    )


def test_among_several_edits_an_experiment_confirms_the_one_at_fault():
    harmless = ("return inputs, labels", "return inputs + 0, labels"), ("labels[:3]", "labels[0:3]")
    site = edited(
        "clip_grad_norm_(model.parameters(), 0.05)", "clip_grad_norm_(model.parameters(), 0.06)", *harmless
    ).locate()
    assert "0.06" in site.code and "the fault is gone" in site.cause and "0.05" in repr(site), site


def test_an_edit_in_a_configuration_file_is_found():
    for name, decay in (("a", 0.9), ("b", 0.8)):
        Path(f"{name}.json").write_text(f'{{\n  "name": "run",\n  "decay": {decay},\n  "log": 1\n}}\n')
    loading = '__import__("json").load(open(sys.argv[1]))["decay"]'
    Path("train.py").write_text(FILE.read_text().replace('float(os.environ.get("DECAY", 0.9))', loading))
    site = compare(job("a.json", file="train.py"), job("b.json", file="train.py"), 1).locate()
    assert (Path(site.file).name, site.line) == ("b.json", 3), site


@pytest.mark.parametrize(
    ("old", "new", "runs"),
    [
        ("self.linear(x).sigmoid()", "(1.01 * self.linear(x)).sigmoid()", "one call of 1 on 1 row"),
        ("optim.AdamW", "optim.Adam", "one optimizer step"),
    ],
)
def test_a_reproducer_of_a_module_or_the_optimizer_stands_alone(tmp_path, old, new, runs):
    written = edited(old, new).write_reproducer("out", standalone=True)
    assert runs in written.facts[0] and written.imports == ("torch",) and len(written.source.splitlines()) < 80
    assert str(tmp_path) not in written.source and str(ROOT) not in written.source
    if "1.01" in new:
        Path("edited.py").unlink()
        written.path.write_text(written.source.replace("1.01 * ", ""))
        run(sys.executable, Path("out").rename("moved") / "reproduce.py", expect=0)


def test_a_fault_in_the_loop_has_no_reproducer_that_stands_alone():
    with pytest.raises(ParityError, match="needs your scripts"):
        compare(job(), job(MISTAKE="inputs"), 1).write_reproducer("out", standalone=True)
