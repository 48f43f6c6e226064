"""Differences in what the two sides were fed. Rows are compared in any order."""

from collections import Counter

from paritylab.judge.describe import plain_finding
from paritylab.judge.finding import Finding
from paritylab.judge.signatures import Signature

RowDigests = dict[str, list[int]]


def merged(parts: list[RowDigests]) -> RowDigests:
    return {name: [row for part in parts for row in part.get(name, ())] for name in (parts[0] if parts else ())}


def judge_rows(
    step: int, parts: list[RowDigests], expected: RowDigests, earlier: set[int] | None = None
) -> Finding | None:
    """`parts` is what the candidate's ranks or microbatches got; `earlier` holds rows that it has had before."""
    seen = merged(parts)
    for name, rows in expected.items():
        if name not in seen or Counter(seen[name]) == Counter(rows):
            continue
        lacking = sum((Counter(rows) - Counter(seen[name])).values())
        share = f"{lacking} of the reference's {len(rows)} rows are missing from the candidate's {len(seen[name])}"
        if len(parts) > 1 and all(part == parts[0] for part in parts):
            signature = Signature("equal across ranks", f"Every part of the batch holds the same rows: {share}.")
        elif earlier and earlier.issuperset(seen[name]):
            signature = Signature("different input", f"The candidate repeats rows from earlier steps: {share}.")
        else:
            signature = Signature("different input", f"The two runs got different data: {share}.")
        return plain_finding(step, ("input", name), signature, lacking / len(rows) or 1.0, 0)
    return None
