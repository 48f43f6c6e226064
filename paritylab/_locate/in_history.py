"""From the trail of a wrong value to a place. A line is named only if the histories show that it made the value."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

from paritylab._core import Key, Kind, Line, Place
from paritylab._core.secrets import redacted, secrets_in
from paritylab._core.site import Direction, Part
from paritylab._diagnose.known_causes import LOCAL_NORM
from paritylab._instrument.history.events import COMPARED, SUBJECT, Event, History, Numbers
from paritylab._locate.afterwards import AGREES
from paritylab._locate.histories import Side, distance, marks
from paritylab._locate.origins import Difference, Stop, Trail, TrailFinder
from paritylab._result import Finding, place_named

_PER_BATCH = (Kind.INPUT, Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT)
_PARTS: dict[Kind, Part] = {Kind.INPUT: "input", Kind.OUTPUT: "loss", Kind.LOSS: "loss"}
_PARTS |= {Kind.SETTING: "optimizer", Kind.OPTIMIZER: "optimizer"}
_MOST_SUSPECTS = 8


def _gap(seen: Event, expected: Event) -> float:
    actual, wanted = seen.reads[SUBJECT].leaves, expected.reads[SUBJECT].leaves
    return max((distance(actual.get(path), wanted.get(path)) for path in actual | wanted), default=0.0)


def _compared(candidate: History, reference: History, least: float) -> tuple[Event, Event, float] | None:
    """The first time that the subject differed when it was compared, or failing that the last time, with the gap."""
    seen, expected = marks(candidate.events), marks(reference.events)
    if not seen or not expected or not seen[-1].reads[SUBJECT].leaves:
        return None
    pairs = list(zip(seen, expected))
    if len(seen) != len(expected):  # a side's only mark is at the optimizer, and the other's first is before clipping
        pairs = [*pairs[: len(pairs) > 1], (seen[-1], expected[-1])]
    gaps = [(*pair, _gap(*pair)) for pair in pairs]
    return next((each for each in gaps if not each[2] <= least), gaps[-1])


@dataclass
class InHistory:
    finding: Finding
    key: Key
    at_start: bool
    resumed: bool
    other_split: bool
    unit: float
    """The rounding unit of the run."""
    other_commands: bool
    """Whether the sides were given other flags or variables."""
    secrets: frozenset[str] = frozenset()

    def place(self, candidates: list[History], references: list[History]) -> Place | None:
        """None if the histories show nothing. Afterwards, `shared` has the lines that the reference runs too."""
        self.shared: set[Line] = set()
        tolerance = max(min(self.finding.error / 100, 1e-4), 16 * self.unit if self.unit < 1e-5 else self.unit)
        least = min(tolerance, AGREES * self.finding.error)
        pairs = [(own, references[own.rank % len(references)]) for own in candidates if references]
        found = [(pair, roots) for pair in pairs if (roots := _compared(*pair, least))]
        if not found:
            return None
        (candidate, reference), (seen, expected, gap) = max(found, key=lambda each: each[1][2])
        # A follower's tensors are overwritten once they are compared. Its inputs are not.
        until = lambda mark: None if self.key.kind is Kind.INPUT else mark.index + 1
        self._own = own = Side("candidate", candidate.events[: until(seen)])
        own.other = other = Side("reference", reference.events[: until(expected)])
        other.other = own
        self.shared = {event.line for event in own.events if event.text in other.texts}
        self._split = self.other_split and self.key.kind in _PER_BATCH
        is_state = self.key.kind not in (Kind.INPUT, Kind.OUTPUT, Kind.LOSS, Kind.SETTING)
        of_subject = AGREES * min(gap, 1) if is_state else least
        self._finder = finder = TrailFinder(
            tolerance, of_subject, self._split, self.resumed, self.key.kind is Kind.GRADIENT
        )
        start = finder.differences(own, seen, expected)
        if self._split and not is_state:
            start = [each for each in start if each.seen.computed or not other.rows.issuperset(each.seen.rows)]
            start = [each._replace(name="", other_origin=None) for each in start]
        if not start and self.key.kind is Kind.SETTING:  # the same values, but for other parameters
            origin = next(iter(seen.reads[SUBJECT].origins.values()))
            start = [Difference(own, seen, SUBJECT, "", None, None, origin)]
        return self._of_trail(finder.follow(start)) if start else None

    # Words

    def _name(self, difference: Difference) -> str:
        if difference.name in (SUBJECT, ""):
            kind = self.key.kind
            return "the loss" if kind is Kind.OUTPUT else place_named(*self.key.shown)
        name = difference.name + difference.path
        return name if name.endswith(" generator") else f"`{name}`"

    def _values(self, difference: Difference) -> str:
        seen, expected = (difference.seen, difference.expected)[:: 1 if difference.side is self._own else -1]
        if isinstance(seen, Numbers) and isinstance(expected, Numbers):
            if seen.shape != expected.shape and not self._split:
                return f" (of shape {list(seen.shape)}, against {list(expected.shape)} in the reference)"
            return f" (off by {off:.3g})" if (off := distance(seen, expected)) < math.inf else ""
        if not difference.is_shown or isinstance(seen, Numbers) or isinstance(expected, Numbers):
            return ""
        shown = (f"{each:.7g}" if type(each) is float else repr(each)[:80] for each in (seen, expected))
        name = re.sub(r"\W+", "_", difference.name + difference.path).strip("_")
        if any(secrets_in((), {name: each}) for each in (seen, expected) if isinstance(each, str)):
            return ""
        return redacted(" ({}, against {} in the reference)".format(*shown), self.secrets)

    def _wrong(self, difference: Difference) -> str:
        return self._name(difference) + self._values(difference)

    def _place(self, cause: str, event: Event | None = None, suspects: Any = (), **more: Any) -> Place:
        kind, finding, stack = self.key.kind, self.finding, list[Line]()
        part: Part = "start" if self.at_start else _PARTS.get(kind, "loop")
        direction: Direction | None = "backward" if kind is Kind.GRADIENT else "update"
        direction = None if part in ("start", "input", "loss") or kind is Kind.SETTING else direction
        if event and event.in_model:
            part, direction = "module", "forward"
        while event:
            stack.append(event.line)
            event = self._own.at(event.caller) if event.line.function != "<module>" else None
        lines = dict.fromkeys(each.line for each in suspects if each.line not in stack[:1])
        part = part if stack or more or part in ("start", "input") else "unknown"
        more |= {"stack": tuple(stack), "suspects": tuple(lines)[:_MOST_SUSPECTS]}
        more |= {"error": finding.error, "limit": finding.limit}
        return Place(step=finding.step, part=part, direction=direction, cause=cause, **more)

    # The kinds of trail

    def _in_its_place(self, side: Side, event: Event) -> Event | None:
        """The other side's own statement at the same point, if there is just one that has to do with this one."""
        other = side.other
        before = next(filter(None, map(side.counterpart, side.in_same_call(event))), None)
        if (start := before or side.counterpart(side.at(event.caller))) is None:
            return None
        found, previous = [], before.index if before else None
        for each in other.events[start.index + 1 :]:
            if each.previous == previous and each.text != COMPARED and (before or each.caller == start.index):
                if other.counterpart(each):
                    break
                found.append(each)
                previous = each.index
        related = [each for each in found if _names(each) & _names(event) and each.text not in side.texts]
        return related[0] if len({each.line for each in related}) == 1 else None

    def _other_writer(self, gave: Difference) -> Event | None:
        """The reference's statement that last wrote the subject, if the candidate has no such statement."""
        writer = self._own.other.at(gave.other_origin) if gave.name == SUBJECT else None
        return writer if writer and writer.text not in self._own.texts else None

    def _of_own(self, stops: list[Stop]) -> Place:
        stops = sorted(stops, key=lambda stop: stop.event.index if stop.event else 0)
        events = [stop.event for stop in stops if stop.event]
        shown = [stop for stop in stops if stop.gave.is_shown]
        is_unclear = self._split and len({event.line for event in events}) > 1 and shown[:1] != stops[:1]
        if not shown or shown[0].gave.is_doubtful or is_unclear:
            cause = f"The wrong value, {self._wrong(stops[-1].gave)}, comes from lines that only the candidate runs."
            return self._place(f"{cause} Which of them is at fault could not be shown.", None, events)
        event, gave = shown[0]
        assert event is not None
        earlier = [each for each in events if each.index < event.index]
        other = self._in_its_place(self._own, event) or self._other_writer(gave)
        if event.text in self._own.other.texts:
            cause = f"The reference does not run this line at this point. Running it changes {self._wrong(gave)}."
        else:
            cause = f"Only the candidate runs this line. It makes {self._name(gave)} differ{self._values(gave)}."
        # Lines that were edited together, as when steps are counted from 1, may be at fault only together.
        inputs = self._finder.differences(self._own, event, other) if other and not self._split else []
        for each in [each for each in inputs if not each.path and not each.name.endswith(")")][:1]:
            cause += f" It reads {self._wrong(each)}, which was already different."
            earlier += filter(None, [self._own.at(each.origin)])
        return self._place(cause, event, earlier, counterpart=other and other.line)

    def _of_omitted(self, stop: Stop) -> Place | None:
        event, gave = stop
        assert event is not None
        if own := self._in_its_place(gave.side, event):
            cause = f"At this point the reference changes {self._wrong(gave)}. The candidate runs this line instead."
            return self._place(cause, own, counterpart=event.line)
        if event.branches:  # it changes nothing itself
            return None
        cause = f"The reference changes {self._name(gave)} on a line that the candidate does not run at this point."
        return self._place(cause, None, counterpart=event.line)

    def _of_ends(self, ends: list[Stop], branches: list[Stop]) -> Place | None:
        numbers = [stop for stop in ends if not isinstance(stop.gave.seen, Numbers) and stop.gave.name != SUBJECT]
        for _, gave in numbers:  # such as a default in add_argument, or in a function's signature
            name = (gave.name + gave.path).replace("['", ".").removesuffix("']").rpartition(".")[2]
            if len(found := gave.side.spelling_out(name, gave.seen)) == 1 and gave.side is self._own:
                return self._place(f"Only the candidate runs this line, which sets {self._wrong(gave)}.", found[0])
        given = [stop for stop in numbers if stop.gave.reader.text != COMPARED and not stop.gave.is_doubtful]
        if given and len({stop.gave.reader.line for stop in given}) == 1:
            (source, gave), own = given[0], self._own
            reader = gave.reader if gave.side is own else gave.side.counterpart(gave.reader)
            cause = f"Both sides run this line, but {self._name(gave)} was already different{self._values(gave)}."
            cause += f" It comes from line {source.line.number}." if source else ""
            ran = {event.line for event in own.other.events}
            guarded = [each for each in branches if each.gave.side is own and each.event and each.event.line not in ran]
            if guarded and reader and reader.line in ran:
                why = f"Only the candidate runs this line, since {self._name(gave)} differs{self._values(gave)}."
                return self._place(f"{why} It changes {self._wrong(guarded[0].gave)}.", guarded[0].event)
            repeats = [each for each in branches if each.gave.side is own and each.event and each.gave.name == SUBJECT]
            if repeats and reader and self.other_split:  # the number of ranks may differ, but not what it does here
                why = f"The candidate runs this line more often, since {self._name(gave)} differs{self._values(gave)}."
                return self._place(f"{why} It changes {self._wrong(repeats[0].gave)}.", repeats[0].event, [reader])
            # Sides that split the batch differently also differ in numbers that are right, such as that of the ranks.
            if self.other_commands and not (self.resumed or self.other_split):
                return self._place(cause, reader, is_shared=True)
            cause += " Check that the resume restores it." * self.resumed
            cause += " That may be right, since the sides split the batch differently." * self.other_split
            return self._place(cause, None, filter(None, [reader, source if gave.side is own else None]))
        if len(ends) > 1 and len({stop.event and stop.event.line for stop in ends}) > 1:
            names = ", ".join(dict.fromkeys(self._wrong(stop.gave) for stop in ends[:4]))
            readers = [stop.gave.reader for stop in ends if stop.gave.side is self._own]
            return self._place(
                f"Both sides run these lines, on values that were already different: {names}.", None, readers
            )
        return self._of_end(ends[0]) if ends and not branches else None

    def _of_end(self, stop: Stop) -> Place | None:
        event, gave = stop
        if self.resumed and (self.at_start or self.key.kind is Kind.SETTING):
            cause = (
                f"No line of the resumed job was seen to restore {self._wrong(gave)}. Check what it saves and loads."
            )
            return dataclasses.replace(self._place(cause), part="start", direction=None)
        if event is None or self._split or gave.side is not self._own:
            return None
        if gave.name == SUBJECT and self.finding.known_cause == LOCAL_NORM:
            return self._place(
                f"The gradient is right before this line, and wrong after it. {self.finding.cause}", event
            )
        cause = (
            f"{self._wrong(gave)} first differs after the line marked ?, which both sides run on values that agree. "
            "It may come from what that line calls or loads, such as a library, a file or a DataLoader's worker."
        )
        return self._place(cause[0].upper() + cause[1:], None, [event])

    def _of_trail(self, trail: Trail) -> Place | None:
        own = [stop for stop in trail.own if stop.gave.side is self._own]
        if any(not stop.gave.by_graph for stop in own):
            return self._of_own([stop for stop in own if not stop.gave.by_graph])
        omitted = [stop for stop in trail.own if stop.gave.side is not self._own]
        # However the batch is split, a gradient has to be cleared.
        clears = lambda gave: gave.name == SUBJECT and not distance(gave.seen, None)
        if omitted and not omitted[0].gave.is_doubtful and (not self._split or clears(omitted[0].gave)):
            return self._of_omitted(omitted[0])
        if trail.swapped and not self._split:
            (event, gave), earlier = trail.swapped[0]
            cause = f"The sides run these two lines in opposite order, which changes {self._wrong(gave)}."
            return self._place(cause, None, [earlier, event])
        # Any trail of a gradient passes backward(), which ends it only if it leads no further.
        ends = [stop for stop in trail.ends if stop.gave.name != SUBJECT]
        if own and not ends:
            return self._of_own(own)
        return None if self._split else self._of_ends(ends or trail.ends, trail.branches)


def _names(event: Event) -> set[str]:
    return {name.partition(".")[0] for name in (*event.reads, *event.writes)}
