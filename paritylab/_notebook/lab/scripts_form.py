"""Choosing two sides that are run as jobs: commands, tapes, or the notebook's scripts and recipes."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from paritylab._api.script_flags import side_named
from paritylab._core import RecipeError, options_of
from paritylab._core.secrets import redacted
from paritylab._launch.settings import FOR_SCRIPTS, Settings
from paritylab._notebook.lab.controls import Folded, entry, on_change, row
from paritylab._notebook.lab.fields import Fields
from paritylab._notebook.lab.plan import Plan, starter
from paritylab._notebook.lab.shelf import Shelf
from paritylab.recipe import Recipe
from paritylab.script import Script

_SETTINGS = (*FOR_SCRIPTS, "stop_at_first", "same_start", "drift", "upcast", "timeout")
_EXAMPLES = {"Reference": "python train.py", "Candidate": "torchrun --nproc-per-node 2 train.py"}
_LABELS = {"dropout": "Dropout", "batches": "Batches"}


class ScriptsForm:
    warning = ""

    def __init__(
        self, shelf: Shelf, given: tuple[str, str] | None, settings: Settings, changed: Callable[[], None]
    ) -> None:
        self._shelf = shelf
        self.sides = [
            entry(widgets.Combobox, side, 36, value=text, placeholder=example)
            for (side, example), text in zip(_EXAMPLES.items(), given or ("", ""))
        ]
        self.steps = entry(widgets.IntText, "Steps", value=settings.steps)
        self.settings = Fields(changed, _LABELS)
        options = [option for option in options_of(Settings) if option.name in _SETTINGS]
        self.settings.offer(options, vars(settings) | ({} if given else {"drift": False}))
        self.settings.disable_impossible(None)
        more = Folded(self.settings.rare)
        self.first_row = row(*self.sides)
        self.widget = widgets.VBox([row(self.steps, self.settings.common, more.button), more.widget])
        self.refresh()
        on_change(changed, *self.sides, self.steps)

    def refresh(self) -> None:
        for box in self.sides:
            box.options = [*self._shelf.users(Script), *self._shelf.users(Recipe)]

    def plan(self) -> Plan:
        typed = [box.value.strip() for box in self.sides]
        if not all(typed):
            raise RecipeError("Give each side: a command, a tape's folder, or a Script or Recipe in this notebook.")
        named: dict[str, Any] = {text: self._shelf.get(text) for text in typed}
        reference, candidate = (side_named(text, named) for text in typed)
        settings = Settings(steps=self.steps.value, **self.settings.values)
        heading = f"“{redacted(typed[1])}” against “{redacted(typed[0])}”"
        return Plan(starter(reference, candidate, settings), named, heading)
