"""What `paritylab.bisect` returns."""

import json
import os
import textwrap
from typing import Any, NamedTuple

from markupsafe import Markup

from paritylab._api.result import Result
from paritylab._api.site import Site
from paritylab._core import ParityError, counted
from paritylab._views import report, text

Path = str | os.PathLike[str]


class Version(NamedTuple):
    side: Any
    label: str
    parents: tuple[int, ...]
    """The positions of the versions that it was made from."""


class Check(NamedTuple):
    """One side against the good side's tape."""

    position: int
    label: str
    result: Result | None
    failure: str

    @property
    def outcome(self) -> str:
        """One of "good", "bad", and "skipped" if it crashed or was inconclusive."""
        return "skipped" if not self.result else "good" if self.result.ok else "bad" if self.result.first else "skipped"

    @property
    def reason(self) -> str:
        lines = [line.strip() for line in self.failure.splitlines() if line.strip()]
        return self.result.summary if self.result else " ".join(dict.fromkeys([*lines[:1], *lines[-1:]]))


class Bisection:
    """The first bad side, and each check that led to it."""

    def __init__(self, versions: list[Version], checks: list[Check], suspects: list[int], result: Result) -> None:
        self._versions, self._suspects, self._not_located = versions, suspects, ""
        self.checks = checks
        """In the order in which they ran. Each has a `label`, an `outcome`, a `reason` and a `result`."""
        self.result = result
        """The comparison of the earliest side that is known to be bad; or of the last side, if that is not bad."""
        self.site: Site | None = None
        """What `result.locate()` found."""

    def _locate(self) -> None:
        try:
            self.site = self.result.locate() if self.result.first else None
        except ParityError as error:
            self._not_located = f"The line could not be located. {error}"

    @property
    def index(self) -> int | None:
        """The position of the first bad side. None if there is none, or if a skipped one before it may be the first."""
        return self._suspects[0] if len(self._suspects) == 1 else None

    @property
    def revision(self) -> str | None:
        """The first bad commit's full hash."""
        return None if self.index is None else getattr(self._versions[self.index].side, "revision", None)

    @property
    def suspects(self) -> list[str]:
        """The sides that may be the first bad one. There are several if some had to be skipped."""
        return [self._versions[position].label for position in self._suspects]

    @property
    def summary(self) -> str:
        kind = "commit" if getattr(self._versions[-1].side, "revision", None) else "side"
        if not self._suspects:
            return f"No bad {kind}: the last one, {self._versions[-1].label}, trains as the good one does."
        if self.index is None:
            return f"The first bad {kind} is one of {len(self._suspects)}, of which only the last could be judged."
        return f"The first bad {kind} is {self.suspects[0]}."

    @property
    def _effort(self) -> str:
        return f"{counted(len(self.checks), 'check')} of {len(self._versions)} versions"

    @property
    def _rows(self) -> list[tuple[str, str, str]]:
        """Each check, and each suspect, oldest first."""
        first = lambda check: "first bad" if check.position == self.index else check.outcome
        return [(check.label, first(check), check.reason) for check in sorted(self.checks, key=lambda each: each[0])]

    def __repr__(self) -> str:
        fill = textwrap.TextWrapper(110, "  ", " " * 13).fill
        rows = [
            fill(f"{outcome:<9}  {label}" + f": {why}" * (outcome == "skipped")) for label, outcome, why in self._rows
        ]
        parts = [repr(each) for each in (self.result, self.site) if each] + [self._not_located]
        return "\n\n".join(filter(None, [self.summary, *parts, "\n".join([f"{self._effort}:", *rows])]))

    def _repr_html_(self) -> str:
        site = Markup(self.site._repr_html_() if self.site else "")
        return str(report.render("bisection", self, site, template="investigation.html"))

    def to_html(self, path: Path | None = None, *, title: str | None = None) -> str | None:
        """Write a report that needs no network and no JavaScript. Without a path, return it."""
        site = self.site._repr_html_() if self.site else ""
        page = text.written(report.page(self.result, title or "Bisection", site, self), path)
        return page if path is None else None

    def to_markdown(self, path: Path | None = None) -> str:
        table = text.markdown_table(("Version", "Outcome", "Why"), list(self._rows))
        result = self.result.to_markdown()
        return text.written("\n".join([f"**{text.plain(self.summary)}**", "", *table, "", result]), path)

    def to_json(self, path: Path | None = None) -> str:
        checks = [{name: getattr(each, name) for name in ("label", "outcome", "reason")} for each in self.checks]
        own = {name: getattr(self, name) for name in ("summary", "index", "revision", "suspects")}
        result = json.loads(self.result.to_json())
        whole = {"format": "paritylab-bisection", "version": 1, **own, "checks": checks, "result": result}
        return text.written(json.dumps(whole, indent=2, ensure_ascii=False), path)
