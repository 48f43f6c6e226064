"""What `result.locate()` returns."""

import linecache
import sys
from dataclasses import dataclass, field
from pathlib import Path

from paritylab._core import Place
from paritylab._views import located


def _source(file: str, text: str | None) -> located.Source:
    """A file's lines. They are read in the caller, since workers do not have the source of notebook cells."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    linecache.checkcache(file)
    lines = linecache.getlines(file) if text is None else [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
    here = Path.cwd()
    label = str(Path(file).relative_to(here)) if Path(file).is_relative_to(here) else file
    return located.Source(" ".join(cell) if cell else label, lines)


@dataclass(frozen=True, kw_only=True, repr=False)
class Site(Place):
    """The code at fault: `module`, `direction`, `operator`, `file` and `line`, each None where it is not shown."""

    _sources: dict[str, located.Source] = field(default_factory=dict, compare=False)

    @classmethod
    def at(cls, place: Place) -> "Site":
        lines = [*place.stack, *place.suspects, *filter(None, [place.counterpart])]
        sources = {line.file: _source(line.file, place.texts.get(line.file)) for line in lines}
        for file in {line.file for line in place.stack} & place.texts.keys() if place.revision else ():
            sources[file] = sources[file]._replace(label=f"{sources[file].label} at {place.revision}")
        return cls(**vars(place), _sources=sources)

    @property
    def code(self) -> str:
        """The text of the line."""
        lines = self._sources[self.file].lines if self.file else []
        return "".join(lines[self.line - 1 : self.line]).strip() if self.line else ""

    @property
    def summary(self) -> str:
        return located.headline(self)

    @property
    def _entry(self) -> dict[str, object]:
        names = ("summary", "cause", "step", "part", "module", "direction", "operator", "file", "line", "code")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return located.as_text(self, self._sources)

    def _repr_html_(self) -> str:
        return located.as_html(self, self._sources)
