"""A widget for each option of an engine or a recipe."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets

from paritylab._core import ParityError
from paritylab._core.options import Option
from paritylab._notebook.lab.controls import checkbox, disconnect, dropdown, entry, hint, on_change, reveal, row


def _as_text(value: Any) -> str:
    return "" if value is None else ", ".join(value) if isinstance(value, tuple) else str(value)


class Field:
    def __init__(self, option: Option, value: Any, label: str | None) -> None:
        self.option, self._initial = option, value
        label = label or option.name.replace("_", " ").capitalize()
        tooltip = {"tooltip": f"{option.name}: {option.help}"}
        if option.kind == "bool":
            self.widget = checkbox(label, value, **tooltip)
        elif option.kind == "choice":
            choices = ["none"] * option.optional + list(map(str, option.choices))
            self.widget = dropdown(label, choices, value="none" if value is None else str(value), **tooltip)
        elif option.kind in ("int", "float") and not option.optional:
            number = widgets.IntText if option.kind == "int" else widgets.FloatText
            self.widget = entry(number, label, max(len(str(value)) + 4, 6), value=value, **tooltip)
        else:
            self.widget = entry(widgets.Text, label, 22, value=_as_text(value), continuous_update=False, **tooltip)
        self.help = hint(option.help)

    @property
    def value(self) -> Any:
        shown = self.widget.value
        if self.option.kind == "choice":
            return self.option.checked(shown, "The lab")
        if not isinstance(self.widget, widgets.Text):
            return shown
        return self._initial if shown == _as_text(self._initial) else self.option.parsed(shown)

    def take(self, other: "Field") -> None:
        """What the user has set in another field of this name, if it fits."""
        fits = self.option.kind != "choice" or other.widget.value in self.widget.options
        if fits and type(other.widget) is type(self.widget):
            self.widget.value = other.widget.value

    def _alternatives(self) -> list[Any]:
        if self.value != self.option.default:
            return []  # it must be possible to switch back
        if self.option.kind == "int":
            return [self.value + 1, self.value * 2]
        choices = (True, False) if self.option.kind == "bool" else self.option.choices
        return [choice for choice in choices if choice != self.value]

    def obstacle(self, check: Callable[[dict[str, Any]], object]) -> str:
        """Why no other value would work, if none would."""
        reason = ""
        for alternative in self._alternatives():
            try:
                check({self.option.name: alternative})
            except ParityError as error:
                reason = str(error)
            else:
                return ""
        return reason


class Fields:
    """Fields follow the recipe until the user sets them. From then on they keep their value."""

    def __init__(self, changed: Callable[[], None], labels: dict[str, str]) -> None:
        """Options that have `labels` stay in view. The others are folded away, each beside its explanation."""
        self._changed, self._labels = changed, labels
        self.fields: dict[str, Field] = {}
        self.touched: dict[str, Field] = {}
        self.common, self.rare = row(), widgets.VBox()

    def offer(self, options: Iterable[Option], values: dict[str, Any]) -> None:
        self.fields = {o.name: Field(o, values.get(o.name, o.default), self._labels.get(o.name)) for o in options}
        for name, field in self.fields.items():
            if name in self.touched:
                field.take(self.touched[name])
            on_change(functools.partial(self._touch, field), field.widget)
        replaced = *self.common.children, *self.rare.children
        common = [field for name, field in self.fields.items() if name in self._labels]
        self.common.children = [part for field in common for part in (field.widget, field.help)]
        self.rare.children = [row(field.widget, field.help) for field in self.fields.values() if field not in common]
        disconnect(*replaced)

    def _touch(self, field: Field) -> None:
        self.touched[field.option.name] = field
        self._changed()

    @property
    def values(self) -> dict[str, Any]:
        return {name: field.value for name, field in self.fields.items()}

    @property
    def hidden_settings(self) -> int:
        """How many of the folded options are not at their defaults."""
        return sum(name not in self._labels and f.value != f.option.default for name, f in self.fields.items())

    def disable_impossible(self, check: Callable[[dict[str, Any]], object] | None) -> None:
        for name, field in self.fields.items():
            reason = field.obstacle(check) if check else ""
            field.widget.disabled, field.help.value = bool(reason), reason or field.option.help
            reveal(field.help, reason or name not in self._labels)
