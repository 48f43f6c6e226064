"""Judging two recordings as two sides, once they are aligned."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from paritylab._backends.jobs.recorded import RecordedSide
from paritylab._compare.drift import DriftComparator
from paritylab._compare.loop import ComparisonLoop
from paritylab._compare.resuming import loaded_and_saved, resumed_after
from paritylab._compare.starts import check_shapes, judge_loaded, without_lone_networks
from paritylab._compare.state import ComparisonState
from paritylab._core import FormatError, RecipeError, World, counted, listed
from paritylab._judge import Reason
from paritylab._judge.policy import SAME_CHECKPOINT
from paritylab._judge.rules.inputs import Header, other_model_input
from paritylab._launch.job import Event, Ready, Stepped
from paritylab._measure import Meter, Snapshot
from paritylab._result import StepRecord
from paritylab._state import renamed, wrapper_prefix
from paritylab._store.headers import remember_rows
from paritylab._store.layouts import Match, inferred_layouts
from paritylab._store.naming import matching_prefixes
from paritylab._store.recording import Folders, Recording
from paritylab._store.waiting import Waiter


def _renamer(names: Mapping[str, str], prefix: str = "") -> Any:
    return lambda name: renamed(name, names).removeprefix(prefix)


def described(reference: dict[str, str], candidate: dict[str, str]) -> dict[str, Any]:
    """Fields of `About`, from what the reference's and the candidate's jobs said of themselves."""
    shared = {name: value for name, value in reference.items() if candidate.get(name) == value}
    both = {name: f"{reference.get(name, 'none')} / {candidate.get(name, 'none')}" for name in reference | candidate}
    differing = [name for name in both if name not in shared]
    return {"reference": reference, "candidate": candidate, "differing": differing, "environment": both | shared}


def _place_split_model(split: Recording, whole: Recording) -> None:
    """Stages and experts that each rank numbers from 0 get the names of the tensors with their starting values."""
    if whole.shapes.keys() - split.shapes.keys():
        by_digest = defaultdict(list)
        for name, digest in whole.start_digests()[0].items():
            by_digest[digest].append(Match(name))
        ranks = [{name: by_digest[digest] for name, digest in own.items()} for own in split.start_digests()]
        split.layouts = inferred_layouts(ranks, list(whole.start_digests()[0]))


def _resumed_after(straight: Recording, start: Snapshot) -> tuple[int, bool]:
    return resumed_after(Meter(start.world), straight.state_before, straight.steps, start)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordingComparison:
    """A source of events for a Run."""

    reference: Folders
    candidate: Folders
    twin: Folders | None = None
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    steps: int | None = None
    precision: str | None = None
    waiter: Waiter | None = None
    """Waits for steps that are not there yet."""

    def command(self, command: str) -> None:
        """Recordings cannot be paused."""

    def stop(self) -> None:
        if self.waiter:
            self.waiter.stop()

    def _opened(self, folders: Folders) -> Recording:
        return self.waiter.open(folders) if self.waiter else Recording(folders)

    def _has(self, recording: Recording, step: int) -> bool:
        while step >= recording.steps:
            if damage := recording.damage:
                raise damage
            if recording.ended or not self.waiter or not self.waiter.await_growth(recording):
                return False
            recording.refresh()
        if self.waiter:
            self.waiter.waiting = ""
        return True

    def events(self) -> Iterator[Event]:
        try:
            yield from self._events()
        except (FormatError, OSError):
            if self.waiter:
                self.waiter.check_unreplaced()  # new bytes at the old places look like corruption
            raise

    def _steps(self, pair: "_Pair") -> Iterator[int]:
        """Yields each step once all recordings have it."""
        for step in itertools.islice(itertools.count(pair.first_step), self.steps):
            if not all(self._has(side.recording, step - side.first_step) for side in pair.sides):
                return
            pair.match_networks()
            yield step

    def _events(self) -> Iterator[Event]:
        reference, candidate = self._opened(self.reference), self._opened(self.candidate)
        pair = _Pair(reference, candidate, self.twin and self._opened(self.twin), self)
        yield Ready(pair.about())
        for record in pair.loop.run(self._steps(pair)):
            if self.waiter and not self.steps:
                yield Ready({"steps": max(pair.loop.steps_done, pair.available)})
            yield Stepped(record, last=False)
        done = pair.loop.steps_done
        for side in pair.sides[:2] if self.waiter and done != self.steps else ():
            self._has(side.recording, pair.first_step + done - side.first_step)  # one has ended: does the other go on?
        if not done:
            both = f"{pair.reference!r} and {pair.candidate!r}"
            raise FormatError(f"The recordings have no finished step in common: {both}.")
        yield Stepped(pair.closing(done), last=True)


class _Pair:
    def __init__(self, reference: Recording, candidate: Recording, twin: Any, replay: RecordingComparison) -> None:
        self.reference, self.candidate, self.replay = reference, candidate, replay
        if twin and twin.about["twin"] != "True":
            raise FormatError(f"{twin.name} is no twin. Record the reference again with `record --twin`.")
        recordings = list(filter(None, (reference, candidate, twin)))
        self._mixed = len({recording.version for recording in recordings}) > 1
        for recording in recordings:
            recording.first_updates_only = self._mixed
        if reference.ranks != candidate.ranks:
            _place_split_model(*sorted((reference, candidate), key=lambda recording: -recording.ranks))
        expected, given = list(reference.shapes), {name: _renamer(replay.names)(name) for name in candidate.shapes}
        seen = list(given.values())
        if taken := [name for name, count in Counter(seen).items() if count > 1]:
            both = " and ".join(name for name, new in given.items() if new == taken[0])
            raise RecipeError(f"`names` gives the candidate's {both} the same name, {taken[0]}. Rename the other too.")
        further = tuple({**reference.networks, **candidate.networks})
        expected, seen = ([name for name in names if not name.startswith(further)] for names in (expected, seen))
        self._wrapper = wrapper_prefix(seen, expected)
        self.match_networks()
        by_rank = reference.differing_by_rank() if reference.ranks == candidate.ranks > 1 else frozenset()
        for recording in filter(None, (reference, twin)):
            recording.rename, recording.by_rank = _renamer({}, wrapper_prefix(expected, seen)), by_rank
        shown = set(map(reference.rename, by_rank))
        candidate.by_rank = frozenset(name for name in given if candidate.rename(name) in shown)
        labelled = zip(("reference", "candidate", "twin"), filter(None, (reference, candidate, twin)))
        self.sides = [RecordedSide(label, recording, replay.precision) for label, recording in labelled]
        self.state = ComparisonState(Meter(World.alone()))
        other_input = lambda: other_model_input(*self._headers(), self._earlier_rows)
        comparator = DriftComparator(self.state, self.sides[2] if twin else None, other_input, self._headers)
        self.loop = ComparisonLoop(
            state=self.state,
            reference=self.sides[0],
            candidate=self.sides[1],
            comparator=comparator,
            review=lambda _: remember_rows(self._earlier_rows, self.sides[1].headers),
        )
        self._earlier_rows: set[int] = set()
        self._align()

    def match_networks(self) -> None:
        matches = matching_prefixes(self.candidate.networks, self.reference.networks)
        names = {seen.rstrip("."): expected.rstrip(".") for seen, expected in matches.items()}
        self.candidate.rename = _renamer(names | dict(self.replay.names), self._wrapper)

    def _headers(self) -> tuple[list[Header], list[Header]]:
        return self.sides[1].headers, self.sides[0].headers

    def _align(self) -> None:
        """Either recording may be a run that resumed partway through the other."""
        reference, candidate = self.sides[:2]
        expected, seen = reference.start(), candidate.start()
        check_shapes(seen, expected, may_convert=False)
        self.first_step, exact, straight, resumed = 0, True, reference, [candidate]
        if expected.shapes.keys() & seen.shapes.keys():
            self.first_step, exact = _resumed_after(self.reference, seen.state)
            if not self.first_step:
                self.first_step, exact = _resumed_after(self.candidate, expected.state)
                straight, resumed = candidate, [reference, *self.sides[2:]]
        for side in resumed:
            side.first_step = self.first_step
        expected, seen = reference.start_at(self.first_step), candidate.start_at(self.first_step)
        further = [*self.reference.networks, *map(self.candidate.rename, self.candidate.networks)]
        seen, expected = without_lone_networks(seen, expected, further)
        self.loop.begin(self.first_step, seen, expected, judged=not self.first_step)
        if not self.first_step:
            return
        remarks = self.state.remarks
        remarks.notes.append(f"The {resumed[0].label} resumes at step {self.first_step} of the other run.")
        if exact:
            loaded, saved = loaded_and_saved(*((seen, expected) if straight is reference else (expected, seen)))
            judge_loaded(self.state, self.first_step, self.loop.terms, loaded, saved, apart=SAME_CHECKPOINT)
        else:
            remarks.unchecked.append(
                "What the resume loaded: it comes from a checkpoint of another run than the one recorded."
            )
        for step in range(self.first_step):
            remember_rows(self._earlier_rows, straight.recording.read(step)[1])

    def _length(self, side: RecordedSide) -> int:
        return side.recording.steps + side.first_step - self.first_step

    @property
    def available(self) -> int:
        return min(map(self._length, self.sides))

    def about(self) -> dict[str, Any]:
        return described(self.reference.about, self.candidate.about) | {
            "steps": self.replay.steps or self.available,
            "coarsest_format": self.loop.terms.coarse,
            "owners": {str(rank): names for rank, names in self.candidate.owners.items()},
            "notes": ["The limits come from how far the twin has drifted."] * (len(self.sides) > 2),
        }

    def closing(self, done: int) -> StepRecord:
        record = self.loop.close()
        record.remarks.unchecked += [remark for twin in self.sides[2:] for remark in twin.unread()]
        if self._mixed:
            record.remarks.unchecked.append(
                "Further networks and optimizers, and what changes after an update: one recording is of version 1."
            )
        for side in self.sides[:2]:
            if names := listed(side.recording.unread):
                record.remarks.doubts.append(Reason.UNREAD(side=side.label, names=names))
        longest = self.replay.steps or max(map(self._length, self.sides[:2]))
        for side in self.sides:
            if self._length(side) < longest:
                how = "ends" if side.recording.ended else "is truncated, or still being written,"
                sizes = {"has": self._length(side), "asked": counted(longest, "step"), "steps": done}
                record.remarks.doubts.append(Reason.RECORDING_ENDS(side=side.label, how=how, **sizes))
            elif not side.recording.ended and not self.replay.steps:
                record.remarks.unchecked.append(
                    f"Any steps after the first {done}: the {side.label}'s recording is truncated, "
                    "or still being written."
                )
        return record
