"""Writing a job's history with `sys.settrace`, which reports each line of the user's files as it is about to run."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from paritylab._core import Line
from paritylab._instrument.history.events import COMPARED, SUBJECT, Event, Read
from paritylab._instrument.history.statements import Access, Statement, statements_of
from paritylab._instrument.history.summaries import ABSENT, Leaf, Summaries, generator_states, resolved, values
from paritylab._instrument.observer import Observer
from paritylab._instrument.tracing.values import unseen

_MOST_RUNS = 2000
"""Between two steps, a statement's further runs are not noted. What they make then has no known origin."""
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_Leaves = dict[str, Leaf]


@dataclass
class _Call:
    caller: Event | None
    variables: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """For each variable, the event that bound it, and the value unless that is a container."""
    statement: Statement | None = None
    event: Event | None = None
    """That of `statement`. None if this run of it is not noted."""
    previous: int | None = None
    loops: list[tuple[Statement, int]] = field(default_factory=list)
    read: dict[str, tuple[Any, Any, _Leaves]] = field(default_factory=dict)
    """The objects that the statement was given, each with its place and what it held then."""


class Recorder:
    """A subclass says what the subject is. Each value's origin is settled as it is read, from what was last written."""

    def __init__(self, job: Observer, summaries: Summaries, first_step: int) -> None:
        self._job, self._summaries, self._first_step = job, summaries, first_step
        self.events: list[Event] = []
        self._calls: dict[FrameType, _Call] = {}
        self._runs: Counter[tuple[int, int]] = Counter()
        self._places: dict[Any, tuple[int, Any]] = {}
        """For each variable's name and each container's member, the last event that changed it, and to what."""
        self._memory: dict[int, int] = {}
        self._implicit: dict[str, Read] = {}
        """State that statements use without naming it: the generators and the subject."""

    def is_noted(self) -> bool:
        raise NotImplementedError

    def subject(self) -> _Leaves | None:
        """None while it cannot be read."""
        raise NotImplementedError

    def start(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:  # the script is in the middle of importing torch
            frame.f_trace, frame = self._called(frame, "call", None), frame.f_back
        sys.settrace(self._called)

    def _called(self, frame: FrameType, what: str, argument: Any) -> Any:
        code = frame.f_code
        if not statements_of(code.co_filename) or code.co_name in _INLINE:
            return None
        if self._job.busy or not self.is_noted() or get_worker_info() is not None:
            return None
        self._job.guarded(self._enter, frame)
        return self._traced

    def _traced(self, frame: FrameType, what: str, argument: Any) -> Any:
        if what == "line":
            self._job.guarded(self._reach, frame)
        elif what == "return":
            self._job.guarded(self._leave, frame, argument)
        return self._traced

    def open_event(self, frame: FrameType | None) -> Event | None:
        """That of the innermost statement under way."""
        while frame and frame not in self._calls:
            frame = frame.f_back
        return self._calls[frame].event if frame else None

    def _enter(self, frame: FrameType) -> None:
        if caller := self.open_event(frame.f_back):
            with unseen():
                self.settle(caller)
        self._calls[frame] = _Call(caller)

    def _reach(self, frame: FrameType) -> None:
        call, code = self._calls.get(frame), frame.f_code
        if call is None or (statement := statements_of(code.co_filename).get(frame.f_lineno)) is call.statement:
            return
        if call.event:
            with unseen():
                self._close(frame, call)
        call.statement, step = statement, self._job.steps - self._first_step
        self._runs[id(statement), step] += 1
        if statement is None or self._runs[id(statement), step] > _MOST_RUNS:
            return
        line = Line(code.co_filename, statement.first, code.co_name)
        caller, in_model = call.caller.index if call.caller else None, bool(self._job.depth["forward"])
        call.loops = [(loop, at) for loop, at in call.loops if loop.first < statement.first <= loop.loop_end]
        where = call.previous, caller, call.loops[-1][1] if call.loops else caller
        call.event = event = Event(len(self.events), line, statement.text, step, *where, statement.branches, in_model)
        call.loops += [(statement, event.index)] * bool(statement.loop_end)
        self.events.append(event)
        call.previous = event.index
        with unseen():
            for access in statement.reads:
                self._read(frame, call, event, access)

    def _variable(self, frame: FrameType, access: Access) -> tuple[str, Any, Any] | None:
        code = frame.f_code
        if code.co_name == "<lambda>" and access[0] not in (*code.co_names, *code.co_varnames, *code.co_freevars):
            return None  # it belongs to the rest of the statement that defines the lambda
        value = frame.f_locals.get(access[0], frame.f_globals.get(access[0], ABSENT))
        return None if value is ABSENT else resolved(access, value)

    def _read(self, frame: FrameType, call: _Call, event: Event, access: Access) -> None:
        if not (found := self._variable(frame, access)) or found[0] in call.read:
            return
        name, value, place = found
        if not (leaves := self._summaries.of(value, place)):
            return
        bound = call.variables.get(access[0])
        is_argument = bound is None and access[0] in frame.f_code.co_varnames
        if is_argument and call.caller:
            bound = call.caller.index, ABSENT
        origins = {path: self._origin(leaf, bound, self._places.get(access[0])) for path, leaf in leaves.items()}
        call.read[name], event.reads[name] = (value, place, leaves), Read(values(leaves), origins)

    def _origin(self, leaf: Leaf, *bindings: tuple[int, Any] | None) -> int | None:
        known = [self._places.get(leaf.place), *bindings] if leaf.place else bindings
        made = next((each[0] for each in known if each and (each[1] is ABSENT or each[1] == leaf.value)), None)
        return max((each for each in (made, self._memory.get(leaf.memory)) if each is not None), default=None)

    def _note(self, event: Event, leaves: _Leaves, before: _Leaves) -> None:
        """A statement that this one has called may have made the change, and then keeps it."""
        for path, leaf in leaves.items():
            if path in before and before[path].value == leaf.value:
                continue
            if leaf.place and self._places.get(leaf.place, (0, ABSENT))[1] != leaf.value:
                self._places[leaf.place] = event.index, leaf.value
            if leaf.memory and path in before and before[path].memory == leaf.memory:
                self._memory[leaf.memory] = max(event.index, self._memory.get(leaf.memory, 0))

    def _close(self, frame: FrameType, call: _Call) -> None:
        event, statement = call.event, call.statement
        assert event is not None and statement is not None
        self.settle(event)
        for name, (value, place, before) in call.read.items():
            if values(leaves := self._summaries.of(value, place)) != event.reads[name].leaves:
                event.writes[name] = values(leaves)
                self._note(event, leaves, before)
        for access in statement.binds if frame.f_code.co_name != "<lambda>" else ():
            if found := self._variable(frame, access):
                leaves = self._summaries.of(*found[1:])
                event.writes[found[0]] = values(leaves)
                self._note(event, leaves, {})
                if len(access) == 1:
                    own = leaves[""].value if "" in leaves else ABSENT
                    call.variables[access[0]] = self._places[access[0]] = event.index, own
        call.event, call.read = None, {}

    def _leave(self, frame: FrameType, returned: Any) -> None:
        if (call := self._calls.pop(frame, None)) is None or (event := call.event) is None:
            return
        with unseen():
            self._close(frame, call)
            leaves = self._summaries.of(returned) if returned is not None else {}
        if leaves and call.caller:
            self._note(event, leaves, {})
            name, event.writes["return"] = f"{frame.f_code.co_name}()", values(leaves)
            count = self._runs[id(call.caller), hash(name)] = self._runs[id(call.caller), hash(name)] + 1
            read = Read(values(leaves), dict.fromkeys(leaves, event.index))
            call.caller.reads[name if count == 1 else f"call {count} of {name}"] = read

    def settle(self, event: Event | None) -> None:
        """Puts the changes of the generators and the subject, since they were last looked at, down to this event."""
        states = {name: {"": Leaf(state, None)} for name, state in generator_states().items()}
        for name, leaves in (states | ({} if (own := self.subject()) is None else {SUBJECT: own})).items():
            before, now = self._implicit.get(name), values(leaves)
            if before is None:
                self._implicit[name] = Read(now, {path: self.last_origin(leaf) for path, leaf in leaves.items()})
            elif before.leaves != now:
                self._implicit[name] = Read(now, dict.fromkeys(now, event and event.index))  # type: ignore[arg-type]
                if event:
                    event.reads.setdefault(name, before)
                    event.writes[name] = now
                    self._memory |= {leaf.memory: event.index for leaf in leaves.values() if leaf.memory}

    def last_origin(self, leaf: Leaf) -> int | None:
        """For a tensor that was not being watched: the last statement that changed it, or a container's hold on it."""
        holding = (index for index, value in self._places.values() if leaf.memory and value == leaf.value)
        return self._memory.get(leaf.memory) or min(holding, default=None)

    def mark(self, given: Any = ABSENT) -> None:
        """Notes that the subject is compared now. It is `given` if it is no state, but an argument of this call."""
        event = self.open_event(sys._getframe())
        with unseen():
            self.settle(event)
            leaves = {} if given is ABSENT else values(self._summaries.of(given))
        read = Read(leaves, dict.fromkeys(leaves, event and event.index)) if leaves else self._implicit.get(SUBJECT)  # type: ignore[arg-type]
        line, step = event.line if event else Line("", 0, ""), self._job.steps - self._first_step
        self.events.append(Event(len(self.events), line, COMPARED, step, reads={SUBJECT: read or Read({}, {})}))
