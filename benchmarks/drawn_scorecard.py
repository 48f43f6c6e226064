"""How often paritylab is right on faults and healthy changes that were drawn at random.

python benchmarks/drawn_scorecard.py --seed 7 --cache /tmp/drawn
python benchmarks/drawn_scorecard.py --architectures tuning --faults 48 --healthy 16 --pretrained 0
python benchmarks/drawn_scorecard.py --seed 7 --only fault/llama/3

The truth comes from plain PyTorch in fp64. A change is healthy if it moves no gradient, update or state there. A fault
sits on top of a healthy change, and counts if at its step it moves one of them by 0.1% of its norm, in either
format. One that exists only in bf16 counts from 10% of a gradient.
Gradients that are all noise are left out, with their updates and state. A fault that is smaller at its step is
drawn again, however large it would grow.

Its step is the one in whose forward pass, backward pass or `after_step` hook it first strikes. A number or switch that
is changed in `after_step` is sized by what it does to the next step, and either step is right.

A first finding names a cause if its signature is not "unknown", or if it is about a module's output. The cause is wrong
unless the fp64 tensors bear the signature out, and the module is the faulty one or contains it.
"""

import argparse
import functools
import hashlib
import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import drawn
import pandas as pd
import torch
import transformers
from drawn.architectures import ARCHITECTURES
from drawn.drawing import draw
from drawn.scoring import describe, figures, score
from drawn.scripts import scripts_of

GROUPS = {
    "all": list(ARCHITECTURES),
    "tuning": [name for name, architecture in ARCHITECTURES.items() if not architecture.held_out],
    "held-out": [name for name, architecture in ARCHITECTURES.items() if architecture.held_out],
}


def labels(architectures, faults, healthy, pretrained):
    """The architectures take turns. A label means the same trial whatever else is run."""
    tiny = [name for name in architectures if not ARCHITECTURES[name].pretrained]
    for kind, count in (("fault", faults), ("healthy", healthy)):
        for name in (name for name in architectures if name not in tiny):
            yield from (f"{kind}/{name}/{number}" for number in range(min(count, pretrained)))
        yield from (f"{kind}/{tiny[turn % len(tiny)]}/{turn // len(tiny)}" for turn in range(count if tiny else 0))


@functools.cache
def _drawing_version():
    sources = [
        path
        for path in sorted(Path(drawn.__file__).parent.glob("*.py"))
        if path.stem not in ("scoring", "recipes", "scripts", "train")
    ]
    text = "".join([torch.__version__, transformers.__version__, *(path.read_text() for path in sources)])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def cached_draw(label, seed, cache):
    if cache is None:
        return draw(label, seed)
    path = cache / f"{_drawing_version()}-seed-{seed}" / f"{label.replace('/', '-')}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(pickle.dumps(draw(label, seed)))
        path.with_suffix(".part").replace(path)
    return pickle.loads(path.read_bytes())


def run(options, label):
    try:
        trial = cached_draw(label, options.seed, options.cache)
    except Exception:
        print(f"{label}: not drawn\n{traceback.format_exc()}", flush=True)
        return None
    sides = [scripts_of] * options.scripts
    row = describe(label, trial) if options.draw_only else score(label, trial, *sides, device=options.device)
    if row.get("miss") or options.only:
        print(f"{label}: {row.get('miss') or 'no miss'}\n    {trial}\n    {row.get('summary', '')}", flush=True)
    return row


def report(table):
    groups = {"all architectures": table, "held out": table[table["held out"]]}
    print(pd.DataFrame({title: figures(rows) for title, rows in groups.items() if len(rows)}).to_string())
    if table.get("starts", pd.Series([0])).any():
        print("\nPairs by their job starts")
        print(pd.crosstab([table.kind == "healthy", table.precision], table.starts, rownames=["healthy", ""]))
    for miss, rows in table.groupby("miss"):
        print(f"\n{miss}: --only {' '.join(rows.label)}")


def _label(text):
    kind, architecture, number = [*text.split("/"), "", ""][:3]
    if kind not in ("fault", "healthy") or architecture not in ARCHITECTURES or not number.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a label such as fault/llama/3 or healthy/t5/0")
    return text


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=500, help="on the tiny architectures together")
    parser.add_argument("--healthy", type=int, default=200, help="on the tiny architectures together")
    parser.add_argument("--pretrained", type=int, default=2, help="faults, and healthy pairs, per pretrained model")
    parser.add_argument(
        "--architectures", nargs="+", choices=[*GROUPS, *ARCHITECTURES], default=["all"], metavar="NAME"
    )
    parser.add_argument("--only", nargs="+", type=_label, metavar="LABEL", help="run just these trials")
    parser.add_argument("--scripts", action="store_true", help="run the two sides as scripts, and not as recipes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where recipes train")
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time")
    parser.add_argument("--csv", help="write a row for each trial to this file")
    parser.add_argument("--cache", type=Path, help="keep the drawn trials and their truth in this folder")
    parser.add_argument("--draw-only", action="store_true", help="draw the trials, and compare nothing")
    return parser.parse_args()


def _quiet_single_thread():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def main():
    options = parse_options()
    architectures = list(dict.fromkeys(name for given in options.architectures for name in GROUPS.get(given, [given])))
    chosen = options.only or list(labels(architectures, options.faults, options.healthy, options.pretrained))
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, _quiet_single_thread) as pool:
        table = pd.DataFrame([row for row in pool.map(functools.partial(run, options), chosen) if row])
    if table.empty:
        sys.exit("No trial was drawn.")
    if options.csv:
        table.to_csv(options.csv, index=False)
    print(f"\nSeed {options.seed}: {len(table)} of {len(chosen)} trials were drawn")
    if options.draw_only:
        print(pd.crosstab(table.kind, table.precision, margins=True).to_string())
    else:
        report(table)


if __name__ == "__main__":
    main()
