"""Each kind of script, run in a fresh process. benchmarks/reproducers.py does this for many more faults."""

import ast
import importlib
import json
import shutil
import sys

import pytest
import reproducers
from helpers import ROOT, run_from_checkout
from safetensors.torch import load_file

from paritylab import ParityError, compare
from paritylab._cli.main import main


@pytest.fixture
def user(tmp_path, monkeypatch):
    shutil.copy(ROOT / "benchmarks" / "cases" / "mistakes.py", tmp_path)
    (tmp_path / "__pycache__").touch()  # so that a mend is not hidden by cached code
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    yield importlib.import_module("mistakes")
    del sys.modules["mistakes"]


def imported(source):
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", None) or node.names[0].name for node in nodes}
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def mend_and_run(tmp_path, fault, script):
    file = tmp_path / "mistakes.py"
    file.write_text(reproducers.mended(file.read_text(), fault))
    return run_from_checkout(sys.executable, script, cwd="/", expect=0)


@pytest.mark.parametrize(
    ("fault", "shrunk_to", "imports"),
    [
        ("collective", "one step on 2 rows", {"torch", "mistakes"}),
        ("loop", "1 step on 1 row", {"torch", "mistakes", "paritylab"}),
    ],
)
def test_it_shows_the_fault_until_the_users_source_is_mended(user, tmp_path, fault, shrunk_to, imports):
    reference, candidate, _ = reproducers.faults(user)[fault]()
    written = compare(reference, candidate, 9, stop_at_first=True).write_reproducer(tmp_path / "out")
    assert shrunk_to in written.facts[0] and imported(written.path.read_text()) == imports
    assert shrunk_to in written._repr_html_()
    assert written.output != mend_and_run(tmp_path, fault, written.path).stdout


RECIPES = """
import paritylab
from mistakes import FusedSilu, Model, batch, loss, optimizer, with_class

plain = paritylab.Recipe(model=Model, data=batch, loss=loss, optimizer=optimizer)
fused = plain.replace(model=lambda: with_class("blocks.2.act", FusedSilu))
"""


def test_the_flags(user, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes.py").write_text(RECIPES)
    asked = "--locate --inspect case.safetensors --reproducer out --standalone --json summary.json"
    assert main(f"compare recipes.py:plain --candidate recipes.py:fused --steps 1 {asked}".split()) == 1
    assert "# derivative" in capsys.readouterr().out
    assert json.loads((tmp_path / "summary.json").read_text())["site"]["module"] == "blocks.2.act"
    assert {"reference", "candidate", "batch"} <= load_file("case.safetensors").keys()
    source = (tmp_path / "out" / "reproduce.py").read_text()
    assert imported(source) == {"torch"} and 'get_submodule("blocks.2.act")' in source
    (tmp_path / "out" / "reproduce.py").write_text(reproducers.mended(source, "derivative"))
    run_from_checkout(sys.executable, tmp_path / "out" / "reproduce.py", cwd="/", expect=0)


def test_a_fault_that_has_gone_since_the_comparison_is_refused(user, tmp_path):
    reference, _, _ = reproducers.faults(user)["labels"]()
    result = compare(reference, reference.replace(loss=user.shifted_loss), 1)
    source = tmp_path / "mistakes.py"
    source.write_text(reproducers.mended(source.read_text(), "labels"))
    with pytest.raises(ParityError, match="compare again"):
        result.write_reproducer(tmp_path / "out")
    assert not (tmp_path / "out").exists()
