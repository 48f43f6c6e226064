"""Reading the state of a job that paritylab has not set up itself: all its networks and optimizers, as one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from paritylab._instrument.shadows import Shadow
from paritylab._state import Region, Shard, StateReader, held_by, renamed
from paritylab._state.masters import Masters
from paritylab._state.optimizers import OptimizerList
from paritylab._state.shards import Slot
from paritylab._store.layouts import Layout


class _NoOptimizer:
    param_groups: tuple[()] = ()

    def __init__(self) -> None:
        self.state: dict[Any, Any] = {}


class Network(NamedTuple):
    root: nn.Module
    prefix: str = ""
    """This is put before the name of each of its tensors."""
    dropped: str = ""
    """This prefix is first taken off each name."""

    def rename(self, name: str) -> str:
        return f"{self.prefix}{f'{name}.'.removeprefix(self.dropped)}".strip(".")


class JobReader(StateReader):
    def __init__(
        self,
        networks: Sequence[Network],
        optimizers: Sequence[Any] = (),
        masters: Masters | None = None,
        layout: Layout = Layout(),  # noqa: B008
    ) -> None:
        optimizer = OptimizerList(optimizers) if len(optimizers) > 1 else next(iter(optimizers), _NoOptimizer())
        super().__init__(networks[0].root if networks else nn.Module(), optimizer)
        self._masters, self._layout = masters, layout
        self._parts: list[tuple[Callable[[str], str] | None, StateReader]] = [
            (self._renamer(network), StateReader(network.root, optimizer)) for network in networks
        ]

    def _renamer(self, network: Network) -> Callable[[str], str] | None:
        if not (network.prefix or network.dropped or self._layout.names):
            return None
        return functools.cache(lambda name: renamed(network.rename(name), self._layout.names))

    def own_slots(self) -> list[Slot]:
        """The networks' parameters themselves, and not their master copies."""
        found: list[Slot] = []
        for rename, part in self._parts:
            if isinstance(part.model, Shadow):
                part.model.refresh()
            known = {id(slot.holder) for slot in found}  # networks may share a module
            own = [slot for slot in part._model_slots() if id(slot.holder) not in known]
            for slot in own if rename else ():
                slot.name = rename(slot.name)  # type: ignore[misc]
            found += own
        return found

    def _model_slots(self) -> list[Slot]:
        return self._masters.applied_to(self.own_slots()) if self._masters else self.own_slots()

    def placed(self, name: str, shard: Shard) -> Shard:
        """If the script has sliced this parameter by hand: one of its tensors, with its place in the whole."""
        if (found := self._layout.slices.get(name)) is None or not shard.region.whole:
            return shard
        shape, start, size = map(tuple, found)
        return Shard(shard.values, Region(shape, start, size)) if shard.region.shape == size else shard

    def parameters(self) -> dict[str, Shard]:
        return {name: self.placed(name, shard) for name, shard in super().parameters().items()}

    def gradients(self) -> dict[str, Shard]:
        return {name: self.placed(name, shard) for name, shard in super().gradients().items()}

    def optimizer_state(self) -> dict[tuple[str, str], Shard]:
        return {key: self.placed(key[0], shard) for key, shard in super().optimizer_state().items()}

    def _joined(self, read: Callable[[StateReader], dict[str, Any]]) -> dict[str, Any]:
        return {(rename or str)(name): value for rename, part in self._parts for name, value in read(part).items()}

    def buffers(self) -> dict[str, Shard]:
        return self._joined(StateReader.buffers)

    def modules(self) -> dict[str, nn.Module]:
        return self._joined(StateReader.modules)

    def ties(self) -> dict[str, str]:
        ties = [(rename or str, tie) for rename, part in self._parts for tie in part.ties().items()]
        return {rename(alias): rename(name) for rename, (alias, name) in ties}

    def held(self, optimizers: Sequence[Any]) -> set[str]:
        """The parameters that these update."""
        ids = {id(parameter) for optimizer in optimizers for parameter in held_by(optimizer)}
        return {slot.name for slot in self.slots() if slot.group or id(slot.holder) in ids}
