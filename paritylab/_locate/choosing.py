"""Choosing among what a script's reruns have shown, so that a line is named only on evidence."""

import dataclasses
from typing import Any

from paritylab._core import Place
from paritylab._locate.edits import Files
from paritylab._locate.in_jobs import Traced

_IN_MODEL = ("module", "compiler")


def _without_line(place: Place) -> Place:
    """What is shown of a module still holds: its inputs agree, and its results do not."""
    part = place.part if place.part in _IN_MODEL else "unknown"
    return dataclasses.replace(place, part=part, operator=None, stack=(), suspects=(*place.stack[:1], *place.suspects))


def best_place(by_operators: Place, traced: Traced) -> Place:
    """`by_operators` is from the passes or the writes. It sees inside libraries, but not where a value came from."""
    history, line = traced.in_history, by_operators.stack[:1]
    is_shared = by_operators.is_shared or bool({*line} & traced.shared)
    is_in_module = by_operators.part in _IN_MODEL
    if history and history.stack:
        if line == history.stack[:1]:
            cause = by_operators.cause if is_in_module and not is_shared else history.cause
            own: Any = {"counterpart": history.counterpart or by_operators.counterpart, "is_shared": history.is_shared}
            if not is_in_module:  # the line may only apply a wrong value, which earlier ones have computed
                own["suspects"] = tuple(dict.fromkeys((*by_operators.suspects, *history.suspects)))
            return dataclasses.replace(by_operators, cause=cause, **own)
        if not (is_in_module and line) or (is_shared and history.part != "module") or by_operators.is_shared:
            return history
    if is_in_module or by_operators.part == "communication":
        return _without_line(by_operators) if by_operators.is_shared else by_operators
    if history and (history.counterpart or is_shared or not line):
        return history
    return _without_line(by_operators) if is_shared else by_operators


def with_texts(place: Place, candidate: Files, reference: Files, revisions: dict[str, str]) -> Place:
    """The place with the source of its lines. `revisions` are those of the sides that ran on one."""
    texts = {line.file: candidate[line.file] for line in (*place.stack, *place.suspects) if line.file in candidate}
    if (other := place.counterpart) and (text := reference.get(other.file)) is not None:
        if candidate.get(other.file, text) != text:
            other = other._replace(file=f"{other.file} at {revisions.get('reference', 'its present state')}")
        texts[other.file] = text
    return dataclasses.replace(place, counterpart=other, texts=texts, revision=revisions.get("candidate"))
