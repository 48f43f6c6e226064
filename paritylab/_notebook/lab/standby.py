import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython import get_ipython
from IPython.display import display

from paritylab._notebook.lab.controls import disconnect, reconnect

_HERE = Path(__file__).parent
# Without its kernel, the widget before it could only say "model not found".
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .paritylab-standby):not(:has(.paritylab-live))"
    " { display: none; }</style>"
)
_HOW_TO_OPEN = "To open the lab, run the cells above and then this one."


class Cells:
    """Tells a widget when the notebook has changed, and when the last cell that showed it has been run over it."""

    def __init__(self, changed: Callable[[], None], orphaned: Callable[[], None]) -> None:
        self._changed, self._orphaned = changed, orphaned
        self._showing: set[str | None] = set()
        self._just_shown = False

    def note_display(self) -> None:
        if shell := get_ipython():
            self._just_shown = True
            shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, outcome: Any) -> None:
        cell = outcome and outcome.info and outcome.info.cell_id
        if self._just_shown:
            self._just_shown = False
            self._showing.add(cell)
        elif cell:
            self._showing.discard(cell)
        if self._showing:
            self._changed()
        else:
            get_ipython().events.unregister("post_run_cell", self._after_cell)
            self._orphaned()


class Standby(anywidget.AnyWidget):
    """A plain output after a widget. It is hidden while the widget lives, and remains in the saved notebook."""

    _esm = (_HERE / "standby.js").read_text(encoding="utf-8")
    _css = "".join(
        file.read_text(encoding="utf-8")
        for file in (_HERE.parents[1] / "_views/templates/style.css", _HERE / "lab.css")
    )
    key = traitlets.Unicode().tag(sync=True)
    markup = traitlets.Unicode().tag(sync=True)
    words = traitlets.Unicode().tag(sync=True)

    def __init__(self, changed: Callable[[], None] = lambda: None, orphaned: Callable[[], None] = lambda: None) -> None:
        """The callbacks are those of `Cells`."""
        super().__init__(key=uuid.uuid4().hex, layout={"display": "none"})
        self._handles: list[Any] = []
        self._boxes: list[Any] = []
        self._cells, self._orphaned = Cells(changed, self._put_away), orphaned
        self.keep("", _HOW_TO_OPEN)

    def display_after(self, *children: Any) -> None:
        reconnect(self, *children)
        self._cells.note_display()
        self._boxes.append(live := widgets.VBox([self, *children]).add_class("paritylab-live"))
        display(live._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self._handles.append(display(self._bundle(), raw=True, display_id=True))

    def _put_away(self) -> None:
        self._orphaned()
        disconnect(*self._boxes)
        self._boxes, self._handles = [], []

    def keep(self, markup: str, words: str) -> None:
        hint = f'<p style="opacity: .78">{"This is saved output. " * bool(markup)}{_HOW_TO_OPEN}</p>'
        markup = f'<div class="paritylab-standby" data-standby="{self.key}">{_HIDE_DEAD_WIDGET}{markup}{hint}</div>'
        if markup != self.markup:
            with self.hold_sync():
                self.words, self.markup = words, markup
            for handle in filter(None, self._handles):
                handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        return {"text/html": self.markup, "text/plain": self.words}
