"""The manual's printed output is what its commands print. Small numbers depend on the CPU, so they are masked."""

import os
import re
import shutil
import sys
from pathlib import Path

from helpers import ROOT, free_port, run


def transcripts(page):
    """Each block's commands, and the output below them."""
    blocks = re.findall(r"```console\n((?:\$ .*\n)+)((?s:.*?))```", (ROOT / page).read_text())
    return [(re.sub(r"(?m)^\$ ", "", commands), output) for commands, output in blocks]


def words(text):
    return re.sub(r"[\d.]+%|[\d.]+e-\d+", "N", text).split()


def test_the_tutorial_and_the_readme_show_real_output(tmp_path):
    shutil.copy(ROOT / "notebooks/train.py", tmp_path)
    activated = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    environment = os.environ | activated | {"PET_MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    printed = {}
    for (commands, shown), status in zip(transcripts("docs/tutorial.md"), (0, 1, 0), strict=True):
        done = run("bash", "-ec", commands, expect=status, cwd=tmp_path, env=environment)
        assert words(done.stdout) == words(shown)
        printed[commands] = " ".join(words(done.stdout))
    ((commands, shortened),) = transcripts("README.md")
    assert all(" ".join(words(part)) in printed[commands] for part in shortened.split("...\n"))


def test_the_methods_worked_example(tmp_path):
    code, shown = re.findall(
        r"```python\n(.*?)```\s*```text\n(.*?)```", (ROOT / "docs/method.md").read_text(), re.DOTALL
    )[0]
    real, documented = (
        [line.split() for line in text.splitlines()] for text in (run(sys.executable, "-c", code).stdout, shown)
    )
    assert real[0] == documented[0]
    for row, expected in zip(real[1:], documented[1:], strict=True):
        assert all(float(b) / 2 <= float(a) <= float(b) * 2 for a, b in zip(row, expected))
