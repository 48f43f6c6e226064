import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core import RecipeError, option
from paritylab._core.precision import autocast
from paritylab.engines import stand_in
from paritylab.engines.base import Engine, Setup, Wrapped
from paritylab.engines.fairscale_import import fairscale_module

_OFFLOAD = "experimental.nn.offload"
_LOADS, _DROPS = ("forward_load", "backward_load"), ("forward_drop", "backward_drop")


def _wait_for_copies(shard: Any) -> None:
    cuda = fairscale_module(_OFFLOAD).torch.cuda

    def waiting(copy: Callable[[], None], stream: Any) -> Callable[[], None]:
        def run() -> None:
            stream.wait_stream(cuda.current_stream())  # the copy must not overtake the computation either
            copy()
            stream.synchronize()

        return run

    for name in _LOADS + _DROPS:
        stream = shard._cpu_to_gpu_stream if name in _LOADS else shard._gpu_to_cpu_stream
        setattr(shard, name, waiting(getattr(shard, name), stream))


def _simulate_late_copies(shard: Any) -> None:
    """A loaded slice reads as zeros until its stream is waited for, or until it is dropped again."""
    stream = shard._cpu_to_gpu_stream

    def load() -> None:
        stream.synchronize()
        for parameter in shard.parameters():
            stream.pending.append(lambda target=parameter, values=parameter.data: setattr(target, "data", values))
            parameter.data = torch.zeros_like(parameter.data)

    for name in _LOADS + _DROPS:
        setattr(shard, name, load if name in _LOADS else stream.synchronize)


class _OffloadWrapped(Wrapped):
    module: Any
    offloaded = True
    _loaded = False

    def load(self, folder: Path) -> None:
        super().load(folder)
        self._loaded = True

    def step(self, scaler: Any) -> None:
        # State is loaded while every slice is on the host, but a backward pass can leave one on the device.
        for parameter, state in self.optimizer.state.items() if self._loaded else ():
            state |= {
                key: v.to(parameter.device) for key, v in state.items() if isinstance(v, Tensor) and key != "step"
            }
        self._loaded = False
        super().step(scaler)

    def backward(self, loss: Tensor) -> None:
        # OffloadModel restores only CUDA autocast when it recomputes.
        restore = self.module._checkpoint_activation and self.setup.device.type == "cpu"
        with autocast(self.setup.precision, self.setup.device) if restore else contextlib.nullcontext():
            loss.backward()

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        yield
        if self.setup.device.type == "cpu":
            for shard in self.module.model_slices:
                shard._cpu_to_gpu_stream.synchronize()  # simulated copies have landed by the end of the pass


@dataclass(frozen=True, kw_only=True)
class FairScaleOffload(Engine):
    """FairScale's OffloadModel: the model lives on the CPU and visits the device a slice at a time."""

    library = "fairscale"
    places_model = True

    num_slices: int = option(3, "Number of slices", minimum=1)
    auto_shard: bool = option(False, "Slice by tracing with shard_model; the model need not be a Sequential")
    checkpoint_activation: bool = option(False, "Recompute each slice in the backward pass")
    num_microbatches: int = option(1, "Microbatches inside each slice; needs checkpoint_activation", minimum=1)
    wait_for_copies: bool = option(False, "Wait for each copy to or from the device, which the library does not")
    simulate_late_copies: bool = option(False, "Simulation, CPU only: copies that nobody waits for land late")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_microbatches > 1 and not self.checkpoint_activation:
            raise RecipeError(
                f"FairScaleOffload: num_microbatches={self.num_microbatches} needs checkpoint_activation=True."
            )

    def check(self, device: str, precision: str) -> None:
        super().check(device, precision)
        if self.simulate_late_copies and device != "cpu":
            raise RecipeError("simulate_late_copies is for the CPU. Pass device='cpu', or turn it off on a GPU.")

    def stand_ins(self, device: str) -> list[str]:
        labels = [f"FairScale's OffloadModel {stand_in.LABEL}"] if device == "cpu" else []
        if self.simulate_late_copies:
            labels.append("Simulation: a copy that nobody waited for read as zeros. This models a stream race.")
        return labels

    def environment(self, device: torch.device) -> AbstractContextManager[Any]:
        return stand_in.cuda_for(fairscale_module(_OFFLOAD), device)

    def wrap(self, model: nn.Module, setup: Setup) -> Wrapped:
        slices: Any = model
        if self.auto_shard:
            slices = fairscale_module("experimental.nn.auto_shard").shard_model(model, self.num_slices)
        elif not isinstance(model, nn.Sequential):
            raise RecipeError(
                f"FairScaleOffload needs an nn.Sequential, but the model is a {type(model).__name__}. "
                "Pass auto_shard=True to slice it by tracing."
            )
        module = fairscale_module(_OFFLOAD).OffloadModel(
            slices,
            device=setup.device,
            num_slices=self.num_slices,
            checkpoint_activation=self.checkpoint_activation,
            num_microbatches=self.num_microbatches,
        )
        for shard in module.model_slices:
            if self.simulate_late_copies:
                _simulate_late_copies(shard)
            if self.wait_for_copies:
                _wait_for_copies(shard)
        return _OffloadWrapped(module, setup.make_optimizer(module), setup, named_by=model)
