"""Comparing what anchoring would hide by copying it: the starting state, ties, formats, and what a resume loads."""

import dataclasses
import math
from collections.abc import Iterable
from itertools import product

import numpy as np

from paritylab._compare.backend import Attributes
from paritylab._compare.side import Start
from paritylab._compare.state import ComparisonState, limits_where
from paritylab._core import CARRIED, Key, Kind, RecipeError, listed, relative
from paritylab._diagnose import starts as diagnosis
from paritylab._diagnose.folding import Stage
from paritylab._judge import Reason, Terms
from paritylab._judge.rules import state as rules
from paritylab._measure import Snapshot

_SLICES = (
    "If each rank holds a slice of it, `check` can place the slices by their starting values. Both scripts must then "
    "load the same weights, and the sliced side must not be a tape"
)


def check_shapes(candidate: Start, reference: Start, may_convert: bool) -> None:
    for name, expected in reference.shapes.items():
        if (seen := candidate.shapes.get(name, expected)) != expected:
            hint = diagnosis.convert_hint(name, name, seen, expected)
            sizes = sorted(map(math.prod, (seen, expected)))
            if (
                not may_convert
                and sizes[0]
                and sizes[1] % sizes[0] == 0
                and len(candidate.owners | reference.owners) > 1
            ):
                hint = _SLICES
            elif not may_convert:
                hint = "Compare two versions of one architecture"
            raise RecipeError(
                f"The two models differ in shape: {name} is {list(expected)} in the reference and {list(seen)} in the "
                f"candidate. {hint}."
            )


def without_lone_networks(candidate: Start, reference: Start, prefixes: Iterable[str]) -> tuple[Start, Start]:
    """Leave out a job's further networks that the other side has not shown yet. It may do so at a later step."""
    further = tuple(prefixes)

    def trimmed(side: Start, other: Start) -> Start:
        names = [key.name for key in other.state.keys(Kind.PARAMETER, Kind.BUFFER)]  # a loss has only buffers
        lone = tuple(prefix for prefix in further if not any(name.startswith(prefix) for name in names))
        kept = side.state.only(key for key in side.state.layout if not key.name.startswith(lone))
        return dataclasses.replace(side, state=kept)

    return trimmed(candidate, reference), trimmed(reference, candidate)


def _only_in(side: Start, other: Start, kind: Kind) -> list[str]:
    return [key.name for key in side.state.keys(kind) if key not in other.state and key.name not in other.ties]


def _note_unmatched(state: ComparisonState, candidate: Start, reference: Start) -> None:
    remarks = state.remarks
    for label, side, other in (("reference", reference, candidate), ("candidate", candidate, reference)):
        if names := listed(_only_in(side, other, Kind.PARAMETER)):
            remarks.doubts.append(Reason.ONE_SIDED_TENSOR(side=label, has="has the parameters", names=names))
        keys = [Key(Kind.BUFFER, name) for name in _only_in(side, other, Kind.BUFFER)]
        state.lone_buffers[label] |= dict(zip(keys, state.meter.norms(side.state, keys).norm))
        remarks.doubts += [Reason.ONE_SIDED_TRACKING(name=name) for name in _only_in(side, other, Kind.TRACKED)[:1]]
    pairs = product(_only_in(reference, candidate, Kind.PARAMETER), _only_in(candidate, reference, Kind.PARAMETER))
    may_convert = candidate.convertible and candidate.state.in_full is None
    if may_convert and (pair := diagnosis.likely_pair(pairs, candidate.shapes, reference.shapes)):
        remarks.notes.append(f"{diagnosis.convert_hint(*pair, candidate.shapes[pair[1]], reference.shapes[pair[0]])}.")
    idle = [str(rank) for rank, names in candidate.owners.items() if not names]
    if idle and len(idle) < len(candidate.owners):
        remarks.notes.append(f"Candidate ranks that own no parameter, and so update nothing: {', '.join(idle)}.")


def _units(keys: list[Key], candidate: Snapshot, reference: Snapshot) -> rules.Units:
    return np.array([candidate.unit(key) for key in keys]), np.array([reference.unit(key) for key in keys])


def _judge_ties(state: ComparisonState, step: int, candidate: Start, reference: Start) -> int | None:
    for side, other, labels in (
        (reference, candidate, ("reference", "candidate")),
        (candidate, reference, ("candidate", "reference")),
    ):
        if alias := rules.broken_tie(side.ties, other.shapes):
            return state.findings.add(diagnosis.tie_finding(step, alias, side.ties[alias], *labels), rules.broken_tie)
    return None


def _judge_early_state(
    state: ComparisonState, step: int, seen: Snapshot, expected: Snapshot, terms: Terms
) -> int | None:
    """Optimizer state that only one side starts with."""
    for side, other in ((seen, expected), (expected, seen)) if terms.same_optimizer else ():
        lone = [key for key in side.keys(Kind.OPTIMIZER) if key not in other and key.name in state.shared]
        for key in state.nonzero(side, lone)[:1]:
            finding = diagnosis.early_state_finding(step, key, seen, expected, terms)
            return state.findings.add(finding, rules.one_sided_state)
    return None


def judge_start(
    state: ComparisonState, step: int, candidate: Start, reference: Start, terms: Terms, trained_apart: bool = False
) -> tuple[bool, Attributes]:
    """Returns whether the two starts are bit-identical, and which attributes agree.

    If the sides have `trained_apart` before this step, drift may have moved any value, so only the rest is judged.
    """
    _note_unmatched(state, candidate, reference)
    sides = seen, expected = candidate.state, reference.state
    kinds = [Kind.PARAMETER, *CARRIED, *[Kind.OPTIMIZER] * terms.same_optimizer]
    gaps = state.meter(seen, expected, [key for key in expected.keys(*kinds) if key in seen])
    units, compared = _units(gaps.keys, *sides), ~gaps.are(Kind.ATTRIBUTE)
    ruling = rules.other_start(gaps, units, terms)
    coarser = rules.undeclared_formats(gaps, *units, terms) & compared & (seen.in_full is None)
    departed = (ruling.departed & compared & (not trained_apart)) | coarser
    columns = {"drift": gaps.error, "error": gaps.error, "limit": relative(ruling.limit, gaps.norm) * ~coarser}
    columns |= dict(norm=gaps.norm, max_abs=gaps.peak, departed=departed, rank=gaps.rank, elements=gaps.count)
    state.rows.put(list(map(diagnosis.at_start, gaps.keys)), coarser if trained_apart else compared, False, **columns)
    tie = _judge_ties(state, step, candidate, reference)
    cause = _judge_early_state(state, step, *sides, terms) if tie is None and not trained_apart else tie
    if cause is None and departed.any():
        is_coarser = bool(coarser[departed.argmax()])
        finding = diagnosis.start_finding(
            step, limits_where(ruling, departed), sides, terms, is_coarser, candidate.convertible
        )
        cause = state.findings.add(finding, rules.undeclared_formats if is_coarser else rules.other_start)
    # Anchoring copies values over, but not a tie, a format or a difference between ranks. Those affect every step.
    if cause is not None and (tie is not None or coarser.any() or np.isfinite(gaps.rank[departed]).any()):
        for stage in Stage:
            state.findings.spoil(stage, cause, step)
    same_digests = all(seen.digests.get(key, own) == own for key, own in expected.digests.items())
    same_bits = cause is None and same_digests and not gaps.peak[compared].any()
    return same_bits, dict(zip(gaps.keys_where(~compared), ~ruling.departed[~compared]))


def judge_loaded(
    state: ComparisonState, step: int, terms: Terms, loaded: Snapshot, saved: Snapshot, apart: float = 0.0
) -> None:
    """After a resume, a run must hold what was saved. If another run saved it, tensors may be `apart` by this share."""
    state.capture(step, "loaded", loaded, saved)
    keys = saved.keys(Kind.OPTIMIZER, Kind.PARAMETER, Kind.BUFFER, Kind.TRACKED)
    gaps = state.meter(loaded, saved, [key for key in keys if key in loaded])
    kept = set(gaps.keys_where(~rules.not_restored(gaps, _units(gaps.keys, loaded, saved), terms, apart)))
    # A moment says more than a step counter, so tensors without dimensions come last.
    if changed := sorted((key for key in keys if key not in kept), key=lambda key: not saved.shape(key)):
        state.rows.put(changed[:1], departed=1)
        cause = state.findings.add(diagnosis.loading_finding(step, changed, loaded, saved, terms), rules.not_restored)
        for stage in Stage:
            if stage is not Stage.BACKWARD or changed[0].kind is not Kind.OPTIMIZER:
                state.findings.spoil(stage, cause, step)
