"""How often paritylab is right, beside three simpler checks.

python benchmarks/scorecard.py     # everything; about an hour on 2 cores
python benchmarks/scorecard.py --families mlp --only bf16
python benchmarks/scorecard.py --seed 2030 --every 5 --verdicts benchmarks/verdicts.csv     # what has changed?
"""

import argparse
import itertools
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import torch
from by_hand import ATOL, CHECKED, RTOL
from cases.as_script import check_of
from cases.families import FAMILIES, OPTIMIZERS
from cases.faults import FAULTS, ONSET, Bed
from cases.healthy import HEALTHY
from cases.recorded import diff_of

import paritylab
from paritylab._core.keys import Kind
from paritylab._result.verdict import needed_atol

ASSERT_CLOSE = paritylab.Tolerance(rtol=RTOL, atol=ATOL)
RECORDED_STEPS = 100
MODES = ["live", "recorded", "scripts"]
BASELINES = ["loss within 1e-3", "assert_close", "bit equality"]


def run(reference, candidate, steps):
    """The automatic verdict, and whether each baseline raises an alarm on the same measurements."""
    result = paritylab.compare(reference, candidate, steps, tolerance=ASSERT_CLOSE, device="cpu")
    rows = result._log.rows
    needed, _ = needed_atol(result._log, ASSERT_CLOSE.rtol)
    alarms = [
        not (result.losses.gap.abs() <= 1e-3).all(),
        bool((needed[rows.of_kind(*map(Kind, CHECKED))] > ASSERT_CLOSE.atol).any()),
        result.with_tolerance("exact").verdict == "diverged",
    ]
    return result.with_tolerance("auto"), dict(zip(BASELINES, alarms))


def found_as_planted(result, planted):
    first = result.first
    return bool(
        first is not None
        and (first.step, first.phase) == (planted.step, planted.phase)
        and first.tensor.replace("input.", "batch.") in planted.tensors  # a job's batch is seen as its model's input
    )


def outcome_of(result):
    """What a refactoring must not change: the verdict, and the step, tensor and signature of each finding."""
    findings = [f"step {one.step} {one.phase} {one.tensor} ({one.signature})" for one in result.findings]
    rules = [*(one.rule for one in result.findings[:1]), *dict.fromkeys(result.reason_codes)]
    return {"summary": result.summary, "outcome": "; ".join([result.verdict, *findings]), "rules": rules}


def score_fault(fault, bed):
    planted = fault.plant(bed)
    result, alarms = run(planted.reference, planted.candidate, ONSET + 3)
    exact, named = (
        found_as_planted(result, planted),
        result.first is not None and result.first.signature == fault.signature,
    )
    summary = " Then ".join([result.summary, *map(str, result.findings[1:])])
    scores = {"paritylab": result.first is not None, "exact": exact, "signature": named}
    expected = exact and named and len(result.findings) == 1
    return {"as expected": expected, **outcome_of(result), "summary": summary, **scores, **alarms}


def score_healthy(healthy, bed, most_steps=None):
    result, alarms = run(*healthy.pair(bed), min(healthy.steps, most_steps or healthy.steps))
    unequal = result.table.query("drift > 0").step.nunique()
    scores = {"paritylab": result.verdict == "diverged", "inconclusive": result.verdict == "inconclusive"}
    counts = {"steps": unequal, "half": healthy.half, "kinks": bed.family.kinks}
    return {"as expected": result.ok, **outcome_of(result), **scores, **counts, **alarms}


def score_recorded(kind, case, bed):
    if kind == "fault":
        planted = case.plant(bed)
        result = diff_of(planted.reference, planted.candidate, ONSET + 3)
        scores = {"as expected": result.first is not None, "recorded exact": found_as_planted(result, planted)}
    else:
        result = diff_of(*case.pair(bed), min(case.steps, RECORDED_STEPS))
        scores = {"as expected": result.ok, "recorded inconclusive": result.verdict == "inconclusive"}
    return {**outcome_of(result), "recorded": result.first is not None, **scores}


def score_scripted(kind, case, bed):
    if kind == "fault":
        planted = case.plant(bed)
        result = check_of(planted.reference, planted.candidate, ONSET + 3)
        exact, named = found_as_planted(result, planted), result.first and result.first.signature == case.signature
        scores = {"as expected": exact and named, "scripts exact": exact, "scripts signature": named}
        scores["scripts unknown"] = bool(result.first) and not named and result.first.signature == "unknown"
    else:
        result = check_of(*case.pair(bed), min(case.steps, RECORDED_STEPS))
        scores = {"as expected": result.ok, "scripts inconclusive": result.verdict == "inconclusive"}
    return {
        **outcome_of(result),
        "scripts": result.first is not None,
        "runs": result.environment["runs"],
        **scores,
    }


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


def score(trial, modes):
    kind, case, bed = trial
    row = {
        "trial": label(*trial),
        "kind": kind,
        "case": case.name,
        "family": bed.family.name,
        "held out": bed.family.held_out,
    }
    row |= {"precision": bed.precision, "optimizer": bed.optimizer, "seed": bed.seed}
    for mode in modes:
        try:
            live = score_fault if kind == "fault" else score_healthy
            scores = (
                live(case, bed)
                if mode == "live"
                else (score_recorded if mode == "recorded" else score_scripted)(*trial)
            )
        except paritylab.ParityError as error:
            scores = {"as expected": False, "summary": f"Error: {str(error)[-400:]}", "error": True}
        row[f"{mode} summary"], row[f"{mode} outcome"] = scores.pop("summary"), scores.pop("outcome", "error")
        row[f"{mode} rules"] = scores.pop("rules", [])
        if not scores.pop("as expected"):
            print(f"{mode} {label(*trial)}\n    {row[f'{mode} summary']}", flush=True)
        row |= scores
    return row


def report(table):
    """A trial that ended in an error counts as a miss, and is counted on a line of its own."""
    faults, healthy = table[table.kind == "fault"], table[table.kind == "healthy"]

    def share(rows, column):
        return f"{int(rows[column].eq(True).sum())} of {len(rows)}" if column in rows and len(rows) else ""

    checks = ["paritylab", "recorded", "scripts", *BASELINES]
    lines = {
        "faults found": [share(faults, check) for check in checks],
        "  at the exact step and tensor": [
            share(faults, "exact"),
            share(faults, "recorded exact"),
            share(faults, "scripts exact"),
        ],
        "  with the right signature": [share(faults, "signature"), "", share(faults, "scripts signature")],
        "  with unknown in its place": ["", "", share(faults, "scripts unknown")],
        "false alarms": [share(healthy, check) for check in checks],
        "inconclusive": [
            share(healthy, "inconclusive"),
            share(healthy, "recorded inconclusive"),
            share(healthy, "scripts inconclusive"),
        ],
        "errors": [share(table, "error") or 0],
    }
    if "steps" in healthy:
        lines["healthy steps, not bit-identical"] = [int(healthy.steps.sum())]
        lines["  in half precision"] = [int(healthy.steps[healthy.half.eq(True)].sum())]
        lines["  with ReLU or top-k"] = [int(healthy.steps[healthy.kinks.eq(True)].sum())]
    print(
        pd.DataFrame({name: dict(zip(checks, map(str, line))) for name, line in lines.items()}).T.fillna("").to_string()
    )


def compare_verdicts(table, modes, path):
    """Print each outcome that differs from the one saved in `path`, or save them if there is no such file."""
    now = table.set_index("trial")[[f"{mode} outcome" for mode in modes]]
    if not path.exists():
        now.to_csv(path)
        return
    both = pd.concat({"saved": pd.read_csv(path, index_col="trial").stack(), "now": now.stack()}, axis=1).dropna()
    changed = both[both.saved != both.now]
    print(f"\n{len(changed)} of {len(both)} outcomes differ from those in {path}")
    for (trial, mode), row in changed.iterrows():
        print(f"{trial}, {mode}\n    saved: {row.saved}\n    now:   {row.now}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--families", nargs="+", choices=[family.name for family in FAMILIES])
    parser.add_argument("--only", default="", help="run the trials whose label matches this regular expression")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--every", type=int, default=1, help="run only every nth trial")
    parser.add_argument("--jobs", type=int, default=2, help="comparisons at a time")
    parser.add_argument("--csv", help="write a row for each trial to this file")
    parser.add_argument("--verdicts", type=Path, help="compare the outcomes with this file, or create it")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    families = [family for family in FAMILIES if family.name in (options.families or [family.name])]
    chosen = [trial for trial in trials(families, options.seed) if re.search(options.only, label(*trial))][
        :: options.every
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        table = pd.DataFrame(pool.map(lambda trial: score(trial, options.modes), chosen))
    if options.csv:
        table.to_csv(options.csv, index=False)
    for title, rows in {"All families": table, "Held-out families": table[table["held out"]]}.items():
        if len(rows):
            print(f"\n{title}")
            report(rows)
    print("\nHow often each rule decided the verdict")
    counts = {mode: table[f"{mode} rules"].explode().value_counts() for mode in options.modes}
    print(pd.DataFrame(counts).fillna(0).astype(int).to_string())
    if options.verdicts:
        compare_verdicts(table, options.modes, options.verdicts)


if __name__ == "__main__":
    main()
