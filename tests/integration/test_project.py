"""Packaging, and the examples in the docs."""

import re
import shutil
import sys
import sysconfig

import pytest
from helpers import ROOT, run

from paritylab import engines
from paritylab._core.options import options_of
from paritylab.engines.catalog import engine_classes


@pytest.mark.parametrize("page", ["docs/comparing.md", "docs/writing-an-engine.md"])
def test_documented_example_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join(blocks))
    assert run(sys.executable, "example.py", cwd=tmp_path).stdout.startswith("Rounding")


def test_importing_stays_light():
    """Every rank of a watched job imports it, and matplotlib would settle the job's backend."""
    code = "import sys, paritylab; print(*{'matplotlib', 'pandas', 'IPython', 'ipywidgets'} & set(sys.modules))"
    assert not run(sys.executable, "-c", code).stdout.strip()


def test_the_engine_table_lists_every_option():
    rows = {
        row.split("`")[1]: row for row in (ROOT / "docs/engines.md").read_text().splitlines() if row.startswith("| `")
    }
    for name in set(engine_classes()) & set(engines.__all__):
        assert all(
            f"`{option.name}" in rows[name]
            for option in options_of(getattr(engines, name))
            if option.name != "world_size"
        ), name


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_outside_the_checkout(source, tmp_path):
    """The new environment borrows only the dependencies, to spare a second copy of torch."""
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        target = next((project / "dist").glob("*.whl"))
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test"],
        ):
            run("git", *words, cwd=project)
        target = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", home := tmp_path / "environment")
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_paths()["purelib"])
    run(
        home / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        target,
        cwd=tmp_path,
    )
    shutil.rmtree(project)
    assert (packages / "paritylab/py.typed").exists()
    run(home / "bin/paritylab", "lab", "mine", "--", "--version", cwd=tmp_path)
    assert {path.name for path in tmp_path.glob("mine/*.ipynb")} == {p.name for p in ROOT.glob("notebooks/*.ipynb")}
    if source == "wheel":
        run(home / "bin/paritylab", "compare", "mlp", "--steps=2", "--html=report.html", cwd=tmp_path)
        assert "Identical" in (tmp_path / "report.html").read_text()
