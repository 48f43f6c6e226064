"""The job that leads: it is only read, and what it holds goes onto a tape."""

import contextlib
import math
import multiprocessing.util
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paritylab._core.errors import ParityError
from paritylab._core.keys import GRADIENTS, Key, Kind
from paritylab._core.memory import spare_memory
from paritylab._measure.checksums import checksums
from paritylab._measure.sketch import as_real
from paritylab._recording.downloads import Later
from paritylab._recording.recorder.discovery import has_parameters
from paritylab._recording.recorder.facts import describe_job, rank_and_size
from paritylab._recording.recorder.networks import JobReader, Network
from paritylab._recording.recorder.turn import Turn
from paritylab._recording.recorder.watcher import Watcher
from paritylab._recording.taping.dropout import DropoutOff
from paritylab._recording.taping.ending import Ending
from paritylab._recording.taping.entries import Entry
from paritylab._recording.taping.exits import SAVE, WAIT, Exit, Exits
from paritylab._recording.taping.plan import Plan
from paritylab._recording.taping.seeding import Seeds
from paritylab._recording.taping.tape import FAILED, FINISHED, STOPPED
from paritylab._recording.taping.traces import JobTracer
from paritylab._recording.taping.writer import TapeWriter
from paritylab._state import Piece
from paritylab._state.keyed import Pieces, read_buffers, read_parameters, read_state
from paritylab._state.names import is_a


class Taper(Watcher):
    def __init__(self, plan: Plan) -> None:
        super().__init__(whole_job=True)
        self._plan, self._live = plan, not plan.skip
        self._tape_writer: TapeWriter | None = None
        self._tracer: JobTracer | None = None
        self._start: dict[Key, Entry] = {}
        self._entries: dict[Key, Entry] = {}
        self._so_far: dict[Key, Entry] = {}
        self._started: set[Key] = set()
        self._announced: set[str] = set()
        self._evaluating: set[str] = set()
        """Modules that this turn's passes called in eval mode."""
        self._modes: dict[str, bool] = {}
        """Each module's `training` flag at the first step. A compiled model's calls are not seen, but these are."""
        self._modes_read: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._traces_call = False
        self._ending = Ending(plan)
        self._seeds = Seeds(plan.one_seed)
        self._dropout = DropoutOff() if plan.without_dropout else None
        if self._dropout:
            self._generators.without_marks = self._dropout.as_the_script_left_it
        self._exits = Exits(self._exit_reached, lambda: self._ending.others_stopped(self.steps))
        self._lock, self._busy = threading.RLock(), 0
        """Exits are reached from other threads too."""
        self._optimizers_built = 0
        self._after_optimizer: dict[Key, int] | None = None
        """At the last step, the digests of the weights as the optimizer left them."""

    def guarded(self, method: Callable[..., object], *arguments: Any) -> None:
        with self._lock:
            self._busy += 1
            try:
                super().guarded(method, *arguments)
            finally:
                self._busy -= 1

    @property
    def writer(self) -> TapeWriter:
        """Opened late, since a launcher's process has the hooks too, and a rank learns its number late."""
        if self._tape_writer is None:
            (rank, size), plan = rank_and_size(), self._plan
            header = {"world_size": size, "skip": plan.skip, "without_dropout": plan.without_dropout}
            self._tape_writer = TapeWriter(Path(plan.folder), rank, header | {"batches": plan.batches})
            self._plan.report(rank=rank)
            self._owner = os.getpid()
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)  # ranks that it starts skip atexit
        return self._tape_writer

    # Ending

    def close(self) -> None:
        """At the process's exit."""
        if self._tape_writer is None or self._owner == os.getpid():
            self._ending.exiting = True
            self.guarded(self._close_turn_if_over)
            self.guarded(self._finish, FAILED if hasattr(sys, "last_value") else FINISHED)

    def _finish(self, how: str, waits: bool = False) -> None:
        self._active = False
        if self._tape_writer and self._tape_writer.turns:
            self._tape_writer.append({"end": how, "remarks": self._remarks, "before": self._ending.cut_at})
            self._tape_writer.close()
            self._ending.announce(how, self.steps, waits)
        else:
            if self._tape_writer and how == FAILED:
                self._ending.mark_as_rank()
            self._plan.report(progress=self.progress, why=self.why_nothing())

    def _end(self) -> None:
        self._finish(STOPPED, waits=True)
        self._ending.halt()

    def _exit_reached(self, exit: Exit) -> None:
        in_call = self._turn.updating if exit.action == WAIT else self._taps.in_call or torch.compiler.is_compiling()
        if not in_call and self._lock.acquire(blocking=False):
            try:
                if not self._busy:  # else it is the tape that is being saved
                    self.guarded(self._stop_if_done, exit)
            finally:
                self._lock.release()

    def _stop_if_done(self, exit: Exit) -> None:
        # Within the loop, the step may go on after a save, and what is saved is private.
        if not exit.after_loop and (exit.routine or exit.action == SAVE):
            return
        steps = self.steps + self._updated_by_hand()
        # In the first step, a second optimizer may have yet to show itself.
        is_whole = self._step_is_whole and (steps > 1 or self._optimizers_built < 2)
        if how := self._ending.at(exit, steps, is_whole):
            self._ending.cut = exit
            self._close_turn_if_over()
            self._finish(how, waits=True)
            self._ending.halt()

    def _failed(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, ParityError) else f"Its tape could not be written: {error!r}."
        with contextlib.suppress(OSError):
            self._plan.report(failure=reason[:600], refused=isinstance(error, ParityError))
        self._ending.halt()

    # Networks

    def _about_to_call(self, module: nn.Module, with_gradients: bool) -> None:
        self._traces_call = with_gradients
        if self._dropout:
            self._dropout.model_called(module, with_gradients)
        if not with_gradients:
            return
        if not self._called.get(module) or not (self.steps or self._is_known(module)):  # lazy ones come later
            top = self._family.top(module)
            inside = set(top.modules())
            if wrapped := [network for network in self._networks if network.root in inside - {top}]:
                # It was called before it was wrapped.
                others = [network for network in self._networks if network not in wrapped]
                self._network_met(wrapped[0]._replace(root=top), others)
            else:
                self._meet(top)
        if self._dropout and self.steps == self._plan.skip and self._networks and module not in self._modes_read:
            self._modes_read.add(module)
            inside = set(module.modules())
            self._modes |= {name: each.training for name, each in self._reader.modules().items() if each in inside}

    def _meet(self, root: nn.Module) -> None:
        is_first = not any(network.prefix == "" for network in self._networks) and not self._announced
        if is_first and has_parameters(root) and any(parameter.requires_grad for parameter in root.parameters()):
            self._network_met(Network(root))
        else:
            self._add_network(root)

    def _about_to_read(self) -> None:
        for module in list(self._called):
            if not self._is_known(module):
                self._meet(self._family.top(module))
        if not self.steps and not self._turn.stepped:
            self._look_for_copies(at_once=True)

    def _is_known(self, module: nn.Module) -> bool:
        return any(network.root is module for network in self._networks) or not self._is_new(module)

    def _network_met(self, network: Network, others: list[Network] | None = None) -> None:
        spare_memory(network.root)
        self._set_networks([*(self._networks if others is None else others), network])
        self._read_start()

    def _optimizer_met(self, optimizer: Any) -> None:
        self._read_start()

    def _read_start(self) -> None:
        if not self._live:
            return
        if self._tracer is None:
            self._tracer = JobTracer({}, rank_and_size()[0])
        self._tracer.name_modules(self._reader.modules())
        if self._dropout:
            self._dropout.name_of = self._tracer.name_of
        state = {key: as_real(piece) for key, piece in read_state(self._reader).items() if key not in self._started}
        if not self._started:
            self._check_room()
        self._started |= state.keys()
        self._start |= self._starting(state)

    def _check_room(self) -> None:
        plan, slots = self._plan, self._reader.slots()
        sizes = [math.prod(slot.value.region.shape) * slot.value.values.itemsize for slot in slots]
        trained = sum(size for size, slot in zip(sizes, slots) if slot.holder.requires_grad or slot.group)
        self.writer  # noqa: B018
        free, each = shutil.disk_usage(plan.folder).free - sum(sizes), plan.copies * trained
        if each * (plan.steps - plan.skip) > free:
            raise ParityError(
                f"Its tapes need {(each * (plan.steps - plan.skip) + sum(sizes)) / 1e9:.3g} GB, and the disk of "
                f"{plan.folder} has room for {max(int(free / (each or 1)), 0)} steps. Ask for fewer steps or a later "
                "`from_step`, or choose a larger disk, for temporary tapes with TMPDIR."
            )

    # What a follower does otherwise

    def _starting(self, state: Pieces) -> dict[Key, Entry]:
        return {key: self.writer.whole(key, piece) for key, piece in state.items()}

    def _take_gradients(self, pieces: Pieces, scale: float, final: bool | None) -> dict[Key, Entry]:
        """`final` is None for those that may yet be added to."""
        return {key: self.writer.whole(key, piece, scale) for key, piece in pieces.items()}

    def _take_state(self, key: Key, piece: Piece) -> Entry | None:
        if key.kind is Kind.OPTIMIZER:
            return self.writer.sketched(self.writer.described(key, piece)[0], piece)
        return self.writer.whole(key, piece)

    def _hidden_scales(self) -> tuple[float, float]:
        """On the loss, unknown to the script: the leader's loss scale, and a twin's own factor."""
        return 1.0, 1.0

    # The loop

    def module_called(self, module: nn.Module) -> None:
        super().module_called(module)
        if self._dropout:
            self._dropout.module_called(module)
        if not module.training and self._traces_call and self._tracer and (name := self._tracer.name_of(module)):
            self._evaluating.add(name)

    def module_returned(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        turn = self._turn
        if self._dropout:
            self._dropout.module_returned(module)
        if self._tracer and self._traces_call and not (turn.updating or turn.stepped):
            self._tracer.returned(module, arguments, output)

    def backward_called(self, root: Any) -> None:
        super().backward_called(root)
        if self._dropout:
            self._dropout.in_backward_call = True
        if self._tracer:
            self._traces_call = True
            self._tracer.backward_began()

    def backward_returned(self) -> None:
        if self._dropout:
            self._dropout.in_backward_call = False
        if self._tracer:
            self._tracer.backward_ended()
        super().backward_returned()
        if not self._optimizers:
            self._exits.stepping(rank_and_size()[1] > 1)

    def optimizer_built(self) -> None:
        super().optimizer_built()
        self._optimizers_built += 1

    def _weight_digests(self) -> dict[Key, int]:
        pieces = read_parameters(self._reader) | read_buffers(self._reader)
        return dict(zip(pieces, checksums([as_real(piece).values for piece in pieces.values()])))

    def _updated(self) -> None:
        self._exits.stepping(rank_and_size()[1] > 1)
        if self.steps == self._plan.steps and not self._plan.twin:
            self._after_optimizer = self._weight_digests()

    def _taken(self, pieces: Pieces, scale: Later, final: bool | None) -> dict[Key, Entry]:
        self._turn.packer.downloads.finish()
        real = {key: as_real(piece) for key, piece in pieces.items()}
        return self._take_gradients(real, scale.value, final) if self._live else {}

    def _gradients(self, pieces: Pieces, scale: Later, final: bool) -> None:
        if self.steps > self._plan.steps:
            self._end()
        self._entries |= self._taken(pieces, scale, final)

    def _gradients_so_far(self, pieces: Pieces, scale: Later) -> None:
        self._so_far = self._taken(pieces, scale, None)

    def _turn_closed(self, turn: Turn) -> None:
        plan = self._plan
        if self.steps > plan.steps:
            self._end()
            return
        if self._live:
            self._write_turn(turn)
        # A second optimizer may yet step in the first step.
        whole_step = self._step_is_whole
        if self.steps == plan.steps and whole_step and self.steps > 1 and not (plan.peeks or self._ending.exiting):
            self._end()
        elif not self._live and self.steps > plan.skip:
            raise ParityError(
                f"Its optimizers take turns, and one left out step {plan.skip - 1}. Try the next from_step."
            )
        elif not self._live and self.steps == plan.skip and whole_step:
            self._live = True
            if self._dropout:
                self._dropout.take(is_taped=False)
            self._read_start()

    def _write_turn(self, turn: Turn) -> None:
        if turn.by_hand:
            self._about_to_read()
        gradients = self._so_far if turn.by_hand else self._entries
        taken = [entry for key, entry in gradients.items() if turn.by_hand or key.name in turn.trained]
        assert all(entry.key.kind in GRADIENTS for entry in taken)
        state, before = read_state(self._reader), self._after_optimizer
        late = before and sorted(key.name for key, own in self._weight_digests().items() if before.get(key) != own)
        self._started |= state.keys()
        taken += filter(None, (self._take_state(key, as_real(piece)) for key, piece in state.items()))
        line = turn.header(self._first.dropout and not self._plan.without_dropout)
        line |= {
            "step": self.steps - 1 - self._plan.skip,
            "norm_taken": turn.norm_taken,
            "cut": self._ending.cut_at,
            "left_loop": self._ending.left_loop,
            "late": late,
        }
        line |= {"numbers": sorted(self._reader.number_keys()), "passes_in_update": turn.passes_in_update}
        borrowed, jitter = self._hidden_scales()
        line["loss_scale"] *= borrowed
        unscale = 1 / (line["loss_scale"] * jitter * rank_and_size()[1])
        line |= self._dropout_notes(unscale) | {"evaluating": sorted(self._evaluating)}
        line |= self._news() | {"start": [entry.encoded() for entry in self._start.values()]}
        line["traces"] = self._tracer and self._tracer.take(unscale, self.writer.small)
        self.writer.finish_turn(line | {"tensors": [entry.encoded() for entry in taken]})
        self._start, self._entries, self._so_far, self._evaluating = {}, {}, {}, set()
        if self.writer.turns == 1:
            self._ending.mark_as_rank()
        self._plan.report(step=line["step"])

    def _dropout_notes(self, unscale: float) -> dict[str, Any]:
        if self._dropout is None:
            return {"dropped": False, "rates": None}
        if not (self._first.compiled or self._dropout.traced) and self._tracer and self._tracer.usable:
            drops = self._dropout.drops_without_gradients()
            rates, masks = self._dropout.take(unscale=unscale)
            dropped = bool(rates) or any(map(any, drops.values()))
            return {"dropped": dropped, "rates": rates, "masks": masks, "drops_without_gradients": drops}
        bounds = self._dropout.compiled_rates(self._reader.modules().values())
        self._dropout.take()
        return {"dropped": bool(bounds[1]), "rates": None, "compiled_rates": None if self.writer.turns else bounds}

    def _news(self) -> dict[str, Any]:
        """What needs saying only once."""
        reader, news = self._reader, dict[str, Any](networks={})
        for network in self._networks:
            if network.prefix not in self._announced:
                self._announced.add(network.prefix)
                news["networks"][network.prefix] = list(JobReader([network._replace(prefix="")]).parameters())
        if self.steps == self._plan.skip + 1:
            kinds = {name: type(module).__name__.removeprefix("FSDP") for name, module in reader.modules().items()}
            news |= {"ties": reader.ties(), "owned": reader.owned(), "modules": kinds}
            news |= {"training": self._modes}
            news |= {"smooth": self._first.smooth and self._seen_backward}
            news |= {"seeds_itself": self._seeds.given is None, "can_follow": self._can_follow()}
            news |= {"one_seed": self._plan.one_seed, "seeded_late": self._seeds.came_late}
            news |= {"autocast": self._first.autocast, "half_weights": self._first.half_weights}
            news["declared"] = self._plan.declared
            news["about"] = describe_job(self._networks, reader, self._first, twin=False)
            del news["about"]["twin"]
        return news

    def _can_follow(self) -> bool:
        """DeepSpeed computes with copies of the weights that it updates, and these cannot be written."""
        return not any(is_a(network.root, "DeepSpeedEngine") for network in self._networks)
