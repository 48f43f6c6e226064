"""Following a tape: each tensor is noted where it differs from the leader's, and is then replaced by the leader's.

The *leader* is the job that wrote the tape. Invariants:
- No tensor is overwritten before it has been compared, so following cannot hide a difference.
- The optimizer's state is written only at the start. After that it is the follower's own, fed the leader's gradients.
- Where the leader has left a parameter out, the follower keeps its own. The caller checks that they have the same bits.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from paritylab._core import GRADIENTS, Key, Kind
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.discovery import variables_in_reach
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler
from paritylab._instrument.shadows import Shadow
from paritylab._instrument.taping.exchange import Counterpart, Exchange, counterpart, overwrite
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.sketch import as_real
from paritylab._state import read_gradients, wrapper_prefix
from paritylab._state.deepspeed import writing_gradients
from paritylab._state.keyed import GradientOrder
from paritylab._store.entries import SAME, SKETCH, Entry, are_whole, values_at
from paritylab._store.summaries import Held
from paritylab._store.tape import Entries, Tape, TapedSubStep
from paritylab._store.tape_files import TapeFiles


def _counterparts(taped: Entries, held: dict[Key, Held]) -> dict[Key, Counterpart]:
    rank = rank_and_size()[0]
    return {key: counterpart(taped.get(key, []), each, rank) for key, each in held.items()}


def _gradient_sources(taped: TapedSubStep, name: str, kind: Kind, final: bool | None, will_clip: bool) -> list[Entry]:
    """The leader's gradient from the same point of the step: before clipping, or as the optimizer gets it."""
    raw, clipped = (taped.tensors.get(Key(each, name), []) for each in GRADIENTS)
    unseen_clipping = taped.headers[0]["clips_inside"]
    if will_clip:  # inside its step, as DeepSpeed does
        return raw
    if final:
        return [] if unseen_clipping and kind is Kind.CLIPPED else clipped or raw
    return raw if clipped or unseen_clipping or final is None else []


class Follower(Action):
    """The tape writer calls the `take_` methods, and puts the entries that they return on this job's own tape."""

    def __init__(self, job: Observer, plan: Plan, files: TapeFiles) -> None:
        self._job, self._plan, self._files, self._order = job, plan, files, GradientOrder()
        self._exchange = Exchange(plan, files)
        self.is_unconfirmed = False
        """Whether it takes all ranks' checksums to tell that the last update has given the leader's parameters."""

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
        if not network.prefix and self.taped:  # the trained model is no dict of weights, such as a loaded checkpoint
            taken |= set(self.taped.headers[0].get("shadows", ()))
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

    @property
    def _may_measure(self) -> bool:
        """`locate()` and `inspect()` need the tensors of their step whole."""
        return not (self._plan.probe and self._job.steps >= self._plan.steps - 1)

    def has_left_out(self, name: str) -> bool:
        """Whether the leader's tape lacks this parameter's values after the sub-step under way."""
        entries = self.taped.tensors.get(Key(Kind.PARAMETER, name), ()) if self.taped else ()
        return any(entry.form == SKETCH for entry in entries)

    @contextlib.contextmanager
    def _refreshing_copies(self, taped: Entries, state: dict[Key, Held]) -> Iterator[None]:
        """The model's own weights follow their masters. Any that the script has left stale stay so, and show later."""
        keyed = ((Key(Kind.PARAMETER, s.name), s) for s in self._job.reader.slots() if s.parameter is not None)
        mastered = [(key, slot) for key, slot in keyed if key in state and are_whole(taped.get(key, ()))]
        fresh, rank = [(key, slot) for key, slot in mastered if slot.is_refreshed], rank_and_size()[0]
        yield
        for key, slot in fresh:
            for copy in slot.working_copies():
                copy = self._job.reader.placed(slot.name, copy)
                if sources := counterpart(taped[key], Held(copy, None), rank).sources:
                    overwrite(copy.values, values_at(sources, copy.region, rank))

    def take_start(self, state: dict[Key, Held]) -> dict[Key, Entry]:
        taped = self.leader.before(self._files.substeps) if self.taped else {}
        with self._refreshing_copies(taped, state):
            found = self._exchange(state, _counterparts(taped, state), measured=False)
        return {} if self._plan.twin else found

    def take_state(self, state: dict[Key, Held]) -> dict[Key, Entry]:
        taped, twin = self.taped.tensors if self.taped else {}, self._plan.twin
        if twin and not twin.of_updates:
            state = {key: each for key, each in state.items() if key.kind is not Kind.OPTIMIZER}
        origin = lambda key: self.leader.before(self._files.substeps).get(key, []) if taped else []
        led, exchange = _counterparts(taped, state), self._exchange
        moments = {key: each for key, each in state.items() if key.kind is Kind.OPTIMIZER}
        weights = {key: each for key, each in state.items() if key.kind is not Kind.OPTIMIZER}
        with self._refreshing_copies(taped, state):
            found = exchange(moments, led) | exchange(weights, led, measured=self._may_measure, origin=origin)
        left_out = (key for key in weights if any(entry.checksum is not None for entry in taped.get(key, ())))
        self.is_unconfirmed = any(
            key in found and not (found[key].form == SAME and led[key].is_certain) for key in left_out
        )
        return found

    def take_gradients(self, held: dict[Key, Held], scale: float, final: bool | None) -> dict[Key, Entry]:
        """`final` is None for gradients to which a further backward pass may add. Those are left as they are."""
        if (taped := self.taped) is None:
            return {}
        skipped, will_clip = any(header["skipped"] for header in taped.headers), self._job.substep.clips_inside
        sources = {key: _gradient_sources(taped, key.name, key.kind, final, will_clip) for key in held}
        in_order = {key: held[key] for key in self._order.sorted(reversed(held))}
        with writing_gradients(self._job.reader.slots, self._job.reader.zero):
            write = final is not None and not skipped
            found = self._exchange(in_order, _counterparts(sources, held), scale, write, self._may_measure)
        if final:
            self._drop_gradients(taped, held, skipped)
        return {key: found[key] for key in held}

    def _drop_gradients(self, taped: TapedSubStep, held: dict[Key, Held], skipped: bool) -> None:
        """Where the leader had no gradient, or skipped the step, this job's optimizer must not step either."""
        lacks = lambda n: Key(Kind.GRADIENT, n) not in taped.tensors and Key(Kind.PARAMETER, n) in taped.tensors
        lacking = {key.name for key in held if skipped or (lacks(key.name) and held[key].shard.values.any())}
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
        held = {key: Held.of(shard) for key, shard in shards.items()}
        substep.overflowed |= self._exchange(held, _counterparts(taped.tensors, held), scale.value, measured=False)
