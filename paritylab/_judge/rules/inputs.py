"""The rules for what the two sides were fed. Rows are compared by their digests, in any order."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from paritylab._judge import policy

Header = dict[str, Any]
"""What one rank of a job has noted of a step. _store/README.md describes the fields."""
RowDigests = dict[str, list[int]]
"""For each tensor of a batch, a digest of each row."""


class OtherInput(NamedTuple):
    name: str
    lacking: int
    """How many of the reference's `total` rows the candidate did not get."""
    total: int
    all_alike: bool
    """All of the candidate's ranks or microbatches got the same rows."""
    repeats: bool = False
    """The rows that it got in their place are from earlier steps."""


def _merged(microbatches: list[RowDigests]) -> RowDigests:
    names = microbatches[0] if microbatches else ()
    return {name: [row for microbatch in microbatches for row in microbatch.get(name, ())] for name in names}


def _other_rows(microbatches: list[RowDigests], expected: RowDigests) -> OtherInput | None:
    seen, all_alike = _merged(microbatches), len(microbatches) > 1 and all(m == microbatches[0] for m in microbatches)
    for name, rows in expected.items():
        if name in seen and Counter(seen[name]) != Counter(rows):
            return OtherInput(name, (Counter(rows) - Counter(seen[name])).total(), len(rows), all_alike)
    return None


def other_batch(candidate: RowDigests, reference: RowDigests, microbatches: list[RowDigests]) -> OtherInput | None:
    """Of recipes: the batches differ, or the candidate's `microbatches` do not add up to its batch."""
    # A custom split may cut along another dimension or trim padding. Its rows are then not the batch's.
    merged = _merged(microbatches)
    by_rows = {name: rows for name, rows in candidate.items() if set(merged.get(name, [0])) <= set(rows)}
    dealt = {name: rows for name, rows in by_rows.items() if not all(each[name] == rows for each in microbatches)}
    return _other_rows([candidate], reference) or _other_rows(microbatches, dealt)


def _other_unpadded_rows(candidate: list[Header], reference: list[Header]) -> OtherInput | None:
    seen = {digest for rank in candidate for row in rank.get("unpadded", ()) for digest in row}
    rows = [row for rank in reference for row in rank.get("unpadded", ())]
    if seen and (lacking := sum(seen.isdisjoint(row) for row in rows)):
        all_alike = len(candidate) > 1 and all(rank["unpadded"] == candidate[0]["unpadded"] for rank in candidate)
        name = next(entry["name"] for rank in reference for entry in rank["inputs"] if "int" in entry["kind"])
        return OtherInput(name, lacking, len(rows), all_alike)
    return None


def _are_regrouped(candidate: list[Header], reference: list[Header]) -> bool:
    """Whether the same tokens come in another number of rows, as they do once packed or split along the sequence."""

    def totals(ranks: list[Header]) -> tuple[int, list[int]]:
        distinct = {str(rank["unpadded"]): rank for rank in ranks if rank.get("histogram")}.values()
        return sum(len(rank["unpadded"]) for rank in distinct), list(map(sum, zip(*(r["histogram"] for r in distinct))))

    (rows, seen), (expected_rows, expected) = totals(candidate), totals(reference)
    bins = [first == second for first, second in zip(seen, expected) if first or second]
    return rows != expected_rows and bins.count(False) <= policy.ADDED_TOKENS < bins.count(True)


def other_model_input(candidate: list[Header], reference: list[Header], earlier: set[int]) -> OtherInput | None:
    """Of jobs: the candidate's model lacks some rows. Wrappers rename arguments, so they are matched by their shape."""
    if _are_regrouped(candidate, reference):
        return None
    expected: dict[tuple[str, str], set[int]] = defaultdict(set)
    # An argument that either side carries over from its model's own output is no data.
    carried = {entry["name"] for rank in candidate + reference for entry in rank["inputs"] if entry.get("carried")}
    fed = {entry["name"] for rank in candidate for entry in rank["inputs"] if not entry.get("carried")}
    for entry in (entry for rank in reference for entry in rank["inputs"] if not entry.get("carried")):
        if entry["name"] in carried - fed:
            continue
        expected[entry["name"], entry["kind"]].update(entry["rows"])
    given = [entry for rank in candidate for entry in rank["inputs"]]
    for (name, kind), rows in expected.items():
        if any(entry["name"] == name and entry["kind"] != kind for entry in given):
            continue  # each microbatch is padded to its own length, so the rows are compared without padding below
        by_rank = [{row for e in rank["inputs"] if e["kind"] == kind for row in e["rows"]} for rank in candidate]
        seen = set().union(*by_rank)
        if seen and rows - seen:
            all_alike = len(by_rank) > 1 and all(own == seen for own in by_rank)
            return OtherInput(name, len(rows - seen), len(rows), all_alike, seen - rows <= earlier)
    return _other_unpadded_rows(candidate, reference)


def same_order(candidate: list[Header], reference: list[Header]) -> bool:
    """Whether the ranks' rows, put end to end, are in one order. A DistributedSampler deals them out alternately."""

    def rows(ranks: list[Header]) -> list[int]:
        return list(dict.fromkeys(row for rank in ranks for entry in rank["inputs"][:1] for row in entry["rows"]))

    return rows(candidate) == rows(reference)


def same_split(candidate: list[Header], reference: list[Header]) -> bool:
    """Whether two jobs' ranks gave their models as many rows at each call, and so can have drawn the same masks."""

    def split(ranks: list[Header]) -> list[Any]:
        return [(h["backward_passes"], [(entry["kind"], len(entry["rows"])) for entry in h["inputs"]]) for h in ranks]

    return split(candidate) == split(reference)


def _token_weights(ranks: list[Header]) -> tuple[list[float], float]:
    """The weight of a target in each microbatch, once the ranks are averaged; and the number of targets."""
    found = [(weight / len(ranks), count) for rank in ranks for weight, count in rank.get("tokens", ()) if count]
    return [weight for weight, _ in found], sum(count for _, count in found)


def uneven_tokens(candidate: list[Header], reference: list[Header]) -> tuple[str, float, float] | None:
    """The side that weighs the same targets unevenly, if only one does, with its least and greatest relative weight."""
    (seen, count), (expected, expected_count) = _token_weights(candidate), _token_weights(reference)
    if not count or count != expected_count or not min(*seen, *expected) > 0:
        return None
    uneven = [max(weights) > (1 + policy.EVEN_WEIGHTS) * min(weights) for weights in (seen, expected)]
    side, odd, even = ("candidate", seen, expected) if uneven[0] else ("reference", expected, seen)
    return (side, min(odd) / even[0], max(odd) / even[0]) if uneven[0] != uneven[1] else None
