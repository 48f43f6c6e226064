"""One tensor: its error over the steps, and over its elements."""

import numpy as np
from markupsafe import Markup

from paritylab._result import Finding, Outcome, Series
from paritylab._views import palette, svg
from paritylab._views.grid import history_of, step_span
from paritylab._views.svg import Panel, element, text

_LINES = (
    ("drift", palette.NEUTRAL, "none"),
    ("floor", palette.REFERENCE, "none"),
    ("limit", palette.REFERENCE, "5 4"),
    ("error", palette.CANDIDATE, "none"),
)


def history_lines(result: Outcome) -> list[tuple[str, str, str]]:
    absent = ("drift", "floor") if result._judged.fixed else () if result._about.drift else ("drift",)
    return [line for line in _LINES if line[0] not in absent]


def history(result: Outcome, key: Series, step: int, width: int, steps: tuple[int, int] | None = None) -> Markup:
    lines = history_lines(result)
    parts, top = svg.legend(44, 14, lines, width)
    panel = Panel(44.0, top + 8, width - 54.0, 110.0 if width < 500 else 150.0, *step_span(result, steps), log=True)
    series = history_of(result, key)
    series = {name: values[panel.shows(series["step"])] for name, values in series.items()}
    parts += [panel.frame(), *panel.step_axis()]
    if panel.fit(*(series[name] for name, _, _ in lines)):
        parts += panel.value_axis()
        parts += [panel.line(series["step"], series[n], colour, stroke_dasharray=dashes) for n, colour, dashes in lines]
    else:
        parts.append(panel.remark("Nothing to draw" if series["departed"].any() else "No error at any step"))
    departed = np.flatnonzero(series["departed"])
    for at in departed[:: 1 + len(departed) // 100]:
        y = panel.y(np.nan_to_num(series["error"][at], nan=np.inf))
        parts.append(element("circle", cx=float(panel.x(series["step"][at])), cy=float(y), r=3, fill=palette.ALARM))
    if panel.shows(step):
        parts.append(panel.rule(step, panel.bottom, stroke="currentColor", stroke_opacity="0.4"))
    return svg.document(parts, width, panel.bottom + 22, f"Error of {key[1]} by step")


def error_levels(finding: Finding) -> tuple[np.ndarray, float, float]:
    """The error map, and a colour range of four powers of ten below its peak."""
    values = np.array(finding.error_map)
    values = values.T if values.shape[1] == 1 else values
    high = float(np.log10(values[np.isfinite(values)].max(initial=1e-30)))
    return values, high - 4, high


def error_map(finding: Finding) -> Markup:
    if not finding.error_map or not finding.shape:
        return Markup()
    values, low, high = error_levels(finding)
    vector = len(finding.error_map[0]) == 1
    panel = Panel(44.0, 24.0, 240.0, 30.0 if vector else 100.0, 0, 1)
    last_column = (finding.shape[0] if vector else int(np.prod(finding.shape[1:]))) - 1
    parts = [
        svg.PATTERNS,
        text(44, 14, f"Where the error lies (peak {10**high:.2g})", font_weight=600),
        svg.image(palette.coloured(values, low, high), panel.left, panel.top, panel.width, panel.height),
        panel.marked(np.isinf(values), panel.width / values.shape[1], svg.NON_FINITE),
        panel.frame(),
        text(44, panel.bottom + 15, 0),
        text(284, panel.bottom + 15, last_column, "end"),
        *([] if vector else [text(40, 34, 0, "end"), text(40, panel.bottom, finding.shape[0] - 1, "end")]),
    ]
    return svg.document(parts, 310, panel.bottom + 20, f"Absolute error over the elements of {finding.tensor}")
