"""Jobs in a Python that has nothing but torch, and launch scripts that hide paritylab's hooks from them."""

import importlib.metadata
import sys
import venv
from pathlib import Path

import pytest
import xxhash
from helpers import ROOT, run, where

import paritylab
from paritylab import Script
from paritylab._core import digests
from paritylab._launch.recording import boot_variables

pytestmark = pytest.mark.usefixtures("in_tmp_path")
TRAIN = ROOT / "tests/scripts/sampled_batches.py"
OF_TORCH = ("torch", "filelock", "fsspec", "jinja2", "markupsafe", "networkx", "sympy", "mpmath", "typing_extensions")


@pytest.fixture
def bare_python():
    venv.create("bare", symlinks=True)
    packages = next(Path("bare").glob("lib/*/site-packages"))
    for distribution in map(importlib.metadata.distribution, OF_TORCH):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / name).symlink_to(distribution.locate_file(name))
    python = Path("bare/bin/python").absolute()
    for missing in ("paritylab", "numpy", "xxhash"):
        run(python, "-I", "-c", f"import {missing}", expect=1)
    return python


def test_a_python_that_has_only_torch_is_checked_and_recorded(bare_python):
    faulty = paritylab.compare(Script([sys.executable, TRAIN]), Script([bare_python, "-I", TRAIN, "fault"]), 2)
    assert where(faulty) == (0, "gradient", "mix.weight")
    for name, python in {"own": sys.executable, "lent": bare_python}.items():
        run(sys.executable, "-m", "paritylab", "record", name, "--", python, TRAIN)
    assert paritylab.diff("own", "lent").verdict == "identical"


@pytest.mark.parametrize("start", ["PYTHONPATH=src {}", "{} -I", "env -i {}"])
def test_a_launch_script_cannot_lose_the_hooks(start):
    script = Script(["bash", "-c", f"{start.format(sys.executable)} {TRAIN}"])
    assert paritylab.tape(script, "golden", 2, keep_files="kept").steps == 2
    assert not list(Path("kept").rglob("*.pth"))


@pytest.mark.parametrize("data", [b"", b"abc", bytes(range(256)) * 50])
def test_the_lent_digest_is_the_librarys(data, monkeypatch):
    monkeypatch.setenv(digests.LENT, boot_variables({})[digests.LENT])
    assert digests._lent_digest(data) == xxhash.xxh3_64_intdigest(data)
