"""The lab's charts, and finding one's way in them by pointer or keyboard. They draw the result that they are given."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np

from paritylab._notebook.lab.controls import Html, button, checkbox, dropdown, entry, on_change, reveal, row
from paritylab._result import Outcome, Series
from paritylab._views import charts, report, tensor_charts, text
from paritylab._views.grid import PHASES, View, default_view, key_of_first, step_span, tensor_at, values_of

_ROWS, _LOSS_HEIGHT, _DETAIL_WIDTH, _FEWEST_STEPS = 16, 60.0, 330, 4
_FOLDS = [("to fit", 0), *((f"{at} deep", at) for at in range(1, 7)), ("not at all", 99)]
_MOVES = {"ArrowLeft": (0, -1), "ArrowRight": (0, 1), "ArrowUp": (-1, 0), "ArrowDown": (1, 0)}
_HINT = "Click a cell for its history, or an underlined name to unfold it. Drag to zoom. Arrow keys work too."


class Plots:
    def __init__(self, lock: threading.RLock) -> None:
        self._lock, self.width, self._leading = lock, 660, False
        self._both: Outcome | None = None
        self._earlier: Mapping[str, Outcome] = {}
        self.run = dropdown("Run", [("as it is", False), ("upcast to fp32", True)])
        self.phase = dropdown("Show", [(label, phase) for phase, label in PHASES.items()])
        self.value = dropdown("as", [("drift", "drift"), ("error", "floor")])
        self.depth = dropdown("Fold", _FOLDS)
        self.filter = entry(widgets.Text, "Filter", 14, placeholder="part of a name")
        self.overlay = checkbox("Overlay earlier runs")
        self.whole = button("Show all", lambda: self._on_event({"event": "key", "key": "0"}))
        self.chart = Html(self._on_event, chart=True)
        self.detail = Html(layout={"flex": f"0 1 {_DETAIL_WIDTH}px"})
        controls = row(self.run, self.phase, self.value, self.depth, self.filter, self.overlay, self.whole)
        overview = widgets.VBox([self.chart, controls], layout={"flex": "1 1 480px", "min_width": "0"})
        self.widget = widgets.HBox([overview, self.detail], layout={"flex_flow": "row wrap", "grid_gap": "0 8px"})
        on_change(self._view_chosen, self.run, self.phase, self.value)
        on_change(self._draw, self.depth, self.filter, self.overlay)
        self.reset()

    def reset(self) -> None:
        """Forget the user's choices of view, before another run."""
        self._chosen = False
        """The user has picked a view. Until then it is the one that suits the verdict."""
        self._selected: tuple[Series, int] | None = None
        self._opened: tuple[str, ...] = ()
        self._steps: tuple[int, int] | None = None
        self._overview: charts.Overview | None = None

    @property
    def _result(self) -> Outcome | None:
        """The run that is drawn."""
        both = self._both
        return both._upcast if both and both._upcast and self.run.value else both

    def show(self, result: Outcome | None, earlier: Mapping[str, Outcome]) -> None:
        self._both, self._earlier = result, earlier
        if result and not self._chosen:
            # The upcast run is drawn while it goes on, and afterwards if it has the first finding.
            under_way = result._upcast and result._unfinished and not result.first
            shown, self._leading = (under_way and result._upcast) or result._telling, True
            view, self.run.value = default_view(shown), shown is not result
            self.phase.value, self.value.value = view.phase, view.value
            self._leading = False
        self._draw()

    def _view_chosen(self) -> None:
        with self._lock:
            if not self._leading:
                self._chosen, self._opened, self._selected = True, (), None
                self._draw()

    def in_focus(self, result: Outcome) -> tuple[Series, int] | None:
        """The user's choice, or the first divergence, or what came closest to one."""
        if self._selected:
            return self._selected
        if (key := key_of_first(result)) and result.first:
            return key, result.first.step
        return next((((row.phase, row.tensor), row.step) for row in text.worst_tensors(result, 1)), None)

    def _draw(self) -> None:
        with self._lock:
            result = self._result
            reveal(self.widget, self._both and self._both.steps)
            if not result or not result.steps:
                self._overview = None
                return
            values = values_of(result)
            reveal(self.run, self._both and self._both._upcast)
            reveal(self.value, len(values) > 1)
            reveal(self.overlay, self._earlier)
            reveal(self.whole, self._opened or self._steps)
            value = self.value.value if self.value.value in values else values[0]
            view = View(self.phase.value, value, self.filter.value, self.depth.value or None, self._opened, self._steps)
            room = charts.Room(self.width, _ROWS, _LOSS_HEIGHT)
            room = dataclasses.replace(room, rows=48) if view.depth else room
            earlier = self._earlier if self.overlay.value else {}
            self._overview = charts.overview(result, view, room, earlier, selected=self._selected)
            self.chart.show(self._overview.markup)
            detail = report.render("message", _HINT)
            if focus := self.in_focus(result):
                history = tensor_charts.history(result, *focus, _DETAIL_WIDTH, self._steps)
                detail = report.tensor_detail(result, *focus, history) + detail
            self.detail.show(detail)

    def _on_event(self, event: dict[str, Any]) -> None:
        with self._lock:
            kind, result, overview = event["event"], self._result, self._overview
            placed = event.get("x") is not None
            if kind == "hover":
                self.chart.send({"words": _under(result, overview, event) if result and overview and placed else ""})
                return
            if kind == "resize":
                self.width = min(max(int(event["width"]), 280), 1400)
            elif result and overview and kind == "key":
                self._pressed(event["key"], result, overview)
            elif result and overview and placed and kind == "drag":
                ends = sorted(map(overview.step_at, (event["x"], event["to"])))
                self._steps = ends[0], ends[1]
            elif result and overview and placed:
                self._clicked(event, result, overview)
            self._draw()

    def _clicked(self, click: dict[str, Any], result: Outcome, overview: charts.Overview) -> None:
        key, row = key_of_first(result), overview.row_at(click["y"])
        if click.get("role") == "first-divergence" and key and result.first:
            self._selected = key, result.first.step
        elif row is not None and click["x"] < overview.heatmap.left:
            self._unfold(row, overview)
        else:
            self._selected = overview.cell_at(result, click["x"], click["y"]) or self._selected

    def _unfold(self, row: int, overview: charts.Overview) -> None:
        if overview.grid.folds(row):
            self._opened += (overview.grid.labels[row],)

    def _pressed(self, key: str, result: Outcome, overview: charts.Overview) -> None:
        grid, (series, step) = overview.grid, self.in_focus(result) or (None, overview.grid.first_step)
        keys, last = result._log.rows.keys, grid.first_step + grid.steps - 1
        row = max(grid.row_showing(keys, series), 0)
        if key in _MOVES and grid.labels:
            down, right = _MOVES[key] if self._selected else (0, 0)
            row = min(max(row + down, 0), len(grid.labels) - 1)
            step = min(max(step + right * grid.steps_per_column, grid.first_step), last)
            self._selected = tensor_at(result, grid, row, step)
        elif key == "Enter" and grid.labels:
            self._unfold(row, overview)
        elif key == "Backspace":
            self._opened = self._opened[:-1]
        elif key == "0":
            self._opened, self._steps = (), None
        elif key in ("+", "=", "-"):
            count = grid.steps * 2 if key == "-" else max(grid.steps // 2, _FEWEST_STEPS)
            start, total = step_span(result)
            first = min(max(step - count // 2, start), start + total - count)
            self._steps = (first, first + count - 1) if count < total else None


def _under(result: Outcome, overview: charts.Overview, pointer: dict[str, Any]) -> str:
    if cell := overview.cell_at(result, pointer["x"], pointer["y"]):
        return f"{cell[0][1]}, step {cell[1]}\n{text.numbers_at(result, *cell)}"
    if pointer["x"] < overview.heatmap.left or pointer["y"] > overview.heatmap.top:
        return ""
    steps, reference, candidate = charts.loss_series(result, overview.grid)
    at = np.abs(steps - overview.step_at(pointer["x"])).argmin()
    gap = candidate[at] - reference[at]
    return f"Loss, step {steps[at]:.0f}\nreference {reference[at]:.7g}, candidate {candidate[at]:.7g}, gap {gap:.2g}"
