"""Two jobs' histories side by side: which events correspond, and which of their values differ."""

import ast
import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from paritylab._instrument.history.events import COMPARED, Event, Leaves, Numbers
from paritylab._instrument.tracing.distances import gap, size


class Side:
    """One rank's events up to the one at which the subject was compared."""

    other: "Side"

    def __init__(self, label: str, events: list[Event]) -> None:
        self.label, self.events = label, events
        self.texts = {event.text for event in events}
        self._in_step = self._numbered(events, lambda event: None)
        self._in_round = self._numbered(events, lambda event: event.within)
        self._before_start = {event.text: event for event in events if event.step < 0}
        self._counterparts: dict[int, Event | None] = {}

    @staticmethod
    def _numbered(events: list[Event], scope: Callable[[Event], int | None]) -> tuple[list[int], dict[Any, Event]]:
        """For each event, how often its statement has run before in its step and scope; and the events by all that."""
        counts, numbers, by_key = Counter[Any](), [], {}
        for event in events:
            numbers.append(counts[key := (scope(event), event.step, event.text)])
            by_key[*key, counts[key]] = event
            counts[key] += 1
        return numbers, by_key

    def at(self, index: int | None) -> Event | None:
        return None if index is None or index >= len(self.events) else self.events[index]

    def counterpart(self, event: Event | None) -> Event | None:
        """The other side's run of the same statement: in the same step, and the same round of its loop or call."""
        if event is None:
            return None
        if event.index not in self._counterparts:
            self._counterparts[event.index] = self._matched(event)
        return self._counterparts[event.index]

    def _matched(self, event: Event) -> Event | None:
        other, own, number = self.other, (event.step, event.text), self._in_step[0][event.index]
        if around := self.counterpart(self.at(event.within)):
            found = other._in_round[1].get((around.index, *own, self._in_round[0][event.index]))
        else:
            found = other._in_step[1].get((None, *own, number))
        # A resumed job sets itself up in its first step, and the job that it is compared with long before.
        if found is None and event.step < 0 and self._before_start.get(event.text) is event and not other._before_start:
            return other._in_step[1].get((None, 0, event.text, 0))
        return found or (other._before_start.get(event.text) if event.step == number == 0 else None)

    @functools.cached_property
    def _named(self) -> dict[tuple[int, str], list[tuple[int, Leaves]]]:
        found = defaultdict(list)
        for event in self.events:
            for name, leaves in (*((n, read.leaves) for n, read in event.reads.items()), *event.writes.items()):
                found[event.step, name].append((event.index, leaves))
        return found

    def values_of(self, step: int, name: str, path: str, until: float = math.inf) -> list[Any]:
        """What it had under this name during a step, up to the event with the index `until`."""
        return [leaves[path] for at, leaves in self._named.get((step, name), ()) if path in leaves and at <= until]

    @functools.cached_property
    def tensors(self) -> dict[int, set[Numbers]]:
        """All of its tensors, by their number of elements."""
        found = defaultdict(set)
        for leaves in (leaves for each in self._named.values() for _, leaves in each):
            for value in leaves.values():
                if isinstance(value, Numbers):
                    found[math.prod(value.shape)].add(value)
        return found

    @functools.cached_property
    def rows(self) -> set[int]:
        return {row for alike in self.tensors.values() for value in alike for row in value.rows}

    def in_same_call(self, event: Event) -> Iterator[Event]:
        """The events before it in the same call of its function, the latest first."""
        while earlier := self.at(event.previous):
            yield (event := earlier)

    def spelling_out(self, name: str, value: Any) -> list[Event]:
        """The lines that only this side runs, and that have both this name and this value in them."""
        own = {event.text: event for event in self.events if event.text not in self.other.texts}
        words = lambda text: text.replace("-", "_")
        return [event for text, event in own.items() if name in words(text) and repr(value) in _literals(text)]


def _literals(text: str) -> set[str]:
    for source in (text, f"{text} pass"):  # the header of a compound statement needs a body
        with contextlib.suppress(SyntaxError):
            return {repr(node.value) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    return set()


def marks(events: list[Event]) -> list[Event]:
    return [event for event in events if event.text == COMPARED]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def distance(seen: Any, expected: Any) -> float:
    """Relative to the larger of the two. It is infinite for values that can only be equal or not."""
    if seen == expected:
        return 0.0
    if _is_number(seen) and _is_number(expected) and float in (type(seen), type(expected)):
        return abs(seen - expected) / max(abs(seen), abs(expected))
    tensors = [each for each in (seen, expected) if isinstance(each, Numbers) and each.sketch is not None]
    if len(tensors) == 1 and tensors[0].region and None in (seen, expected):  # a gradient of zeros is as good as none
        return float(np.any(tensors[0].sketch))
    if len(tensors) < 2 or math.prod(seen.shape) != math.prod(expected.shape):
        return math.inf
    actual, wanted = (torch.from_numpy(each.sketch) for each in (seen, expected))
    if seen.region and expected.region and seen.region != expected.region:
        if seen.region.whole == expected.region.whole:
            return math.inf
        actual, wanted = expected.region.of(actual), seen.region.of(wanted)
    if actual.numel() != wanted.numel():
        return math.inf
    return gap(actual, wanted) / (max(size(actual), size(wanted)) or 1)
