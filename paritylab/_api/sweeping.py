"""A grid of options, each cell a comparison of its own."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from paritylab._api.comparison import check_recipes, launch
from paritylab._api.progress import progress_bar
from paritylab._api.result import Path, Result
from paritylab._api.run import remember
from paritylab._core import ParityError, RecipeError, RunError, counted
from paritylab._diagnose.differences import differing_fields, shown, with_options
from paritylab._launch.placement import gpu_count, place
from paritylab._launch.settings import Settings
from paritylab._result import Tolerance
from paritylab._views import report, sweep_text, text
from paritylab.examples.faults import check_faults_are_reached
from paritylab.recipe import Recipe

if TYPE_CHECKING:
    import pandas as pd

Grid = Mapping[str, Iterable[Any] | Mapping[str, Any]]
_MOST_COLUMNS = 4


@dataclass(frozen=True)
class Cell:
    number: int
    options: dict[str, Any]
    """By axis: the value, or its label where the grid gave one."""
    verdict: str
    """The result's, or "invalid", "error" or "skipped"."""
    reason: str
    result: Result | None

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())


class Sweep:
    """Returned by `sweep`. In a notebook it shows as a verdict matrix whose cells open their results."""

    viewer: ClassVar[Callable[["Sweep"], Any]]
    """Makes the widget for a sweep. The lab sets it, since this module may not import the lab."""

    def __init__(self, axes: dict[str, list[Any]], cells: list[Cell], tolerance: str | Tolerance) -> None:
        self._axes, self.cells, self.tolerance = axes, cells, tolerance

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each cell: its options, verdict, first divergence and largest loss gap."""
        import pandas as pd

        def outcome(cell: Cell) -> dict[str, Any]:
            result = cell.result
            first = result.first if result else None
            place = {name: getattr(first, name, None) for name in ("step", "phase", "tensor", "signature")}
            gap = float(result.losses.gap.abs().max()) if result else None
            ok = bool(result and result.ok)
            return {"verdict": cell.verdict, "ok": ok, **place, "loss_gap": gap, "reason": cell.reason}

        return pd.DataFrame([cell.options | outcome(cell) for cell in self.cells]).astype({"step": "Int64"})

    def _layout(self) -> tuple[list[str], list[str], list[tuple[tuple[Any, ...], list[Cell]]]]:
        """Row axes, column titles and rows. The last axis runs across, and the one before it too if it fits."""
        names = list(self._axes)
        two = len(names) > 2 and len(self._axes[names[-1]]) * len(self._axes[names[-2]]) <= _MOST_COLUMNS
        down, across = (names[:-2], names[-2:]) if two else (names[:-1], names[-1:])
        columns = [
            ", ".join(f"{n}={v}" for n, v in zip(across, values))
            for values in itertools.product(*map(self._axes.__getitem__, across))
        ]
        rows = [self.cells[start : start + len(columns)] for start in range(0, len(self.cells), len(columns))]
        return down, columns, [(tuple(cells[0].options[name] for name in down), cells) for cells in rows]

    @property
    def matrix(self) -> "pd.DataFrame":
        import pandas as pd

        down, columns, rows = self._layout()
        index = pd.MultiIndex.from_tuples([labels for labels, _ in rows], names=down) if down else ["verdict"]
        return pd.DataFrame([[cell.verdict for cell in cells] for _, cells in rows], index, columns)

    def result(self, **options: Any) -> Result:
        """The result of the one cell that has these options."""
        found = [c for c in self.cells if all(c.options.get(name, c) in (v, shown(v)) for name, v in options.items())]
        if len(found) != 1:
            raise ParityError(f"{len(found)} cells match {options}. Give one value for each of {self._axes}.")
        if found[0].result is None:
            raise ParityError(f"That cell is {found[0].verdict}: {found[0].reason}")
        return found[0].result

    @property
    def summary(self) -> str:
        counts = Counter(cell.verdict for cell in self.cells)
        return f"{counted(len(self.cells), 'cell')}: " + ", ".join(
            f"{count} {verdict}" for verdict, count in counts.most_common()
        )

    @property
    def stand_ins(self) -> list[str]:
        return list(dict.fromkeys(label for cell in self.cells if cell.result for label in cell.result.stand_ins))

    def to_html(self, path: Path | None = None, *, title: str | None = None) -> str | None:
        """Write a report of every cell, with charts of those that are not clean. Without a path, return it."""
        page = text.written(report.sweep_page(self, title), path)
        return page if path is None else None

    def to_markdown(self, path: Path | None = None) -> str:
        """A row for each cell."""
        return text.written(sweep_text.as_markdown(self), path)

    def to_json(self, path: Path | None = None) -> str:
        """Each cell's options, and what its result's `to_json` gives."""
        return text.written(sweep_text.as_json(self), path)

    def _problems(self) -> list[str]:
        failed = (cell for cell in self.cells if cell.verdict in ("invalid", "error"))
        return list(dict.fromkeys(f"{cell.verdict.capitalize()}: {cell.reason.splitlines()[-1]}" for cell in failed))

    def __repr__(self) -> str:
        return "\n".join([self.summary, self.matrix.to_string(), *self._problems(), *self.stand_ins])

    def _repr_html_(self) -> str:
        return str(report.render("matrix", self))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        try:
            display(Sweep.viewer(self))
        except ImportError:
            display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)


def _labelled(grid: Grid) -> dict[str, list[tuple[Any, Any]]]:
    if not isinstance(grid, Mapping) or not grid:
        raise RecipeError(
            f"grid must map option names to values, as in {{'precision': ['fp32', 'bf16']}}, but got {grid!r}."
        )
    axes = {}
    for name, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        if not is_list or not (values := values if isinstance(values, Mapping) else list(values)):
            raise RecipeError(
                f"grid[{name!r}] must be a list of values, or a dict from labels to values, but is {values!r}."
            )
        simple = str | int | float | None
        unlabelled = [(v if isinstance(v, simple) else shown(v), v) for v in values]
        axes[name] = list(values.items()) if isinstance(values, Mapping) else unlabelled
    return axes


class _Reuse:
    """The last reference's steps, replayed for the cells that follow for as long as they would train the same one."""

    def __init__(self) -> None:
        self._reference: Recipe | None = None
        self._placement: Any = None
        self._steps: list[bytes] = []

    def compare(self, reference: Recipe, candidate: Recipe, settings: Settings) -> Result:
        placement = place((reference, candidate), settings.device, gpu_count())
        same = self._reference and not differing_fields(self._reference, reference) and placement == self._placement
        reusable = settings.drift and not (reference.resume or settings.same_start)
        kept = (self._steps if same else []) if reusable else None
        run = launch(reference, candidate, settings, reference_steps=kept)
        result = run.wait()
        if len(run._reference_steps) == settings.steps:
            self._reference, self._placement, self._steps = reference, placement, run._reference_steps
        return result


def run_sweep(
    candidate: Recipe,
    grid: Grid,
    reference_for: Callable[[Recipe, dict[str, Any]], Recipe],
    settings: Settings,
    progress: bool,
) -> Sweep:
    axes, reuse, interrupted = _labelled(grid), _Reuse(), False
    cells: list[Cell] = []
    for combination in progress_bar(progress, iterable=list(itertools.product(*axes.values())), unit="cell"):
        chosen = {name: value for name, (_, value) in zip(axes, combination)}
        verdict, reason, result = "skipped", "The sweep was interrupted.", None
        try:
            if not interrupted:
                changed = with_options(candidate, chosen)
                check_faults_are_reached(changed, settings.steps)
                result = reuse.compare(reference_for(changed, chosen), changed, settings)
                verdict, reason = result.verdict, result.summary
        except RunError as error:
            verdict, reason = "error", str(error)
        except ParityError as error:
            verdict, reason = "invalid", str(error)
        except KeyboardInterrupt:
            interrupted = True
        labels = {name: label for name, (label, _) in zip(axes, combination)}
        cells.append(Cell(len(cells), labels, verdict, reason, result))
    swept = Sweep({name: [label for label, _ in values] for name, values in axes.items()}, cells, settings.tolerance)
    remember(lambda: swept)
    return swept


def sweep(
    reference: Recipe,
    grid: Grid,
    steps: int = 20,
    *,
    candidate: Recipe | None = None,
    both: Iterable[str] = (),
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Compare every combination of the grid's values with the reference.

    >>> paritylab.sweep(recipe, {"precision": ["fp32", "bf16"]}, steps=2, progress=False).summary
    '2 cells: 1 identical, 1 rounding'

    Args:
        grid: Recipe fields and engine options, each with a list of values or a dict from labels to values.
        candidate: The recipe that the values are set on; by default, the reference.
        both: The grid's names whose values are set on the reference too.
        settings: As for `compare`.
    """
    checked = Settings(steps=steps, **settings)
    check_recipes({"reference": reference, "candidate": candidate or reference}, steps)
    shared = [both] if isinstance(both, str) else list(both)
    if unknown := [name for name in shared if name not in _labelled(grid)]:
        raise RecipeError(f"`both` names {unknown[0]!r}, which the grid lacks.")

    def reference_for(_: Recipe, chosen: dict[str, Any]) -> Recipe:
        return with_options(reference, {name: chosen[name] for name in shared})

    return run_sweep(candidate or reference, grid, reference_for, checked, progress)
