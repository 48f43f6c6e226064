"""The lab's widgets: ipywidgets sized to their labels, and HTML that reports clicks."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

_LABELLED: dict[str, Any] = {"style": {"description_width": "initial"}}


def row(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 8px"})


def dropdown(label: str, options: Any, **more: Any) -> Any:
    """None cannot be among the values: ipywidgets takes it for no choice, and shows a blank."""
    return widgets.Dropdown(description=label, options=options, layout={"width": "max-content"}, **_LABELLED, **more)


def checkbox(label: str, value: bool = False, **more: Any) -> Any:
    return widgets.Checkbox(value, description=label, indent=False, layout={"width": "max-content"}, **more)


def entry(kind: Any, label: str, room: int = 8, **more: Any) -> Any:
    return kind(description=label, layout={"width": f"{len(label) + room + 2}ch"}, **_LABELLED, **more)


def button(label: str, action: Callable[[], object], **more: Any) -> Any:
    made = widgets.Button(description=label, layout={"width": "auto"}, **more)
    made.on_click(lambda _: action())
    return made


def group(title: str) -> Any:
    return widgets.Label(title).add_class("paritylab-group")


def hint(words: str) -> Any:
    return widgets.Label(words).add_class("paritylab-help")


def reveal(widget: Any, shown: object) -> None:
    widget.layout.display = None if shown else "none"


class Folded:
    """Rare options, and the button that shows them."""

    def __init__(self, *children: Any, label: str = "More options", toggled: Callable[[], None] = lambda: None) -> None:
        self.opened, self._toggled = False, toggled
        self.widget = widgets.VBox(children, layout={"display": "none"})
        self.button = button(label, self._toggle, icon="caret-right")

    def _toggle(self) -> None:
        self.opened = not self.opened
        reveal(self.widget, self.opened)
        self.button.icon = "caret-down" if self.opened else "caret-right"
        self._toggled()


def _with_parts(widget: Any) -> Iterator[Any]:
    """A widget and all the widgets within it. The inner ones come first."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        yield from _with_parts(part) if isinstance(part, widgets.Widget) else ()
    yield widget


def disconnect(*unused: Any) -> None:
    """A reloaded page fetches every connected widget, shown or not, and with thousands of them it restores none."""
    for widget in unused:
        for part in reversed(list(_with_parts(widget))):
            part.close()


def reconnect(*used: Any) -> None:
    for widget in used:
        for part in _with_parts(widget):
            part.open()


def on_change(action: Callable[[], object], *controls: Any) -> None:
    for control in controls:
        control.observe(lambda _: action(), "value")


class Html(anywidget.AnyWidget):
    """Unlike ipywidgets' HTML, it reports what the user does, and never hands its text to MathJax."""

    _esm = (Path(__file__).parent / "clickable.js").read_text(encoding="utf-8")
    markup = traitlets.Unicode().tag(sync=True)
    chart = traitlets.Bool().tag(sync=True)
    """Report hovering, dragging, keys and its width, not only clicks on buttons."""

    def __init__(self, on_event: Callable[[dict[str, Any]], None] | None = None, **traits: Any) -> None:
        super().__init__(**traits)
        self.add_class("paritylab-clickable")
        self.layout.margin = "0"
        if on_event:
            self.on_msg(lambda widget, content, buffers: on_event(content))

    def show(self, markup: object) -> None:
        self.markup = str(markup)
