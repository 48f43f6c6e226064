"""A git repository with a package, a training script and untracked data, whose history is made to order."""

import subprocess
from pathlib import Path

import torch

FILES = {
    ".gitignore": "data.pt\n__pycache__\n",
    "lib/__init__.py": "",
    "lib/model.py": """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = nn.functional.silu(hidden)
        return x + self.down(hidden) / 3


def build():
    return nn.Sequential(nn.Linear(8, 16), Block(16), Block(16), nn.Linear(16, 4))
""",
    "train.py": """\
import sys

import torch
from lib.model import build

torch.manual_seed(0)
inputs, labels = torch.load("data.pt")
model = build()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(8):
    with torch.autocast("cpu", torch.bfloat16, enabled="--bf16" in sys.argv):
        logits = model(inputs[step])
    loss = torch.nn.functional.cross_entropy(logits.float(), labels[step])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""",
}
ROUNDING = [
    ("lib/model.py", "nn.functional.silu(hidden)", "hidden * hidden.sigmoid()"),
    ("lib/model.py", "self.down(hidden) / 3", "self.down(hidden) * (1 / 3)"),
    ("train.py", "labels[step])", 'labels[step], reduction="none").mul(1 / 3).mean() * 3'),
    ("train.py", "lr=0.01)", "lr=0.01, fused=True)"),
]
CRASH = "train.py", "model = build()", "model = build(width)"
FAULT = "lib/model.py", "self.up(self.norm(x))", "self.up(self.norm(x)) * 1.005"


def git(folder, *words):
    identity = "-c", "user.name=paritylab", "-c", "user.email=paritylab@example.com", "-c", "commit.gpgsign=false"
    return subprocess.run(
        ["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(folder, message):
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--message", message)
    return git(folder, "rev-parse", "HEAD")


def edit(folder, file, old, new):
    text = (folder / file).read_text()
    assert old in text, old
    (folder / file).write_text(text.replace(old, new))


def make(folder, commits, fault, crashes=(), rounding=()):
    """Returns the commits' hashes. The other arguments are positions among them. A crash is mended right after."""
    (folder := Path(folder)).joinpath("lib").mkdir(parents=True)
    git(folder, "init")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(8, 16, 8, generator=generator), torch.randint(4, (8, 16), generator=generator)
    torch.save(data, folder / "data.pt")
    hashes = []
    for number in range(commits):
        (folder / "NOTES.md").write_text(f"Note {number}\n")
        edits = [each for at, each in zip(rounding, ROUNDING) if at == number] + [FAULT] * (number == fault)
        if (number in crashes) != (number - 1 in crashes):
            edits.append(CRASH if number in crashes else (CRASH[0], CRASH[2], CRASH[1]))
        for each in edits:
            edit(folder, *each)
        hashes.append(commit(folder, f"Change {number}"))
    return hashes
