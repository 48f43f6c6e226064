"""A result in words: for a terminal, a bug report or a program."""

import dataclasses
import json
import math
import os
import re
import textwrap
from typing import Any, NamedTuple

import numpy as np

from paritylab._core import Kind
from paritylab._core.files import write_whole
from paritylab._judge.policy import ALL_NOISE
from paritylab._result import Outcome, Series, Tolerance
from paritylab._result.tolerance import fixed_limits


class Worst(NamedTuple):
    step: int
    phase: str
    tensor: str
    error: float
    limit: float
    drift: float


def number(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:.3g}"


def worst_tensors(result: Outcome, count: int = 10) -> list[Worst]:
    """The findings at their steps, then the tensors that came closest to their limit or went furthest beyond it."""
    result = result._telling
    rows, judged = result._log.rows, result._judged
    with np.errstate(divide="ignore", over="ignore"):
        load = np.nan_to_num(1 / judged.margin, nan=0, posinf=np.inf)
    peaks = np.zeros(len(rows.keys), load.dtype)
    np.maximum.at(peaks, rows.series, load)
    chosen = [row for found in result.findings if (row := rows.at(found.series, found.step)) is not None]
    peaks[rows.series[chosen]] = 0
    for series in np.argsort(-peaks, kind="stable")[:count]:
        if peaks[series] > 0:
            chosen.append(np.flatnonzero((rows.series == series) & (load == peaks[series]))[0])
    columns = judged.error, judged.limit, rows["drift"]
    return [
        Worst(int(rows.step[row]), *rows.keys[rows.series[row]], *(float(column[row]) for column in columns))
        for row in chosen[:count]
    ]


def numbers_at(result: Outcome, key: Series, step: int) -> str:
    rows, judged = result._log.rows, result._judged
    if (row := rows.at(key, step)) is None:
        return "no difference was recorded"
    floor = math.nan if judged.fixed else rows["floor"][row]
    drift = rows["drift"][row] if result._about.drift else math.nan
    numbers = {"error": judged.error[row], "floor": floor, "limit": judged.limit[row], "drift": drift}
    words = ", ".join(f"{name} {number(value)}" for name, value in numbers.items() if not math.isnan(value))
    rank = (
        "" if math.isnan(rows["rank"][row]) else f". Its replicas differ; rank {rows['rank'][row]:.0f} is furthest off"
    )
    return f"{words or 'not measured'}{rank}"


def tolerance_words(tolerance: str | Tolerance) -> str:
    if (limits := fixed_limits(tolerance)) is None:
        return "auto"
    values = f"rtol={limits.rtol:g}, atol={limits.atol:g}"
    return f"{tolerance} ({values})" if isinstance(tolerance, str) else values


def what_it_means(result: Outcome) -> str:
    """Why runs that visibly drift apart are called rounding."""
    rows = result._log.rows
    if result.verdict != "rounding" or not result.anchored:
        return ""
    step, words = (
        int(rows.step[-1]),
        "Each step was compared from the same weights, and differs no more than rounding explains.",
    )
    last = np.flatnonzero(rows.of_kind(Kind.PARAMETER) & (rows.step == step) & (rows["drift"] > 0))
    if not len(last):
        return words
    drifts = rows["drift"][last]
    name = rows.keys[rows.series[last[drifts.argmax()]]][1]
    gradient = rows.at((Kind.GRADIENT.phase, name), step)
    why = (
        ", whose gradient is only rounding noise"
        if gradient is not None and rows["floor"][gradient] >= ALL_NOISE
        else ""
    )
    return (
        f"{words} Trained separately, the runs drift apart as rounding adds up: by {np.median(drifts):.1g} in a "
        "typical "
        f"parameter, and {drifts.max():.1g} in {name}{why}."
    )


def written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_whole(path, lambda file: file.write_text(text, encoding="utf-8"))
    return text


def difference(name: str, reference: str, candidate: str) -> str:
    return f"{name}: {candidate or 'not set'} in the candidate, {reference or 'not set'} in the reference"


def as_text(result: Outcome, is_located: bool = False) -> str:
    lines: list[str] = []
    if first := result.first:
        advice = first.next_step(is_located)
        lines += filter(None, [first.cause, " ".join(first.details), advice and f"Next: {advice}"])
    lines += [f"Also at {later.where}: {later.pattern}." for later in result.findings[1:]]
    lines += [f"Differs in {difference(name, *values)}" for name, values in result.differences.items()]
    lines += [f"Stand-in: {label}" for label in result.stand_ins]
    lines += [f"Note: {note}" for note in result.notes]
    lines += [f"Not checked: {entry}" for entry in result._unchecked]
    wrapped = (
        textwrap.fill(line, 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
        for line in lines
    )
    return "\n".join([result.summary, *wrapped])


def finite(value: Any) -> Any:
    """JSON has no NaN and no infinity; they become null and "inf"."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return [finite(item) for item in value] if isinstance(value, list | tuple) else value


def summary_of(result: Outcome) -> dict[str, Any]:
    findings = [dataclasses.asdict(dataclasses.replace(found, error_map=())) for found in result.findings]
    findings = [{key: value for key, value in found.items() if key != "error_map"} for found in findings]
    tolerance = result.tolerance
    return {
        "format": "paritylab-summary",
        "version": 1,
        **{
            name: getattr(result, name)
            for name in ("verdict", "ok", "summary", "reason", "steps", "anchored", "upcast")
        },
        "reason_codes": result.reason_codes,
        "tolerance": tolerance if isinstance(tolerance, str) else {"rtol": tolerance.rtol, "atol": tolerance.atol},
        "first": findings[0] if findings else None,
        "findings": findings,
        "differences": {name: dict(zip(("reference", "candidate"), pair)) for name, pair in result.differences.items()},
        **{name: getattr(result, name) for name in ("notes", "stand_ins", "not_checked", "environment")},
        "worst": [row._asdict() for row in worst_tensors(result)],
        "losses": result._log.losses,
    }


def as_json(result: Outcome, site: dict[str, Any] | None = None) -> str:
    return json.dumps(finite(summary_of(result) | {"site": site}), indent=2, ensure_ascii=False, allow_nan=False)


def plain(text: object) -> str:
    """Text that Markdown, and the mathematics and HTML inside it, will leave alone."""
    escaped = re.sub(r"([\\`*\[\]<>|$&~#@]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", str(text))
    return " ".join(escaped.splitlines())


def markdown_table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> list[str]:
    lines = [header, ("---",) * len(header), *(tuple(map(plain, row)) for row in rows)]
    return ["| " + " | ".join(line) + " |" for line in lines] if rows else []


def _fenced(text: str, language: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"{fence}{language}", text, fence] if text else []


def as_markdown(result: Outcome, site: str = "") -> str:
    columns = ("Step", "Phase", "Tensor", "Error", "Limit", *["Drift"] * result._telling._about.drift)
    worst = [(*row[:3], *map(number, row[3:][: len(columns) - 3])) for row in worst_tensors(result, 5)]
    sections = {
        "The code at fault": _fenced(site, "text"),
        "Later findings": [f"- {plain(found)}" for found in result.findings[1:]],
        "Options that differ": markdown_table(
            ("Option", "Reference", "Candidate"), [(k, *v) for k, v in result.differences.items()]
        ),
        "Worst tensors": markdown_table(columns, list(worst)),
        "Stand-ins and notes": [f"- {plain(note)}" for note in [*result.stand_ins, *result.notes]],
        "Not checked": [f"- {plain(entry)}" for entry in result.not_checked],
        "Environment": [f"- {plain(name)}: {plain(value)}" for name, value in result.environment.items()],
        "To repeat it": _fenced(result._about.code, "python"),
    }
    lines = [f"**{plain(result.summary)}**"]
    if first := result.first:
        lines += ["", plain(" ".join([first.cause, *first.details])), "", plain(first.next_step(bool(site)))]
    for title, body in sections.items():
        lines += ["", f"### {title}", "", *body] if body else []
    return "\n".join(lines) + "\n"
