"""The rules for dropout while it is turned off. The evidence is each rank's notes on the masks that it would draw.

Each rule takes the candidate's headers and then the reference's. What is wrong on both sides alike is no finding.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from paritylab._core.formats import EPSILON
from paritylab._core.words import counted
from paritylab._judge import policy
from paritylab._judge.reasons import Doubt, Reason
from paritylab._judge.rules.inputs import Header

_SIDES = ("candidate", "reference")
Call = tuple[Any, int]


def _rates(side: list[Header]) -> tuple[set[float], set[float]] | None:
    """The rates that a job surely asks for, and those that it may. The two differ only for a compiled model."""
    bounds = [rank.get("compiled_rates") if rank.get("rates") is None else [rank["rates"]] * 2 for rank in side]
    known = [own for own in bounds if own is not None]
    if len(known) < len(side):
        return None
    return {rate for own in known for rate in own[0]}, {rate for own in known for rate in own[1]}


def _masks(side: list[Header]) -> list[dict[str, Any]]:
    """The notes of the ranks that have dropout. A compiled model has none, and neither has a tape of version 1."""
    return [rank["masks"] for rank in side if rank.get("masks")]


def _modules_that_differ(*sides: list[Header]) -> Iterator[tuple[str, list[float], list[float]]]:
    """Yields each module with the rates of the dropouts that it applies itself, in the candidate and the reference."""
    first, second = ([masks["modules"] for masks in _masks(side)] for side in sides)
    for name in dict.fromkeys(name for rank in second for name in rank):
        both = [[rank[name] for rank in side if name in rank] for side in (first, second)]
        if not both[0]:
            continue
        # Each rank runs the whole module, unless it is a pipeline stage. The stages' rates are then taken together.
        rates = [[*(own for own, _ in ranks), sorted(rate for own, _ in ranks for rate in own)] for ranks in both]
        totals = [{*(total for _, total in ranks), sum(total for _, total in ranks)} for ranks in both]
        # With equal totals, the calls have only moved between this module and one within it.
        moved = len(rates[0][0]) != len(rates[1][0]) and totals[0] & totals[1]
        if not moved and not any(own in rates[1] for own in rates[0]):
            yield name, rates[0][0], rates[1][0]


def _rows(rank: Header) -> list[list[int]]:
    return [entry["rows"] for entry in rank["inputs"]]


def _rank_pairs(side: list[Header]) -> Iterator[tuple[bool, bool]]:
    """For each dropout on each two ranks: whether it gets the same values from the same rows, and the same mask."""
    for first, second in combinations([rank for rank in side if rank.get("masks")], 2):
        same_rows = _rows(first) == _rows(second)
        for (mask, values), (other_mask, other_values) in zip(first["masks"]["draws"], second["masks"]["draws"]):
            yield same_rows and values == other_values, mask == other_mask


def shares_masks(side: list[Header]) -> bool:
    """Whether ranks with other rows would draw the same masks, as after one `manual_seed` for all."""
    pairs = [same_mask for _, same_mask in _rank_pairs(side)]
    return bool(pairs) and all(pairs) and any(_rows(rank) != _rows(side[0]) for rank in side)


def _has_own_masks(side: list[Header]) -> bool:
    return any(not same_mask for _, same_mask in _rank_pairs(side))


def _paired_sums(entry: str, *sides: list[Header]) -> Iterator[tuple[str, list[float], list[float]]]:
    """For each module that hands dropout as many elements on both sides: their sums of squares, over all ranks."""
    first, second = totals = [dict[str, np.ndarray]() for _ in sides]
    for total, side in zip(totals, sides):
        for name, sums in (item for masks in _masks(side) for item in masks.get(entry, {}).items()):
            total[name] = total.get(name, 0) + np.array(sums)
    for name in second:
        if name in first and first[name][0] == second[name][0]:
            yield name, first[name][1:].tolist(), second[name][1:].tolist()


def _other_use_of_output(first: list[float], second: list[float], rtol: float) -> bool:
    """Both are the sums of squares of the gradients of dropout's input and output.

    The output's gradient alone also differs if a job scales its loss in an unusual way. Its share of the input's also
    differs if a cast or a wrapper hides other uses of the input. A change in what uses the output moves both.
    """
    if not all(0 < before < math.inf and after < math.inf for before, after in (first, second)):
        return False
    same_size = math.isclose(first[1], second[1], rel_tol=rtol)
    return not (same_size or math.isclose(first[1] / first[0], second[1] / second[0], rel_tol=rtol))


def _only_one_drops_without_gradients(*sides: list[Header]) -> tuple[str, str] | None:
    """A module and the side that applies dropout in it, such as a teacher that was never put in eval mode."""
    first, second = seen = [defaultdict[str, set[bool]](set) for _ in sides]
    for own, side in zip(seen, sides):
        for name, drops in (item for rank in side for item in rank.get("drops_without_gradients", {}).items()):
            own[name].update(drops)
    differing = (name for name in first if name in second and first[name].isdisjoint(second[name]))
    return next(((name, _SIDES[any(second[name])]) for name in differing), None)


def _only(*holds: Any) -> str | None:
    """The side of which a fact holds, if it holds of only one."""
    return _SIDES[bool(holds[1])] if bool(holds[0]) != bool(holds[1]) else None


def other_rates(*sides: list[Header]) -> tuple[str, list[float], list[float]] | None:
    """A module, or "" for the model, with the rates that the candidate and the reference ask for in it."""
    seen, expected = map(_rates, sides)
    if seen and expected and not (seen[0] <= expected[1] and expected[0] <= seen[1]):
        return "", sorted(seen[0]), sorted(expected[0])
    return next((found for found in _modules_that_differ(*sides) if len(found[1]) == len(found[2])), None)


def other_kinds(*sides: list[Header]) -> list[list[str]] | None:
    """Each side's kinds of dropout besides the plain one, if they differ."""
    kinds = [sorted({kind for masks in _masks(side) for kind in masks["kinds"]}) for side in sides]
    return kinds if kinds[0] != kinds[1] and all(map(_masks, sides)) else None


def masks_redrawn(*sides: list[Header]) -> tuple[str, str] | None:
    """The side whose checkpoint recomputes with other masks, and the module at which it does."""
    redrawn = [[masks["redrawn"] for masks in _masks(side) if masks["redrawn"] is not None] for side in sides]
    return (side, [*redrawn[0], *redrawn[1]][0]) if (side := _only(*redrawn)) else None


def masks_repeat_in_steps(*sides: list[Header]) -> str | None:
    """The side that draws the masks of an earlier step again."""
    return _only(*(any(masks["repeated"] for masks in _masks(side)) for side in sides))


def masks_repeat_in_microbatches(*sides: list[Header]) -> str | None:
    """The side that draws the same masks for several microbatches, if both sides have several."""
    if not all(_masks(side) and side[0]["backward_passes"] > 1 for side in sides):
        return None
    return _only(*(any(masks["repeated_in_turn"] for masks in _masks(side)) for side in sides))


def masks_differ_in_replicas(*sides: list[Header]) -> str | None:
    """The side whose tensor-parallel ranks draw other masks for copies of one activation."""
    return _only(*((True, False) in _rank_pairs(side) for side in sides))


def masks_equal_across_ranks(candidate: list[Header], reference: list[Header]) -> bool:
    """Whether only the candidate's data-parallel ranks all draw the same masks."""
    return shares_masks(candidate) and _rows(reference[0]) != _rows(reference[-1]) and _has_own_masks(reference)


def masks_used_differently(
    with_dropout: dict[Call, float], without: dict[Call, float], headers: tuple[Header, Header], compute: str
) -> Call | None:
    """The first output that departs only with dropout on, although both sides drew the same masks in the same order.

    The errors are those of the first microbatch, when both generators were in one state. The headers are rank 0's.
    """
    first, second = (header.get("masks") for header in headers)
    if not (first and second and first["calls"] == second["calls"]):
        return None
    least = math.sqrt(min(headers[0]["rates"])) * policy.LEAST_MASK_ERROR
    limit = lambda call: max(least, policy.MASK_MARGIN * max(without[call], EPSILON[compute]))
    return next((call for call, error in with_dropout.items() if call in without and error > limit(call)), None)


def wired_differently(candidate: list[Header], reference: list[Header], compute: str) -> Doubt | None:
    """Differences that may be harmless, such as a layer that is applied in chunks, or dropout before a ReLU."""
    for name, seen, expected in _modules_that_differ(candidate, reference):
        if len(seen) != len(expected):
            times = counted(len(seen), "time"), counted(len(expected), "time")
            return Reason.DROPOUT_COUNT(name=name, seen=times[0], expected=times[1])
    rtol = policy.SAME_DROPPED * math.sqrt(EPSILON[compute])
    for name, seen, expected in _paired_sums("inputs", candidate, reference):
        if not math.isclose(seen[0], expected[0], rel_tol=rtol):
            return Reason.DROPOUT_INPUT(name=name)
    for name, seen, expected in _paired_sums("gradients", candidate, reference):
        if _other_use_of_output(seen, expected, rtol):
            return Reason.DROPOUT_OUTPUT(name=name)
    if lone := _only_one_drops_without_gradients(candidate, reference):
        return Reason.DROPOUT_WITHOUT_GRADIENTS(name=lone[0], side=lone[1])
    # A compiled model does not show which module asks for dropout, and one in eval mode may have lost its own.
    ranks = [*candidate, *reference]
    if any(rank.get("compiled_rates") for rank in ranks) and any(rank["dropped"] for rank in ranks):
        modes = [ChainMap(*(rank.get("training", {}) for rank in side[::-1])) for side in (candidate, reference)]
        for name in modes[0]:
            if name in modes[1] and modes[0][name] != modes[1][name]:
                return Reason.DROPOUT_MODE(name=name or "(model)", side=_SIDES[modes[0][name]])
    return None
