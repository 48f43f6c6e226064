"""Following a tape: each tensor is noted where it differs from the leader's, and is then replaced by the leader's.

The *leader* is the job that wrote the tape. Invariants:
- No tensor is overwritten before it has been compared, so following cannot hide a difference.
- The optimizer's state is written only at the start. After that it is the follower's own, fed the leader's gradients.
- A twin keeps only sketches, since it only has to give a distance.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paritylab._core import GRADIENTS, Key, Kind
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.discovery import variables_in_reach
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler
from paritylab._instrument.shadows import Shadow
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.assembly import one_of_each
from paritylab._measure.sketch import as_real
from paritylab._measure.sums import distance
from paritylab._state import Shard, Shards, read_gradients, wrapper_prefix
from paritylab._state.deepspeed import writing_gradients
from paritylab._state.keyed import GradientOrder
from paritylab._store.entries import SAME, SKETCH, WHOLE, Entry, values_at
from paritylab._store.tape import Entries, Tape, TapedSubStep
from paritylab._store.tape_files import TapeFiles


def _overwrite(values: Tensor, target: Tensor, scale: float) -> None:
    """It writes through `.data`, since autograd would refuse a saved tensor whose version has changed."""
    values.data.copy_((target if scale == 1 else target * scale).reshape(values.shape))


def _counterparts(taped: Entries, key: Key, shard: Shard) -> list[Entry]:
    """The leader's entries from which this shard's values can be taken."""
    fitting = [entry for entry in taped.get(key, ()) if entry.region.shape == shard.region.shape]
    if shard.region.summand_of is not None and all(entry.region != shard.region for entry in fitting):
        return []  # Partial gradients cannot be recovered from their sum over ranks.
    return one_of_each(fitting, rank_and_size()[0])


def _gradient_sources(taped: TapedSubStep, key: Key, shard: Shard, final: bool | None, will_clip: bool) -> list[Entry]:
    """The leader's gradient from the same point of the step: before clipping, or as the optimizer gets it."""
    raw, clipped = (_counterparts(taped.tensors, key.as_kind(kind), shard) for kind in GRADIENTS)
    unseen_clipping = taped.headers[0]["clips_inside"]
    if will_clip:  # inside its step, as DeepSpeed does
        return raw
    if final:
        return [] if unseen_clipping and key.kind is Kind.CLIPPED else clipped or raw
    return raw if clipped or unseen_clipping or final is None else []


class Follower(Action):
    """The tape writer calls the `take_` methods, and puts the entries that they return on this job's own tape."""

    def __init__(self, job: Observer, plan: Plan, files: TapeFiles) -> None:
        self._job, self._plan, self._files, self._order = job, plan, files, GradientOrder()

    @functools.cached_property
    def leader(self) -> Tape:
        return Tape(self._plan.leader, checked=False)

    @property
    def taped(self) -> TapedSubStep | None:
        """The leader's record of the sub-step under way. None beyond the end of its tape."""
        return self.leader.substep(self._files.substeps) if self._files.substeps < self.leader.substeps else None

    def name_network(self, network: Network, others: list[Network]) -> Network:
        """The network gets the names that the leader's tape has for the one with the same parameters."""
        # A copy of the weights that only this job keeps must not take the name of one that is yet to be found.
        later = (
            {f"{variable.name}." for variable in variables_in_reach()} if isinstance(network.root, Shadow) else set()
        )
        taken = {other.prefix for other in others} | (later - {network.prefix})
        free = {prefix: names for prefix, names in self.leader.networks.items() if prefix not in taken}
        names = list(JobReader([Network(network.root)]).parameters())
        for prefix in sorted(free, key=lambda prefix: prefix != network.prefix):
            dropped, added = wrapper_prefix(names, free[prefix]), wrapper_prefix(free[prefix], names)
            if dropped or added or set(names) == set(free[prefix]):
                return Network(network.root, prefix + added, dropped)
        return network

    def run_backward(self, backward: Handler, /, *args: Any, **kwargs: Any) -> Any:
        with self._order.noting(self._job.reader):
            return backward(*args, **kwargs)

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        return {"gradient_order": self._order.names} if opening else {}

    def _exchange(self, key: Key, shard: Shard, sources: list[Entry], scale: float = 1.0, write: bool = True) -> Entry:
        """Returns an entry for the shard as it was, and with `write` gives it the values of `sources`."""
        files, rank = self._files, rank_and_size()[0]
        if twin := self._plan.twin:
            own = Entry(key, shard.region, shard.values.dtype, SKETCH, scale=scale)
            own = files.sketched(own, shard) if key.kind in (*GRADIENTS, Kind.BUFFER) or twin.of_updates else own
            if sources and sources[0].form == WHOLE and write:
                _overwrite(shard.values, values_at(sources, shard.region, rank), scale)
            return own
        own, host = files.described(key, shard, scale)
        alike = (own.region, own.dtype, own.digest, scale)
        if any((entry.region, entry.dtype, entry.digest, entry.scale) == alike for entry in sources):
            return own._replace(form=SAME)
        if not sources or sources[0].form == SKETCH:
            return files.sketched(own, shard) if key.kind is Kind.OPTIMIZER else files.stored(own, host)
        target = values_at(sources, shard.region, rank).reshape(host.shape)
        if scale == 1 and target.dtype == host.dtype and torch.equal(target, host):
            return own._replace(form=SAME)
        # In a step of several sub-steps, `gap` picks the one to judge: that in which the tensor differs most.
        own = own._replace(gap=distance(host, target) if len(self._job.optimizers) > 1 and scale == 1 else 1.0)
        own = files.stored(own, host)
        if write:
            _overwrite(shard.values, target, scale)
        return own

    @contextlib.contextmanager
    def _refreshing_copies(self, taped: Entries, state: Shards) -> Iterator[None]:
        """The model's own weights follow their masters. Any that the script has left stale stay so, and show later."""
        mastered = (slot for slot in self._job.reader.slots() if slot.parameter is not None)
        fresh = [slot for slot in mastered if Key(Kind.PARAMETER, slot.name) in state and slot.is_refreshed]
        yield
        for slot in fresh:
            for copy in slot.working_copies():
                copy = self._job.reader.placed(slot.name, copy)
                if sources := _counterparts(taped, Key(Kind.PARAMETER, slot.name), copy):
                    _overwrite(copy.values, values_at(sources, copy.region, rank_and_size()[0]), 1.0)

    def take_start(self, state: Shards) -> dict[Key, Entry]:
        taped, found = self.leader.before(self._files.substeps) if self.taped else {}, {}
        with self._refreshing_copies(taped, state):
            for key, shard in state.items():
                if sources := _counterparts(taped, key, shard):
                    found[key] = self._exchange(key, shard, sources)
                elif not self._plan.twin:
                    found[key] = self._files.whole(key, shard)
        return {} if self._plan.twin else found

    def take_state(self, state: Shards) -> list[Entry]:
        taped = self.taped.tensors if self.taped else {}
        with self._refreshing_copies(taped, state):
            entries = [self._exchange(key, shard, _counterparts(taped, key, shard)) for key, shard in state.items()]
        return [entry for entry in entries if not self._plan.twin or entry.place is not None]

    def take_gradients(self, shards: Shards, scale: float, final: bool | None) -> dict[Key, Entry]:
        """`final` is None for gradients to which a further backward pass may add. Those are left as they are."""
        if (taped := self.taped) is None:
            return {}
        skipped, found = any(header["skipped"] for header in taped.headers), {}
        with writing_gradients(self._job.reader.slots, self._job.reader.zero):
            for key, shard in shards.items():
                sources = _gradient_sources(taped, key, shard, final, self._job.substep.clips_inside)
                found[key] = self._exchange(key, shard, sources, scale, write=final is not None and not skipped)
                # A reader looks a "same" entry up under its own key, so a raw gradient cannot refer to a clipped one.
                if found[key].form == SAME and sources[0].key != key:
                    found[key] = self._files.whole(key, shard, scale)
        if final:
            self._drop_gradients(taped, shards, skipped)
        return found

    def _drop_gradients(self, taped: TapedSubStep, shards: Shards, skipped: bool) -> None:
        """Where the leader had no gradient, or skipped the step, this job's optimizer must not step either."""
        lacks = lambda n: Key(Kind.GRADIENT, n) not in taped.tensors and Key(Kind.PARAMETER, n) in taped.tensors
        lacking = {key.name for key, shard in shards.items() if skipped or (lacks(key.name) and shard.values.any())}
        for slot in self._job.reader.slots() if lacking else ():
            if slot.name in lacking and (skipped or slot.offset is None) and not slot.group:  # DeepSpeed needs its own
                slot.holder.grad = None

    def before_overflow_check(self) -> None:
        """If the leader took this step, this job must take it too, even if its own gradients have overflowed."""
        job, substep = self._job, self._job.substep
        taped = self.taped if job.live else None
        if taped is None or substep.scaler is None or substep.stepped or any(h["skipped"] for h in taped.headers):
            return
        job.before_reading()
        shards = {key: as_real(shard) for key, shard in read_gradients(job.reader).items()}
        if all(shard.values.isfinite().all() for shard in shards.values()):
            return
        scale = substep.pending_scale
        substep.packer.downloads.finish()
        for key, shard in shards.items():
            substep.overflowed[key] = self._exchange(key, shard, _counterparts(taped.tensors, key, shard), scale.value)
