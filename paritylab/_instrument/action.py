"""What the observer calls. An action overrides only the methods that it needs."""

from typing import Any

from torch import nn

from paritylab._instrument.networks import Network
from paritylab._instrument.patches import Handler, Patches
from paritylab._instrument.substep import SubStep
from paritylab._state import Shards
from paritylab._store.downloads import Later


class Action:
    """The methods stand in the order in which a training step reaches them. starting.py lists each job's actions.

    An error in one ends the observation and goes to `failed`. Only `begin`, `run_model` and `run_backward` are not
    guarded in that way.
    """

    def begin(self, patches: Patches) -> None:
        """Once, just after the script has imported torch. This is where an action applies its patches."""

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        """Before each call of a module that has parameters, and that no other module is calling."""

    def name_network(self, network: Network, others: list[Network]) -> Network:
        """When a network is first seen, before it is read. Returns it, perhaps with another prefix for its names."""
        return network

    def state_found(self, optimizer: Any) -> None:
        """Once a new network, or this new `optimizer`, can be read; and once more when `from_step` is reached."""

    def model_given(self, module: nn.Module, arguments: list[Any]) -> None:
        """Before such a call with gradients enabled. An action may replace the args and kwargs in the list."""

    def run_model(self, forward: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """In place of each outermost module call, which it must make itself."""
        return forward(module, *args, **kwargs)

    def module_called(self, module: nn.Module) -> None:
        """Before the call of each submodule, also in a recomputation; and of the model, if gradients are enabled."""

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        """After each module's call. `arguments` are its args and kwargs."""

    def before_backward(self) -> None:
        """Before each outermost `backward()`."""

    def run_backward(self, backward: Handler, /, *args: Any, **kwargs: Any) -> Any:
        """In place of that `torch.autograd.backward`, which it must call itself."""
        return backward(*args, **kwargs)

    def after_backward(self) -> None:
        """After each outermost `backward()`."""

    def before_overflow_check(self) -> None:
        """Before a GradScaler unscales the gradients or steps, either of which looks for infinite ones."""

    def before_reading(self) -> None:
        """Before each time that gradients are read. All networks that have them must be known when it returns."""

    def gradients_so_far(self, shards: Shards, scale: Later) -> None:
        """After each backward pass of a job without an optimizer. They count if it now updates its weights by hand."""

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        """Before clipping, and with `final` before each optimizer's step. They still carry the loss `scale`."""

    def after_update(self) -> None:
        """After each optimizer's step, also one that a GradScaler has skipped."""

    def substep_closed(self, substep: SubStep) -> None:
        """When the next sub-step begins or the job ends, so that all changes to the weights can be read."""

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        """Fields for this rank's header, asked for as each sub-step is taped. `opening` is true in the first step.

        Multiplying by `unscale` brings a gradient that was seen in backward to the units of the whole batch's loss.
        """
        return {}

    def end(self) -> None:
        """When nothing more can be seen, since the optimizer's step has been captured in a CUDA graph."""

    def failed(self, error: Exception) -> None:
        """After an error in the observer or in any action. No other method is called afterwards."""
