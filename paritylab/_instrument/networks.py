"""Reading the state of a job that paritylab has not set up itself: all its networks and optimizers, as one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from paritylab._state import Shard, StateReader, held_by
from paritylab._state.optimizers import OptimizerList
from paritylab._state.shards import Slot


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
    def __init__(self, networks: Sequence[Network], optimizers: Sequence[Any] = ()) -> None:
        optimizer = OptimizerList(optimizers) if len(optimizers) > 1 else next(iter(optimizers), _NoOptimizer())
        super().__init__(networks[0].root if networks else nn.Module(), optimizer)
        self._parts: list[tuple[Callable[[str], str] | None, StateReader]] = [
            (network.rename if network.prefix or network.dropped else None, StateReader(network.root, optimizer))
            for network in networks
        ]

    def _model_slots(self) -> list[Slot]:
        found: list[Slot] = []
        for rename, part in self._parts:
            known = {id(slot.holder) for slot in found}  # networks may share a module
            own = [slot for slot in part._model_slots() if id(slot.holder) not in known]
            for slot in own if rename else ():
                slot.name = rename(slot.name)  # type: ignore[misc]
            found += own
        return found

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
