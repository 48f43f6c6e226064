"""What a job's optimizers hold in place of its parameters, and which parameters are trained out of sight."""

import weakref
from typing import Any

from torch import Tensor

from paritylab._instrument.discovery import modules_in_reach
from paritylab._instrument.networks import JobReader
from paritylab._instrument.probes import WeightProbe
from paritylab._state import held_by
from paritylab._state.masters import Masters
from paritylab._state.shards import Slot


class Optimized:
    def __init__(self) -> None:
        self.masters = Masters()
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self.unread: dict[str, None] = {}
        """Parameters that are trained through a gradient or a master copy that could not be found."""
        self._without_gradient: dict[str, WeightProbe] = {}

    def add(self, optimizer: Any) -> None:
        """Call this as it is built, or as it steps if it was built before the observer began."""
        self._optimizers[id(optimizer)] = weakref.ref(optimizer)

    @property
    def optimizers(self) -> list[Any]:
        return [each for reference in self._optimizers.values() if hasattr(each := reference(), "param_groups")]

    def held(self) -> list[Tensor]:
        return list({id(each): each for optimizer in self.optimizers for each in held_by(optimizer)}.values())

    def _unheld(self, reader: JobReader) -> list[Slot]:
        """Trained parameters that no optimizer holds. Those of DeepSpeed and FSDP1 are accounted for."""
        own = (slot for slot in reader.own_slots() if slot.offset is None and slot.holder.requires_grad)
        return [slot for slot in own if id(slot.holder) not in self.masters.held]

    def _strangers(self, reader: JobReader) -> list[Tensor]:
        """What optimizers hold besides the parameters of modules."""
        inside = {id(parameter) for root in modules_in_reach() for parameter in root.parameters()}
        inside |= {id(slot.holder) for slot in reader.own_slots()}
        return [each for each in self.held() if id(each) not in inside]

    def pair_masters(self, reader: JobReader) -> None:
        self.masters.held = set(map(id, self.held()))
        if self.masters.held and (unheld := self._unheld(reader)):
            self.masters.pair([slot.holder for slot in unheld], self._strangers(reader))

    def find_gradients(self, reader: JobReader) -> None:
        self.masters.find_gradients(slot.holder for slot in reader.own_slots())

    def before_first_step(self, reader: JobReader, optimizer: Any) -> None:
        """A parameter without a gradient counts as unread only if the step then changes it."""
        slots, own, got_gradient = reader.slots(), set(map(id, held_by(optimizer))), self.masters.got_gradient
        read = {id(slot.holder) for slot in slots}
        if (unknown := own - read) and any(id(t) in unknown and t.grad is not None for t in self._strangers(reader)):
            unheld = (slot for slot in self._unheld(reader) if id(slot.holder) in read)
            self.unread |= dict.fromkeys(slot.name for slot in unheld if got_gradient(slot.holder))
        lacking = (slot for slot in slots if slot.gradient is None and id(slot.holder) in own)
        self._without_gradient = {
            slot.name: WeightProbe([slot.holder].copy) for slot in lacking if got_gradient(slot.holder)
        }

    def after_step(self) -> None:
        self.unread |= {name: None for name, probe in self._without_gradient.items() if probe.has_changed()}
        self._without_gradient = {}
