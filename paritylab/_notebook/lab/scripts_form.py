"""Choosing two sides that are run as jobs: commands, tapes, or the notebook's scripts and recipes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from paritylab._api.script_flags import at_revision, side_named
from paritylab._core import RecipeError, options_of
from paritylab._core.secrets import redacted
from paritylab._launch.settings import FOR_SCRIPTS, Settings
from paritylab._notebook.lab.controls import Folded, entry, hint, on_change, row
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
        for box in self.sides:
            box.layout.flex = "1 1 100%"
        self.folder = entry(widgets.Text, "Folder", 30, placeholder="the notebook's")
        self.commits = [
            entry(widgets.Text, f"{side}'s commit", 18, placeholder="the working tree") for side in _EXAMPLES
        ]
        self.steps = entry(widgets.IntText, "Steps", value=settings.steps)
        self.settings = Fields(changed, _LABELS)
        options = [option for option in options_of(Settings) if option.name in _SETTINGS]
        self.settings.offer(options, vars(settings) | ({} if given else {"drift": False}))
        self.settings.disable_impossible(None)
        more = Folded(
            row(self.folder, hint("Where the commands run")),
            row(*self.commits, hint("A git commit, branch or tag, such as main")),
            self.settings.rare,
        )
        self.first_row = row(self.steps, self.settings.common, more.button)
        self.widget = widgets.VBox([row(*self.sides), more.widget])
        self.refresh()
        on_change(changed, *self.sides, self.steps, self.folder, *self.commits)

    def refresh(self) -> None:
        for box in self.sides:
            box.options = [*self._shelf.users(Script), *self._shelf.users(Recipe)]

    def plan(self) -> Plan:
        typed = [box.value.strip() for box in self.sides]
        if not all(typed):
            raise RecipeError("Fill in Reference and Candidate, each with a command, a tape's folder or a variable.")
        named: dict[str, Any] = {text: self._shelf.get(text) for text in typed}
        reference, candidate = (self._side(text, named, box.value.strip()) for text, box in zip(typed, self.commits))
        settings = Settings(steps=self.steps.value, **self.settings.values)
        at = [f" at {box.value.strip()}" * bool(box.value.strip()) for box in self.commits]
        heading = f"“{redacted(typed[1])}”{at[1]} against “{redacted(typed[0])}”{at[0]}"
        return Plan(starter(reference, candidate, settings), named, heading)

    def _side(self, text: str, named: dict[str, Any], commit: str) -> Any:
        side = side_named(text, named)
        if isinstance(side, Script) and (folder := self.folder.value.strip()):
            side = dataclasses.replace(side, cwd=folder)
        return at_revision(side, commit) if commit else side
