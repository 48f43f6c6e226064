"""The overview of the lab and the report: losses, their gap and a heatmap on one step axis."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from paritylab._result import Finding, Outcome, Series
from paritylab._views import palette, svg
from paritylab._views.grid import Grid, View, layer_grid, tensor_at
from paritylab._views.svg import Panel, element, text

_LABEL_HEIGHT, _LETTER_WIDTH = 12.0, 6.3


@dataclass(frozen=True)
class Room:
    """Charts are drawn for their room, not scaled to it, so that their text keeps its size."""

    width: int = 920
    rows: int = 48
    """How many fit comfortably."""
    loss_height: float = 120.0

    @property
    def left(self) -> float:
        return min(230.0, max(118.0, 0.26 * self.width))

    def panel(self, top: float, height: float, grid: Grid, log: bool = False) -> Panel:
        return Panel(self.left, top, self.width - self.left - 12, height, grid.first_step, grid.steps, log=log)


WIDE, NARROW = Room(), Room(356, loss_height=80.0)


@dataclass(frozen=True)
class Overview:
    markup: Markup
    grid: Grid
    heatmap: Panel

    def row_at(self, y: float) -> int | None:
        row = int((y - self.heatmap.top) / self.heatmap.height * len(self.grid.labels) // 1)
        return row if 0 <= row < len(self.grid.labels) else None

    def step_at(self, x: float) -> int:
        """The nearest step that is shown."""
        panel = self.heatmap
        return panel.first_step + min(max(int((x - panel.left) / panel.width * panel.steps), 0), panel.steps - 1)

    def cell_at(self, result: Outcome, x: float, y: float) -> tuple[Series, int] | None:
        row = self.row_at(y)
        return None if row is None or x < self.heatmap.left else tensor_at(result, self.grid, row, self.step_at(x))


def loss_series(result: Outcome, grid: Grid | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The loss curves, over all steps or over those that `grid` shows."""
    rows = np.array([(row["step"], row["reference"], row["candidate"]) for row in result._log.losses], dtype=float)
    rows = rows.reshape(-1, 3)
    if grid:
        rows = rows[(rows[:, 0] >= grid.first_step) & (rows[:, 0] < grid.first_step + grid.steps)]
    return rows[:, 0], rows[:, 1], rows[:, 2]


def _loss_panels(result: Outcome, earlier: Mapping[str, Outcome], grid: Grid, room: Room) -> tuple[list[Markup], float]:
    """The panels for the losses and their gap, and the height at which they end."""
    steps, reference, candidate = loss_series(result, grid)
    others = {colour: loss_series(other, grid) for colour, other in zip(palette.OVERLAYS, earlier.values())}
    entries = [("reference", palette.REFERENCE, "none"), ("candidate", palette.CANDIDATE, "5 4")]
    entries += [(f"first divergence, step {result.first.step}", palette.ALARM, "3 3")] if result.first else []
    entries += [(name, colour, "none") for name, colour in zip(earlier, palette.OVERLAYS)]
    parts, top = svg.legend(room.left, 14, entries, room.width)
    loss = room.panel(top + 8, room.loss_height, grid)
    gap = room.panel(loss.bottom + 12, room.loss_height * 0.55, grid, log=True)
    with np.errstate(invalid="ignore"):
        gaps = {
            colour: np.abs(candidate_loss - reference_loss)
            for colour, (_, reference_loss, candidate_loss) in others.items()
        }
        own_gap = np.abs(candidate - reference)
    for panel, label in ((loss, "Loss"), (gap, "Loss gap")):
        parts += [panel.frame(), text(room.left - 54, panel.middle + 4, label, "end", font_weight=600)]
    parts += loss.value_axis() if loss.fit(reference, candidate, *(series[2] for series in others.values())) else []
    if gap.fit(own_gap, *gaps.values()):
        parts += [*gap.value_axis(), gap.line(steps, own_gap, palette.CANDIDATE)]
    elif (own_gap == 0).any():
        parts.append(gap.remark("The losses are equal"))
    for colour, (other_steps, _, candidate_loss) in others.items():
        parts.append(loss.line(other_steps, candidate_loss, colour, stroke_width=1))
        parts.append(gap.line(other_steps, gaps[colour], colour, stroke_width=1))
    parts.append(loss.line(steps, reference, palette.REFERENCE, stroke_width=3))
    parts.append(loss.line(steps, candidate, palette.CANDIDATE, stroke_dasharray="5 5", stroke_linecap="butt"))
    if result.first and loss.shows(result.first.step):
        parts.append(loss.rule(result.first.step, gap.bottom, stroke=palette.ALARM, stroke_dasharray="3 3"))
    return parts, gap.bottom


def _shortened(name: str, length: int) -> str:
    """The end of a long name, with the number of its layer, which tells it from the same tensor of other layers."""
    if len(name) <= length:
        return name
    layer = re.search(r"\.(\d+)\.", name)
    head = f"…{layer[1]}…" if layer and layer.start(1) <= len(name) - length else "…"
    whole = name[len(head) - length - 1 :].partition(".")[2]
    # Half a word is kept only where the whole ones would say no more than "weight".
    return head + (whole if "." in whole else name[len(head) - length :])


def _row_labels(grid: Grid, panel: Panel) -> list[Markup]:
    height, length = panel.height / len(grid.labels), int((panel.left - 8) / _LETTER_WIDTH)
    parts = []
    for row in range(0, len(grid.labels), max(1, int(np.ceil(_LABEL_HEIGHT / height)))):
        label = grid.labels[row]
        content = [Markup.escape(_shortened(label, length)), element("title", label)]
        role = {"data_role": "fold", "data_index": row} if grid.folds(row) else {}
        parts.append(text(panel.left - 6, panel.top + (row + 0.5) * height + 4, content, "end", font_size=11, **role))
    return parts


def _colour_key(grid: Grid, y: float, width: int) -> tuple[list[Markup], float]:
    """The colour key, with only the marks that occur, and the height of its last line."""
    low, high = grid.range()
    x = 0.0 if width < 600 else width * 0.2
    ramp = palette.coloured(np.logspace(low, high, 64)[None], low, high)
    parts = [text(x + 38, y, svg.power_label(low), "end"), svg.image(ramp, x + 44, y - 10, 100, 12)]
    parts.append(text(x + 150, y, svg.power_label(high)))
    swatches = {
        ("beyond its limit", palette.ALARM): grid.departed,
        ("equal", "#8a8a8a3c"): grid.values == 0,
        ("not known at this rtol" if grid.fixed else "missing", svg.MISSING): np.isnan(grid.values),
        ("NaN or inf", svg.NON_FINITE): np.isinf(grid.values),
    }
    x += 196
    for label, fill in (swatch for swatch, cells in swatches.items() if cells.any()):
        if x + 20 + 6.6 * len(label) > width:
            x, y = 10.0, y + 17
        parts += [element("rect", x=x, y=y - 10, width=14, height=12, fill=fill), text(x + 19, y, label)]
        x += 34 + 6.6 * len(label)
    return parts, y


def _heatmap(grid: Grid, panel: Panel) -> list[Markup]:
    parts = [panel.frame(), *panel.step_axis()]
    if not grid.values.size:
        return [*parts, panel.remark("No tensors to show" if grid.values.shape[1] else "No step has finished")]
    cell_width = min(grid.steps_per_column * panel.width / panel.steps, panel.width / grid.values.shape[1])
    pixels = palette.coloured(grid.values, *grid.range(), grid.departed)
    return [
        *parts,
        svg.image(pixels, panel.left, panel.top, cell_width * grid.values.shape[1], panel.height),
        panel.marked(np.isnan(grid.values), cell_width, svg.MISSING),
        panel.marked(np.isinf(grid.values), cell_width, svg.NON_FINITE),
        *_row_labels(grid, panel),
    ]


def _ring(result: Outcome, first: Finding, grid: Grid, panel: Panel) -> list[Markup]:
    names = first.tensor, first.tensor.rpartition(".")[0], f"{first.tensor}.weight"
    row = max(grid.row_showing(result._log.rows.keys, (grid.view.phase, name)) for name in names)
    y = panel.top + (row + 0.5) * panel.height / len(grid.labels) if row >= 0 else panel.top
    ring = {"cx": float(panel.x(first.step)), "cy": float(y), "r": 7, "fill": "transparent"}
    return [
        element("circle", stroke="#000", stroke_width=4, **ring),
        element("circle", stroke="#fff", stroke_width=2, data_role="first-divergence", **ring),
    ]


def _cursor(row: int, step: int, grid: Grid, panel: Panel) -> list[Markup]:
    width, height = max(panel.width / panel.steps, 3.0), panel.height / len(grid.labels)
    box = {"x": float(panel.x(step)) - width / 2, "y": panel.top + row * height, "width": width, "height": height}
    return [
        element("rect", fill="none", stroke="#000", stroke_width=3, **box),
        element("rect", fill="none", stroke="#fff", stroke_width=1.5, data_role="cursor", **box),
    ]


def overview(
    result: Outcome,
    view: View,
    room: Room = WIDE,
    earlier: Mapping[str, Outcome] | None = None,
    losses: bool = True,
    selected: tuple[Series, int] | None = None,
) -> Overview:
    grid = layer_grid(result, view, room.rows, min(600, int(room.width - room.left - 12)))
    parts, top = _loss_panels(result, earlier or {}, grid, room) if losses else ([], 0.0)
    height = np.clip(len(grid.labels) * 17, 51, room.rows * 13.2)
    panel = room.panel(
        top + 26, float(max(height, len(grid.labels) * _LABEL_HEIGHT * (len(grid.labels) <= 2.5 * room.rows))), grid
    )
    title_at = min(room.left, max(room.width - 7.2 * len(grid.title), 0))
    parts += [svg.PATTERNS, text(title_at, panel.top - 8, grid.title, font_weight=600), *_heatmap(grid, panel)]
    if selected and panel.shows(selected[1]) and (row := grid.row_showing(result._log.rows.keys, selected[0])) >= 0:
        parts += _cursor(row, selected[1], grid, panel)
    if result.first and panel.shows(result.first.step) and grid.labels:
        parts += _ring(result, result.first, grid, panel)
    key, bottom = _colour_key(grid, panel.bottom + 36, room.width)
    label = f"{'Losses, and ' if losses else ''}{grid.title} by layer and step"
    return Overview(svg.document([*parts, *key], room.width, bottom + 6, label), grid, panel)
