"""The layers-by-steps matrix behind every heatmap."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from paritylab._core import Kind, ParityError
from paritylab._result import Outcome, Series

PHASES = {"parameter": "parameters", "gradient": "gradients", "optimizer": "optimizer state"}
PHASES |= {"buffer": "buffers", "tracked": "tracked tensors"}
VALUES = {"drift": "relative drift", "floor": "error / noise floor"}
_STARTED = ("parameter", "buffer", "tracked")
"""The phases whose tensors have a starting value."""
_FEWEST_ROWS = 8
_BARELY = 1e-30
"""Stands for a difference that needs no tolerance, which is not the same as none."""


@dataclass(frozen=True)
class View:
    phase: str = "parameter"
    value: str = "drift"
    filter: str = ""
    """Part of a name, or a pattern with * and ?."""
    depth: int | None = None
    """Names are folded to this many components. None picks what fits."""
    opened: tuple[str, ...] = ()
    """The labels of the rows that were unfolded, each inside the one before."""
    steps: tuple[int, int] | None = None
    """The first and last step, if not all that have finished."""

    def __post_init__(self) -> None:
        for name, choices in (("phase", PHASES), ("value", VALUES)):
            object.__setattr__(self, name, str(getattr(self, name)).lower())
            if getattr(self, name) not in choices:
                raise ParityError(f"{name} must be one of {', '.join(choices)}, but got {getattr(self, name)!r}.")

    def shows(self, key: Series) -> bool:
        return key[0] == self.phase and (self.filter in key[1] or fnmatchcase(key[1], f"*{self.filter}*"))


@dataclass(frozen=True)
class Grid:
    """A cell is the worst of its tensors and steps: NaN where missing, infinite where a tensor is not finite."""

    view: View
    fixed: bool
    """A fixed tolerance has judged it."""
    labels: list[str]
    values: np.ndarray
    departed: np.ndarray
    first_step: int
    steps: int
    steps_per_column: int
    row_of: np.ndarray
    """The row of each of the log's keys, or -1 where it is not shown."""
    starts: dict[int, Series]
    """By row: a starting value that departed, which shows in the first column."""
    upcast: bool

    @property
    def title(self) -> str:
        run = ", upcast to fp32" * self.upcast
        return f"{PHASES[self.view.phase].capitalize()}{run}: {value_label(self.view.value, self.fixed)}"

    def range(self) -> tuple[float, float]:
        """The range of the colour scale, in powers of ten."""
        if self.view.value == "floor":
            return (-3, 0) if self.fixed else (-2, 1)
        shown = self.values[np.isfinite(self.values) & (self.values > 0)]
        high = math.ceil(math.log10(shown.max())) if len(shown) else 0
        low = math.floor(math.log10(shown.min())) if len(shown) else -8
        return max(min(low, high - 2), high - 10), high

    def row_showing(self, keys: list[Series], key: Series | None) -> int:
        """The row that shows this tensor, or -1 if none does. `keys` are the log's."""
        among = (row for row, start in self.starts.items() if start == key)
        return next(among, int(self.row_of[keys.index(key)]) if key in keys else -1)

    def folds(self, row: int) -> bool:
        return bool((self.row_of == row).sum() > 1)


def value_label(value: str, fixed: bool) -> str:
    return "error / tolerance" if fixed and value == "floor" else VALUES[value]


def _folded(names: list[str], depth: int | None, comfortable: int) -> list[str]:
    """Each name's row. Where even the shallowest useful depth gives too many, neighbours share one."""
    parts = [name.split(".") for name in names]
    if depth is not None:
        return [".".join(name[:depth]) for name in parts]
    depths = range(1, max(map(len, parts), default=1) + 1)
    counts = {at: len({tuple(name[:at]) for name in parts}) for at in depths}
    depth = max((at for at in depths if counts[at] <= comfortable), default=1)
    folded = [".".join(name[: depth + (counts[depth] < _FEWEST_ROWS)]) for name in parts]
    rows = list(dict.fromkeys(folded))
    if len(rows) <= 2.5 * comfortable:
        return folded
    size = math.ceil(len(rows) / comfortable)
    runs = [rows[start : start + size] for start in range(0, len(rows), size)]
    joined = {row: " to ".join(dict.fromkeys([run[0], run[-1]])) for run in runs for row in run}
    return [joined[row] for row in folded]


def step_span(result: Outcome, wanted: tuple[int, int] | None = None) -> tuple[int, int]:
    """The first step, and the number of steps that the axis shows."""
    losses = result._log.losses
    first = int(losses[0]["step"]) if losses else 0
    last = first + max(len(losses), 1) - 1
    if wanted:
        first, last = (min(max(step, first), last) for step in wanted)
    return first, last - first + 1


def cell_values(result: Outcome, rows: np.ndarray, value: str) -> np.ndarray:
    log, judged = result._log.rows, result._judged
    drift, error = log["drift"][rows], judged.error[rows]
    if value == "drift":
        values = drift
    else:
        scale = judged.limit[rows] if judged.fixed else log["floor"][rows]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            share = np.minimum(error / np.where(np.isnan(scale), judged.limit[rows], scale), 1e30)
        values = np.where(
            error == 0, _BARELY * (drift > 0) if judged.fixed else 0, np.where(np.isinf(error), error, share)
        )
    one_sided = np.isnan(log["elements"][rows]) & ~np.isfinite(log["error"][rows])
    return np.where(one_sided, np.nan, values)


def _rows_of_series(result: Outcome, view: View, comfortable: int) -> tuple[list[str], np.ndarray]:
    keys = result._log.rows.keys
    model_order = {name: place for place, (phase, name) in enumerate(keys) if phase == "init"}

    def place(series: int) -> int:
        name = keys[series][1]
        return model_order.get(name, model_order.get(name.rpartition(".")[0], len(keys)))

    shown = sorted((series for series, key in enumerate(keys) if view.shows(key)), key=place)
    folded = _folded([keys[series][1] for series in shown], view.depth, comfortable)
    for opened in view.opened:
        shown = [series for series, label in zip(shown, folded) if label == opened] or shown
        folded = _folded([keys[series][1] for series in shown], None, comfortable)
    labels = {label: row for row, label in enumerate(dict.fromkeys(folded))}
    row_of = np.full(len(keys), -1)
    row_of[shown] = [labels[label] for label in folded]
    return list(labels), row_of


def _departed_starts(result: Outcome, row_of: np.ndarray) -> dict[int, Series]:
    """Anchored steps begin from the candidate's state, so no other cell shows a different start."""
    log, (first, _) = result._log.rows, step_span(result)
    span = log.during(first, first)
    departed = [log.keys[series] for series in log.series[span][result._judged.departed[span]]]
    rows = {name: int(row) for (phase, name), row in zip(log.keys, row_of) if phase in _STARTED and row >= 0}
    return {rows[key[1]]: key for key in reversed(departed) if key[0] == Kind.START.phase and key[1] in rows}


def layer_grid(result: Outcome, view: View, comfortable_rows: int = 48, most_columns: int = 600) -> Grid:
    log, (labels, row_of) = result._log.rows, _rows_of_series(result, view, comfortable_rows)
    first, count = step_span(result, view.steps)
    width = math.ceil(count / most_columns)
    shape = len(labels), math.ceil(min(count, result.steps) / width)
    span = log.during(first, first + min(count, result.steps) - 1)
    rows = span.start + np.flatnonzero((row_of >= 0)[log.series[span]])
    cells = row_of[log.series[rows]] * shape[1] + (log.step[rows] - first) // width
    values, departed = np.full(shape, -1, np.float32), np.zeros(shape, bool)
    # Settings and counters have rows only at the steps at which they differ.
    quiet = row_of[[key.kind is Kind.SETTING or key.is_counter for key in result._log.keys]] if labels else row_of[:0]
    values[quiet[quiet >= 0]] = 0
    np.maximum.at(values.ravel(), cells, np.nan_to_num(cell_values(result, rows, view.value), nan=-1, posinf=np.inf))
    departed.ravel()[cells[result._judged.departed[rows]]] = True
    if (undecided := result._judged.undecided) is not None and view.value != "drift":
        unknown = cells[undecided[rows]]  # one such tensor may be the worst of a folded cell
        values.ravel()[unknown[~departed.ravel()[unknown]]] = -1
    values[values < 0] = np.nan
    starts = _departed_starts(result, row_of) if values.size and first == step_span(result)[0] else {}
    departed[list(starts), :1] = True
    return Grid(
        view,
        result._judged.fixed is not None,
        labels,
        values,
        departed,
        first,
        count,
        width,
        row_of,
        starts,
        result._about.is_upcast,
    )


def tensor_at(result: Outcome, grid: Grid, row: int, step: int) -> tuple[Series, int] | None:
    """The worst of the tensors and steps that are folded into a cell."""
    log, members = result._log.rows, np.flatnonzero(grid.row_of == row)
    first = step - (step - grid.first_step) % grid.steps_per_column
    if first == grid.first_step and row in grid.starts:
        return grid.starts[row], first
    span = log.during(first, min(first + grid.steps_per_column, grid.first_step + grid.steps) - 1)
    rows = span.start + np.flatnonzero(np.isin(log.series[span], members))
    if not len(rows):
        return (log.keys[members[0]], step) if len(members) else None
    badness = np.nan_to_num(cell_values(result, rows, grid.view.value), nan=0, posinf=1e35)
    worst = rows[np.lexsort((badness, result._judged.departed[rows]))[-1]]
    return log.keys[log.series[worst]], int(log.step[worst])


def history_of(result: Outcome, key: Series) -> dict[str, np.ndarray]:
    """Under a fixed tolerance there is no floor, and the relative drift is not in the unit of the error."""
    log, judged = result._log.rows, result._judged
    rows = np.flatnonzero(log.series == log.keys.index(key)) if key in log.keys else np.empty(0, int)
    measured = {column: log[column][rows] for column in ("drift", "floor", "rank")}
    measured |= {"floor": np.full(len(rows), np.nan)} if judged.fixed else {}
    ruled = {name: getattr(judged, name)[rows] for name in ("error", "limit", "departed")}
    return {"step": log.step[rows], **measured, **ruled}


def key_of_first(result: Outcome) -> Series | None:
    """The series that shows the first divergence. Inputs and module outputs have none, so one that they spoilt does."""
    if (first := result.first) is None:
        return None
    if first.series in (rows := result._log.rows).keys:
        return first.series
    spoilt = [rows.keys[series] for series in rows.series[result._judged.departed & (rows.step == first.step)]]
    own = [key for key in spoilt if key[1].startswith(f"{first.tensor}.")]
    return next(iter(own or spoilt), ("loss", "loss"))


def values_of(result: Outcome) -> tuple[str, ...]:
    """The keys of VALUES that were measured."""
    return tuple(value for value in VALUES if value != "drift" or result._about.drift)


def phases_of(result: Outcome) -> list[str]:
    present = {phase for phase, _ in result._log.rows.keys}
    return [phase for phase in PHASES if phase in present]


def default_view(result: Outcome) -> View:
    if (first := result.first) and first.phase == Kind.START.phase:
        phase = next((phase for phase in _STARTED if (phase, first.tensor) in result._log.rows.keys), "parameter")
        return View(phase, values_of(result)[0])
    if first:
        return View(first.phase if first.phase in PHASES else "gradient", "floor")
    if result._judged.fixed:
        return View("parameter", "floor")
    return View() if result._about.drift else View("gradient", "floor")
