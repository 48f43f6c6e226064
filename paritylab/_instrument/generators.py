"""Whether a forward pass drew random numbers, and on which kind of device. Reading a generator does not move it."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from paritylab._measure.checksums import host_digest


def state_of(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else getattr(torch, device.type).set_rng_state(state, device)


class Generators:
    def __init__(self) -> None:
        self._devices = {torch.device("cpu")}
        self._marks: dict[torch.device, Tensor] = {}
        self.without_marks: Callable[[Tensor], Tensor] = lambda state: state
        """Takes out of the CPU generator's state what dropout, while it is turned off, has noted there."""

    def _state(self, device: torch.device) -> Tensor:
        return self.without_marks(state_of(device)) if device.type == "cpu" else state_of(device)

    def add_devices_of(self, model: nn.Module) -> None:
        devices = {parameter.device for parameter in model.parameters()}
        if torch.cuda.is_initialized():  # an offloaded model has no parameter where it computes
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        self._devices |= {d for d in devices if hasattr(getattr(torch, d.type, None), "get_rng_state")}

    def mark(self) -> int:
        """Returns a digest of the state of the generator that a model's dropout draws from."""
        self._marks = {device: self._state(device) for device in self._devices}
        return host_digest(self._marks[max(self._marks, key=lambda device: device.type != "cpu")])

    @contextlib.contextmanager
    def other_numbers(self, seed: int) -> Iterator[None]:
        """For a twin. A generator from which the code within draws nothing is put back as it was."""
        before = {device: state_of(device) for device in self._devices}
        others = {device: torch.Generator(device).manual_seed(seed).get_state() for device in before}
        for device, state in others.items():
            _set_state(device, state)
        yield
        for device, state in others.items():
            if torch.equal(self._state(device), state):
                _set_state(device, before[device])

    def drawn_from(self) -> set[str]:
        """The kinds of device whose generators have been used since `mark`."""
        marks, self._marks = self._marks, {}
        return {device.type for device, before in marks.items() if not torch.equal(before, self._state(device))}
