"""Where the sides run two versions of a file: finding the edit without which the fault is gone.

Each trial puts the reference's lines back into a private copy of the candidate's file, and compares again.
"""

import ast
import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from paritylab._core import Line, Place
from paritylab._instrument.history.statements import statements_in

MOST_TRIALS = 8
_ALIKE = 0.5
"""Two files of other names are versions of one if they share this much of their lines."""
_PROVED = "With the reference's version of it, the fault is gone."

Files = Mapping[str, str]
"""The text of each file that a job has read, by its path."""
Trial = Callable[[Files], bool | None]
"""Whether the fault is gone if the candidate has these files. None if it then crashes."""


class Edit(NamedTuple):
    file: str
    lines: range
    """The candidate's lines, counted from 0. It is empty where the candidate has only left lines out."""
    original: str
    original_lines: range

    def holds(self, place: Place) -> bool:
        own = [line for line in (*place.stack[:1], *place.suspects) if line.file == self.file]
        other = place.counterpart if place.counterpart and place.counterpart.file == self.original else None
        is_omitted = other is not None and other.number - 1 in self.original_lines
        return is_omitted or any(line.number - 1 in self.lines for line in own)


def _versions(candidate: Files, reference: Files) -> Iterator[tuple[str, str]]:
    yield from ((file, file) for file in candidate if file in reference)
    others = [file for file in reference if file not in candidate]
    for file in (file for file in candidate if file not in reference):
        lines, alike = candidate[file].splitlines(), [each for each in others if Path(each).suffix == Path(file).suffix]
        alike = [each for each in alike if Path(each).name == Path(file).name] or alike
        shares = {each: difflib.SequenceMatcher(None, lines, reference[each].splitlines()).ratio() for each in alike}
        if shares and shares[best := max(shares, key=shares.__getitem__)] >= _ALIKE:
            yield file, best


def _meaning(file: str, text: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.dump(ast.parse(text)) if file.endswith(".py") else text
    return text


class Edits:
    def __init__(self, candidate: Files, reference: Files) -> None:
        self._candidate, self._reference = candidate, reference
        found = [edit for pair in _versions(candidate, reference) for edit in self._between(*pair)]
        meanings = {file: _meaning(file, candidate[file]) for file in {edit.file for edit in found}}
        self.all = [e for e in found if _meaning(e.file, self.without([e])[e.file]) != meanings[e.file]]

    def _between(self, file: str, original: str) -> Iterator[Edit]:
        seen, expected = self._candidate[file].split("\n"), self._reference[original].split("\n")
        for tag, a, b, c, d in difflib.SequenceMatcher(None, seen, expected, autojunk=False).get_opcodes():
            if tag == "replace" and b - a == d - c:
                yield from (
                    Edit(file, range(i, i + 1), original, range(j, j + 1)) for i, j in zip(range(a, b), range(c, d))
                )
            elif tag != "equal":
                yield Edit(file, range(a, b), original, range(c, d))

    def without(self, edits: list[Edit]) -> dict[str, str]:
        files = {edit.file: self._candidate[edit.file].split("\n") for edit in edits}
        for file, lines, original, others in sorted(edits, key=lambda edit: -edit.lines.start):
            files[file][lines.start : lines.stop] = self._reference[original].split("\n")[others.start : others.stop]
        return {file: "\n".join(lines) for file, lines in files.items()}

    def _at_fault(self, place: Place, trial: Trial) -> Edit | None:
        """The edits at the traced lines are tried first. Of many others, the one to try is found by halving."""
        likely = [edit for edit in self.all if edit.holds(place)][:2]
        for edit in likely:
            if (is_gone := trial(self.without([edit]))) or (is_gone is None and place.stack):
                return edit if is_gone else None
        rest = [edit for edit in self.all if edit not in likely]
        if len(rest) > MOST_TRIALS - 2:
            low, high = 0, len(rest)
            for _ in range(min(MOST_TRIALS - 1, (len(rest) - 1).bit_length())):
                middle = (low + high) // 2
                if middle > low:
                    low, high = (low, middle) if trial(self.without(rest[:middle])) else (middle, high)
            rest = rest[low:high][:1]
        return next((edit for edit in rest if trial(self.without([edit]))), None)

    def _lines(self, text: str, file: str, lines: range) -> list[Line]:
        """One for each statement among these lines."""
        statements = statements_in(text) if file.endswith(".py") else {}
        firsts: dict[object, Line] = {}
        for number in (at + 1 for at in lines if at + 1 in statements or not statements):
            firsts.setdefault(statements.get(number, number), Line(file, number, ""))
        return list(firsts.values())

    def confirmed(self, place: Place, trial: Trial) -> Place:
        """The traced place, or the edit that an experiment shows to be at fault in its stead."""
        if (edit := self._at_fault(place, trial)) is None:
            return place
        own = self._lines(self._candidate[edit.file], edit.file, edit.lines)
        other = next(iter(self._lines(self._reference[edit.original], edit.original, edit.original_lines)), None)
        if place.stack and place.file == edit.file and place.stack[0].number - 1 in edit.lines:
            suspects = tuple(line for line in place.suspects if line.number - 1 in edit.lines and len(own) > 1)
            whole = "" if len(own) == 1 else f" and of the {len(own) - 1} others that were edited with it"
            cause = f"{place.cause} {_PROVED.replace(' of it', f' of this line{whole}')}"
            return dataclasses.replace(place, cause=cause, suspects=suspects, counterpart=place.counterpart or other)
        if len(own) > 1 and place.stack:
            return place
        is_elsewhere = place.stack and not (own and own[0].file == place.file and self._same_statement(own[0], place))
        shows = f" It first shows on line {place.line} of {Path(place.stack[0].file).name}." if is_elsewhere else ""
        plain = {"step": place.step, "error": place.error, "limit": place.limit, "counterpart": other, "part": "edit"}
        if len(own) > 1:
            cause = "With the reference's lines in place of those marked ?, the fault is gone."
            return Place(cause=cause, suspects=tuple(own), **plain)  # type: ignore[arg-type]
        if not own:
            cause = f"The candidate lacks a line of the reference, after its line {edit.lines.start}."
            return Place(cause=f"{cause} With it, the fault is gone.", **plain)  # type: ignore[arg-type]
        cause = (
            f"This line differs from the reference's. {_PROVED}" if other else "Without this line, the fault is gone."
        )
        return Place(cause=cause + shows, stack=(own[0],), **plain)  # type: ignore[arg-type]

    def _same_statement(self, line: Line, place: Place) -> bool:
        statements = statements_in(self._candidate[line.file])
        return line.number in statements and statements[line.number] is statements.get(place.line or 0)
