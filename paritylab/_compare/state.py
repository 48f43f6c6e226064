"""What the parts of one comparison share: its findings, this step's rows, and what the two sides hold."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paritylab._core import GRADIENTS, Gaps, Key, Kind, relative
from paritylab._diagnose.folding import Findings
from paritylab._judge import Doubt, Ruling, Terms
from paritylab._judge.rules import backward as rules
from paritylab._measure import Facts, Meter, Snapshot
from paritylab._measure.measuring import Measurement
from paritylab._result import Remarks, StepRows

OTHER_LOSSES = "The losses: they differ while the gradients agree, and the two loops may report them differently."


@dataclass
class ComparisonState:
    meter: Meter
    findings: Findings = field(default_factory=Findings)
    rows: StepRows = field(default_factory=StepRows)
    shared: frozenset[str] = frozenset()
    """The parameters that both sides have. The others have been reported at the start."""
    lone_buffers: dict[str, dict[Key, float]] = field(default_factory=lambda: {"candidate": {}, "reference": {}})
    """For each side, the buffers that the other lacks, with their first norms. That is NaN once one has changed."""
    over: bool = False
    """Nothing more can be judged."""
    capture: Callable[[int, str, Snapshot, Snapshot | None], None] = lambda step, stage, candidate, reference: None
    """How `inspect()` and `locate()` get at tensors. It is called with each pair of snapshots while they are valid.

    The stage is "start", "loaded", "backward", "clipping" or "update". The anchored pair follows the free-running one.
    """
    suspect: Callable[[int, Key, float], None] = lambda step, key, error: None
    """Told of a tensor that a first twin has not cleared, with its step and error, before further runs are started."""

    @property
    def remarks(self) -> Remarks:
        return self.rows.remarks

    def give_up(self, doubt: Doubt) -> None:
        """End the judging. After a finding the verdict is settled, so the reason is left out."""
        if not self.over and not self.findings:
            self.remarks.doubts.append(doubt)
        self.over = True

    def nonzero(self, snapshot: Snapshot, keys: Sequence[Key]) -> list[Key]:
        return rules.one_sided(self.meter.norms(snapshot, keys))

    def enter(self, ruling: Ruling, departed: np.ndarray, where: np.ndarray | None = None) -> None:
        """Write a ruling into this step's rows."""
        gaps = ruling.gaps
        shown = worth_a_row(gaps) | departed
        limit = relative(np.where(departed, ruling.tightest, ruling.limit), gaps.norm)
        columns: dict[str, Any] = dict(error=gaps.error, floor=relative(ruling.floors.noise, gaps.norm), limit=limit)
        columns |= dict(slope=gaps.slope, scale_limit=ruling.scale_limit, departed=departed, rank=gaps.rank)
        self.rows.put(gaps.keys, where=shown if where is None else shown & where, **columns)
        self.rows.put(gaps.keys, where=shown, only_if_empty=True, norm=gaps.norm, elements=gaps.count)

    def enter_lone(self, keys: Sequence[Key]) -> dict[Key, float]:
        """Write rows for tensors that only one side has. Returns each with its limit, which is 0."""
        self.rows.put(keys, error=math.inf, limit=0.0, departed=1)
        return dict.fromkeys(keys, 0.0)


def worth_a_row(gaps: Gaps) -> np.ndarray:
    """Attributes never make a finding, and optimizers' step counters that agree would only lengthen the table."""
    return ~gaps.are(Kind.ATTRIBUTE) & ~(gaps.are(Kind.OPTIMIZER) & (gaps.count == 1) & (gaps.peak == 0))


def limits_where(ruling: Ruling, chosen: np.ndarray) -> dict[Key, float]:
    return dict(zip(ruling.gaps.keys_where(chosen), ruling.tightest[chosen].tolist())) if chosen.any() else {}


@dataclass
class StepContext:
    """One half of a step: the backward pass, or the update."""

    step: int
    last: bool
    terms: Terms
    candidate: Snapshot
    reference: Snapshot | None
    """The free-running reference's, if there is one."""
    drift: Measurement | None
    lone: list[Key]
    """Tensors that both should have, and only one has."""
    was_identical: bool
    settings: dict[Key, float] = field(default_factory=dict)
    """The optimizer settings that differ, with their relative gaps."""
    expected: Facts = field(default_factory=Facts)
    """The reference's facts. Without a free-running reference, the comparator fills in the anchored one's."""
    anchored: Snapshot | None = None
    """What the anchored reference held after the update."""
    anchored_equal: bool = False
    """Without a free-running reference: whether the anchored one, as it is written, gave the same bits."""

    def has_all(self, keys: Sequence[Key]) -> list[Key]:
        return [key for key in keys if key in self.candidate]

    @functools.cached_property
    def overflows(self) -> tuple[bool, bool]:
        """Whether the free-running reference overflowed, and whether the candidate did."""
        assert self.drift is not None
        gaps = self.drift.gaps
        reference = rules.overflowed(self.expected.may_overflow, gaps.reference_finite, gaps)
        return reference, rules.overflowed(self.candidate.facts.may_overflow, gaps.candidate_finite, gaps)

    @property
    def identical(self) -> bool:
        """Whether the runs have had the same bits up to and including this half of the step."""
        if not self.was_identical or self.settings or self.reference is None or self.drift is None:
            return self.was_identical and self.anchored_equal and not self.settings
        gaps, (overflowed, candidate_overflowed) = self.drift.gaps, self.overflows
        counts = ~gaps.are(*GRADIENTS) if overflowed else np.ones(len(gaps.keys), dtype=bool)
        digests = all(self.candidate.digests.get(key, own) == own for key, own in self.reference.digests.items())
        same_tensors = overflowed == candidate_overflowed and (overflowed or not self.lone)
        return same_tensors and digests and not gaps.peak[counts].any()
