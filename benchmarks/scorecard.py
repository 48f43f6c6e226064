"""How often paritylab is right, beside three simpler checks.

python benchmarks/scorecard.py --seed 100          # everything; about half an hour on 2 cores
python benchmarks/scorecard.py --families mlp --only bf16
"""

import argparse
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import torch
from cases.families import FAMILIES, OPTIMIZERS
from cases.faults import FAULTS, ONSET, Bed
from cases.healthy import HEALTHY

import paritylab
from paritylab.judge.verdict import needed_atol

ASSERT_CLOSE = paritylab.Tolerance(rtol=1.3e-6, atol=1e-5)
BASELINES = ["loss within 1e-3", "assert_close", "bit equality"]


def run(reference, candidate, steps):
    """The automatic verdict, and whether each baseline raises an alarm on the same measurements."""
    result = paritylab.compare(reference, candidate, steps, tolerance=ASSERT_CLOSE, device="cpu")
    rows = result._log.rows
    needed, _ = needed_atol(rows, result._log.rtols, ASSERT_CLOSE.rtol)
    alarms = [
        not (result.losses.gap.abs() <= 1e-3).all(),
        bool((needed[rows.of_phase("parameter")] > ASSERT_CLOSE.atol).any()),
        result.with_tolerance("exact").verdict == "diverged",
    ]
    return result.with_tolerance("auto"), dict(zip(BASELINES, alarms))


def score_fault(fault, bed):
    planted = fault.plant(bed)
    result, alarms = run(planted.reference, planted.candidate, ONSET + 3)
    first = result.first
    exact = (
        first is not None
        and (first.step, first.phase) == (planted.step, planted.phase)
        and first.tensor in planted.tensors
    )
    named = first is not None and first.signature == fault.signature
    scores = {"paritylab": first is not None, "exact": exact, "signature": named, "findings": len(result.findings)}
    return {
        "as planted": exact and named,
        "summary": " Then ".join([result.summary, *map(str, result.findings[1:])]),
        **scores,
        **alarms,
    }


def score_healthy(healthy, bed, most_steps=None):
    result, alarms = run(*healthy.pair(bed), min(healthy.steps, most_steps or healthy.steps))
    unequal = result.table.query("drift > 0").step.nunique()
    scores = {"paritylab": result.verdict == "diverged", "inconclusive": result.verdict == "inconclusive"}
    counts = {"steps": unequal, "half": healthy.half, "kinks": bed.family.kinks}
    return {"as planted": result.ok, "summary": result.summary, **scores, **counts, **alarms}


def trials(families, seed):
    """Optimizers alternate, and every trial has a seed of its own."""
    cases = [("fault", fault, precision) for fault in FAULTS for precision in fault.precisions]
    cases += [("healthy", healthy, "fp32") for healthy in HEALTHY]
    for (row, (kind, case, precision)), family in itertools.product(enumerate(cases), families):
        column = FAMILIES.index(family)
        optimizer = list(OPTIMIZERS)[(row + column + seed) % len(OPTIMIZERS)]
        yield kind, case, Bed(family, seed * 10_000 + row * 20 + column, optimizer, precision)


def label(kind, case, bed):
    precision = f", {bed.precision}" if kind == "fault" else ""
    return f"{kind}: {case.name} ({bed.family.name}, {bed.optimizer}{precision}, seed {bed.seed})"


def score(trial):
    kind, case, bed = trial
    try:
        row = score_fault(case, bed) if kind == "fault" else score_healthy(case, bed)
    except paritylab.ParityError as error:
        row = {"as planted": False, "summary": f"Error: {str(error)[-400:]}", "error": True}
    if not row["as planted"] or row.get("findings", 1) > 1:
        print(f"{label(*trial)}\n    {row['summary']}", flush=True)
    about = {"kind": kind, "case": case.name, "family": bed.family.name, "held out": bed.family.held_out}
    return {**about, "precision": bed.precision, "optimizer": bed.optimizer, "seed": bed.seed, **row}


def share(column):
    return f"{int(column.fillna(False).sum())} of {len(column)}"


def report(table):
    lines = {}
    for name, rows in {"all families": table, "held-out families": table[table["held out"]]}.items():
        faults, healthy = rows[rows.kind == "fault"], rows[rows.kind == "healthy"]
        column = lines[name] = {"errors": int(rows.get("error", pd.Series([])).fillna(False).sum())}
        if len(faults):
            column |= {f"faults found: {check}": share(faults[check]) for check in ["paritylab", *BASELINES]}
            column |= {
                "at the exact step and tensor": share(faults.exact),
                "with the right signature": share(faults.signature),
            }
        if len(healthy):
            column |= {f"false alarms: {check}": share(healthy[check]) for check in ["paritylab", *BASELINES]}
            column["inconclusive"] = share(healthy.inconclusive)
            column["healthy steps, not bit-identical"] = int(healthy.steps.sum())
            column["  in half precision"] = int(healthy.steps[healthy.half.eq(True)].sum())
            column["  with ReLU or top-k"] = int(healthy.steps[healthy.kinks.eq(True)].sum())
    print(pd.DataFrame(lines).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=100, help="seeds below 100 were used for tuning")
    parser.add_argument("--families", nargs="+", choices=[family.name for family in FAMILIES])
    parser.add_argument("--only", default="", help="run the trials whose label contains this text")
    parser.add_argument("--jobs", type=int, default=2, help="comparisons at a time")
    parser.add_argument("--csv", help="write a row for each trial to this file")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    families = [family for family in FAMILIES if family.name in (options.families or [family.name])]
    chosen = [trial for trial in trials(families, options.seed) if options.only in label(*trial)]
    with ThreadPoolExecutor(options.jobs) as pool:
        table = pd.DataFrame(pool.map(score, chosen))
    if options.csv:
        table.to_csv(options.csv, index=False)
    report(table)


if __name__ == "__main__":
    main()
