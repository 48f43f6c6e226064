"""Choosing two recordings to follow."""

import os
from collections.abc import Callable

import ipywidgets as widgets

from paritylab._api.diffing import follow, parsed_names
from paritylab._core import EPSILON, RecipeError
from paritylab._notebook.lab.controls import dropdown, entry, on_change, row
from paritylab._notebook.lab.plan import Plan
from paritylab._store.recording import Folders

_AS_SEEN = "as recorded"


def _as_text(folders: Folders) -> str:
    return str(folders) if isinstance(folders, str | os.PathLike) else os.pathsep.join(map(str, folders))


class RecordingsForm:
    warning = ""

    def __init__(self, given: tuple[Folders, Folders] | None, changed: Callable[[], None]) -> None:
        self.folders = [
            entry(widgets.Text, f"{side} folder", 30, value=_as_text(folders))
            for side, folders in zip(("Reference", "Candidate"), given or ("", ""))
        ]
        self.steps = entry(widgets.Text, "Steps", 6, placeholder="all")
        self.twin = entry(widgets.Text, "Twin folder", 18, placeholder="none")
        self.names = entry(widgets.Text, "Renamed modules", 22, placeholder="candidate=reference, …")
        self.precision = dropdown("Coarsest format", [_AS_SEEN, *EPSILON])
        self.first_row, self.widget = row(*self.folders), row(self.steps, self.twin, self.names, self.precision)
        on_change(changed, *self.folders, *self.widget.children)

    def refresh(self) -> None:
        """Nothing here depends on the notebook."""

    def plan(self) -> Plan:
        reference, candidate, twin, steps = (box.value.strip() for box in (*self.folders, self.twin, self.steps))
        if not (reference and candidate):
            raise RecipeError("Name the two folders that were given to `paritylab record`.")
        if steps and not (steps.isdecimal() and int(steps)):
            raise RecipeError(f"steps must be a whole number of at least 1, or empty for all, but got {steps!r}.")
        options = {
            "twin": twin or None,
            "steps": int(steps) if steps else None,
            "names": parsed_names([pair for pair in self.names.value.split(",") if pair.strip()]),
            "precision": None if self.precision.value == _AS_SEEN else self.precision.value,
        }
        return Plan(lambda _: follow(reference, candidate, **options), can_pause=False)
