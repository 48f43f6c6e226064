"""Everything measured in a comparison: a row for each step, phase and tensor."""

import bisect
import itertools
import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paritylab._core import Key, Kind
from paritylab._judge import Doubt
from paritylab._judge.reasons import Scope
from paritylab._result.finding import Finding

logger = logging.getLogger("paritylab")

Series = tuple[str, str]
"""A key as people read it: its phase and its label."""
EXCESS = ("excess_0", "excess_1", "excess_2", "excess_3")
"""The columns for the atol that the drift would need to pass, at each of the log's rtols."""
COLUMNS = (
    *("drift", "error", "floor", "limit", "slope", "scale_limit", "departed", "rank"),
    *("norm", "elements", "max_abs", *EXCESS),
)
_POSITION = {name: position for position, name in enumerate(COLUMNS)}


@dataclass
class Remarks:
    doubts: list[Doubt] = field(default_factory=list)
    """Reasons why the verdict cannot be clean."""
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    noisy_updates: list[str] = field(default_factory=list)
    """Tensors whose updates passed only because twins of the optimizer's step are as far off."""
    other_inputs: list[str] = field(default_factory=list)
    """In half precision: the inputs that were not seen to have the same bits on both sides."""

    def doubts_of(self, *scopes: Scope) -> list[Doubt]:
        return [doubt for scope in scopes for doubt in self.doubts if doubt.scope == scope]

    def __add__(self, other: "Remarks") -> "Remarks":
        return Remarks(**{kind: list(dict.fromkeys(own + vars(other)[kind])) for kind, own in vars(self).items()})


class StepRows:
    """One step's rows while they are being filled in."""

    def __init__(self) -> None:
        self._rows: dict[Key, int] = {}
        self._writes: list[tuple[list[int], bool, dict[str, Any]]] = []
        self.remarks = Remarks()

    def put(self, keys: Sequence[Key], where: Any = None, only_if_empty: bool = False, **columns: Any) -> None:
        """Fill in columns for these keys, or for those of them that `where` selects."""
        if where is not None:
            keys = list(itertools.compress(keys, where))
            columns = {name: column[where] for name, column in columns.items()}
        self._writes.append(([self._rows.setdefault(key, len(self._rows)) for key in keys], only_if_empty, columns))

    def has_rows(self, *kinds: Kind) -> bool:
        return any(key.kind in kinds for key in self._rows)

    def record(self, step: int, losses: dict[str, float], identical: bool, findings: list[Finding]) -> "StepRecord":
        values = np.full((len(self._rows), len(COLUMNS)), math.nan, dtype=np.float32)
        values[:, _POSITION["departed"]] = 0
        with np.errstate(over="ignore"):
            for rows, _, columns in sorted(self._writes, key=lambda write: not write[1]):
                for name, column in columns.items():
                    values[rows, _POSITION[name]] = column
        keys = list(self._rows)
        return StepRecord(step, losses, keys, values, identical, findings, self.remarks)


@dataclass
class StepRecord:
    step: int
    losses: dict[str, float]
    keys: list[Key]
    values: np.ndarray
    identical: bool
    findings: list[Finding]
    """New ones, and earlier ones that have gained effects."""
    remarks: Remarks
    untrained: dict[str, list[float]] = field(default_factory=dict)
    """At the last step: the atol at which each starting parameter would pass, at rtol 0 and the log's rtols."""

    def without_rows(self) -> "StepRecord":
        return replace(self, keys=[], values=self.values[:0])

    def column(self, name: str, *kinds: Kind) -> np.ndarray:
        """One column, for the tensors of these kinds."""
        return self.values[np.array([key.kind in kinds for key in self.keys], dtype=bool), _POSITION[name]]


@dataclass(frozen=True)
class Rows:
    keys: list[Series]
    kinds: list[Kind]
    step: np.ndarray
    series: np.ndarray
    """Each row's position in `keys`."""
    values: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        return self.values[:, _POSITION[column]]

    def __len__(self) -> int:
        return len(self.step)

    @property
    def margin(self) -> np.ndarray:
        """The limit over the error, by the tighter of the two tests. Below 1, a tensor has failed."""
        with np.errstate(divide="ignore", invalid="ignore"):
            by_norm = np.where(self["error"] == 0, np.inf, self["limit"] / self["error"])
            return np.fmin(by_norm, np.where(self["slope"] == 0, np.nan, self["scale_limit"] / np.abs(self["slope"])))

    def during(self, first: int, last: int) -> slice:
        """The rows of these steps. Rows come in the order of their steps."""
        return slice(bisect.bisect_left(self.step, first), bisect.bisect_right(self.step, last))

    def at(self, key: Series, step: int) -> int | None:
        if key not in self.keys:
            return None
        rows = self.during(step, step)
        found = np.flatnonzero(self.series[rows] == self.keys.index(key))
        return rows.start + int(found[0]) if len(found) else None

    def of_kind(self, *kinds: Kind) -> np.ndarray:
        return np.array([kind in kinds for kind in self.kinds], dtype=bool)[self.series]


class Log:
    """Grows by one record a step. One thread may add while others read."""

    def __init__(self, rtols: Sequence[float], resolution: float = 0.0) -> None:
        """A needed atol of at most `resolution` was not measured exactly, and is only an upper bound."""
        self.rtols, self.resolution = tuple(rtols), resolution
        self.losses: list[dict[str, float]] = []
        self.identical = True
        self.findings: list[Finding] = []
        self.remarks = Remarks()
        self.untrained: dict[str, list[float]] = {}
        self.upcast: Log | None = None
        """The log of the same pair upcast to fp32, if that has run."""
        self._series: dict[Key, int] = {}
        self._index = np.empty((0, 2), np.int32)
        self._values = np.empty((0, len(COLUMNS)), np.float32)
        self._count = 0
        self._lock = threading.Lock()

    def add(self, record: StepRecord, logged: bool = False) -> None:
        """With `logged`, each new finding and doubt goes to `logging` with the rule that decided it."""
        for found in record.findings if logged else ():
            if not any((old.step, old.series) == (found.step, found.series) for old in self.findings):
                logger.info("The rule %s found a difference at %s.", found.rule, found.where)
        for doubt in record.remarks.doubts if logged else ():
            if doubt not in self.remarks.doubts:
                logger.info("The rule %s rules out a clean verdict: %s.", doubt.code, doubt.text)
        with self._lock:
            if record.losses:  # the record that closes a run has only remarks
                self.losses = [*self.losses, {"step": record.step, **record.losses}]
            series = [self._series.setdefault(key, len(self._series)) for key in record.keys]
            self._append(np.column_stack([np.full(len(series), record.step), series]), record.values)
            self.identical &= record.identical
            known = {(found.step, found.phase, found.tensor): found for found in [*self.findings, *record.findings]}
            self.findings = list(known.values())
            self.remarks = self.remarks + record.remarks
            self.untrained = record.untrained or self.untrained

    def _append(self, index: np.ndarray, values: np.ndarray) -> None:
        end = self._count + len(index)
        if end > len(self._index):
            capacity = max(end, len(self._index) * 3 // 2)
            self._index, self._values = (_grown(array, self._count, capacity) for array in (self._index, self._values))
        self._index[self._count : end], self._values[self._count : end] = index, values
        self._count = end

    def restore(self, keys: Sequence[Key], index: np.ndarray, values: np.ndarray) -> None:
        self._series = {key: position for position, key in enumerate(keys)}
        self._index, self._values, self._count = index, values, len(index)

    def frozen(self) -> "Log":
        """The log as it stands. Rows are shared, since they never change once written."""
        with self._lock:
            copy = Log(self.rtols)
            vars(copy).update({name: value for name, value in vars(self).items() if name != "_lock"})
            copy._series, copy.upcast = dict(self._series), self.upcast and self.upcast.frozen()
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def keys(self) -> list[Key]:
        return list(self._series)

    @property
    def rows(self) -> Rows:
        index = self._index[: self._count]
        shown, kinds = [key.shown for key in self._series], [key.kind for key in self._series]
        return Rows(shown, kinds, index[:, 0], index[:, 1], self._values[: self._count])


def _grown(array: np.ndarray, used: int, capacity: int) -> np.ndarray:
    larger = np.empty((capacity, array.shape[1]), array.dtype)
    larger[:used] = array[:used]
    return larger
