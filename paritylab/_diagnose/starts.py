"""Explaining what the judge has found in two starts or in a resume, and how to compare a port."""

import math
import operator
from collections.abc import Iterable, Mapping

from paritylab._core import Key, Kind
from paritylab._diagnose.describe import describe, effects, plain_finding
from paritylab._diagnose.evidence import Evidence, evidence_for, others_in
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._diagnose.signatures import signature_of
from paritylab._judge import Terms
from paritylab._measure import Snapshot, sketched
from paritylab._result import Finding

Shapes = Mapping[str, tuple[int, ...]]
_EARLY_STATE = (
    "Look for state that only one side loads, or a get_state_dict before the first step, which takes a dummy one."
)
_HOW_TO_CONVERT = (
    "If the candidate is a port, pass `convert=`: a function from a dict of its tensors to the reference's names and "
    "layouts, such as `lambda tensors: {{**tensors, {name!r}: tensors[{source!r}]{change}}}`"
)


def convert_hint(name: str, source: str, seen: tuple[int, ...], expected: tuple[int, ...]) -> str:
    trimmed = ", ".join(f":{size}" for size in expected)
    change = ".T" if seen == expected[::-1] and len(seen) == 2 else f"[{trimmed}]" if len(seen) == len(expected) else ""
    return _HOW_TO_CONVERT.format(name=name, source=source, change=change)


def likely_pair(pairs: Iterable[tuple[str, str]], candidate: Shapes, reference: Shapes) -> tuple[str, str] | None:
    """For an example of `convert`: the first source that could fill its tensor, or else the first at all."""
    first = None
    for name, source in pairs:
        seen, expected, first = candidate[source], reference[name], first or (name, source)
        if seen == expected[::-1] or (len(seen) == len(expected) and all(map(operator.ge, seen, expected))):
            return name, source
    return first


def at_start(key: Key) -> Key:
    return Key(Kind.START, key.label)


def _evidence(key: Key, candidate: Snapshot, reference: Snapshot, terms: Terms, limit: float) -> Evidence:
    sketches = reference if reference.in_full else sketched(reference, (key.kind,))
    return evidence_for(key, candidate, reference, terms, limit=limit, other_sketches=lambda: others_in(sketches, key))


def tie_finding(step: int, alias: str, first: str, tied: str, separate: str) -> Finding:
    cause = f"In the {tied} it is the same tensor as {first}; in the {separate} it is a separate one."
    return plain_finding(step, Key(Kind.START, alias), Signature(Pattern.BROKEN_TIE, cause), math.inf, 0)


def early_state_finding(step: int, key: Key, candidate: Snapshot, reference: Snapshot, terms: Terms) -> Finding:
    evidence = evidence_for(key, candidate, reference, terms)
    return describe(step, at_start(key), evidence, signature_of(evidence)._replace(advice=_EARLY_STATE))


def start_finding(
    step: int,
    limits: dict[Key, float],
    sides: tuple[Snapshot, Snapshot],
    terms: Terms,
    coarser: bool,
    convertible: bool,
) -> Finding:
    """`sides` are the candidate and the reference. `coarser`: the first tensor's format was not declared."""
    key, *rest = limits
    signature = signature_of(evidence := _evidence(key, *sides, terms, limits[key]))
    if coarser:
        cause = f"It is stored in {sides[0].format(key)}, which was not declared."
        signature = Signature(Pattern.LOST_PRECISION, cause)
    elif signature is UNKNOWN:
        signature = Signature(Pattern.DIFFERENT_START, "The two runs do not start from the same values.")
    elif convertible and signature.pattern is Pattern.PERMUTED and len(shape := sides[1].shape(key)) == 2:
        signature = signature._replace(
            advice=f"{signature.next_step} {convert_hint(key.name, key.name, shape[::-1], shape)}."
        )
    return describe(step, at_start(key), evidence, signature, effects=effects(list(map(at_start, rest))))


def loading_finding(step: int, changed: list[Key], loaded: Snapshot, saved: Snapshot, terms: Terms) -> Finding:
    signature = signature_of(evidence := _evidence(changed[0], loaded, saved, terms, 0.0))
    cause = "Loading did not restore what was saved. " + signature.cause.replace("the reference", "the saved run")
    return describe(step, changed[0], evidence, signature._replace(cause=cause), effects=effects(changed[1:]))
