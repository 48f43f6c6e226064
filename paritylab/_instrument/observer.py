"""The one observer of a job's training loop. It finds the networks, the optimizers and where each step ends, and tells
its actions, which record, tape or follow.

A *sub-step* is some forward and backward passes, the optimizer steps that follow, and whatever the script then changes
before its next forward pass. A step is one sub-step, or several if optimizers alternate, as in a GAN.

Invariants:
- The observer only reads. Only an action may write to the job's tensors.
- Every event goes through `guarded`, so that an error in paritylab never reaches the script's own code.
- A sub-step is closed when the next one begins, since the script may change weights after `optimizer.step()`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core import Kind, named_tensors
from paritylab._core.memory import without_collecting
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.copies import Copies
from paritylab._instrument.discovery import Family, has_parameters, modules_in_reach
from paritylab._instrument.first_step import FirstStep
from paritylab._instrument.generators import Generators
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.optimized import Optimized
from paritylab._instrument.patches import Handler, Patches
from paritylab._instrument.probes import WeightProbe
from paritylab._instrument.shadows import Shadow
from paritylab._instrument.substep import Results, SubStep
from paritylab._state import Shards, held_by, read_gradients, shard_of, unwrapped
from paritylab._state.optimizers import innermost
from paritylab._state.shards import Slot
from paritylab._store.downloads import Later
from paritylab._store.layouts import Layout
from paritylab._store.packing import UNSCALED

_NOTHING = shard_of(torch.empty(0, device="cpu"))


class Observer:
    def __init__(self, whole_job: bool, known: Iterable[Any] = ()) -> None:
        """`whole_job` is false for `with record(...)`, where modules of an earlier run may still lie in variables."""
        self.actions: Sequence[Action] = ()
        """The actions are told of each event in this order."""
        self.patches = Patches()
        self.depth = {"forward": 0, "backward": 0, "step": 0}
        """How many calls of each kind are under way."""
        self.lock, self.busy = threading.RLock(), 0
        """`busy` counts the events that are being handled. Other threads take the lock to end the job."""
        self.live = True
        """False during the steps before `from_step`, which are counted but not read."""
        self.whole_job, self.family = whole_job, Family(known)
        self.networks: list[Network] = []
        self.optimizers: list[Any] = []
        self.reader = JobReader([])
        self.called: dict[nn.Module, bool] = {}
        """Top-level modules, and whether each was called with gradients enabled."""
        self._copies, self.optimized = Copies(self.family, self.remark), Optimized()
        self.masters = self.optimized.masters
        self.layout: Callable[[], Layout] = Layout
        self.first, self.generators, self.substep = FirstStep(), Generators(), SubStep()
        self._round: list[Any] = []
        """The optimizers that have stepped in the step under way."""
        self._last_round: list[Any] = []
        self._newly_built = False
        """An optimizer has been built since the last one stepped."""
        self._slots: list[Slot] = []
        """Where the parameters were at the last update."""
        self._slots_reader = self.reader
        self._probed: WeightProbe | None = None
        """Digests of a few weights after the last backward pass, to notice an update by hand."""
        self._probed_at_call: WeightProbe | None = None
        """The same before the first forward pass. A wrapper that only swaps weights in and out restores these."""
        self.remarks: list[str] = []
        self.active = self.seen_backward = self.expects_optimizer = False
        self.keeps_inputs, self.results = False, Results()
        self.optimizers_built = 0
        self.steps = 0
        """The number of steps whose update has begun."""

    def begin(self) -> None:
        self.active = True
        for action in self.actions:
            action.begin(self.patches)

    def guarded(self, method: Callable[..., object], *arguments: Any) -> None:
        """Call a method of the observer or of an action. After an error nothing more is observed."""
        with self.lock:
            self.busy += 1
            try:
                if self.active:
                    method(*arguments)
            except Exception as error:
                self.active = False
                for action in self.actions:
                    action.failed(error)
            finally:
                self.busy -= 1

    def tell(self, method: Callable[..., object], *arguments: Any) -> None:
        """As `guarded`, unless a CUDA graph is being captured: reading a tensor would then break the capture."""
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self.guarded(method, *arguments)
        elif (stepping := method == self.stepping) or torch.is_grad_enabled():  # a graph for inference does no harm
            self.guarded(self.graph_captured, stepping)

    def _while_active(self) -> Iterator[Action]:
        """An action may end the observation, and those after it must then not be called."""
        return (action for action in self.actions if self.active)

    def wrapped(self, hook: str, call: Handler) -> Handler:
        """`call` inside the `run_model` or `run_backward` of each action that overrides it."""
        for action in self.actions:
            if getattr(type(action), hook) is not getattr(Action, hook):
                call = functools.partial(getattr(action, hook), call)
        return call

    @contextlib.contextmanager
    def inside(self, activity: str) -> Iterator[None]:
        self.depth[activity] += 1
        try:
            yield
        finally:
            self.depth[activity] -= 1

    def before_reading(self) -> None:
        for action in self.actions:
            action.before_reading()
        if not self.steps:
            self.optimized.find_gradients(self.reader)

    def state_found(self, optimizer: Any = None) -> None:
        for action in self.actions:
            action.state_found(optimizer)

    @property
    def progress(self) -> int:
        """Of a job's processes, the one that got furthest gives the reason why nothing was seen."""
        return 1 + any(self.called.values()) + self.seen_backward + 3 * bool(self.remarks)

    def why_nothing(self) -> str:
        if self.remarks:
            return self.remarks[-1]
        if self.seen_backward:
            return "backward() ran, but no optimizer stepped and no parameter changed."
        if any(self.called.values()):
            return "a model was called, but backward() never was."
        return "no nn.Module was called with gradients enabled."

    @property
    def step_is_whole(self) -> bool:
        """Whether all optimizers that stepped in the step before have stepped in this one."""
        return all(optimizer in self._round for optimizer in self._last_round or self.optimizers)

    def remark(self, remark: str) -> None:
        """Note something that could not be observed. The result lists it under "Not checked"."""
        if remark not in self.remarks:
            self.remarks.append(remark)

    # Networks

    def set_networks(self, networks: list[Network]) -> None:
        self.networks, self.reader = networks, JobReader(networks, self.optimizers, self.masters, self.layout())
        self.optimized.pair_masters(self.reader)
        for network in networks:
            self.generators.add_devices_of(network.root)

    def is_new(self, root: nn.Module) -> bool:
        known = {id(module) for network in self.networks for module in network.root.modules()}
        owners = (module for module in root.modules() if next(module.parameters(recurse=False), None) is not None)
        return any(id(module) not in known for module in owners) and has_parameters(root)

    def add_network(self, root: nn.Module) -> None:
        """Read this network from now on, under the name of the variable that holds it."""
        if self.is_new(root):
            self._name_and_add(root)

    def _name_and_add(self, root: nn.Module) -> None:
        names: dict[nn.Module, str] = {root: root.label} if isinstance(root, Shadow) else modules_in_reach()
        name = names.get(root) or names.get(unwrapped(root)) or type(unwrapped(root)).__name__
        taken = {other.partition(".")[0] for other in self.reader.modules()}
        if isinstance(root, Shadow):  # a checkpoint's entry "ema" must leave that name to the module `ema`
            taken |= set(modules_in_reach().values())
        name = next(free for number in range(len(taken) + 1) if (free := f"{name}{number or ''}") not in taken)
        self.network_found(Network(root, f"{name}."))

    def network_found(self, network: Network, others: list[Network] | None = None) -> None:
        """Read this network from now on, beside `others`, which by default are all that are known."""
        others = self.networks if others is None else others
        for action in self.actions:
            network = action.name_network(network, others)
        self.set_networks([*others, network])
        # A fresh copy of the weights is known by its equal values, before a follower or a twin changes the weights.
        is_early = self.whole_job and not (self.steps or isinstance(network.root, Shadow))
        shadows = self._copies.lists([network], self.reader, self.optimized.held(), at_once=True) if is_early else []
        self.state_found()
        for shadow in shadows:
            self.add_network(shadow)

    def _add_if_stateful_loss(self, module: nn.Module, arguments: list[Any]) -> None:
        """A loss may keep buffers that shape later steps, as DINO's centre does."""
        if next(nn.Module.buffers(module), None) is None or any(each.root is module for each in self.networks):
            return
        in_graph = any(tensor.grad_fn is not None for tensor in named_tensors(arguments).values())
        # One that the script builds anew for each batch is in no variable, and has no state to keep.
        if in_graph and not self.steps and self.family.top(module) is module and module in modules_in_reach():
            self._name_and_add(module)

    def look_for_copies(self, at_once: bool) -> None:
        for root in self._copies.modules(self.networks, self.is_new, at_once):
            self.add_network(root)
        for shadow in self._copies.lists(self.networks, self.reader, self.optimized.held(), at_once):
            self.add_network(shadow)

    def _add_changed_copies(self) -> None:
        for root in self._copies.changed():
            self.add_network(root)
        if self.whole_job and self.steps.bit_count() == 1:  # an average may be made late, and looking takes time
            self.look_for_copies(at_once=False)

    def _meet_optimizer(self, optimizer: Any, engine: Any) -> None:
        """A new optimizer replaces a known one that has the same parameters, or if just built, any of them."""
        self.optimized.add(optimizer)
        held = set(map(id, held_by(optimizer)))
        alike = held.intersection if self._newly_built else held.__eq__
        for listed in (self.optimizers, self._round):
            listed[:] = dict.fromkeys(optimizer if alike(set(map(id, held_by(each)))) else each for each in listed)
        self.optimizers += [optimizer] * (optimizer not in self.optimizers)
        inner = engine and unwrapped(engine)  # only the engine knows the fp32 copies
        self.set_networks([n._replace(root=engine) if unwrapped(n.root) is inner else n for n in self.networks])
        self.optimized.find_gradients(self.reader)
        self.masters.confirm(held)
        for root in modules_in_reach() if self.reader.outside() else ():
            if any(id(parameter) in held for parameter in root.parameters()):
                self.add_network(self.family.top(root))
        if engine is None:
            self.optimized.before_first_step(self.reader, optimizer)
        self.state_found(optimizer)

    # Events, from hooks.py

    def _slots_now(self) -> list[Slot]:
        """After an evaluation, FSDP leaves gathered copies in the modules. The shards are still where they were."""
        shadows = tuple(network.prefix for network in self.networks if isinstance(network.root, Shadow))
        known = {slot.name: slot for slot in self._slots if not slot.name.startswith(shadows)}
        for slot in self._slots:
            if slot.offset is None:
                slot.value = shard_of(slot.holder)
        if self.reader is not self._slots_reader or shadows:
            return [known.get(slot.name, slot) for slot in self.reader.slots()]
        return self._slots

    def updated_by_hand(self) -> bool:
        """Whether the weights have changed since the last backward pass, although no optimizer has stepped."""
        probes = filter(None, (self._probed, self._probed_at_call))
        return not self.substep.stepped and bool(self._probed) and all(probe.has_changed() for probe in probes)

    def close_substep_if_over(self) -> None:
        substep = self.substep
        if self.updated_by_hand():
            substep.by_hand, self.expects_optimizer = True, False
            self.steps += 1
        if substep.stepped or substep.by_hand:
            self._probed = self._probed_at_call = None
            self._add_changed_copies()
            with without_collecting(), self.reader.unchanged(None if substep.by_hand else self._slots_now()):
                for action in self._while_active():
                    action.substep_closed(substep)
            self.substep, self._slots = SubStep(), []

    def optimizer_built(self, optimizer: Any) -> None:
        self.optimized.add(optimizer)
        self.expects_optimizer = self._newly_built = True
        self.optimizers_built += 1
        self.patches.apply_late()  # `scaler.scale(model(x))` looks its method up before the first model call

    def model_called(self, module: nn.Module, arguments: list[Any], with_gradients: bool) -> None:
        """`arguments` are the call's args and kwargs, which an action may replace."""
        if with_gradients:
            self.patches.apply_late()
        # Neither the further passes of an optimizer's closure count, nor modules such as image transforms.
        if self.substep.updating:
            return
        if next(module.parameters(), None) is None:
            self._add_if_stateful_loss(module, arguments)
            return
        if with_gradients:
            self.close_substep_if_over()
        for action in self._while_active():
            action.before_model(module, with_gradients)
        self.called[module] = with_gradients or self.called.get(module, False)
        if with_gradients:
            if self.expects_optimizer and not (self.optimizers or self._probed_at_call) and has_parameters(module):
                trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
                self._probed_at_call = WeightProbe(lambda: trained) if trained else None
            for action in self._while_active():
                action.model_given(module, arguments)
            self.substep.add_inputs(arguments, rank_and_size()[0], self.keeps_inputs, self.results)
            self.substep.streams.append(self.generators.mark())

    def model_returned(self, output: Any) -> None:
        self.results.add(output)
        self.substep.random |= self.generators.drawn_from()

    def module_called(self, module: nn.Module) -> None:
        if not self.steps:
            self.first.module_called(module)
        for action in self.actions:
            action.module_called(module)

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        for action in self.actions:
            action.module_returned(module, arguments, output)

    def backward_called(self, root: Tensor | None, has_gradient: bool) -> None:
        if self.substep.updating:
            self.substep.passes_in_update = True
        else:
            self._count_backward(root)
            self.substep.given_gradient |= has_gradient
        for action in self._while_active():
            action.before_backward()

    def _count_backward(self, root: Tensor | None) -> None:
        self.close_substep_if_over()
        self.seen_backward = True
        self.substep.backward_passes += 1
        if not self.steps:
            self.first.backward_called(root)
        if root is not None and root.numel() == 1:
            self.substep.add_loss(root)

    def noting_gradients(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each outermost backward pass."""
        called = (module for module, with_gradients in self.called.items() if with_gradients)
        parameters = (
            {id(p): p for module in called for p in module.parameters()} if self.active and not self.steps else {}
        )
        return self.masters.noting_gradients(parameters.values())

    def backward_returned(self) -> None:
        for action in self.actions:
            action.after_backward()
        if self.optimizers:
            return
        # No optimizer has stepped yet, so the script may be one that updates its weights by hand.
        trained = [p for module, with_gradients in self.called.items() if with_gradients for p in module.parameters()]
        trained = [parameter for parameter in trained if parameter.grad is not None]
        self._probed = WeightProbe(lambda: trained)
        if trained and not self.expects_optimizer:
            self.before_reading()
            gradients = read_gradients(self.reader)
            for action in self.actions:
                action.gradients_so_far(gradients, self.substep.pending_scale)

    def graph_captured(self, with_step: bool) -> None:
        self.substep = SubStep()  # passes that warmed up for the capture belong to no step
        if with_step:
            self.remark("The optimizer's step was captured in a CUDA graph, whose replays cannot be recorded.")
            for action in self.actions:
                action.end()
        else:
            self.remark("A CUDA graph was captured. Inputs and losses inside its replays were not recorded.")

    def loss_scaled(self, scaler: Any) -> None:
        if scaler.is_enabled() and not self.substep.updating:
            self.close_substep_if_over()
            if self.substep.scaler is None:
                self.substep.add_scaler(scaler)

    def scaler_inspecting(self) -> None:
        for action in self.actions:
            action.before_overflow_check()

    def scaler_stepping(self, optimizer: Any) -> None:
        self.scaler_inspecting()
        if self.substep.scaler and optimizer is not None:
            self.substep.awaited.append(optimizer)

    def scaler_updating(self) -> None:
        """An optimizer that has not stepped by now was skipped by the scaler. The step counts all the same."""
        substep = self.substep
        for given in list(substep.awaited) if substep.backward_passes else ():
            substep.skipped = True
            # The scaler may have been given a framework's wrapper around the one that really steps.
            optimizer = next((own for own in self.optimizers if own.param_groups is given.param_groups), given)
            self.stepping(optimizer, None)
            self.stepped(optimizer)

    def _gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        for action in self._while_active():
            action.gradients(shards, scale, final)

    @without_collecting()
    def clipping(self, norm_taken: bool, tensors: Any) -> None:
        substep = self.substep
        if substep.clipped or substep.updating or not substep.backward_passes:
            return
        self.before_reading()
        substep.clipped, substep.norm_taken, substep.scale_when_clipped = True, norm_taken, substep.pending_scale
        given = tensors if isinstance(tensors, list | tuple) else ()  # a generator must not be used up
        self.masters.clipped = {
            id(each) for tensor in given for each in (tensor, tensor.grad if tensor.is_leaf else None)
        }
        unread = {key: shard for key, shard in read_gradients(self.reader).items() if key.name not in substep.trained}
        self.masters.clipped = ()
        self._gradients(unread, substep.pending_scale, final=False)

    @without_collecting()
    def stepping(self, optimizer: Any, engine: Any) -> None:
        # torch's get_state_dict steps a new optimizer on zeros, before any training.
        if self.substep.updating or not (self.seen_backward or any(self.called.values())):
            return
        if optimizer in self.substep.stepped and not self.substep.backward_passes:
            self.close_substep_if_over()
        substep = self.substep
        substep.updating, substep.awaited = True, substep.awaited[:-1]
        substep.steps_again |= optimizer in substep.stepped  # on the same gradients, so it is part of the same update
        if optimizer in substep.stepped or not self.active:
            return
        self.before_reading()
        # A newly built optimizer begins a new training, as in the next fold of a cross-validation.
        begins_anew = self._newly_built and optimizer not in self.optimizers and not substep.stepped
        if optimizer not in self.optimizers:
            self._meet_optimizer(optimizer, engine)
        if optimizer in self._round or not self._round or begins_anew:
            self._last_round = [optimizer] if begins_anew else self._round
            self._round, self.steps = list(substep.stepped), self.steps + 1
        self._newly_built = False
        self._round.append(optimizer)
        # A fused optimizer takes the loss scale out itself.
        scale = UNSCALED if (given := getattr(optimizer, "grad_scale", None)) is None else substep.number(given)
        if engine is not None:
            scale = substep.loss_scale = substep.number(getattr(optimizer, "loss_scale", None) or 1.0)
            substep.clips_inside = engine.gradient_clipping() > 0
        substep.found_inf = substep.number(0 if (found := getattr(optimizer, "found_inf", None)) is None else found)
        with self.reader.unchanged():
            gradients = read_gradients(self.reader, Kind.CLIPPED if substep.clipped else Kind.GRADIENT)
            substep.add_settings(self.reader.settings())
            known = self.optimized.optimizers if self.steps == 1 else self.optimizers
            if len(known) > 1:  # each one's gradients are read at its own step
                others = self.reader.held(known) - self.reader.held([optimizer, innermost(optimizer)])
                gradients = {key: shard for key, shard in gradients.items() if key.name not in others}
        substep.trained |= {key.name for key in gradients}
        substep.stepped.append(optimizer)
        self._gradients(gradients, scale, final=True)

    @without_collecting()
    def stepped(self, optimizer: Any) -> None:
        substep = self.substep
        if substep.updating:
            substep.updating = False
            substep.skipped |= getattr(optimizer, "overflow", False) is True
            self.optimized.after_step()
            self._slots, self._slots_reader = self.reader.slots(), self.reader
            with self.reader.unchanged(self._slots):
                for action in self._while_active():
                    action.after_update()
            for slot in self._slots:  # the script may now free its gradients, or move its weights
                slot.gradient, slot.value = None, _NOTHING if slot.offset is None else slot.value
