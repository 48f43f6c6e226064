"""A tape as a side. Its tensors stay on the disk until one is measured."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from paritylab._backends.jobs.recorded import declared_by
from paritylab._backends.jobs.taped_snapshot import TapedSnapshot
from paritylab._compare.side import Start
from paritylab._core import GRADIENTS, Key, Kind
from paritylab._core.memory import without_collecting
from paritylab._judge.rules.inputs import Header
from paritylab._measure import Snapshot, Trace
from paritylab._measure.snapshot import in_model_order
from paritylab._store.entries import SAME, Entry
from paritylab._store.headers import facts_of, joined_headers
from paritylab._store.naming import differing_by_rank, on_rank
from paritylab._store.tape import Entries, Tape


def _with_sources(entry: Entry, of_leader: Entries) -> Entry:
    return (
        Entry._make((*entry[:-1], of_leader.get(entry.source_key, ()))) if entry.form == SAME or entry.sums else entry
    )


class TapedSide:
    def __init__(
        self, label: str, tape: Tape, precision: str | None, ignore: Sequence[str], leader: Tape | None = None
    ) -> None:
        """A follower's tape refers to its `leader`'s. `precision` is a coarser format that could not be seen."""
        self.label, self.tape, self.leader, self._precision = label, tape, leader, precision
        self._ignore, self._left_out = ignore, tuple[str, ...]()
        self.ignored: dict[str, list[str]] = {}
        """Each name that has been left out so far, with the patterns that fit it."""
        self.first_step = 0
        """The number, in the comparison, of the tape's first step."""
        self.by_rank: frozenset[str] = frozenset()
        self.with_optimizer = True
        """Whether updates include the optimizer's state. A fixed tolerance cannot judge its sketches."""
        self.headers: list[Header] = []
        self.as_written: dict[str, str] = {}
        """The `about` of the script as it is written, if this run was made to compute in another format."""
        self._latest: tuple[object, Entries] = None, {}
        self.look_at(0)

    @property
    def about(self) -> dict[str, str]:
        return self.opening[0]["about"]

    @property
    def has_one_seed(self) -> bool:
        """Whether all its ranks were given the same seed, as they always were for a tape of version 1."""
        return bool(self.opening[0].get("one_seed", True))

    def substeps(self, step: int) -> range:
        return (self.leader or self.tape).substeps_of(step - self.first_step)

    def look_at(self, step: int) -> None:
        substeps = [self.tape.substep(number) for number in self.substeps(step)]
        self.headers = [functools.reduce(joined_headers, own) for own in zip(*(each.headers for each in substeps))]
        clips = self.headers[0]["clips_inside"] or any(key.kind is Kind.CLIPPED for t in substeps for key in t.tensors)
        if step == self.first_step:
            self.opening = substeps[-1].headers
            """Each rank's header of the first step, which has the fields that are written only once."""
        passes, losses = self.headers[0]["backward_passes"], [header.get("losses", 0) for header in self.headers]
        if not losses[0]:  # an early pipeline stage has no loss, and its rank may run several stages
            passes = max(losses) or passes
        declared = declared_by(self.about, self.tape.ranks, self._precision, self.opening[0].get("declared"))
        self.declared = dataclasses.replace(
            declared,
            microbatches=max(passes, 1),
            clips=clips,
            optimizer=" + ".join(sorted(declared.optimizer.split(" + "))),
            smooth=all(header["smooth"] for header in self.opening),
        )

    def twin(self, tape: Tape, step: int) -> "TapedSide":
        """A twin of this follower, with its own tape, positioned at that step."""
        twin = copy.copy(self)
        twin.tape = tape
        twin.look_at(step)
        return twin

    def traces(self, step: int) -> Callable[[], list[Trace]]:
        """Reads the module traces of the step's first sub-step. Later ones compute with weights that it has updated."""
        return self.tape.substep(self.substeps(step)[0]).traces

    def _named(self, name: str, rank: int) -> str:
        return on_rank(name, rank) if name in self.by_rank else name

    def leave_out_idle_copies(self, other: "TapedSide") -> None:
        """A copy of the weights that never changes, and that the other side lacks, is a checkpoint or the like."""
        if not (
            lone := {prefix for rank in self.opening for prefix in rank.get("shadows", ())} - {*other.tape.networks}
        ):
            self._left_out = ()
            return
        first, last = self.tape.substep(0), self.tape.substep(self.tape.substeps - 1)
        digests = lambda held, prefix: [e.digest for key in held if key.name.startswith(prefix) for e in held[key]]
        self._left_out = tuple(each for each in lone if digests(first.start, each) == digests(last.tensors, each))

    def _is_ignored(self, name: str) -> bool:
        if patterns := [each for each in self._ignore if fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*")]:
            self.ignored[name] = patterns
        return bool(patterns)

    @without_collecting()
    def resolved(self, own: Entries, sources: Entries) -> Entries:
        """The entries under the comparison's names. A follower's entries get the leader's as their sources."""
        found: Entries = {}
        for key, entries in own.items():
            if key.name.startswith(self._left_out) or (self._ignore and self._is_ignored(key.name)):
                continue
            if key.name not in self.by_rank:
                found[key] = [_with_sources(entry, sources) for entry in entries] if sources else entries
                continue
            for entry in (_with_sources(entry, sources) for entry in entries):
                alone = entry._replace(sources=[each for each in entry.sources if each.rank == entry.rank])
                found[key._replace(name=on_rank(key.name, entry.rank))] = [alone]
        return found

    def state_before(self, substep: int) -> Entries:
        return self.resolved(self.tape.before(substep), {})

    def tensors(self, substep: int) -> Entries:
        asked = self.tape, substep, self.by_rank, self._left_out
        if self._latest[0] != asked:  # a step asks several times
            of_leader = self.leader.substep(substep).tensors if self.leader else {}
            self._latest = asked, self.resolved(self.tape.substep(substep).tensors, of_leader)
        return self._latest[1]

    def starts(self, step: int) -> Entries:
        found: Entries = {}
        for substep in self.substeps(step):
            found |= self.resolved(self.tape.substep(substep).start, self.leader.before(substep) if self.leader else {})
        return found

    def differing_by_rank(self) -> frozenset[str]:
        own = (entry for entries in self.starts(self.first_step).values() for entry in entries)
        return differing_by_rank((e.key.name, e.region, e.digest) for e in own if e.key.kind is Kind.PARAMETER)

    def start_of(self, entries: Entries) -> Start:
        ties, kinds = ({k: v for h in self.opening for k, v in h[part].items()} for part in ("ties", "modules"))
        owners = {rank: [self._named(name, rank) for name in h["owned"]] for rank, h in enumerate(self.opening)}
        shapes = {key.name: own[0].region.shape for key, own in entries.items() if key.kind is Kind.PARAMETER}
        return Start(TapedSnapshot(entries), ties, owners, shapes, kinds, convertible=False)

    def start(self) -> Start:
        return self.start_of(self.starts(self.first_step))

    def resume(self, step: int, check: Callable[[Snapshot, Snapshot], None] | None = None) -> None:
        """A resumed job makes a tape of its own."""

    def snapshot(self, step: int, kinds: Sequence[Kind], substep_of: dict[Key, int] | None = None) -> TapedSnapshot:
        """Each tensor as the last sub-step left it, or as `substep_of` says."""
        found: Entries = {}
        for substep in self.substeps(step):
            own = self.tensors(substep).items()
            found |= {k: each for k, each in own if k.kind in kinds and (substep_of or {}).get(k, substep) == substep}
        gradients = [key for key in reversed(found) if key.kind in GRADIENTS]  # the last defined is nearest the loss
        ordered = {key: found[key] for key in [*gradients, *in_model_order(found)]}
        return TapedSnapshot(ordered, facts_of(self.headers, self._named))

    def backward(self, step: int) -> TapedSnapshot:
        self.look_at(step)
        return self.snapshot(step, (*GRADIENTS, Kind.BUFFER)).with_loss()

    def update(self, step: int) -> TapedSnapshot:
        return self.snapshot(step, (Kind.PARAMETER, Kind.BUFFER, *[Kind.OPTIMIZER] * self.with_optimizer))

    def with_same_weights(self, start: Start) -> Start:
        """A follower's start, once it has taken the leader's parameters."""
        assert isinstance(start.state, TapedSnapshot) and self.leader is not None
        of_leader = self.resolved(self.leader.before(0), {})
        taken = {key: of_leader[key] for key in start.state.keys(Kind.PARAMETER) if key in of_leader}
        return dataclasses.replace(start, state=TapedSnapshot(start.state.entries | taken))

    def unread(self) -> list[str]:
        return [f"In the {self.label}: {remark}" for remark in self.tape.remarks]
