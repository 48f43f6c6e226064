"""A reference whose steps are kept, so that the next cell of a sweep need not train it again."""

import pickle
from typing import Any

from paritylab._backends.in_process.feed import Batches
from paritylab._backends.in_process.recipe_side import LoopState, RecipeSide
from paritylab._core import on_every_rank
from paritylab._measure import Snapshot

_MOST_BYTES = 200 * 2**20


class KeptSide(RecipeSide):
    """A reference that trains and pickles each step into `kept`, provided that all its steps fit in memory."""

    def __init__(self, name: str, pickled: bytes, batches: Batches, steps: int) -> None:
        super().__init__(name, pickled, batches)
        self.kept: bytes | None = None
        self._room = _MOST_BYTES / steps

    def _frozen(self, snapshot: Snapshot) -> tuple[Any, ...] | None:
        self._room *= snapshot.size <= self._room
        if not self._room:
            return None
        values = {place: tensor.clone() for place, tensor in snapshot.values.items()}
        return snapshot.layout, values, snapshot.facts

    @on_every_rank
    def backward(self, step: int) -> Snapshot:
        snapshot = super().backward(step)
        self._backward = self._frozen(snapshot)
        return snapshot

    @on_every_rank
    def update(self, step: int) -> Snapshot:
        snapshot = super().update(step)
        update = self._frozen(snapshot)
        own = pickle.dumps((self._backward, update, self.loop_state())) if update else None
        self.kept = pickle.dumps(self.world.gather(own)) if own else None
        return snapshot


class ReusedSide(RecipeSide):
    """A reference that is built only to give its start. Its steps are those that a `KeptSide` has kept."""

    def __init__(self, name: str, pickled: bytes, batches: Batches, steps: list[bytes]) -> None:
        super().__init__(name, pickled, batches)
        self._steps = steps
        self._after: LoopState | None = None

    @on_every_rank
    def backward(self, step: int) -> Snapshot:
        backward, self._update, self._next = pickle.loads(pickle.loads(self._steps[step])[self.world.rank])
        return Snapshot(self.world, *backward)

    @on_every_rank
    def update(self, step: int) -> Snapshot:
        self._after = self._next
        return Snapshot(self.world, *self._update)

    def loop_state(self) -> LoopState | None:
        return self._after or super().loop_state()
