"""What `result.write_reproducer()` returns."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from paritylab._views import located


@dataclass(frozen=True, kw_only=True, repr=False)
class Reproducer:
    """A script that has been run once in a fresh process, and showed the fault."""

    path: Path
    source: str
    output: str
    """What it printed."""
    imports: tuple[str, ...]
    """The packages and modules that it imports, besides Python's own."""
    facts: tuple[str, ...]

    @property
    def _headline(self) -> str:
        return f"Wrote {self.path} ({len(self.source.splitlines())} lines). It exits with 1 until the fault is mended."

    def __repr__(self) -> str:
        lines = (textwrap.fill(fact, 110, initial_indent="  ", subsequent_indent="    ") for fact in self.facts)
        return "\n".join([self._headline, *lines])

    def _repr_html_(self) -> str:
        return located.render("reproducer", self._headline, self.facts, self.source, self.output)
