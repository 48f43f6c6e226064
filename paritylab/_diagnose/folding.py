"""Keeping one finding for each cause, with its downstream effects folded under it."""

import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum, auto

from paritylab._core import Key, Kind
from paritylab._diagnose.describe import effects
from paritylab._diagnose.patterns import Pattern
from paritylab._result import Finding

Rule = Callable[..., object]
"""A function of `_judge.rules`, whose name a finding keeps."""


class Stage(Enum):
    """The parts of a step that are anchored, and so judged, on their own."""

    BACKWARD = auto()
    CARRIED = auto()
    CLIPPING = auto()
    UPDATE = auto()


_BEFORE_GRADIENTS = {kind.phase for kind in (Kind.START, Kind.INPUT, Kind.OUTPUT)}
_MOST_FINDINGS = 20


class Findings:
    """Departures are grouped by stage. Within a stage, a tensor that has departed before is not new.

    The first departure always makes a finding, so nothing here can change a verdict.
    """

    def __init__(self) -> None:
        self._all: list[Finding] = []
        self._changed: set[int] = set()
        self._accused: dict[Key, int] = {}
        self._broad: dict[Stage, tuple[int, int]] = {}
        self._latest: dict[Stage, tuple[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def is_known(self, stage: Stage, key: Key, step: int) -> bool:
        """Whether a departure of this tensor would be put down to a finding already made."""
        ongoing = stage in self._broad and self._broad[stage][1] >= step - 1
        return key in self._accused or ongoing or len(self._all) >= _MOST_FINDINGS

    def add(self, finding: Finding, rule: Rule) -> int:
        """Returns its number, which the other methods take as a `cause`."""
        self._all.append(dataclasses.replace(finding, rule=rule.__name__))
        self._changed.add(len(self._all) - 1)
        return len(self._all) - 1

    def spoil(self, stage: Stage, cause: int, step: int) -> None:
        """Put this stage's departures down to the finding number `cause`, until a step passes without any."""
        self._broad[stage] = cause, step

    def fold(self, keys: list[Key], cause: int) -> None:
        finding = self._all[cause]
        new = [key for key in keys if key not in self._accused]
        self._accused |= dict.fromkeys(new, cause)
        labels = effects([key for key in new if key.shown != (finding.phase, finding.tensor)])
        listed = set(finding.effects) if labels else set()
        if added := [label for label in labels if label not in listed]:
            self._all[cause] = dataclasses.replace(finding, effects=(*finding.effects, *added))
            self._changed.add(cause)

    def report(
        self, stage: Stage, step: int, departed: Mapping[Key, Rule], total: int, explain: Callable[[list[Key]], Finding]
    ) -> None:
        """Record one step's departures out of `total` tensors. `explain` is called with those that are new."""
        if not (keys := list(departed)):
            return
        news = [key for key in keys if not self.is_known(stage, key, step)]
        if not news:
            cause = self._broad[stage][0] if stage in self._broad else self._accused.get(keys[0], len(self._all) - 1)
        else:
            finding = explain(news)
            cause, last_step = self._latest.get(stage, (-1, -2))
            # A fault near its limit crosses it in different tensors at different steps.
            same = last_step >= step - 5 and cause >= 0 and _alike(self._all[cause], finding)
            if not same and stage is Stage.BACKWARD and (earlier := self._wrong_weight_behind(finding)) is not None:
                cause, same = earlier, True
                self.spoil(stage, cause, step)
            cause = cause if same else self.add(finding, departed[news[0]])
        self.fold(keys, cause)
        self._latest[stage] = cause, step
        upstream = self.spoils_forward(cause) or self._all[cause].phase == Kind.LOSS.phase
        if upstream or 2 * len(keys) > total or self._broad.get(stage, (-1,))[0] == cause:
            self.spoil(stage, cause, step)

    def _wrong_weight_behind(self, finding: Finding) -> int | None:
        """For a backward pass that fits no pattern: the finding about a parameter that it may follow from.

        The reference is given the wrong parameter, but the candidate may compute with another copy of it. That shows in
        the parameter's own module, or in the very next pass.
        """
        if Pattern(finding.signature) not in (Pattern.UNKNOWN, Pattern.STALE):
            return None
        for key, cause in self._accused.items():
            is_near = key.name.rpartition(".")[0] == finding.module or self._all[cause].step == finding.step - 1
            if key.kind is Kind.PARAMETER and is_near:
                return cause
        return None

    def latest(self, stage: Stage, step: int) -> int | None:
        """The number of the finding that explains this stage's departures at this step. None if there were none."""
        cause, last_step = self._latest.get(stage, (None, None))
        return cause if last_step == step else None

    def spoils_forward(self, cause: int) -> bool:
        """Whether this finding affects later forward passes. A wrong recomputation does, through the generator."""
        found = self._all[cause]
        return found.phase in _BEFORE_GRADIENTS or Pattern(found.signature) is Pattern.RECOMPUTED_DIFFERENTLY

    def amend(self, describe: Callable[[Finding], Finding]) -> None:
        """For what only later steps can tell about a finding."""
        for index, finding in enumerate(self._all):
            if (amended := describe(finding)) is not finding:
                self._all[index] = amended
                self._changed.add(index)

    def take_changed(self) -> list[Finding]:
        changed, self._changed = sorted(self._changed), set()
        return [self._all[index] for index in changed]


def _alike(earlier: Finding, later: Finding) -> bool:
    if earlier.phase == Kind.OUTPUT.phase and Pattern(later.signature) is Pattern.UNKNOWN:
        return True
    if earlier.signature != later.signature or earlier.phase != later.phase:
        return False
    return earlier.ratio is None or later.ratio is None or abs(earlier.ratio - later.ratio) < abs(earlier.ratio - 1) / 4
