"""Faults of dropout, found while it is turned off. The evidence is each rank's notes on the masks it would draw."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from paritylab._core.formats import EPSILON
from paritylab._core.keys import Key, Kind
from paritylab._core.words import counted
from paritylab._diagnose.describe import plain_finding
from paritylab._diagnose.finding import Finding
from paritylab._diagnose.inputs import Header
from paritylab._diagnose.modules import Call, ModuleComparison
from paritylab._diagnose.patterns import Pattern, Signature
from paritylab._judge import policy
from paritylab._measure.trace import ROOT

TRAIN_AGAIN = "Look for a model.eval() that no model.train() follows."
_SIDES = ("candidate", "reference")
_WHILE_OFF = "The tensors were compared with dropout turned off, so they do not show this."


def _finding(step: int, module: str, pattern: Pattern, cause: str, advice: str, error: float = 1.0) -> Finding:
    signature = Signature(pattern, cause, advice=advice).before(_WHILE_OFF)
    return plain_finding(step, Key(Kind.OUTPUT, module or ROOT), signature, error, 0)


def is_about_dropout(finding: Finding) -> bool:
    return finding.cause.endswith(_WHILE_OFF)


def _other_rates(step: int, module: str, ours: list[float], theirs: list[float]) -> Finding:
    seen, expected = (" and ".join(f"{rate:g}" for rate in rates) or "0" for rates in (ours, theirs))
    cause = f"The candidate asks for dropout at a rate of {seen}, and the reference of {expected}."
    error = max(set(ours) ^ set(theirs) or ours)
    return _finding(step, module, Pattern.DIFFERENT_SETTING, cause, f"Check the rates. {TRAIN_AGAIN}", error)


def _rates(side: list[Header]) -> tuple[set[float], set[float]] | None:
    """Those that it surely asks for, and those that it may. They differ only for a compiled model."""
    bounds = [rank.get("compiled_rates") if rank.get("rates") is None else [rank["rates"]] * 2 for rank in side]
    known = [own for own in bounds if own is not None]
    if len(known) < len(side):
        return None
    return {rate for own in known for rate in own[0]}, {rate for own in known for rate in own[1]}


def _masks(side: list[Header]) -> list[dict[str, Any]]:
    """Those of the ranks that have dropout. A compiled model has none, and neither has a tape of version 1."""
    return [rank["masks"] for rank in side if rank.get("masks")]


def _modules_that_differ(*sides: list[Header]) -> Iterator[tuple[str, list[float], list[float]]]:
    """Each with the rates of the dropouts that it applies itself, on the candidate and on the reference."""
    ours, theirs = ([masks["modules"] for masks in _masks(side)] for side in sides)
    for name in dict.fromkeys(name for rank in theirs for name in rank):
        both = [[rank[name] for rank in side if name in rank] for side in (ours, theirs)]
        if not both[0]:
            continue
        # A rank has the whole module, or else as a pipeline stage only a part of it.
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
    for ours, theirs in combinations([rank for rank in side if rank.get("masks")], 2):
        same_rows = _rows(ours) == _rows(theirs)
        for (mask, values), (other_mask, other_values) in zip(ours["masks"]["draws"], theirs["masks"]["draws"]):
            yield same_rows and values == other_values, mask == other_mask


def shares_masks(side: list[Header]) -> bool:
    """Whether ranks with other rows would draw the same masks, as after one `manual_seed` for all."""
    pairs = [same_mask for _, same_mask in _rank_pairs(side)]
    return bool(pairs) and all(pairs) and any(_rows(rank) != _rows(side[0]) for rank in side)


def _has_own_masks(side: list[Header]) -> bool:
    return any(not same_mask for _, same_mask in _rank_pairs(side))


def dropout_findings(step: int, candidate: list[Header], reference: list[Header]) -> Iterator[Finding]:
    """Both are by rank. What is wrong on both sides alike is no difference between them."""
    sides = candidate, reference
    seen, expected = map(_rates, sides)
    if seen and expected and not (seen[0] <= expected[1] and expected[0] <= seen[1]):
        yield _other_rates(step, ROOT, sorted(seen[0]), sorted(expected[0]))
    if any(rank.get("rates") is None for rank in candidate + reference):
        return
    for name, ours, theirs in _modules_that_differ(*sides):
        if len(ours) == len(theirs):
            yield _other_rates(step, name, ours, theirs)

    kinds = [sorted({kind for masks in _masks(side) for kind in masks["kinds"]}) for side in sides]
    if kinds[0] != kinds[1] and all(map(_masks, sides)):
        named = [" and ".join(own) or "only plain dropout" for own in kinds]
        cause = f"The candidate applies {named[0]}, and the reference {named[1]}."
        yield _finding(step, ROOT, Pattern.DIFFERENT_SETTING, cause, "Look for a Dropout2d or an AlphaDropout.")

    def alone(facts: list[Any]) -> str | None:
        return _SIDES[bool(facts[1])] if bool(facts[0]) != bool(facts[1]) else None

    redrawn = [[masks["redrawn"] for masks in _masks(side) if masks["redrawn"] is not None] for side in sides]
    if side := alone(redrawn):
        cause = f"The {side} recomputes a forward pass with other dropout masks than that pass had."
        advice = "Checkpointing must restore the generator: with torch's, keep preserve_rng_state=True."
        yield _finding(step, [*redrawn[0], *redrawn[1]][0], Pattern.RECOMPUTED_DIFFERENTLY, cause, advice)
    if side := alone([any(masks["repeated"] for masks in _masks(side)) for side in sides]):
        cause = f"The {side} draws the dropout masks of an earlier step again."
        advice = "Look for a manual_seed, set_rng_state or fork_rng that puts the generator back at each step."
        yield _finding(step, ROOT, Pattern.RANDOM_STREAM, cause, advice)
    # A side with one microbatch has nothing to repeat.
    if all(_masks(side) and side[0]["backward_passes"] > 1 for side in sides) and (
        side := alone([any(masks["repeated_in_turn"] for masks in _masks(side)) for side in sides])
    ):
        cause = f"The {side} draws the same dropout masks for several microbatches."
        yield _finding(step, ROOT, Pattern.RANDOM_STREAM, cause, "Look for a manual_seed before each forward pass.")
    if side := alone([(True, False) in _rank_pairs(side) for side in sides]):
        cause = f"Ranks of the {side} that hold copies of one activation draw other dropout masks for it."
        yield _finding(step, ROOT, Pattern.ONE_RANK, cause, "Give the ranks of a tensor-parallel group the same seed.")
    if shares_masks(candidate) and _rows(reference[0]) != _rows(reference[-1]) and _has_own_masks(reference):
        cause = "All of the candidate's ranks draw the same dropout masks, and the reference's do not."
        yield _finding(step, ROOT, Pattern.EQUAL_ACROSS_RANKS, cause, "Add the data-parallel rank to the seed.")


def _paired_sums(entry: str, *sides: list[Header]) -> Iterator[tuple[str, list[float], list[float]]]:
    """For each module that hands dropout as many elements on both sides: their sums of squares, over all ranks."""
    ours, theirs = totals = [dict[str, np.ndarray]() for _ in sides]
    for total, side in zip(totals, sides):
        for name, sums in (item for masks in _masks(side) for item in masks.get(entry, {}).items()):
            total[name] = total.get(name, 0) + np.array(sums)
    for name in theirs:
        if name in ours and ours[name][0] == theirs[name][0]:
            yield name, ours[name][1:].tolist(), theirs[name][1:].tolist()


def _other_use_of_output(ours: list[float], theirs: list[float], rtol: float) -> bool:
    """Both are the sums of squares of the gradients of dropout's input and output.

    The output's gradient alone also differs if a job scales its loss in an unusual way. Its share of the input's also
    differs if a cast or a wrapper hides other uses of the input. A change in what uses the output moves both.
    """
    if not all(0 < before < math.inf and after < math.inf for before, after in (ours, theirs)):
        return False
    same_size = math.isclose(ours[1], theirs[1], rel_tol=rtol)
    return not (same_size or math.isclose(ours[1] / ours[0], theirs[1] / theirs[0], rel_tol=rtol))


def _only_one_drops_without_gradients(*sides: list[Header]) -> tuple[str, str] | None:
    """A module and the side that applies dropout in it, such as a teacher that was never put in eval mode."""
    ours, theirs = seen = [defaultdict[str, set[bool]](set) for _ in sides]
    for own, side in zip(seen, sides):
        for name, drops in (item for rank in side for item in rank.get("drops_without_gradients", {}).items()):
            own[name].update(drops)
    differing = (name for name in ours if name in theirs and ours[name].isdisjoint(theirs[name]))
    return next(((name, _SIDES[any(theirs[name])]) for name in differing), None)


def dropout_doubt(candidate: list[Header], reference: list[Header], compute: str) -> str | None:
    """Differences that may be harmless, such as a layer that is applied in chunks, or dropout before a ReLU."""
    remedy = "which cannot be judged while dropout is off. If that is meant, set its rates to 0 in both scripts"
    for name, ours, theirs in _modules_that_differ(candidate, reference):
        if len(ours) != len(theirs):
            times = f"{counted(len(ours), 'time')} in the candidate and {counted(len(theirs), 'time')} in the reference"
            return f"{name} applies dropout {times}, {remedy}"
    rtol = policy.SAME_DROPPED * EPSILON[compute] ** 0.5
    for name, ours, theirs in _paired_sums("inputs", candidate, reference):
        if not math.isclose(ours[0], theirs[0], rel_tol=rtol):
            return f"{name} applies dropout to other values in the candidate than in the reference, {remedy}"
    for name, ours, theirs in _paired_sums("gradients", candidate, reference):
        if _other_use_of_output(ours, theirs, rtol):
            return (
                f"{name} uses the result of dropout in another way in the candidate than in the reference. Look for a "
                "result that is thrown away, or for a skip connection that gets it too, as with inplace=True. If that "
                "is meant, set its rates to 0 in both scripts"
            )
    if lone := _only_one_drops_without_gradients(candidate, reference):
        return (
            f"in passes without gradients, only the {lone[1]} applies dropout in {lone[0]}. Look for a teacher or an "
            "evaluation without eval(), or for dropout that ignores the module's `training` flag"
        )
    return _other_mode(candidate, reference)


def _other_mode(candidate: list[Header], reference: list[Header]) -> str | None:
    """In a compiled model, nothing says which module asks for dropout. One in eval mode may have lost its own."""
    ranks = [*candidate, *reference]
    if not any(rank.get("compiled_rates") for rank in ranks) or not any(rank["dropped"] for rank in ranks):
        return None
    ours, theirs = (ChainMap(*(rank.get("training", {}) for rank in side[::-1])) for side in (candidate, reference))
    name = next((name for name in ours if name in theirs and ours[name] != theirs[name]), None)
    if name is None:
        return None
    return (
        f"{name or ROOT} is in eval mode only in the {'reference' if ours[name] else 'candidate'}, and with "
        "dropout off a compiled model does not show what that changes. Call train() on it, or set its rates to 0"
    )


def output_errors(modules: ModuleComparison) -> dict[Call, float]:
    expected, size = modules.expected["outputs"], lambda values: float(np.linalg.norm(values.astype(float)))
    return {
        call: size(seen - expected[call]) / (size(expected[call]) or 1)
        for call, seen in modules.seen["outputs"].items()
    }


def other_use_of_masks(
    step: int, with_dropout: dict[Call, float], without: dict[Call, float], headers: tuple[Header, Header], compute: str
) -> Finding | None:
    """From the errors of the first microbatch, at which both generators were in one state; and rank 0's notes.

    If both sides ask for the same masks in the same order and agree without them, they must agree with them too.
    """
    ours, theirs = (header.get("masks") for header in headers)
    if not (ours and theirs and ours["calls"] == theirs["calls"]):
        return None
    # Another mask moves a tensor by about the square root of the rate, far more than a changed top-k choice does.
    least = min(headers[0]["rates"]) ** 0.5 / policy.MASK_MARGIN
    for call, error in with_dropout.items():
        if call in without and error > max(least, policy.MASK_MARGIN * max(without[call], EPSILON[compute])):
            cause = "From the same generator state, it departs with dropout on and agrees with dropout off."
            advice = "Look for dropout that is applied at another place, or for a random draw before it."
            return _finding(step, call[0], Pattern.RANDOM_STREAM, cause, advice, error)
    return None
