"""Following a job's loop from the outside: which networks and optimizers it has, and where its steps end.

A *turn* is some forward and backward passes, the optimizer steps that follow, and whatever the script then changes
before its next forward pass. A step is one turn, or several if optimizers take turns, as in a GAN.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from paritylab._core.keys import Kind
from paritylab._measure.checksums import checksums
from paritylab._recording.downloads import Later
from paritylab._recording.packing import UNSCALED
from paritylab._recording.recorder.discovery import Family, has_parameters, is_copy, modules_in_reach
from paritylab._recording.recorder.facts import rank_and_size
from paritylab._recording.recorder.first_step import FirstStep
from paritylab._recording.recorder.generators import Generators
from paritylab._recording.recorder.networks import JobReader, Network
from paritylab._recording.recorder.taps import Taps
from paritylab._recording.recorder.turn import Turn
from paritylab._state import unwrapped
from paritylab._state.keyed import Pieces, read_gradients
from paritylab._state.optimizers import held_by
from paritylab._state.pieces import Slot, piece_of

_PROBED = 4
_Probed = tuple[list[nn.Parameter], list[int]]


def _probe(parameters: Iterable[Tensor]) -> list[int]:
    """Digests of a few, which show whether the network has been updated."""
    dense = [piece_of(parameter).values for parameter in parameters if not parameter.is_sparse]
    return checksums([*dense[:: len(dense) // _PROBED + 1], *dense[-1:]])


def _has_changed(probed: _Probed) -> bool:
    return _probe(probed[0]) != probed[1]


class Watcher:
    """Subclasses say what becomes of what is seen, in the methods that are empty here."""

    def __init__(self, whole_job: bool, known: Iterable[Any] = ()) -> None:
        """With the `whole_job` in view, there is no leftover of an earlier one about, as there is in a notebook."""
        self._whole_job, self._family = whole_job, Family(known)
        self._networks: list[Network] = []
        self._optimizers: list[Any] = []
        self._reader = JobReader([])
        self._called: dict[nn.Module, bool] = {}
        """Top-level modules, and whether each was called with gradients enabled."""
        self._copies: dict[nn.Module, list[int]] = {}
        """Networks that may be averages, with their probes. They are read once they have changed."""
        self._first, self._generators, self._turn = FirstStep(), Generators(), Turn()
        self._round: list[Any] = []
        """The optimizers that have stepped in the step under way."""
        self._last_round: list[Any] = []
        self._newly_built = False
        """An optimizer has been built since the last one stepped."""
        self._slots: list[Slot] = []
        """As of the last update."""
        self._slots_reader = self._reader
        self._probed: _Probed | None = None
        """After the last backward pass."""
        self._probed_at_call: _Probed | None = None
        """Before the turn's first pass. A wrapper that swaps weights in and out leaves them as they were then."""
        self._remarks: list[str] = []
        self._active = self._seen_backward = self._expects_optimizer = False
        self._keeps_inputs = False
        self.steps = 0
        """Those that have begun to update."""

    def begin(self) -> None:
        self._active = True
        self._taps = Taps(self, self.guarded)

    def guarded(self, method: Callable[..., object], *arguments: Any) -> None:
        if self._active:
            try:
                method(*arguments)
            except Exception as error:
                self._active = False
                self._failed(error)

    def _failed(self, error: Exception) -> None: ...

    def _about_to_call(self, module: nn.Module, with_gradients: bool) -> None:
        """A top-level module with parameters is about to run."""

    def _about_to_read(self) -> None:
        """Gradients will be read, so the networks must be known."""

    def _optimizer_met(self, optimizer: Any) -> None: ...

    def _gradients(self, pieces: Pieces, scale: Later, final: bool) -> None:
        """They are `final` if an optimizer is about to use them."""

    def _gradients_so_far(self, pieces: Pieces, scale: Later) -> None:
        """They count if the script now updates its weights by hand."""

    def _updated(self) -> None:
        """An optimizer has stepped."""

    def _turn_closed(self, turn: Turn) -> None: ...

    def _end(self) -> None: ...

    @property
    def progress(self) -> int:
        """Of a job's processes, the one that got furthest gives the reason why nothing was seen."""
        return 1 + any(self._called.values()) + self._seen_backward + 3 * bool(self._remarks)

    def why_nothing(self) -> str:
        if self._remarks:
            return self._remarks[-1]
        if self._seen_backward:
            return "backward() ran, but no optimizer stepped and no parameter changed."
        if any(self._called.values()):
            return "a model was called, but backward() never was."
        return "no nn.Module was called with gradients enabled."

    @property
    def _step_is_whole(self) -> bool:
        """Whether all optimizers that stepped in the step before have stepped in this one."""
        return all(optimizer in self._round for optimizer in self._last_round or self._optimizers)

    def _remark(self, remark: str) -> None:
        if remark not in self._remarks:
            self._remarks.append(remark)

    # Networks

    def _set_networks(self, networks: list[Network]) -> None:
        self._networks, self._reader = networks, JobReader(networks, self._optimizers)
        for network in networks:
            self._generators.add_devices_of(network.root)

    def _is_new(self, root: nn.Module) -> bool:
        known = {id(module) for network in self._networks for module in network.root.modules()}
        owners = (module for module in root.modules() if next(module.parameters(recurse=False), None) is not None)
        return any(id(module) not in known for module in owners) and has_parameters(root)

    def _add_network(self, root: nn.Module) -> None:
        """Under the name of its variable."""
        if not self._is_new(root):
            return
        names = modules_in_reach()
        name = names.get(root) or names.get(unwrapped(root)) or type(unwrapped(root)).__name__
        taken = {other.partition(".")[0] for other in self._reader.modules()}
        name = next(free for number in range(len(taken) + 1) if (free := f"{name}{number or ''}") not in taken)
        self._network_met(Network(root, f"{name}."))

    def _network_met(self, network: Network) -> None:
        self._set_networks([*self._networks, network])

    def _look_for_copies(self, at_once: bool) -> None:
        for root in dict.fromkeys(map(self._family.top, modules_in_reach())):
            if self._is_new(root) and any(is_copy(root, network.root) for network in self._networks):
                self._add_network(root) if at_once else self._copies.setdefault(root, _probe(root.parameters()))

    def _add_changed_copies(self) -> None:
        for root in [root for root, probe in self._copies.items() if probe != _probe(root.parameters())]:
            del self._copies[root]
            self._add_network(root)
        if self._whole_job and self.steps.bit_count() == 1:  # an average may be made late, and looking takes time
            self._look_for_copies(at_once=False)

    def _meet_optimizer(self, optimizer: Any, engine: Any) -> None:
        """It takes the place of one with the same parameters, or if it was built just now, with some of them."""
        held = set(map(id, held_by(optimizer)))
        alike = held.intersection if self._newly_built else held.__eq__
        for listed in (self._optimizers, self._round):
            listed[:] = dict.fromkeys(optimizer if alike(set(map(id, held_by(each)))) else each for each in listed)
        self._optimizers += [optimizer] * (optimizer not in self._optimizers)
        inner = engine and unwrapped(engine)  # only the engine knows the fp32 copies
        self._set_networks([n._replace(root=engine) if unwrapped(n.root) is inner else n for n in self._networks])
        for root in modules_in_reach() if self._reader.outside() else ():
            if any(id(parameter) in held for parameter in root.parameters()):
                self._add_network(self._family.top(root))
        self._optimizer_met(optimizer)

    # The loop

    def _slots_now(self) -> list[Slot]:
        """After an evaluation, FSDP leaves gathered copies in the modules. The shards are still where they were."""
        known = {slot.name: slot for slot in self._slots}
        if self._reader is not self._slots_reader:
            return [known.get(slot.name, slot) for slot in self._reader.slots()]
        for slot in self._slots:
            if slot.offset is None:
                slot.value = piece_of(slot.holder)  # a script may assign to `.data`
        return self._slots

    def _updated_by_hand(self) -> bool:
        """Whether the weights have changed since the last backward pass, although no optimizer has stepped."""
        probes = filter(None, (self._probed, self._probed_at_call))
        return not self._turn.stepped and bool(self._probed) and all(map(_has_changed, probes))

    def _close_turn_if_over(self) -> None:
        turn = self._turn
        if self._updated_by_hand():
            turn.by_hand, self._expects_optimizer = True, False
            self.steps += 1
        if turn.stepped or turn.by_hand:
            self._probed = self._probed_at_call = None
            self._add_changed_copies()
            with self._reader.unchanged(None if turn.by_hand else self._slots_now()):
                self._turn_closed(turn)
            self._turn = Turn()

    def module_registered(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        self._family.registered(parent, name, child)

    def optimizer_built(self) -> None:
        self._expects_optimizer = self._newly_built = True

    def model_called(self, module: nn.Module, arguments: tuple[Any, ...], with_gradients: bool) -> None:
        if self._turn.updating or next(module.parameters(), None) is None:  # a closure's further passes, or a transform
            return
        if with_gradients:
            self._close_turn_if_over()
        if self._active:
            self._about_to_call(module, with_gradients)
        self._called[module] = with_gradients or self._called.get(module, False)
        if with_gradients:
            if self._expects_optimizer and not (self._optimizers or self._probed_at_call) and has_parameters(module):
                trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
                self._probed_at_call = (trained, _probe(trained)) if trained else None
            self._turn.add_inputs(arguments, rank_and_size()[0], self._keeps_inputs)
            self._turn.streams.append(self._generators.mark())

    def model_returned(self) -> None:
        self._turn.random |= self._generators.drawn_from()

    def module_called(self, module: nn.Module) -> None:
        if not self.steps:
            self._first.module_called(module)

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None: ...

    def backward_called(self, root: Any) -> None:
        if self._turn.updating:
            self._turn.passes_in_update = True
            return
        self._close_turn_if_over()
        self._seen_backward = True
        self._turn.backward_passes += 1
        if not self.steps:
            self._first.backward_called(root)
        if root is not None and root.numel() == 1:
            self._turn.add_loss(root)

    def backward_returned(self) -> None:
        """Until an optimizer steps, the script may be one that updates its weights by hand."""
        if self._optimizers:
            return
        trained = [p for module, with_gradients in self._called.items() if with_gradients for p in module.parameters()]
        trained = [parameter for parameter in trained if parameter.grad is not None]
        self._probed = trained, _probe(trained)
        if trained and not self._expects_optimizer:
            self._about_to_read()
            self._gradients_so_far(read_gradients(self._reader), self._turn.pending_scale)

    def capture_beginning(self) -> None:
        """Once it has begun, nothing can be read."""
        self._close_turn_if_over()

    def graph_captured(self, with_step: bool) -> None:
        self._turn = Turn()  # passes that warmed up for the capture belong to no step
        if with_step:
            self._remark("The optimizer's step was captured in a CUDA graph, whose replays cannot be recorded.")
            self._end()
        else:
            self._remark("A CUDA graph was captured. Inputs and losses inside its replays were not recorded.")

    def loss_scaled(self, scaler: Any) -> None:
        if scaler.is_enabled() and not self._turn.updating:
            self._close_turn_if_over()
            if self._turn.scaler is None:
                self._turn.add_scaler(scaler)

    def scaler_inspecting(self) -> None: ...

    def scaler_stepping(self, optimizer: Any) -> None:
        if self._turn.scaler:
            self._turn.awaited.append(optimizer)

    def scaler_updating(self) -> None:
        """An optimizer that has not stepped by now was skipped by the scaler. The step counts all the same."""
        turn = self._turn
        for given in list(turn.awaited) if turn.backward_passes else ():
            turn.skipped = True
            # The scaler may have been given a framework's wrapper around the one that really steps.
            optimizer = next((own for own in self._optimizers if own.param_groups is given.param_groups), given)
            self.stepping(optimizer, None)
            self.stepped(optimizer)

    def clipping(self, norm_taken: bool = False) -> None:
        turn = self._turn
        if turn.clipped or turn.updating or not turn.backward_passes:
            return
        self._about_to_read()
        turn.clipped, turn.norm_taken, turn.scale_when_clipped = True, norm_taken, turn.pending_scale
        unread = {key: piece for key, piece in read_gradients(self._reader).items() if key.name not in turn.trained}
        self._gradients(unread, turn.pending_scale, final=False)

    def stepping(self, optimizer: Any, engine: Any) -> None:
        # torch's get_state_dict steps a new optimizer on zeros, before any training.
        if self._turn.updating or not (self._seen_backward or any(self._called.values())):
            return
        if optimizer in self._turn.stepped and not self._turn.backward_passes:
            self._close_turn_if_over()
        turn = self._turn
        turn.updating, turn.awaited = True, turn.awaited[:-1]
        turn.steps_again |= optimizer in turn.stepped  # on the same gradients, so it is part of the same update
        if optimizer in turn.stepped or not self._active:
            return
        self._about_to_read()
        begins_anew = self._newly_built and optimizer not in self._optimizers and not turn.stepped  # as a new fold does
        if optimizer not in self._optimizers:
            self._meet_optimizer(optimizer, engine)
        if optimizer in self._round or not self._round or begins_anew:
            self._last_round = [optimizer] if begins_anew else self._round
            self._round, self.steps = list(turn.stepped), self.steps + 1
        self._newly_built = False
        self._round.append(optimizer)
        # A fused optimizer takes the loss scale out itself.
        scale = UNSCALED if (given := getattr(optimizer, "grad_scale", None)) is None else turn.number(given)
        if engine is not None:
            scale = turn.loss_scale = turn.number(getattr(optimizer, "loss_scale", None) or 1.0)
            turn.clips_inside = engine.gradient_clipping() > 0
        turn.found_inf = turn.number(0 if (found := getattr(optimizer, "found_inf", None)) is None else found)
        with self._reader.unchanged():
            gradients = read_gradients(self._reader, Kind.CLIPPED if turn.clipped else Kind.GRADIENT)
            turn.add_settings(self._reader.settings())
            if len(self._optimizers) > 1:  # each one's gradients are read at its own step
                others = self._reader.held(self._optimizers) - self._reader.held([optimizer])
                gradients = {key: piece for key, piece in gradients.items() if key.name not in others}
        turn.trained |= {key.name for key in gradients}
        turn.stepped.append(optimizer)
        self._gradients(gradients, scale, final=True)

    def stepped(self, optimizer: Any) -> None:
        turn = self._turn
        if turn.updating:
            turn.updating = False
            turn.skipped |= getattr(optimizer, "overflow", False) is True
            self._slots, self._slots_reader = self._reader.slots(), self._reader
            with self._reader.unchanged(self._slots):
                self._updated()
