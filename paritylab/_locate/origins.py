"""Following a wrong value back through two jobs' histories, to the statement that made it.

From the point at which the subject was compared, each value that differs from the other side's leads to the statement
that wrote it, and from there to the values that this one read. The trail ends at a statement whose inputs all agree.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paritylab._instrument.history.events import SUBJECT, Event, Numbers, Read
from paritylab._locate.histories import Side, distance

NOTHING: Any = type("Nothing", (), {})()
"""In place of the other side's value, where it has none to compare with."""
_MOST_LEAVES = 4
"""Of one variable, the differing members that are followed."""


class Difference(NamedTuple):
    side: Side
    reader: Event
    name: str
    path: str
    seen: Any
    """The value on `side`."""
    expected: Any
    origin: int | None
    other_origin: int | None = None
    is_doubtful: bool = False
    """It was reached through an object's attribute that the statement may never have used."""
    by_graph: bool = False
    """Its value agrees. It is followed because the wrong gradient has passed through it."""

    @property
    def is_shown(self) -> bool:
        return self.expected is not NOTHING


class Stop(NamedTuple):
    """A statement on the trail, with the wrong value that it gave."""

    event: Event | None
    """None if nothing was seen to write the value."""
    gave: Difference


@dataclass
class Trail:
    own: list[Stop] = field(default_factory=list)
    """Statements that only one side runs at that point."""
    ends: list[Stop] = field(default_factory=list)
    """Statements that both sides run on values that agree."""
    swapped: list[tuple[Stop, Event]] = field(default_factory=list)
    """A statement that comes after another on this side, and before it on the other side."""
    branches: list[Stop] = field(default_factory=list)
    """Statements that are run because a condition on the trail came out differently."""


class TrailFinder:
    def __init__(
        self, tolerance: float, subject_tolerance: float, other_split: bool, resumed: bool, of_gradient: bool
    ) -> None:
        """With an `other_split` of the batch, most values differ anyway, and only rows of data can be held together."""
        self._tolerance, self._subject_tolerance = tolerance, subject_tolerance
        self._other_split, self._resumed, self._of_gradient = other_split, resumed, of_gradient

    def _differs(self, side: Side, name: str, seen: Any, expected: Any) -> bool:
        if self._other_split and name != SUBJECT:
            return isinstance(seen, Numbers) and (seen.computed or not side.other.rows.issuperset(seen.rows))
        return not distance(seen, expected) <= (self._subject_tolerance if name == SUBJECT else self._tolerance)

    def _in_pair(self, side: Side, event: Event, name: str, own: Read, other: Read) -> Iterator[Difference]:
        for path, seen in own.leaves.items():
            expected = other.leaves.get(path, next(iter(other.leaves.values()), None) if name == SUBJECT else NOTHING)
            if expected is not NOTHING and self._differs(side, name, seen, expected):
                expected = NOTHING if self._other_split and getattr(seen, "computed", False) else expected
                other_origin = other.origins.get(path, next(iter(other.origins.values()), None))
                yield Difference(side, event, name, path, seen, expected, own.origins[path], other_origin)

    def _alone(self, side: Side, event: Event, name: str, own: Read) -> Iterator[Difference]:
        """The other side does not run this statement, so its values of that name, or all its tensors, stand in."""
        for path, seen in own.leaves.items():
            named, is_tensor = side.other.values_of(event.step, name, path), isinstance(seen, Numbers)
            alike = side.other.tensors.get(math.prod(seen.shape), ()) if is_tensor and name != SUBJECT else ()
            if (named or is_tensor) and all(
                self._differs(side, name, seen, each) for each in (*named, *alike, NOTHING)
            ):
                is_shown = bool(seen.rows and not seen.computed) if self._other_split and is_tensor else bool(named)
                expected = next(reversed(named), None) if is_shown or (named and name == SUBJECT) else NOTHING
                yield Difference(side, event, name, path, seen, expected, own.origins[path])

    def differences(self, side: Side, event: Event, counterpart: Event | None) -> list[Difference]:
        found: list[Difference] = []
        for name, own in event.reads.items():
            if counterpart is None:
                found += list(self._alone(side, event, name, own))[:_MOST_LEAVES]
            elif name in counterpart.reads or self._other_split:
                other = counterpart.reads.get(name, own)
                found += list(self._in_pair(side, event, name, own, other))[:_MOST_LEAVES]
        return found

    def _counterpart(self, side: Side, event: Event) -> Event | None:
        return side.counterpart(event) or (event if self._other_split and event.text in side.other.texts else None)

    def _onward(self, difference: Difference, trail: Trail) -> Difference | None:
        """The difference itself, unless this side's value is an old one that only the other side has changed since."""
        side, other = difference.side, difference.side.other
        made, changed = side.at(difference.origin), other.at(difference.other_origin)
        if changed is None or self._resumed or (same := side.counterpart(made)) is changed:
            return difference
        # Later on, the reference is given the candidate's values, so having them then shows nothing.
        had = other.values_of(made.step, difference.name, difference.path, changed.index) if made else ()
        is_old = made is None or any(not self._differs(side, difference.name, difference.seen, each) for each in had)
        is_old = is_old or bool(made and same and made.writes == same.writes)
        if (earlier := other.counterpart(changed)) is None and is_old:
            reader = side.counterpart(difference.reader) or changed
            turned = {"seen": difference.expected, "expected": difference.seen, "other_origin": None}
            return difference._replace(side=other, reader=reader, origin=changed.index, **turned)
        if made and same and earlier and same.index < changed.index and earlier.index < made.index:
            trail.swapped.append((Stop(made, difference), earlier))
            return None
        if earlier and is_old and (made is None or made.index < earlier.index):  # here, that line changed nothing
            return difference._replace(origin=earlier.index)
        return difference

    def _why_it_runs(self, stop: Stop) -> tuple[Stop, list[Difference]]:
        """For a statement that the other side has too: the condition or the call at which the two sides' ways part."""
        side, event = stop.gave.side, stop.event
        assert event is not None
        while True:
            alone = [event]
            for earlier in side.in_same_call(event):
                if counterpart := side.counterpart(earlier):
                    decides = [each for each in alone if each.branches and each.text not in side.other.texts]
                    both = (
                        (side, earlier, counterpart)
                        if side.label == "candidate"
                        else (side.other, counterpart, earlier)
                    )
                    found = self.differences(*both) if earlier.branches and not decides else []
                    return stop._replace(event=[event, *decides][-1]), found
                alone.append(earlier)
            if (caller := side.at(event.caller)) is None:  # the two histories have nothing in common up to here
                return stop._replace(gave=stop.gave._replace(is_doubtful=True)), []
            if side.counterpart(caller):
                return stop._replace(event=event), []
            event = caller

    def _graph_inputs(self, side: Side, event: Event) -> Iterator[Difference]:
        """A loss can have the right value and a wrong gradient, as with advantages whose mean is zero."""
        if side.label == "reference" or self._other_split:
            return
        for name, (leaves, origins) in event.reads.items():
            for path, seen in leaves.items():
                if isinstance(seen, Numbers) and seen.computed:
                    yield Difference(side, event, name, path, seen, NOTHING, origins[path], by_graph=True)

    def follow(self, start: list[Difference]) -> Trail:
        trail, waiting, visited = Trail(), deque(start), set()
        while waiting:
            if (gave := self._onward(waiting.popleft(), trail)) is None:
                continue
            side, event = gave.side, gave.side.at(gave.origin)
            if event is None and not gave.by_graph:
                trail.ends.append(Stop(None, gave))
            if event is None or (visit := (side.label, event.index, gave.is_shown, gave.seen)) in visited:
                continue
            visited.add(visit)
            counterpart = self._counterpart(side, event)
            found = [] if side.label == "reference" else self.differences(side, event, counterpart)
            if passed := [each for each in found if each.seen == gave.seen and each.origin != event.index]:
                found = [each if each.is_shown else each._replace(expected=gave.expected) for each in passed]
            elif counterpart is None and not (gave.by_graph and event.in_model):
                stop, conditions = Stop(event, gave), list[Difference]()
                if event.text in side.other.texts:
                    stop, conditions = self._why_it_runs(stop)
                    found = conditions
                (trail.branches if conditions else trail.own).append(stop)
                found = [each._replace(is_doubtful=bool(each.path) and not conditions) for each in found]
            elif not found and not gave.by_graph:
                trail.ends.append(Stop(event, gave))
            if not found and (gave.by_graph or (gave.name == SUBJECT and self._of_gradient)) and not event.in_model:
                found = list(self._graph_inputs(side, event))
            # A tensor or number that differs says more than an attribute of some object beside it.
            plain = [each for each in found if not each.path or isinstance(each.seen, Numbers)]
            found = plain if any(not each.name.endswith("()") for each in plain) else found
            waiting += [each._replace(is_doubtful=each.is_doubtful or gave.is_doubtful) for each in found]
        return trail
