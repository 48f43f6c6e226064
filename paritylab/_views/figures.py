"""The charts as matplotlib figures. They do not touch pyplot or its global state."""

import functools
import io
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from paritylab._core import ParityError
from paritylab._result import Finding, Outcome
from paritylab._views import charts, palette, tensor_charts
from paritylab._views.grid import View, history_of, key_of_first, layer_grid, values_of

_FALLBACK_FONTS = ("Noto Sans CJK", "Noto Sans", "PingFang", "Hiragino Sans", "Arial Unicode", "WenQuanYi")
_PLAIN_TICKS = FuncFormatter(lambda value, _: f"{value:g}")


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Shows in a notebook even if pyplot was never imported."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


@functools.cache
def _literal() -> dict[str, Any]:
    """Text properties for users' names: no mathematics, and fonts for other scripts where they are installed."""
    names = sorted(font_manager.get_font_names(), key=len)
    fallbacks = [next((name for name in names if name.startswith(wanted)), None) for wanted in _FALLBACK_FONTS]
    return {"parse_math": False, "usetex": False, "family": ["DejaVu Sans", *filter(None, fallbacks)]}


def _figure(height: float, width: float = 8.5) -> Figure:
    return _Figure(figsize=(width, height), layout="constrained")


def _step_axis(axes: Any, result: Outcome) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if result.first:
        axes.axvline(result.first.step, color=palette.ALARM, linestyle=":", label="first divergence")


def _log_scale(axes: Any, *series: np.ndarray) -> None:
    if any((values[np.isfinite(values)] > 0).any() for values in series):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set(major_formatter=_PLAIN_TICKS, minor_formatter=NullFormatter())


def losses(result: Outcome) -> Figure:
    steps, reference, candidate = charts.loss_series(result)
    figure = _figure(4)
    curves, gap = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    marker = "." if len(steps) <= 50 else ""
    curves.plot(steps, reference, color=palette.REFERENCE, linewidth=3, marker=marker, label="reference")
    curves.plot(steps, candidate, color=palette.CANDIDATE, linestyle="--", label="candidate")
    gap.plot(steps, np.abs(candidate - reference), color=palette.CANDIDATE, marker=marker)
    _log_scale(gap, np.abs(candidate - reference))
    _step_axis(gap, result)
    curves.set_ylabel("loss")
    gap.set_ylabel("loss gap")
    curves.legend()
    return _labelled(figure, result)


def _labelled(figure: Figure, result: Outcome) -> Figure:
    """A figure travels without its result, so it says itself when something was simulated."""
    if result.stand_ins:
        figure.supxlabel(" ".join(result.stand_ins), fontsize=7, color=palette.NEUTRAL, wrap=True, **_literal())
    return figure


def _image(axes: Any, values: np.ndarray, low: float, high: float, alarms: Any = None, **placement: Any) -> None:
    pixels = palette.coloured(values, low, high, alarms)
    pixels[np.isinf(values)] = np.array(to_rgba(palette.NON_FINITE)) * 255
    pixels[values == 0] = 228, 228, 228, 255
    axes.patch.set(hatch="////", edgecolor=palette.NEUTRAL)
    axes.imshow(pixels, aspect="auto", interpolation="nearest", **placement)
    scale = ScalarMappable(LogNorm(10.0**low, 10.0**high), palette.SCALE)
    axes.figure.colorbar(scale, ax=axes, format=_PLAIN_TICKS).minorticks_off()


def heatmap(result: Outcome, phase: str, value: str | None, filter: str, depth: int | None) -> Figure:
    view = View(phase, value or values_of(result)[0], filter, depth)
    if view.value not in values_of(result):
        raise ParityError('With drift=False there is no drift to draw. Use value="floor", or compare with drift=True.')
    grid = layer_grid(result, view)
    if not grid.values.size:
        raise ParityError(f"There are no {phase} measurements" + (f" whose names match {filter!r}." if filter else "."))
    rows, columns = grid.values.shape
    figure = _figure(min(1.8 + 0.18 * rows, 10))
    axes = figure.subplots()
    extent = grid.first_step - 0.5, grid.first_step + columns * grid.steps_per_column - 0.5, rows - 0.5, -0.5
    _image(axes, grid.values, *grid.range(), grid.departed, extent=extent)
    ticks = range(0, rows, 1 + rows // 50)
    axes.set_yticks(ticks, [grid.labels[row] for row in ticks], fontsize=8, **_literal())
    axes.set_title(grid.title)
    _step_axis(axes, result)
    marks = [Patch(color="#e4e4e4", label="equal"), Patch(color=palette.NON_FINITE, label="NaN or inf")]
    marks.append(Patch(facecolor="white", edgecolor=palette.NEUTRAL, hatch="////", label="missing"))
    marks += [Patch(color=palette.ALARM, label="beyond its limit")] if grid.departed.any() else []
    figure.legend(handles=marks, loc="outside upper right", ncols=4, frameon=False, fontsize=8)
    return _labelled(figure, result)


def history(result: Outcome, tensor: str | None, phase: str | None) -> Figure:
    keys = [key for key in result._log.rows.keys if key[1] == tensor and key[0] == (phase or key[0]).lower()]
    key = key_of_first(result) if tensor is None else next(iter(sorted(keys, key=lambda key: key[0] == "init")), None)
    if key is None:
        problem = "Nothing diverged, so name a tensor" if tensor is None else f"No tensor is named {tensor!r}"
        raise ParityError(f"{problem}: result.table.tensor lists them.")
    series = history_of(result, key)
    figure = _figure(3.2)
    axes = figure.subplots()
    for name, colour, dashes in tensor_charts.history_lines(result):
        style: dict[str, Any] = {
            "linestyle": "-" if dashes == "none" else "--",
            "marker": "." if name == "error" else "",
        }
        axes.plot(series["step"], series[name], color=colour, label=name, **style)
    _log_scale(axes, *(series[name] for name, _, _ in tensor_charts.history_lines(result)))
    _step_axis(axes, result)
    axes.set_title(f"{key[0]}: {key[1]}", **_literal())
    axes.set_ylabel("atol needed" if result._judged.fixed else "relative error")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return _labelled(figure, result)


def error_map(finding: Finding | None) -> Figure:
    if finding is None or not finding.error_map or not finding.shape:
        raise ParityError("There is no error map: it needs a first divergence in a tensor whose elements were seen.")
    values, low, high = tensor_charts.error_levels(finding)
    vector = len(finding.error_map[0]) == 1
    rows, columns = (1, finding.shape[0]) if vector else (finding.shape[0], int(np.prod(finding.shape[1:])))
    figure = _figure(2 if vector else 4, 5.5)
    axes = figure.subplots()
    _image(axes, values, low, high, extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
    axes.set_title(f"Absolute error of {finding.tensor}", **_literal())
    return figure
