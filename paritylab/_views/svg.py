"""Just enough SVG for the charts. The browser sets the text, so any script shows and the page's theme applies."""

import base64
import io
import math
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup, escape

from paritylab._views import palette

_TICK_SPACING = 12
_MOST_POINTS = 700
MISSING, NON_FINITE = "url(#paritylab-missing)", "url(#paritylab-nan)"
PATTERNS = Markup(
    '<defs><pattern id="paritylab-missing" width="6" height="6" patternUnits="userSpaceOnUse">'
    f'<path d="M0 6L6 0" stroke="{palette.NEUTRAL}"/></pattern>'
    '<pattern id="paritylab-nan" width="6" height="6" patternUnits="userSpaceOnUse">'
    f'<rect width="6" height="6" fill="{palette.NON_FINITE}"/>'
    '<path d="M0 6L6 0M0 0L6 6" stroke="#000"/></pattern></defs>'
)


def element(tag: str, content: Any = "", **attributes: Any) -> Markup:
    """Content and attributes are escaped unless they are Markup. Underscores in names become hyphens."""
    pairs = (
        f'{name.replace("_", "-")}="{f"{value:.1f}" if isinstance(value, float) else escape(value)}"'
        for name, value in attributes.items()
    )
    inner = Markup("").join(content) if isinstance(content, list) else escape(content)
    return Markup(f"<{tag} {' '.join(pairs)}>{inner}</{tag}>")


def text(x: float, y: float, content: Any, anchor: str = "start", **more: Any) -> Markup:
    return element("text", content, x=float(x), y=float(y), text_anchor=anchor, **{"fill": "currentColor", **more})


def image(pixels: np.ndarray, x: float, y: float, width: float, height: float) -> Markup:
    from PIL import Image

    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png", compress_level=1)
    source = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    place = {"x": float(x), "y": float(y), "width": float(width), "height": float(height)}
    return element("image", href=source, preserveAspectRatio="none", style="image-rendering:pixelated", **place)


def _ticks(low: float, high: float, most: int, **options: Any) -> Any:
    from matplotlib.ticker import MaxNLocator  # late, since every rank of a user's job imports paritylab

    return MaxNLocator(most, **options).tick_values(low, high)


def document(parts: list[Markup], width: int, height: float, label: str) -> Markup:
    # Ids hold for the whole page, and a pattern in a chart that is hidden paints nothing.
    body = str(Markup("").join(parts))
    own = f"{zlib.crc32(body.encode()):x}"
    return element(
        "svg",
        Markup(re.sub(r'(?<=["#])(paritylab-(?:missing|nan))(?=[")])', rf"\1-{own}", body)),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height:.0f}",
        width=width,
        role="img",
        aria_label=label,
        font_family="system-ui, sans-serif",
        font_size=12,
        style="max-width:100%;height:auto",
    )


def power_label(power: float) -> str:
    return f"{10**power:g}" if -2 <= power <= 3 else f"1e{power:.0f}"


@dataclass
class Panel:
    """A rectangle with steps along x."""

    left: float
    top: float
    width: float
    height: float
    first_step: int
    steps: int
    low: float = 0.0
    high: float = 1.0
    log: bool = False
    zero_at_bottom: bool = False
    """A log axis has no zero, so its bottom edge stands for it."""

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def middle(self) -> float:
        return self.top + self.height / 2

    def shows(self, step: Any) -> Any:
        return (step >= self.first_step) & (step < self.first_step + self.steps)

    def x(self, step: Any) -> Any:
        return self.left + (step - self.first_step + 0.5) * self.width / self.steps

    def y(self, value: Any) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            share = ((np.log10(value) if self.log else value) - self.low) / (self.high - self.low)
        return self.top + self.height * (1 - np.clip(share, 0, 1))

    def fit(self, *series: np.ndarray) -> bool:
        """Fit the axis to these values. Returns whether there were any."""
        values = np.concatenate([[], *series])
        self.zero_at_bottom = self.log and bool((values == 0).any())
        values = values[np.isfinite(values) & ((values > 0) | (not self.log))]
        if len(values) and self.log:
            self.low, self.high = math.floor(np.log10(values.min())), math.floor(np.log10(values.max())) + 1
            self.low -= self.zero_at_bottom
        elif len(values):
            margin = 0.06 * (np.ptp(values) or abs(values[0]) or 1)
            self.low, self.high = values.min() - margin, values.max() + margin
        return bool(len(values))

    def frame(self) -> Markup:
        place = {"x": self.left, "y": self.top, "width": self.width, "height": self.height}
        return element("rect", fill="none", stroke="currentColor", stroke_opacity="0.35", **place)

    def remark(self, words: str) -> Markup:
        return text(self.left + self.width / 2, self.middle + 4, words, "middle", opacity="0.7")

    def rule(self, step: int, bottom: float, **style: Any) -> Markup:
        return element("line", x1=float(self.x(step)), x2=float(self.x(step)), y1=self.top, y2=bottom, **style)

    def marked(self, mask: np.ndarray, cell_width: float, fill: str) -> Markup:
        """One path for all cells of a mask, with runs in a row joined."""
        height = self.height / len(mask)
        edges = np.diff(mask.astype(np.int8), axis=1, prepend=0, append=0)
        runs = zip(*np.nonzero(edges == 1), np.nonzero(edges == -1)[1])
        path = "".join(
            f"M{self.left + start * cell_width:.1f} {self.top + row * height:.1f}"
            f"h{(end - start) * cell_width:.1f}v{height:.1f}H{self.left + start * cell_width:.1f}z"
            for row, start, end in runs
        )
        return element("path", d=path, fill=fill)

    def value_axis(self) -> list[Markup]:
        ticks = _ticks(self.low, self.high, max(2, int(self.height // 30)), integer=self.log)
        parts = [text(self.left - 6, self.top + self.height + 4, 0, "end")] if self.zero_at_bottom else []
        lowest = self.low + self.zero_at_bottom * (self.high - self.low) * _TICK_SPACING / self.height
        for tick in (tick for tick in ticks if lowest <= tick <= self.high):
            y = float(self.y(10.0**tick if self.log else tick))
            rule = {"x1": self.left, "x2": self.left + self.width, "y1": y, "y2": y}
            parts.append(element("line", stroke="currentColor", stroke_opacity="0.12", **rule))
            parts.append(text(self.left - 6, y + 4, power_label(tick) if self.log else f"{tick:.6g}", "end"))
        return parts

    def step_axis(self) -> list[Markup]:
        last, y = self.first_step + self.steps - 1, self.top + self.height + 15
        ends = self.first_step, max(last, self.first_step + 1)
        ticks = _ticks(*ends, int(self.width // 60), integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        shown = [text(self.x(tick), y, f"{tick:.0f}", "middle") for tick in ticks if self.first_step <= tick <= last]
        return [*shown, text(self.left - 12, y + 3, "step", "end", opacity="0.7")]

    def line(self, steps: np.ndarray, values: np.ndarray, colour: str, **style: Any) -> Markup:
        """Gaps stay gaps. A long series keeps the extremes of each stretch, so no spike is lost."""
        if len(steps) > _MOST_POINTS:
            stretches = np.array_split(np.arange(len(steps)), _MOST_POINTS // 2)
            clean = np.nan_to_num(values, nan=np.inf)
            kept = sorted({int(at[pick(clean[at])]) for at in stretches for pick in (np.argmin, np.argmax)})
            steps, values = steps[kept], values[kept]
        drawn = np.isfinite(values)
        joined = np.concatenate([[False], drawn[:-1]])
        points = zip(self.x(steps[drawn]), self.y(values[drawn]), joined[drawn])
        path = "".join(f"L{x:.1f} {y:.1f}" if join else f"M{x:.1f} {y:.1f}h0" for x, y, join in points)
        style = {"stroke_width": 2, "stroke_linecap": "round", "stroke_linejoin": "round", **style}
        return element("path", d=path, fill="none", stroke=colour, **style)


def legend(left: float, y: float, entries: list[tuple[str, str, str]], width: int) -> tuple[list[Markup], float]:
    """Entries are a label, a colour and a dash pattern. They wrap, so the last line's height is returned too."""
    left = min(left, width - 22 - 6.4 * max(len(label) for label, _, _ in entries))
    parts, x = [], (left := max(left, 0))
    for label, colour, dashes in entries:
        if x + 20 + 6.4 * len(label) > width:
            x, y = left, y + 16
        swatch = {"x1": float(x), "x2": x + 16.0, "y1": y - 4.0, "y2": y - 4.0}
        parts.append(element("line", stroke=colour, stroke_width=2, stroke_dasharray=dashes, **swatch))
        parts.append(text(x + 20, y, label))
        x += 32 + 6.4 * len(label)
    return parts, y
