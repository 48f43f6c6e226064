"""Fetching each step's batch once, and cutting it into weighted microbatches."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paritylab._core import RecipeError, Shared, World, on_every_rank
from paritylab._core.global_state import RandomStream
from paritylab._core.trees import copied, map_tensors, share_of_rows, split_rows
from paritylab.recipe import Recipe

_HOST = torch.device("cpu")


class Feed:
    """Draws on a random stream of its own, so that shuffling and dropout cannot disturb each other."""

    def __init__(self, data: Any, seed: int) -> None:
        self._data = data
        self._batches: Iterator[Any] | None = None
        self._stream = RandomStream.seeded(seed, _HOST)

    def fetch(self, step: int) -> Any:
        self._stream.install(_HOST)
        try:
            if callable(self._data) and not hasattr(self._data, "__iter__"):
                batch = self._data(step)
            else:
                self._batches = iter(self._data) if self._batches is None else self._batches
                batch = next(self._batches)
        except (StopIteration, IndexError) as error:
            raise RecipeError(
                f"The data ran out after {step} batches ({error!r}). Ask for steps={step} or fewer, or repeat the "
                "data, for example with itertools.cycle."
            ) from None
        self._stream = RandomStream.current(_HOST)
        return copied(batch, _HOST)  # a slice would otherwise take its whole data set along to the other ranks


class Batches(Shared):
    """The step's batch for each side. Rank 0 fetches it, and every rank gets it."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.step, self.reference, self.candidate = 0, None, None

    def fetch(self, step: int, feeds: dict[str, Feed]) -> None:
        """Without a feed of its own, the candidate gets the reference's batch."""
        fetched = {}
        for side, feed in feeds.items():
            self.world.report(side, step, "data")
            with self.world.widening(side) as mode:
                batch = feed.fetch(step)
                fetched[side] = map_tensors(mode.widened, batch) if mode else batch
        self._put(step, fetched["reference"], fetched.get("candidate", fetched["reference"]))

    @on_every_rank
    def _put(self, step: int, reference: Any, candidate: Any) -> None:
        self.step, self.reference, self.candidate = step, reference, candidate


class Microbatch(NamedTuple):
    number: int
    batch: Any
    items: float
    total: float
    """The microbatch's loss enters the whole batch's with the weight items / total."""


def cut(recipe: Recipe, batch: Any, microbatches: int) -> list[Microbatch]:
    if microbatches == 1:
        return [Microbatch(0, batch, 1, 1)]
    chunks = [(recipe.split or split_rows)(batch, index, microbatches) for index in range(microbatches)]
    if recipe.loss_weight == "sum":
        return [Microbatch(index, chunk, 1, 1) for index, chunk in enumerate(chunks)]
    weigh = recipe.loss_weight if callable(recipe.loss_weight) else lambda chunk: share_of_rows(chunk, batch)
    counts = [float(weigh(chunk)) for chunk in chunks]
    if min(counts) < 0 or not 0 < sum(counts) < math.inf:
        raise RecipeError(f"`loss_weight` must give counts of 0 or more with a positive sum, but gave {counts}.")
    return [Microbatch(index, chunk, count, sum(counts)) for index, (chunk, count) in enumerate(zip(chunks, counts))]
