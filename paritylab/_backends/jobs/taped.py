"""A tape as a side. Its tensors stay on the disk until one is measured."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritylab._backends.jobs.recorded import declared_by
from paritylab._compare.side import Start
from paritylab._core import GRADIENTS, LOSS, Gaps, Key, Kind, World
from paritylab._judge.rules.inputs import Header
from paritylab._measure import Facts, Holding, Meter, Snapshot, Trace
from paritylab._measure.assembly import one_of_each
from paritylab._measure.sketch import SIZE, is_small, sketches
from paritylab._measure.snapshot import in_model_order
from paritylab._state import Region, Shard
from paritylab._store.entries import SAME, SKETCH, Entry
from paritylab._store.headers import facts_of, joined_headers
from paritylab._store.naming import differing_by_rank, on_rank
from paritylab._store.tape import Entries, Tape


class _OnDemand(dict[tuple[Key, int], Tensor]):
    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def __missing__(self, place: tuple[Key, int]) -> Tensor:
        own, rank = self._entries[place[0]], place[1]
        if not _is_sketch(own):
            return next(entry for entry in own if entry.rank == rank).values()
        self[place] = total = _sketch(own, rank)
        return total


def _is_sketch(entries: list[Entry]) -> bool:
    return any(each.form == SKETCH for entry in entries for each in (entry, *entry.sources))


def _sketch(entries: list[Entry], rank: int) -> Tensor:
    """A sketch of the whole tensor, with this rank's replica in it."""
    terms = [
        entry.values() if _is_sketch([entry]) else sketches([Shard(entry.values(), entry.region)])[0]
        for entry in one_of_each(entries, rank)
    ]
    return sum(terms[1:], terms[0])


def _replicas_agree(entries: Sequence[Entry]) -> bool:
    return len({(entry.region, entry.digest) for entry in entries}) == len({entry.region for entry in entries})


def _sketch_holdings(entries: list[Entry]) -> list[Holding]:
    first = entries[0]
    region = Region(first.region.shape if is_small(first.region) else (SIZE,))
    return [Holding(e.rank, region, first.dtype, True, 0) for e in ([first] if _replicas_agree(entries) else entries)]


class TapedSnapshot(Snapshot):
    def __init__(self, entries: Entries, facts: Facts | None = None) -> None:
        self.entries, facts = entries, facts or Facts()
        whole = lambda own: [Holding(entry.rank, entry.region, entry.dtype, True, 0) for entry in own]
        layout = {key: _sketch_holdings(own) if _is_sketch(own) else whole(own) for key, own in entries.items()}
        super().__init__(World.alone(), layout, _OnDemand(entries), facts)
        self.sketches = frozenset(k for k, own in entries.items() if _is_sketch(own) and not is_small(own[0].region))

    def only(self, keys: Iterable[Key]) -> "TapedSnapshot":
        return TapedSnapshot({key: self.entries[key] for key in keys if key in self.entries}, self.facts)

    def with_loss(self) -> "TapedSnapshot":
        whole = TapedSnapshot(self.entries, self.facts)
        whole.layout = {LOSS: [Holding(0, Region(()), torch.float64, True, 0)]} | self.layout
        whole.values[LOSS, 0] = torch.tensor(self.facts.loss or 0.0, dtype=torch.float64)
        return whole

    def as_the_optimizer_sees(self) -> "TapedSnapshot":
        """The snapshot with clipped gradients in the place of raw ones."""
        clipped = {key.as_kind(Kind.GRADIENT): self.entries[key] for key in self.keys(Kind.CLIPPED)}
        rest = {key: own for key, own in self.entries.items() if key.kind is not Kind.CLIPPED}
        return TapedSnapshot(rest | clipped, self.facts)

    def sketched_on_demand(self) -> Snapshot:
        return _Sketches(self)

    def sketched(self, keys: Iterable[Key]) -> Snapshot:
        """Sketches of these tensors. They are made one by one, so that only one whole tensor is in memory at a time."""
        sketch = lambda key: self.values[LOSS, 0] if key == LOSS else _sketch(self.entries[key], 0)
        versions = {key: {0: sketch(key)} for key in keys if key in self}
        return Snapshot.on_rank_0(self.world, versions, self.facts)


class _Sketches(Snapshot):
    """Sketches of an earlier step, made on demand, since only a diagnosis asks for them."""

    def __init__(self, source: TapedSnapshot) -> None:
        super().__init__(source.world, {}, {}, source.facts)
        self._source = source

    def tensor(self, key: Key) -> Tensor | None:
        return self._source.sketched([key]).tensor(key)


def _bits(entries: Sequence[Entry]) -> set[Any]:
    return {(entry.rank, entry.region, entry.dtype, entry.digest, entry.scale) for entry in entries}


def _have_the_same_bits(seen: list[Entry], expected: list[Entry]) -> bool:
    if _bits(seen) == _bits(expected):
        return True
    return any(
        all(entry.form == SAME and _bits(entry.sources) == _bits(others) for entry in own) and _replicas_agree(others)
        for own, others in ((seen, expected), (expected, seen))
    )


class TapeMeter(Meter):
    """A meter for tapes. Tensors whose digests agree are not read from the disk at all."""

    def __init__(self) -> None:
        super().__init__(World.alone())

    @staticmethod
    def equal_keys(candidate: Snapshot, reference: Snapshot, keys: Iterable[Key]) -> list[Key]:
        if not (isinstance(candidate, TapedSnapshot) and isinstance(reference, TapedSnapshot)):
            return []
        seen, expected = candidate.entries, reference.entries
        return [k for k in keys if k in seen and k in expected and _have_the_same_bits(seen[k], expected[k])]

    def __call__(self, candidate: Snapshot, reference: Snapshot, keys: Sequence[Key], **options: object) -> Gaps:
        known = {}
        for key in self.equal_keys(candidate, reference, keys):
            shards = one_of_each(reference.entries[key], 0)  # type: ignore[attr-defined]
            norm = math.hypot(*(shard.norm for shard in shards))
            if math.isfinite(norm) and all(shard.region.summand_of is None for shard in shards):
                known[key] = norm, math.prod(shards[0].region.shape)
        rest = super().__call__(candidate, reference, [key for key in keys if key not in known], **options)
        if not known:
            return rest
        norms, counts = np.array(list(known.values())).T
        return rest.joined(Gaps.of(list(known), norm=norms, count=counts)).only(keys)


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

    def traces(self, step: int) -> list[Trace]:
        """The module traces of the step's first sub-step. Later ones compute with weights that it has updated."""
        return self.tape.substep(self.substeps(step)[0]).traces()

    def _named(self, name: str, rank: int) -> str:
        return on_rank(name, rank) if name in self.by_rank else name

    def leave_out_idle_copies(self, other: "TapedSide") -> None:
        """A copy of the weights that never changes, and that the other side lacks, is a checkpoint or the like."""
        first, last = self.tape.substep(0), self.tape.substep(self.tape.substeps - 1)
        lone = {prefix for rank in first.headers for prefix in rank.get("shadows", ())} - other.tape.networks.keys()
        digests = lambda held, prefix: [e.digest for key in held if key.name.startswith(prefix) for e in held[key]]
        self._left_out = tuple(each for each in lone if digests(first.start, each) == digests(last.tensors, each))

    def _is_ignored(self, name: str) -> bool:
        if patterns := [each for each in self._ignore if fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*")]:
            self.ignored[name] = patterns
        return bool(patterns)

    def resolved(self, own: Entries, sources: Entries) -> Entries:
        """The entries under the comparison's names. A follower's "same" entries get the leader's as their sources."""
        found: Entries = {}
        for key, entries in own.items():
            if key.name.startswith(self._left_out) or self._is_ignored(key.name):
                continue
            of_leader = sources.get(key, [])
            for entry in entries:
                alone = key.name in self.by_rank
                named = key._replace(name=on_rank(key.name, entry.rank)) if alone else key
                if entry.form == SAME:
                    entry = entry._replace(sources=[each for each in of_leader if each.rank == entry.rank or not alone])
                found.setdefault(named, []).append(entry)
        return found

    def state_before(self, substep: int) -> Entries:
        return self.resolved(self.tape.before(substep), {})

    def tensors(self, substep: int) -> Entries:
        of_leader = self.leader.substep(substep).tensors if self.leader else {}
        return self.resolved(self.tape.substep(substep).tensors, of_leader)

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
