"""Keeping a job's history up to the point at which a finding's tensor or setting was compared."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paritylab._core import GRADIENTS, Key, Kind, named_tensors
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.history.events import History, Numbers
from paritylab._instrument.history.recording import Recorder
from paritylab._instrument.history.summaries import Leaf, Summaries, memory_of, whole_numbers
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler, Patch, Patches
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.plan import Plan, Probe
from paritylab._instrument.tracing import job_passes
from paritylab._instrument.tracing.values import unseen
from paritylab._measure.sketch import as_real
from paritylab._state import Shard, Shards, read_buffers, read_gradients, read_parameters, read_state
from paritylab._store.downloads import Later
from paritylab._store.summaries import Held, digests

_PASSED = (Kind.INPUT, Kind.OUTPUT, Kind.LOSS)
"""Subjects that are arguments of a call, and not state."""


class KeepHistory(Recorder, Action):
    """It must come before the tape's writer, since a follower's tensors are overwritten once they are compared."""

    def __init__(self, job: Observer, plan: Plan, probe: Probe) -> None:
        self._plan, self._key, self._at_start = plan, Key(Kind(probe.key[0]), *probe.key[1:]), probe.at_start
        super().__init__(job, Summaries(self._key.name, self._key.entry or "step"), plan.skip)
        self._optimizers: list[Any] = []
        self._versions: dict[int, Numbers] = {}
        self._has_started = False

    def begin(self, patches: Patches) -> None:
        torch.compiler.set_stance("force_eager")  # compiled code runs none of its lines
        patches.before(Patch.OPTIMIZER_BUILT, lambda optimizer, *_, **__: self._optimizers.append(optimizer))
        self.start()

    @property
    def _is_last(self) -> bool:
        return self._job.live and self._job.steps >= self._plan.steps - 1

    def is_noted(self) -> bool:
        """The model's own lines only matter in the last step, since each step starts from the leader's weights."""
        job = self._job
        return job.active and not job.depth["backward"] and (self._is_last or not job.depth["forward"])

    def _shard(self) -> Shard | None:
        key, reader = self._key, self._job.reader
        if key.kind in GRADIENTS:
            return read_gradients(reader, key.kind).get(key)
        read = {Kind.PARAMETER: read_parameters, Kind.BUFFER: read_buffers}.get(key.kind, read_state)
        return next((shard for own, shard in read(reader).items() if own.label == key.label), None)

    def subject(self) -> dict[str, Leaf] | None:
        key, job = self._key, self._job
        if key.kind is Kind.SETTING:
            groups = (group for optimizer in self._optimizers for group in vars(optimizer).get("param_groups", ()))
            found = (self._summaries.of(group.get(key.entry)) for group in groups)
            distinct = dict.fromkeys((path, leaf.value) for leaves in found for path, leaf in leaves.items())
            return {f"{at}{path}": Leaf(value, None) for at, (path, value) in enumerate(distinct)}
        # Within a forward pass, a sharded model's parameters are gathered copies.
        if key.kind in _PASSED or not self._is_last or (job.depth["forward"] and key.kind is not Kind.BUFFER):
            return None
        if (shard := self._shard()) is None:
            is_held = key.kind in GRADIENTS and key.name in job.reader.parameters()
            return {"": Leaf(None, None)} if is_held else None
        # This runs after every statement, so the tensor is copied to the host only if its digest has changed.
        if (digest := digests([Held.of(as_real(shard))])[0]) not in self._versions:
            self._versions[digest] = whole_numbers(shard)
        return {"": Leaf(self._versions[digest], None, memory_of(shard.values))}

    def last_origin(self, leaf: Leaf) -> int | None:
        if leaf.memory and (shard := self._shard()):  # variables hold it as a summary, and not whole
            leaf = self._summaries.of(shard.values).get("", leaf)
        return super().last_origin(leaf)

    def state_found(self, optimizer: Any) -> None:
        with unseen():
            is_there = self._is_last and self.subject() is not None
            is_entry = self._key.label.rpartition(".")[0] in self._job.reader.parameters()
        # The optimizer's state is read as it first steps. If it has none by then, none was loaded.
        is_missing = optimizer is not None and is_entry and self._is_last and not is_there
        if self._at_start and (is_there or is_missing) and not self._has_started:
            self._has_started = True
            self.mark(None) if is_missing else self.mark()
        elif is_there:
            with unseen():
                self.settle(None if self._at_start else self.open_event(sys._getframe()))

    def model_given(self, module: nn.Module, arguments: list[Any]) -> None:
        if self._key.kind is Kind.INPUT and self._is_last:
            self.mark(list(named_tensors(arguments).values()))

    def run_backward(self, backward: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if self._key.kind in (Kind.LOSS, Kind.OUTPUT) and self._is_last:
            self._job.guarded(self.mark, list(named_tensors(args[:1]).values()))
        return backward(*args, **kwargs)

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        is_in_last_step = self._job.steps == self._plan.steps - (not final)
        is_held = not final or any(key.name == self._key.name for key in shards) or len(self._job.optimizers) < 2
        kinds = (*GRADIENTS, Kind.SETTING) if final else (Kind.GRADIENT,)
        if self._key.kind in kinds and is_in_last_step and is_held:
            self.mark()

    def substep_closed(self, substep: SubStep) -> None:
        if self._job.steps != self._plan.steps:
            return
        if self._key.kind not in (*_PASSED, *GRADIENTS, Kind.SETTING) and not self._at_start:
            self.mark()
        rank = rank_and_size()[0]
        job_passes.save(Path(self._plan.folder), f"history-{rank:05d}", History(rank, self.events))
