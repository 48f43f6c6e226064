"""How often `locate()` names the right line for one-line faults that are drawn at random in whole scripts.

python benchmarks/script_faults.py --seed 2052 --faults 70

A fault changes a number, an operator, a name or an argument, or drops or repeats a statement. It counts if the script
then ends with other weights in plain PyTorch. Each is planted in one of two ways, in turn:

- In a *copy* of the script, beside three harmless edits.
- Behind a *switch* in a file that both sides run, so that there is no edit to find and only tracing can tell.

The line is right if it is the planted one; for a dropped statement, also if the reference's line is shown in its place.
"""

import argparse
import contextlib
import io
import random
import re
import shlex
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import torch
from cases.forked import forked_jobs
from whole_scripts import mutating, truth

import paritylab

FOLDER = Path(__file__).resolve().parent / "whole_scripts"


def drawn(label, files):
    """Parts come in turn. The script, its line and the change are drawn until the fault has an effect."""
    dice, part = random.Random(label), mutating.PARTS[int(label.split("/")[1]) % len(mutating.PARTS)]
    faults = {file: own[part] for file in files if part in (own := mutating.faults_in(file.read_text()))}
    for _ in range(200):
        source = (file := dice.choice(list(faults))).read_text()
        notes = dict(re.findall(r"^# (prepare|arguments|ranks): (.*)", source, re.MULTILINE))
        arguments, fault = shlex.split(notes.get("arguments", "")), dice.choice(dice.choice(faults[file]))
        Path("train.py").write_text(source)
        if "prepare" in notes:
            truth.plain_run("train.py", shlex.split(notes["prepare"]))
        Path("switched.py").write_text(mutating.behind_switch(source, fault)[0])
        runs = truth.plain_run("switched.py", arguments, FAULT="1"), truth.plain_run("train.py", arguments)
        if truth.has_effect(*runs):
            return file, fault, arguments, int(notes.get("ranks", 0)), runs, dice
    raise RuntimeError(f"No fault in the part {part!r} has an effect.")


def trial(label, files):
    file, fault, arguments, ranks, runs, dice = drawn(label, files)
    way = ("copy", "switch")[int(label.split("/")[1]) // len(mutating.PARTS) % 2]
    source = file.read_text()
    text, lines = mutating.as_copy(source, fault, dice) if way == "copy" else mutating.behind_switch(source, fault)
    Path("faulty.py").write_text(text)
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    reference = paritylab.Script(["python", "train.py" if way == "copy" else "faulty.py", *arguments])
    candidate = paritylab.Script([*launcher, "faulty.py", *arguments], {"FAULT": "1"} if way == "switch" else {})
    row = {"label": label, "part": fault.part, "way": way, "fault": f"{file.name}: {fault.before} -> {fault.after}"}
    try:
        result = paritylab.compare(reference, candidate, len(runs[1]["groups"]), timeout=60)
        if not result.first:
            return row | {"outcome": "missed" if result.ok else "inconclusive", "said": result.summary}
        site = result.locate()
    except paritylab.ParityError:
        return row | {"outcome": "error", "said": traceback.format_exc()[-1500:]}
    original = fault.number if way == "copy" else max(lines) + 2
    is_dropped = not fault.after and site.counterpart and site.counterpart.number == original
    is_right = site.line in lines and site.file.endswith("faulty.py") if site.line else is_dropped
    cause = result.first.known_cause or result.first.signature
    row |= {"cause": cause, "is_true": truth.is_true(cause, result.first, *runs), "said": f"{result.summary}\n{site!r}"}
    return row | {"outcome": "right" if is_right else "wrong" if site.line else "no line"}


def scored(label, files):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), forked_jobs():
        with contextlib.redirect_stderr(io.StringIO()):
            row = trial(label, files)
        if row["outcome"] != "right" or row["is_true"] is False:
            print(
                f"\n{label} {row['way']} {row['outcome'].upper()} {row.get('cause')}: {row['fault']}\n{row['said']}",
                flush=True,
            )
        return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=70)
    parser.add_argument("--scripts", choices=["held_out", "tuning"], default="held_out")
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of some faults")
    given = parser.parse_args()
    files = sorted((FOLDER / given.scripts).glob("*.py"))
    labels = [f"{given.seed}/{number}" for number in given.only or range(given.faults)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        table = pd.DataFrame(pool.map(scored, labels, [files] * len(labels)))
    for by in ("part", "way"):
        print(f"\n{pd.crosstab(table[by], table.outcome, margins=True)}")
    decided = table.is_true.dropna()
    print(f"\nCauses that plain PyTorch can decide: {len(decided)}, of which {decided.eq(False).sum()} are wrong.")
    print(table.cause.value_counts().to_string())


if __name__ == "__main__":
    main()
