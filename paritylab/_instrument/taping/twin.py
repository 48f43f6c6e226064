"""Making a follower a twin, by moving its weights by about one rounding before each sub-step."""

import contextlib

from torch import nn

from paritylab._core.perturbation import WithoutHalfCasts, perturb
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.plan import Rounding
from paritylab._measure.sketch import as_real
from paritylab._state.keyed import Shards
from paritylab._store.downloads import Later
from paritylab._store.tape_files import TapeFiles


class Perturbation(Action):
    def __init__(self, job: Observer, rounding: Rounding, files: TapeFiles) -> None:
        self._job, self._rounding, self._files = job, rounding, files
        self._perturbed: set[str] = set()
        self._in_update = contextlib.ExitStack()

    def _seed(self) -> int:
        """Each sub-step gets new directions. Only even numbers are added, so that paired twins stay opposite."""
        return self._rounding.seed + 2_000 * self._files.substeps + 2 * len(self._perturbed)

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        if with_gradients and self._job.live:
            slots = [slot for slot in self._job.reader.slots() if slot.name not in self._perturbed]
            perturb([slot.value.values.data for slot in slots], self._rounding.perturbation, self._seed())
            self._perturbed |= {slot.name for slot in slots}

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        if final and self._rounding.of_updates and self._job.live:
            values = [as_real(shard).values for shard in shards.values()]
            perturb(values, self._rounding.perturbation, self._seed())
            if all(each.itemsize > 2 for each in values):
                self._in_update.enter_context(WithoutHalfCasts())

    def after_update(self) -> None:
        self._in_update.close()

    def substep_closed(self, substep: SubStep) -> None:
        self._perturbed = set()
