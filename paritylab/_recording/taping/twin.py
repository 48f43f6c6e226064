"""A follower with other rounding. Only sketches are kept of it."""

import contextlib
import random

from torch import Tensor, nn

from paritylab._core.keys import GRADIENTS, Key, Kind
from paritylab._core.nudging import WithoutHalfCasts, nudge
from paritylab._recording.recorder.facts import rank_and_size
from paritylab._recording.taping.entries import SKETCH, WHOLE, Entry, values_at
from paritylab._recording.taping.follower import overwrite
from paritylab._recording.taping.plan import Plan
from paritylab._recording.taping.rerounding import Rerounded
from paritylab._state import Piece
from paritylab._state.keyed import Pieces


class Twin(Rerounded):
    def __init__(self, plan: Plan) -> None:
        assert plan.twin is not None
        super().__init__(plan, random.Random(plan.twin.seed).uniform(0.55, 0.95) if plan.twin.jitter else 1.0)
        self._rounding = plan.twin
        self._nudged: set[str] = set()
        self._in_update = contextlib.ExitStack()

    def _seed(self) -> int:
        """New signs at each turn, and opposite ones for neighbouring seeds."""
        return self._rounding.seed + 2_000 * self.writer.turns + 2 * len(self._nudged)

    def _about_to_call(self, module: nn.Module, with_gradients: bool) -> None:
        super()._about_to_call(module, with_gradients)
        if with_gradients and self._live:
            slots = [slot for slot in self._reader.slots() if slot.name not in self._nudged]
            nudge([slot.value.values.data for slot in slots], self._rounding.nudge, self._seed())
            self._nudged |= {slot.name for slot in slots}

    def _exchange(self, key: Key, piece: Piece, sources: list[Entry], scale: float = 1.0, write: bool = True) -> Entry:
        own = Entry(key, piece.region, piece.values.dtype, SKETCH, scale=scale)
        if key.kind in (*GRADIENTS, Kind.BUFFER) or self._rounding.of_updates:
            own = self.writer.sketched(own, piece)
        if sources and sources[0].form == WHOLE and write:
            overwrite(piece.values, values_at(sources, piece.region, rank_and_size()[0]), scale)
        return own

    def _starting(self, state: Pieces) -> dict[Key, Entry]:
        theirs = self.leader.before(self.writer.turns) if self._theirs else {}
        for key, piece in state.items():
            self._exchange(key, piece, self._counterparts(theirs, key, piece))
        return {}

    def _take_state(self, key: Key, piece: Piece) -> Entry | None:
        self._nudged = set()
        own = super()._take_state(key, piece)
        return own if own and own.place is not None else None

    def _take_gradients(self, pieces: Pieces, scale: float, final: bool | None) -> dict[Key, Entry]:
        found = super()._take_gradients(pieces, scale, final)
        if final and self._rounding.of_updates:
            values: list[Tensor] = [piece.values for piece in pieces.values()]
            nudge(values, self._rounding.nudge, self._seed())
            if all(each.itemsize > 2 for each in values):
                self._in_update.enter_context(WithoutHalfCasts())
        return found

    def _updated(self) -> None:
        self._in_update.close()
        super()._updated()
