"""The job that follows a tape: each of its tensors is noted where it differs from the tape's, then replaced by it."""

from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core.keys import Key, Kind
from paritylab._measure.sketch import as_real
from paritylab._measure.sums import distance
from paritylab._recording.recorder.facts import rank_and_size
from paritylab._recording.recorder.networks import JobReader, Network
from paritylab._recording.taping.entries import SAME, SKETCH, Entry, one_of_each, values_at
from paritylab._recording.taping.plan import Plan
from paritylab._recording.taping.tape import Entries, Tape, TapedTurn
from paritylab._recording.taping.taper import Taper
from paritylab._state import Piece
from paritylab._state.keyed import Pieces, read_gradients
from paritylab._state.names import is_a, wrapper_prefix


def overwrite(values: Tensor, target: Tensor, scale: float = 1.0) -> None:
    """Through `.data`, since a graph that saved the tensor must not refuse it."""
    values.data.copy_((target if scale == 1 else target * scale).reshape(values.shape))


class Follower(Taper):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._tape: Tape | None = None

    @property
    def leader(self) -> Tape:
        self._tape = self._tape or Tape(self._plan.leader, checked=False)
        return self._tape

    @property
    def _theirs(self) -> TapedTurn | None:
        return self.leader.turn(self.writer.turns) if self.writer.turns < self.leader.turns else None

    def _about_to_call(self, module: nn.Module, with_gradients: bool) -> None:
        if with_gradients and is_a(module, "DeepSpeedEngine"):
            self._plan.report(cannot_follow=True)
            self._ending.halt()
        super()._about_to_call(module, with_gradients)

    def _network_met(self, network: Network, others: list[Network] | None = None) -> None:
        """Under the names that the tape has for it."""
        taken = {other.prefix for other in (self._networks if others is None else others)}
        free = {prefix: names for prefix, names in self.leader.networks.items() if prefix not in taken}
        names = list(JobReader([Network(network.root)]).parameters())
        for prefix in sorted(free, key=lambda prefix: prefix != network.prefix):
            ours, theirs = wrapper_prefix(names, free[prefix]), wrapper_prefix(free[prefix], names)
            if ours or theirs or set(names) == set(free[prefix]):
                network = Network(network.root, prefix + theirs, ours)
                break
        super()._network_met(network, others)

    def _check_room(self) -> None:
        """The leader has made sure of it."""

    def _counterparts(self, theirs: Entries, key: Key, piece: Piece) -> list[Entry]:
        fitting = [entry for entry in theirs.get(key, ()) if entry.region.shape == piece.region.shape]
        if piece.region.summand_of is not None and all(entry.region != piece.region for entry in fitting):
            return []  # a sum says nothing of its terms
        return one_of_each(fitting, rank_and_size()[0])

    def _exchange(self, key: Key, piece: Piece, sources: list[Entry], scale: float = 1.0, write: bool = True) -> Entry:
        own, host = self.writer.described(key, piece, scale)
        alike = (own.region, own.dtype, own.digest, scale)
        if any((entry.region, entry.dtype, entry.digest, entry.scale) == alike for entry in sources):
            return own._replace(form=SAME)
        if not sources or sources[0].form == SKETCH:
            return self.writer.sketched(own, piece) if key.kind is Kind.OPTIMIZER else self.writer.stored(own, host)
        target = values_at(sources, piece.region, rank_and_size()[0]).reshape(host.shape)
        if scale == 1 and target.dtype == host.dtype and torch.equal(target, host):
            return own._replace(form=SAME)
        # Where a step has several turns, the one in which a tensor differs most is judged.
        own = own._replace(gap=distance(host, target) if len(self._optimizers) > 1 and scale == 1 else 1.0)
        own = self.writer.stored(own, host)
        if write:
            overwrite(piece.values, target, scale)
        return own

    def _starting(self, state: Pieces) -> dict[Key, Entry]:
        theirs = self.leader.before(self.writer.turns) if self._theirs else {}
        return {
            key: self._exchange(key, piece, sources) if sources else self.writer.whole(key, piece)
            for key, piece in state.items()
            for sources in [self._counterparts(theirs, key, piece)]
        }

    def _take_state(self, key: Key, piece: Piece) -> Entry | None:
        return self._exchange(key, piece, self._counterparts(self._theirs.tensors if self._theirs else {}, key, piece))

    def _gradient_sources(self, theirs: TapedTurn, key: Key, piece: Piece, final: bool | None) -> list[Entry]:
        """Those that stand at the same point as ours: before clipping, or as the optimizer gets them."""
        raw, clipped = (
            self._counterparts(theirs.tensors, key.as_kind(kind), piece) for kind in (Kind.GRADIENT, Kind.CLIPPED)
        )
        unseen_clipping = theirs.headers[0]["clips_inside"]
        if final:
            return [] if unseen_clipping and key.kind is Kind.CLIPPED else clipped or raw
        return raw if clipped or unseen_clipping or final is None else []

    def _take_gradients(self, pieces: Pieces, scale: float, final: bool | None) -> dict[Key, Entry]:
        if (theirs := self._theirs) is None:
            return {}
        skipped, found = any(header["skipped"] for header in theirs.headers), {}
        for key, piece in pieces.items():
            sources = self._gradient_sources(theirs, key, piece, final)
            own = self._exchange(key, piece, sources, scale, write=final is not None and not skipped)
            # What is the same as another kind of entry could not be found again.
            if own.form == SAME and sources[0].key != key:
                own = self.writer.whole(key, piece, scale)
            found[key] = own
        if final:
            self._drop_gradients(theirs, pieces, skipped)
        # Those that overflowed here alone were noted before they were replaced.
        return {key: entry for key, entry in found.items() if not (self._turn.overflowed and key in self._entries)}

    def _drop_gradients(self, theirs: TapedTurn, pieces: Pieces, skipped: bool) -> None:
        """Where the leader had none, or skipped the step, this optimizer must not step either."""
        lacking = {
            key.name
            for key, piece in pieces.items()
            if skipped
            or (
                Key(Kind.GRADIENT, key.name) not in theirs.tensors
                and Key(Kind.PARAMETER, key.name) in theirs.tensors
                and piece.values.any()
            )
        }
        for slot in self._reader.slots() if lacking else ():
            if slot.name in lacking and (skipped or slot.offset is None):
                slot.holder.grad = None

    def scaler_inspecting(self) -> None:
        """If the leader took this step, so must this job, whatever has overflowed in it."""
        turn, theirs = self._turn, self._theirs if self._live else None
        if theirs is None or turn.scaler is None or turn.stepped or any(h["skipped"] for h in theirs.headers):
            return
        self._about_to_read()
        pieces = {key: as_real(piece) for key, piece in read_gradients(self._reader).items()}
        if all(piece.values.isfinite().all() for piece in pieces.values()):
            return
        scale = turn.pending_scale
        turn.packer.downloads.finish()
        for key, piece in pieces.items():
            self._entries[key] = self._exchange(key, piece, self._counterparts(theirs.tensors, key, piece), scale.value)
        turn.overflowed = True

    def scaler_stepping(self, optimizer: Any) -> None:
        self.scaler_inspecting()
        super().scaler_stepping(optimizer)
