"""A located fault, as text and as HTML."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from paritylab._core import Line, Place, listed
from paritylab._measure import ROOT
from paritylab._views import report

_CONTEXT = 3
_FARTHEST = 25
"""Other suspect lines are shown in place if they are this near."""
_PARTS = {
    "loss": "the loss function",
    "communication": "the communication between ranks",
    "hook": "a hook",
    "loop": "the training loop",
    "optimizer": "the optimizer",
    "start": "the state that the run starts from",
    "input": "the data",
}


class Source(NamedTuple):
    label: str
    """The file's path, or the notebook's name for the cell."""
    lines: list[str]


class Row(NamedTuple):
    number: int
    mark: str
    text: str


def render(macro: str, *arguments: Any) -> str:
    return str(report.render(macro, *arguments, template="investigation.html"))


def headline(place: Place) -> str:
    if place.part == "unknown":
        return f"The faulty line at step {place.step} could not be found."
    if not place.stack and place.counterpart and not place.suspects and place.part != "module":
        return "The candidate leaves out a line of the reference."
    if place.is_shared and place.stack and not place.module:
        return "The sides run the same line on different values."
    if place.part == "edit":
        return "The fault is in an edited line." if place.stack else "The fault is among some edited lines."
    module = "the model" if place.module == ROOT else place.module
    module = f"{module} ({place.module_class})" if place.module_class else module
    where = _PARTS.get(place.part) or module or "the model"
    if place.part == "compiler" and not place.direction:
        where = "the compiled code"
    elif place.part == "loss" and not place.direction:
        where = "the code that leads to the loss"
    elif place.part == "optimizer" and not place.direction:
        where = "the optimizer's settings"
    elif place.part in ("module", "loss", "compiler"):
        where = f"the {'compiled ' * (place.part == 'compiler')}{place.direction} pass of {where}"
    return f"The fault is in {where}" + (f", at {place.operator}." if place.operator else ".")


def _named(line: Line, sources: Mapping[str, Source]) -> str:
    function = f", in {line.function}" * (line.function not in ("", "<module>"))
    return f"{sources[line.file].label}, line {line.number}{function}"


def _shown(place: Place) -> tuple[Line, ...]:
    """The line whose surroundings are listed, if there is any."""
    return (*place.stack, *place.suspects)[:1]


def _excerpt(place: Place, sources: Mapping[str, Source]) -> list[Row]:
    if not _shown(place) or not (lines := sources[(own := _shown(place)[0]).file].lines):
        return []
    near = [at.number for at in place.suspects if at.file == own.file and abs(at.number - own.number) <= _FARTHEST]
    first, last = max(min([own.number - _CONTEXT, *near]), 1), min(max([own.number + _CONTEXT, *near]), len(lines))
    texts = textwrap.dedent("".join(lines[first - 1 : last])).splitlines()
    mark = lambda number: ">" if number == place.line else "?" if number in near else " "
    return [Row(number, mark(number), text) for number, text in enumerate(texts, first)]


def _remarks(place: Place, sources: Mapping[str, Source], shown: list[Row]) -> list[str]:
    marked = {row.number for row in shown if row.mark == "?"}
    far = [line for line in place.suspects if line.file != _shown(place)[0].file or line.number not in marked]
    remarks = ["The lines marked ? may be at fault."] * bool(marked)
    remarks += [f"These lines may be at fault as well: {'; '.join(_named(line, sources) for line in far[:4])}."] * bool(
        far
    )
    if (counterpart := place.counterpart) is not None and counterpart not in place.stack[1:2]:
        text = "".join(sources[counterpart.file].lines[counterpart.number - 1 : counterpart.number]).strip()
        remarks.append(
            f"{'In its place the' if _shown(place) else 'The'} reference runs {_named(counterpart, sources)}"
            + (f": {text}" if text else ".")
        )
    remarks += ["No single line was found to be at fault."] * (place.part == "communication" and not place.stack)
    remarks += [f"Called from {_named(line, sources)}." for line in place.stack[1:2]]
    return remarks + [f"These modules are also wrong on their own: {listed(place.others)}."] * bool(place.others)


def as_text(place: Place, sources: Mapping[str, Source]) -> str:
    rows = _excerpt(place, sources)
    wrapper = textwrap.TextWrapper(110, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    fill = wrapper.fill
    lines = [headline(place), fill(place.cause), *(f"  {_named(line, sources)}" for line in _shown(place))]
    lines += [f"  {row.mark} {row.number:>4}  {row.text}".rstrip() for row in rows]
    return "\n".join([*lines, *map(fill, _remarks(place, sources, rows))])


def as_html(place: Place, sources: Mapping[str, Source]) -> str:
    rows, where = _excerpt(place, sources), "".join(_named(line, sources) for line in _shown(place))
    return render("site", place, headline(place), where, rows, _remarks(place, sources, rows))
