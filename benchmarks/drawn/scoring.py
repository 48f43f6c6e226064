"""A row for each trial, and the figures of a table of rows."""

import contextlib
import re
import time

import pandas as pd

import paritylab
from drawn.architectures import ARCHITECTURES
from drawn.causes import holds_fault, is_true, names_a_cause
from drawn.faults import OperatorFault
from drawn.recipes import recipes_of
from drawn.truth import COUNTS_FROM

_CLEAN = ("identical", "rounding")


def describe(label, trial):
    setup, fault, truth = trial.candidate, trial.fault, trial.truth
    row = {"label": label, "trial": str(trial), "architecture": setup.architecture, "precision": setup.precision}
    row |= {"held out": ARCHITECTURES[setup.architecture].held_out, "optimizer": setup.optimizer}
    row |= {"changes": ", ".join(trial.changes), "kind": fault.kind if fault else "healthy"}
    row |= {"dropout": bool(setup.dropout), "one rank": bool(fault) and fault.rank is not None}
    row |= {"half only": bool(fault) and fault.half_only}
    if fault:
        row |= {"onset": fault.onset, "mutation": str(fault.mutation), "size": truth.size}
        row |= {"direct size": truth.direct_size, "direct": truth.direct_size >= COUNTS_FROM}
        row |= {"module": fault.module, "direction": fault.direction}
    if isinstance(fault, OperatorFault):
        row |= {"operator": fault.site.operator, "file": fault.site.file, "line": fault.site.line}
    return row


def _judge(trial, result):
    first, fault = result.first, trial.fault
    row = {"verdict": result.verdict, "summary": result.summary, "upcast": result.upcast}
    row["starts"] = sum(map(int, re.findall(r"\d+", result.environment.get("runs", ""))))
    if first:
        row |= {"step": first.step, "phase": first.phase, "tensor": first.tensor, "signature": first.signature}
        row["rule"] = first.rule
        row["at its step"] = bool(fault) and first.step in trial.truth.steps
        row["named"] = names_a_cause(first)
        row["wrong cause"] = row["named"] and not (fault and is_true(first, fault, trial.truth))
        row["named module"] = first.module
        row["wrong module"] = bool(first.module) and not (fault and holds_fault(first.module, fault))
    return row


def _miss(trial, row):
    if row["verdict"] == "error":
        return "error"
    if not trial.fault:
        return {"diverged": "false alarm", "inconclusive": "inconclusive"}.get(row["verdict"])
    if row["verdict"] != "diverged":
        return "called clean" if row["verdict"] in _CLEAN else "inconclusive"
    return "wrong step" if not row["at its step"] else "wrong cause" if row["wrong cause"] else None


def score(label, trial, sides=lambda trial: contextlib.nullcontext(recipes_of(trial)), device="cpu"):
    began = time.perf_counter()
    try:
        with sides(trial) as both:
            row = _judge(trial, paritylab.compare(*both, trial.steps, device=device, stop_at_first=True))
    except paritylab.ParityError as error:
        row = {"verdict": "error", "summary": f"{str(error)[:120]} ... {str(error)[-400:]}"}
    return describe(label, trial) | row | {"miss": _miss(trial, row), "seconds": time.perf_counter() - began}


def figures(table):
    """A comparison that ends in an error has not found its fault, and is also counted on a line of its own."""
    flags = ["at its step", "direct", "named", "wrong cause", "wrong module"]
    table = table.reindex(columns=table.columns.union([*flags, "named module"]))
    table[flags] = table[flags].eq(True)
    faults, healthy = table[table.kind != "healthy"], table[table.kind == "healthy"]
    fp32, bf16 = faults[faults.precision == "fp32"], faults[faults.precision == "bf16"]
    lines = {
        "faults found at their step": faults["at its step"],
        "  in fp32": fp32["at its step"],
        "  in bf16": bf16["at its step"],
        "  with dropout": faults["at its step"][faults.dropout],
        "  on one rank": faults["at its step"][faults["one rank"]],
        "  that exist only in bf16": faults["at its step"][faults["half only"]],
        "  of those that count before the optimizer amplifies them": faults["at its step"][faults.direct],
        "fp32 faults called clean": fp32.verdict.isin(_CLEAN),
        "bf16 faults called clean": bf16.verdict.isin(_CLEAN),
        "healthy pairs called diverged": healthy.verdict == "diverged",
        "healthy pairs called inconclusive": healthy.verdict == "inconclusive",
        "named causes that are wrong": table["wrong cause"][table.named],
        "findings whose `module` does not hold the fault": table["wrong module"][table["named module"].notna()],
        "bf16 pairs that could not be upcast": table.summary[table.precision == "bf16"].str.contains("not looked for"),
        "errors": table.verdict == "error",
    }
    return pd.Series({name: f"{c.sum()} of {len(c)} ({c.mean():.1%})" if len(c) else "" for name, c in lines.items()})
