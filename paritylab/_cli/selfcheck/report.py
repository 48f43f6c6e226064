"""The rows of a selfcheck, for a terminal and for a program."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paritylab._cli.selfcheck.checks import FAULTY_STEP, STEPS, Check, Row

FORMAT, VERSION = "paritylab-selfcheck", 1
_WIDTH = 100
_LINE = "{:<8} {:<22} {:<23} {:<17} {:>9}  {}"


def _wrapped(text: str, indent: str = "", hanging: str = "") -> str:
    """Indented lines are a traceback's, and stay whole."""
    prose = textwrap.TextWrapper(_WIDTH, indent, indent + hanging, break_on_hyphens=False, break_long_words=False)
    return "\n".join(indent + line if line.startswith(" ") else prose.fill(line) for line in text.splitlines())


def heading(checks: Sequence[Check], device: str) -> str:
    introduction = (
        f"Running {len(checks)} checks on the {'GPU' if device == 'cuda' else 'CPU'}. Each trains two small runs for "
        f"{STEPS} steps. A healthy pair must come out clean, and a fault planted at step {FAULTY_STEP} must be found "
        "at that step and tensor. The margin is how many times the error lay on the right side of its limit."
    )
    columns = _LINE.format("", "Check", "Planted fault", "Verdict", "Margin", "").rstrip()
    return f"{_wrapped(introduction)}\n\n{columns}"


def _margin(row: Row) -> str:
    if row.margin is None:
        return "-"
    if math.isinf(row.margin):
        return "infinite" if row.check.fault else "no error"
    return f"{row.margin:,.0f}x" if row.margin >= 10 else f"{row.margin:.2g}x"


def line(row: Row) -> str:
    status = row.status.upper() if row.status == "failed" else row.status
    fault = row.check.fault.words if row.check.fault else "none"
    verdict = row.verdict or ("error" if row.status == "failed" else "-")
    text = _LINE.format(status, row.check.name, fault, verdict, _margin(row), "stand-in" * bool(row.stand_ins)).rstrip()
    return f"{text}\n{_wrapped(row.reason, ' ' * 9)}" if row.status == "failed" else text


def _section(title: str, rows: Sequence[Row], sentences: Callable[[Row], list[str]]) -> Iterator[str]:
    """Each sentence once, after the checks that it applies to."""
    names: dict[str, dict[str, None]] = {}
    for row in rows:
        for sentence in sentences(row):
            names.setdefault(sentence, {})[row.check.name] = None
    if names:
        entries = (_wrapped(f"- {'; '.join(checks)}: {sentence}", hanging="  ") for sentence, checks in names.items())
        yield "\n".join([title, *entries])


def passed(rows: Sequence[Row]) -> bool:
    statuses = {row.status for row in rows}
    return "held" in statuses and "failed" not in statuses


def _conclusion(rows: Sequence[Row], machine: dict[str, str]) -> str:
    counts = Counter(row.status for row in rows)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("held", "failed", "skipped"))
    where = f"{machine['hardware']}, with torch {machine['torch']} and paritylab {machine['paritylab']}"
    if passed(rows):
        meaning = "Passed: every check that ran gave the right verdict."
    else:
        failed = "; ".join(dict.fromkeys(row.check.name for row in rows if row.status == "failed"))
        meaning = f"FAILED: do not trust verdicts here for {failed}." if failed else "FAILED: no check could run."
    return _wrapped(f"{tally} in {sum(row.seconds for row in rows):.0f} s, on {where}.\n{meaning}")


def ending(rows: Sequence[Row], machine: dict[str, str]) -> str:
    parts = [
        *_section("Skipped:", rows, lambda row: [row.reason] if row.status == "skipped" else []),
        *_section("Stand-ins, which prove nothing of the real thing:", rows, lambda row: row.stand_ins),
        *_section("Notes:", rows, lambda row: row.notes),
        _conclusion(rows, machine),
    ]
    return "\n" + "\n\n".join(parts)


def _entry(row: Row) -> dict[str, Any]:
    fault = row.check.fault
    return {
        "name": row.check.name,
        "fault": fault and fault.words,
        "status": row.status,
        "reason": row.reason,
        "verdict": row.verdict,
        "planted": fault and fault.place._asdict(),
        "found": row.found and row.found._asdict(),
        "margin": row.margin if row.margin is not None and math.isfinite(row.margin) else None,
        "stand_ins": row.stand_ins,
        "notes": row.notes,
        "environment": row.environment,
        "seconds": round(row.seconds, 2),
    }


def as_json(rows: Sequence[Row], machine: dict[str, str]) -> str:
    content = {"format": FORMAT, "version": VERSION, "ok": passed(rows), "machine": machine}
    return json.dumps(content | {"rows": list(map(_entry, rows))}, indent=1, allow_nan=False) + "\n"
