"""Jobs on git revisions, bisection, and golden tests."""

import json
import os
import sys
from pathlib import Path

import pytest
from cases import repository
from helpers import ROOT, run

import paritylab
from paritylab import ParityError, RecipeError, Script, compare
from paritylab._cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp_path")
TRAIN = "python train.py"


def everything_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


LOOKING = """
import os, pathlib, subprocess, lib.model, old.helper
assert old.helper.VALUE == 1 and not os.path.exists("new") and pathlib.Path("link").read_text() == "Note 0\\n"
assert "new" not in os.listdir() and "old" in os.listdir() and subprocess.check_output("./old/run.sh") == b"old\\n"
pathlib.Path("NOTES.md").write_text("written by the job")
"""


def test_a_job_sees_the_commits_files_beside_untracked_data_and_touches_nothing(tmp_path):
    """With real processes. The package is found through a .pth file, as under an editable install."""
    (first,) = repository.make(repo := tmp_path / "my repo é", 1, fault=None)
    (repo / "old").mkdir()
    (repo / "old/helper.py").write_text("VALUE = 1\n")
    (repo / "old/run.sh").write_text("#!/bin/sh\necho old\n")
    (repo / "old/run.sh").chmod(0o755)
    (repo / "link").symlink_to("NOTES.md")
    old = repository.commit(repo, "Add what will go")
    repository.git(repo, "rm", "-r", "old", "link")
    (repo / "new").mkdir()
    (repo / "new/module.py").touch()
    (repo / "NOTES.md").write_text("Later")
    repository.commit(repo, "Replace it")
    repository.edit(repo, *repository.FAULT)
    repository.git(repo, "update-index", "--assume-unchanged", "lib/model.py")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/editable.pth").write_text(str(repo), encoding=sys.getfilesystemencoding())
    finding = f"import site; site.addsitedir({str(tmp_path / 'site')!r})\n"
    (tmp_path / "on_old.py").write_text(finding + LOOKING + repository.FILES["train.py"])
    (tmp_path / "on_new.py").write_text(finding + repository.FILES["train.py"])
    run(sys.executable, "-m", "compileall", "-q", repo / "lib")
    before = everything_in(repo)
    sides = (
        Script([sys.executable, "../on_old.py"], cwd=repo, revision=old),
        Script([sys.executable, "../on_new.py"], cwd=repo),
    )
    result = compare(*sides, 1, upcast=False)
    assert result.first and result.differences["revision"] == (old[:10], "the working tree"), result
    assert everything_in(repo) == before and first != old


def test_check_against_a_revision_locates_the_uncommitted_edit(forked, capsys):
    repository.make(".", 2, fault=None)
    repository.edit(Path(), *repository.FAULT)
    assert main(["check", "--against", "HEAD~1", TRAIN, "--steps=2", "--locate", "--json=out.json"]) == 1
    site = json.loads(Path("out.json").read_text())["site"]
    assert site["code"].endswith("* 1.005") and "the fault is gone" in site["cause"]
    assert "lib/model.py at HEAD~1, line 11" in " ".join(capsys.readouterr().out.split())


def test_bisect_passes_over_rounding_skips_a_crash_and_ends_with_the_line(forked, capsys):
    hashes = repository.make(".", 9, fault=6, crashes=[4], rounding=(1, 2))
    before = everything_in(".")
    found = paritylab.bisect(TRAIN, good=hashes[0], steps=2)
    assert found.revision == hashes[6] and found.site.code.endswith("* 1.005"), found
    assert found.result.first.where == "step 0, in the output of 1", found.result
    assert [check.position for check in found.checks[:2]] == [0, 8] and len(found.checks) <= 6
    assert [check.position for check in found.checks if check.outcome == "skipped"] == [4]
    assert everything_in(".") == before
    assert json.loads(found.to_json())["revision"] == hashes[6] and "NameError" in found.to_html()


def test_a_crash_just_before_the_fault_leaves_two_suspects(forked, capsys):
    hashes = repository.make(".", 3, fault=2, crashes=[1])
    assert main(["bisect", "--good", hashes[0], TRAIN, "--steps=1", "--no-locate"]) == 3
    assert "is one of 2" in capsys.readouterr().out


def test_a_side_that_crashes_before_it_updates_its_average_is_skipped_and_not_bad(forked):
    script = ROOT / "tests/scripts/distilling.py"
    Path("crashing.py").write_text(script.read_text().replace("    scheduler.step()\n    if", "    1 / 0\n    if"))
    sides = [Script(["python", script]), "python crashing.py", Script(["python", script], {"DECAY": 0.8})]
    found = paritylab.bisect(sides, steps=2, locate=False)
    assert found.index is None and found.checks[-1].outcome == "skipped", found


def test_bisect_takes_any_sides_and_confirms_both_ends(forked):
    script = ROOT / "tests/scripts/distilling.py"
    sides = [Script(["python", script], {"DECAY": decay}) for decay in (0.9, "0.90", 0.8)]
    assert paritylab.bisect(sides, steps=1, locate=False).index == 2
    assert paritylab.bisect(sides[:2], steps=1).summary.startswith("No bad side")
    Path("unseeded.py").write_text(script.read_text().replace("torch.manual_seed(0)", "torch.seed()"))
    with pytest.raises(ParityError, match="does not pass against its own tape"):
        paritylab.bisect(["python unseeded.py", sides[2]], steps=1)


def test_bad_revisions_are_refused_with_a_remedy():
    with pytest.raises(RecipeError, match="Run this in your git checkout"):
        compare(Script(TRAIN, revision="main"), Script(TRAIN))
    hashes = repository.make(".", 2, fault=None)
    for name in ("no-such-branch", "--output=x"):
        with pytest.raises(RecipeError, match="has no commit"):
            compare(Script(TRAIN, revision=name), Script(TRAIN))
    with pytest.raises(RecipeError, match="Give the older one as `good`"):
        paritylab.bisect(TRAIN, good=hashes[1], bad=hashes[0])


GOLDEN_TEST = """
from cases.forked import forked_jobs

def test_training(parity):
    with forked_jobs():
        parity("python train.py", steps=2)
"""


def test_the_fixture_writes_a_golden_tape_and_fails_once_training_changes(forked, capsys):
    repository.make(".", 1, fault=None)
    Path("test_golden.py").write_text(GOLDEN_TEST)
    words = ["test_golden.py", "-q", "-p", "no:cacheprovider", "-p", "no:timeout", "-p", "no:xdist"]
    assert pytest.main(words) == 1 and "pytest --parity-update" in capsys.readouterr().out
    assert pytest.main([*words, "--parity-update"]) == 0 and "Commit " in capsys.readouterr().out
    assert pytest.main(words) == 0 and "Commit " not in capsys.readouterr().out
    repository.edit(Path(), *repository.FAULT)
    assert pytest.main(words) == 1 and "Diverged at step 0" in capsys.readouterr().out
    assert "Diverged" in Path("parity-reports/test_golden/test_training.html").read_text()


def test_the_plugin_imports_nothing_for_tests_that_do_not_use_it():
    Path("test_other.py").write_text(
        "import sys\ndef test():\n"
        "    assert 'pytest_paritylab' in sys.modules and not {'torch', 'paritylab'} & sys.modules.keys()\n"
    )
    run(sys.executable, "-m", "pytest", "-p", "paritylab", env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
