"""Comparing a follower's tensors with the leader's where they live, noting what differs, and overwriting them.

A follower's tape is small, since it holds sums in place of values. Only the tensors that look suspect are kept whole,
for the diagnosis to look at. No verdict depends on which those are.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paritylab._core import GRADIENTS, Key, Kind
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.assembly import one_of_each
from paritylab._measure.batching import chunk_for, uploaded_beside
from paritylab._measure.sketch import is_small
from paritylab._measure.sums import CANDIDATE_ODD, DD, PEAK, RR, SS, Pair, Sums, Wanted, combined
from paritylab._store import summaries
from paritylab._store.entries import SAME, SKETCH, WHOLE, Entry, are_whole, replicas_agree, values_at
from paritylab._store.summaries import Held
from paritylab._store.tape_files import TapeFiles

_KEPT_SHARE, _KEPT_BYTES = 0.1, 1 << 18
"""Each time, suspects are kept whole until they take this share of the tensors, or this much if that is more."""
_PADDING = 1e-3
_JUMP = 4.0
"""A tensor is a suspect if its error has grown this much since the step before."""
_FAR_OFF = 1e-4
"""Suspects that are off by this share are kept first, and in order, since a finding names the first that departs."""


class Counterpart(NamedTuple):
    """What the leader's tape has for one of this rank's shards."""

    sources: list[Entry]
    """One entry for each region. Empty if this shard's values cannot be taken from them."""
    is_certain: bool = True
    """Whether all of the leader's replicas agree, so that one measurement serves for all."""


def overwrite(values: Tensor, target: Tensor, scale: float = 1.0) -> None:
    """It writes through `.data`, since autograd would refuse a saved tensor whose version has changed."""
    values.data.copy_((target if scale == 1 else target * scale).reshape(values.shape))


def counterpart(entries: list[Entry], held: Held, rank: int) -> Counterpart:
    region = held.shard.region
    if len(entries) == 1 and entries[0].region == region:
        return Counterpart(entries)
    fitting = [entry for entry in entries if entry.region.shape == region.shape]
    if region.summand_of is not None and all(entry.region != region for entry in fitting):
        return Counterpart([])  # Partial gradients cannot be recovered from their sum over ranks.
    return Counterpart(one_of_each(fitting, rank), replicas_agree(fitting))


def gradient_errors(entries: list[Entry]) -> dict[str, Any]:
    """For the live view: the error of all gradients together, and the worst one's with its name."""
    gradients = [entry for entry in entries if entry.key.kind is Kind.GRADIENT]
    measured = [entry for entry in gradients if entry.sums and entry.sums[DD]]
    total = math.hypot(*(entry.norm for entry in gradients))
    # A gradient that is truly zero is all error, so each norm is padded.
    padded = lambda entry: math.sqrt(entry.sums[DD]) / (math.sqrt(entry.sums[RR]) + _PADDING * total or 1)
    worst = max(((padded(entry), entry.key.name) for entry in measured), default=(0.0, ""))
    return {"error": math.sqrt(sum(entry.sums[DD] for entry in measured)) / (total or 1), "worst": worst}


class Exchange:
    def __init__(self, plan: Plan, files: TapeFiles) -> None:
        self._plan, self._files = plan, files
        self._errors: dict[Key, float] = {}
        self._equal: dict[Key, tuple[int, ...]] = {}
        """The digests with which a tensor was found equal by its values, so that a frozen one is read only once."""

    def __call__(
        self,
        held: dict[Key, Held],
        led: Mapping[Key, Counterpart],
        scale: float = 1.0,
        write: bool = True,
        measured: bool = True,
        origin: Callable[[Key], list[Entry]] | None = None,
    ) -> dict[Key, Entry]:
        """Entries for the shards as they were. With `write`, they then get the values that the leader's tape has.

        Unless they may be `measured`, all that differ are stored whole. Slopes of parameters are taken from `origin`.
        """
        self._rank, self._held, self._led, self._scale = rank_and_size()[0], held, led, scale
        self._digests = dict(zip(held, summaries.digests(list(held.values()))))
        same = {key: entry for key in held if (entry := self._as_the_leaders(key))}
        differing = [key for key in held if key not in same]
        taped = [key for key in differing if are_whole(led[key].sources)]
        if self._plan.twin:
            found = self._of_twin(same)
        else:
            found = same | self._differences(differing, taped, measured, origin)
            found |= self._with_spans(same, origin) if origin else {}
        for key in taped if write else ():
            if key not in found or found[key].form != SAME:
                overwrite(held[key].shard.values, self._target(key), scale)
        self._held = {}  # the job frees its gradients, and so must this
        return {key: found[key] for key in held if key in found}

    def _target(self, key: Key) -> Tensor:
        return values_at(self._led[key].sources, self._held[key].shard.region, self._rank)

    def _against(self, key: Key) -> str:
        kind = self._led[key].sources[0].key.kind
        return "" if kind is key.kind else kind.value

    def _fingerprint(self, key: Key) -> tuple[int, ...]:
        return self._digests[key], *(entry.digest for entry in self._led[key].sources)

    def _as_the_leaders(self, key: Key) -> Entry | None:
        (values, region), digest, scale = self._held[key].shard, self._digests[key], self._scale
        for source in self._led[key].sources:
            if source.digest == digest and (source.region, source.dtype, source.scale) == (region, values.dtype, scale):
                more = (scale, 1.0, source.checksum, (), self._against(key))
                return Entry(key, region, values.dtype, SAME, digest, source.norm, None, 0, *more)
        return None

    def _stored(self, keys: list[Key], form: str) -> dict[Key, Entry]:
        held = {key: self._held[key] for key in keys}
        return self._files.stored(held, form, self._scale, [self._digests[key] for key in keys])

    def _left_out(self, keys: list[Key]) -> dict[Key, Entry]:
        """Entries for the parameters that the leader has left out. Their checksums show whether they are the same."""
        held = {key: self._held[key] for key in keys if any(e.checksum is not None for e in self._led[key].sources)}
        return self._files.with_checksums(held, [self._digests[key] for key in held])

    def _of_twin(self, same: dict[Key, Entry]) -> dict[Key, Entry]:
        """A twin only has to give distances, and to show that it is still on the leader's weights."""
        assert self._plan.twin is not None
        if self._plan.twin.of_updates:
            return self._stored(list(self._held), SKETCH)
        found = self._stored([key for key in self._held if key.kind in (*GRADIENTS, Kind.BUFFER)], SKETCH)
        found |= {key: entry for key, entry in same.items() if entry.checksum is not None}
        return found | self._left_out([key for key in self._held if key not in same])

    def _differences(
        self, keys: list[Key], taped: list[Key], measured: bool, origin: Callable[[Key], list[Entry]] | None
    ) -> dict[Key, Entry]:
        held, led, found = self._held, self._led, self._left_out(keys)
        found |= self._equal_as_before(taped)
        rows = self._measure([key for key in taped if key not in found], origin)
        equal = [key for key, row in rows.items() if not row[PEAK] and self._is_stored_alike(key)]
        self._equal |= {key: self._fingerprint(key) for key in equal if key.kind not in GRADIENTS}
        found |= self._same_by_values(equal)
        usable = lambda key: (
            key.kind is not Kind.BUFFER and led[key].is_certain and held[key].shard.region.summand_of is None
        )
        rows = {key: row for key, row in rows.items() if usable(key)} if measured else {}
        rest, kept = [key for key in keys if key not in found], self._suspects(rows)
        # The optimizer's state is the follower's own, so only its start is needed whole.
        is_sketched = lambda key: measured and (key.kind is Kind.OPTIMIZER or (key in rows and key not in kept))
        found |= self._stored(list(filter(is_sketched, rest)), SKETCH)
        lone = {key: held[key] for key in rest if key not in found and not (led[key].sources or key.kind in GRADIENTS)}
        found |= self._files.stored_once(lone)
        found |= self._stored([key for key in rest if key not in found], WHOLE)
        return found | {key: found[key]._replace(sums=row, against=self._against(key)) for key, row in rows.items()}

    def _is_stored_alike(self, key: Key) -> bool:
        source = self._led[key].sources[0]
        return self._scale == source.scale == 1 and source.dtype == self._held[key].shard.values.dtype

    def _same_by_values(self, keys: list[Key]) -> dict[Key, Entry]:
        held = [self._held[key] for key in keys]
        return {
            key: Entry(key, region, values.dtype, SAME, self._digests[key], norm, against=self._against(key))
            for key, ((values, region), _), norm in zip(keys, held, summaries.norms(held))
        }

    def _equal_as_before(self, keys: list[Key]) -> dict[Key, Entry]:
        return self._same_by_values([key for key in keys if self._equal.get(key) == self._fingerprint(key)])

    def _with_spans(self, same: dict[Key, Entry], origin: Callable[[Key], list[Entry]]) -> dict[Key, Entry]:
        """Another shard of such a parameter may differ, and this one's change is then part of its span."""
        moved = lambda entry: all(before.digest != entry.digest for before in origin(entry.key))
        keys = [
            key
            for key, entry in same.items()
            if key.kind is Kind.PARAMETER and entry.region.start and entry.checksum is None and moved(entry)
        ]
        return {key: same[key]._replace(sums=row) for key, row in self._measure(keys, origin).items()}

    @torch.no_grad()
    def _measure(self, keys: list[Key], origin: Callable[[Key], list[Entry]] | None) -> dict[Key, list[float]]:
        """The sums of each that is finite on both sides."""
        limit, scale = chunk_for(each.shard.values for each in self._held.values()), self._scale
        sums, owners = Sums(Wanted(), limit), []
        for number, key in enumerate(keys):
            values, region = self._held[key].shard
            if not values.numel():
                continue
            before = origin(key) if origin and key.kind is Kind.PARAMETER else []
            has_origin = are_whole(before) and before[0].region.shape == region.shape
            on_host = [self._target(key), *([values_at(before, region, self._rank)] if has_origin else [])]
            for own, target, *start in uploaded_beside(values, on_host, limit):
                own = own if scale == 1 else own.to(torch.promote_types(own.dtype, torch.float32)) / scale
                sums.add(Pair(*((own, target) if self._plan.is_candidate else (target, own)), *start))
                owners.append(number)
        table = combined(sums.rows(), np.array(owners, dtype=int), len(keys))
        is_sound = np.isfinite(table).all(axis=1) & ~table[:, CANDIDATE_ODD:PEAK].any(axis=1)
        return {key: row for key, row, sound in zip(keys, table.tolist(), is_sound) if sound}

    def _suspects(self, rows: dict[Key, list[float]]) -> set[Key]:
        errors = {key: math.sqrt(row[DD] / (row[SS] or 1)) for key, row in rows.items()}
        kept = {key for key in rows if is_small(self._held[key].shard.region)}
        jumped = [key for key in rows if key not in kept and errors[key] > _JUMP * self._errors.get(key, 0.0)]
        self._errors |= {key: errors.get(key, 0.0) for key in self._held}
        room = max(_KEPT_SHARE * sum(each.shard.values.nbytes for each in self._held.values()), _KEPT_BYTES)
        for key in sorted(jumped, key=lambda key: -min(errors[key], _FAR_OFF)):
            size = self._held[key].shard.values.nbytes
            if room > 0 and (size <= room or errors[key] > _FAR_OFF):
                kept.add(key)
                room -= size
        return kept
