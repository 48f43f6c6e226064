"""Choosing among what a script's reruns have shown, so that a line is named only on evidence."""

import dataclasses

from paritylab._core import Place
from paritylab._locate.edits import Files
from paritylab._locate.in_jobs import Traced


def _without_line(place: Place, cause: str) -> Place:
    suspects = (*place.stack[:1], *place.suspects)
    return dataclasses.replace(place, part="unknown", cause=cause, operator=None, stack=(), suspects=suspects)


def best_place(by_operators: Place, traced: Traced) -> Place:
    """`by_operators` is from the passes or the writes. It sees inside libraries, but not where a value came from."""
    history = traced.in_history
    is_shared = bool(by_operators.stack) and by_operators.stack[0] in traced.shared
    if history and history.stack:
        if by_operators.stack[:1] == history.stack[:1]:
            cause = by_operators.cause if by_operators.part == "module" and not is_shared else history.cause
            counterpart = history.counterpart or by_operators.counterpart
            return dataclasses.replace(by_operators, cause=cause, counterpart=counterpart)
        is_in_module = by_operators.part in ("module", "compiler") and by_operators.stack
        return by_operators if is_in_module and (history.part == "module" or not is_shared) else history
    if by_operators.part in ("module", "compiler", "communication"):
        return by_operators
    if history and (history.counterpart or is_shared or not by_operators.stack):
        return history
    if is_shared and by_operators.part != "loop":
        return _without_line(
            by_operators, f"{by_operators.cause} The reference runs the same line, so an input differs."
        )
    return by_operators


def with_texts(place: Place, candidate: Files, reference: Files, revisions: dict[str, str]) -> Place:
    """The place with the source of its lines. `revisions` are those of the sides that ran on one."""
    texts = {line.file: candidate[line.file] for line in (*place.stack, *place.suspects) if line.file in candidate}
    if (other := place.counterpart) and (text := reference.get(other.file)) is not None:
        if candidate.get(other.file, text) != text:
            other = other._replace(file=f"{other.file} at {revisions.get('reference', 'its present state')}")
        texts[other.file] = text
    return dataclasses.replace(place, counterpart=other, texts=texts, revision=revisions.get("candidate"))
