"""The chart of a comparison of scripts while it runs: losses, errors, and a row for each job."""

import numpy as np
from markupsafe import Markup

from paritylab._result.live import Live, Started, Trained
from paritylab._views import palette, svg
from paritylab._views.charts import Room
from paritylab._views.svg import Panel, element, text

_HEIGHT, _ROW, _MOST_ROWS = 56.0, 15.0, 8


def _colour(run: Started) -> str:
    return palette.REFERENCE if run.side == "reference" else palette.CANDIDATE


def _series(steps: dict[int, Trained], name: str) -> tuple[np.ndarray, np.ndarray]:
    return np.array(sorted(steps), dtype=float), np.array([getattr(steps[step], name) for step in sorted(steps)], float)


def _curves(live: Live, panel: Panel, name: str, label: str, nothing: str) -> list[Markup]:
    """The job that is running is drawn last, and boldest."""
    series = [(run, *_series(steps, name)) for run, steps in live.runs]
    parts = [panel.frame(), text(panel.left - 54, panel.middle + 4, label, "end", font_weight=600)]
    if not panel.fit(*(values for _, _, values in series)):
        is_equal = any((values == 0).any() for _, _, values in series)
        return [*parts, panel.remark("The gradients are equal" if is_equal else nothing)]
    for number, (run, steps, values) in enumerate(series, 1):
        style = {"stroke_width": 2.5} if number == len(series) else {"stroke_width": 1.5, "stroke_opacity": "0.55"}
        parts.append(panel.line(steps, values, _colour(run), data_role=f"{name} {number}", **style))
    return parts + panel.value_axis()


def _row(number: int, run: Started, steps: dict[int, Trained], panel: Panel) -> list[Markup]:
    cell, top = panel.width / panel.steps, panel.top + 3
    bar = {"x": float(panel.x(run.steps.start) - cell / 2), "y": top, "height": _ROW - 5, "fill": _colour(run)}
    label = f"{number}. {run.label}".replace(" as a ", " ").replace(" upcast to ", " in ")
    return [
        text(panel.left - 6, top + 9, label, "end", font_size=11),
        element("rect", width=cell * len(run.steps), opacity="0.2", **bar),
        element("rect", width=cell * len(steps), data_role="run", data_steps=len(steps), **bar),
    ]


def runs_chart(live: Live, room: Room) -> Markup:
    first, last = min(run.steps.start for run, _ in live.runs), max(run.steps.stop for run, _ in live.runs)
    left = max(room.left, 165.0)
    panel = lambda top, height, log=False: Panel(
        left, top, room.width - left - 12, height, first, last - first, log=log
    )
    loss = panel(6.0, _HEIGHT)
    error = panel(loss.bottom + 12, _HEIGHT, log=True)
    parts = _curves(live, loss, "loss", "Loss", "No step yet")
    parts += _curves(live, error, "error", "Gradient error", "Measured once the second job follows the first")
    shown = list(enumerate(live.runs, 1))[-_MOST_ROWS:]
    for place, (number, (run, steps)) in enumerate(shown):
        parts += _row(number, run, steps, panel(error.bottom + 6 + place * _ROW, _ROW))
    rows = panel(error.bottom + 6, len(shown) * _ROW)
    if suspect := live.suspect:
        parts.append(loss.rule(suspect.step, error.bottom, stroke=palette.ALARM, stroke_dasharray="3 3"))
    return svg.document(parts + rows.step_axis(), room.width, rows.bottom + 24, "The jobs so far")
