"""For `locate()` and `inspect()`: tracing the operators of a job's last step, and the writes to one tensor."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paritylab._core import CARRIED, GRADIENTS, Key, Kind, named_tensors
from paritylab._core.trees import row_digests
from paritylab._instrument.about import WRAPPERS, rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler, Patch, Patches
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.module_traces import ModuleTraces
from paritylab._instrument.taping.plan import Plan, Probe
from paritylab._instrument.tracing import job_passes
from paritylab._instrument.tracing.job_passes import JobPass
from paritylab._instrument.tracing.tracer import OperatorTracer
from paritylab._instrument.tracing.values import host_copy, is_plain, unseen
from paritylab._instrument.tracing.writes import Writes
from paritylab._measure import Trace, Tracer
from paritylab._state import Shard, Shards, is_a, read_gradients, read_state
from paritylab._store.downloads import Later
from paritylab._store.tape_files import TapeFiles


def _rows(given: dict[str, Tensor]) -> list[tuple[int, ...]]:
    columns = list(row_digests(given).values())
    return list(zip(*(column for column in columns if len(column) == len(columns[0]))))


class Probing(Action):
    def __init__(self, job: Observer, plan: Plan, probe: Probe, files: TapeFiles, traces: ModuleTraces) -> None:
        self._job, self._plan, self._probe, self._files, self._module_traces = job, plan, probe, files, traces
        self._folder, self._key = Path(plan.folder), Key(Kind(probe.key[0]), *probe.key[1:])
        self._pass: JobPass | None = None
        self._tracer: OperatorTracer | None = None
        self._writes: Writes | None = None
        self._in_pass = contextlib.ExitStack()
        self._in_backward = self._gradient_is_final = False
        self._microbatches: list[JobPass] = []
        self._led: list[JobPass] = []

    def begin(self, patches: Patches) -> None:
        patches.around(Patch.TENSOR_BACKWARD, self.run_backward)

    # Passes

    def run_model(self, forward: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_last = self._job.live and self._job.steps >= self._plan.steps - 1 and not self._job.substep.updating
        if is_last and torch.is_grad_enabled() and next(module.parameters(), None) is not None:
            self._job.guarded(self._note_call, module, named_tensors(dict(enumerate(args)) | kwargs, ""))
        return forward(module, *args, **kwargs)

    def _note_call(self, module: nn.Module, given: dict[str, Tensor]) -> None:
        with unseen():
            tensors = {name[1:]: host_copy(tensor) for name, tensor in given.items() if is_plain(tensor)}
        if self._probe.writes and self._writes is None:
            self._writes = Writes(self._read_watched, self._stage)
            self._writes.look()
            self._writes.__enter__()  # never left, since the job is ended after this step
        if self._pass is None:
            self._open_pass(module, tensors)
        assert self._pass is not None
        self._pass.calls.append(tensors)

    def _open_pass(self, module: nn.Module, given: dict[str, Tensor]) -> None:
        probe, modules, (rank, ranks) = self._probe, self._job.reader.modules(), rank_and_size()
        self._pass = own = JobPass(
            substep=self._files.substeps,
            rank=rank,
            index=self._job.substep.backward_passes,
            rows=_rows(given),
            averaged=is_a(module, *WRAPPERS),
            calls=[],
            compiled=not Tracer(modules).usable or is_a(module, "OptimizedModule"),
            divisor=ranks,
        )
        # DeepSpeed scales the loss without a scaler of torch's.
        self._engine_scale = getattr(module.optimizer, "loss_scale", 1) if is_a(module, "DeepSpeedEngine") else 1
        if not probe.traces:
            return
        self._led = (
            job_passes.passes_in(Path(self._plan.leader[0]), own.substep) if self._plan.leader and probe.replays else []
        )
        self._microbatches = job_passes.counterparts(own, self._led)
        self._tracer = OperatorTracer(
            modules,
            parameters=frozenset([self._key.name] * (self._key.kind is Kind.GRADIENT)),
            operators=probe.replays,
            guides={0: job_passes.guide_of(own, self._microbatches, probe.unit)} if self._microbatches else None,
            perturbation=probe.perturbation,
        )
        self._module_traces.paused = True  # its own tensor operations would be traced as the model's
        self._in_pass.callback(setattr, self._module_traces, "paused", False)
        self._in_pass.callback(torch.compiler.set_stance("force_eager").__exit__, None, None, None)
        self._in_pass.enter_context(self._tracer.tracing(Trace(0), ranks))

    def run_backward(self, backward: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if self._pass is None or self._in_backward or self._job.depth["forward"]:
            return backward(*args, **kwargs)
        roots = list(named_tensors(args[:1]).values())
        self._job.guarded(self._at_loss, roots)
        self._in_backward = True
        outcome = backward(*([roots if len(roots) > 1 else roots[0], *args[1:]] if roots else args), **kwargs)
        self._job.guarded(self._close_pass)
        return outcome

    def _at_loss(self, roots: list[Tensor]) -> None:
        own = self._pass
        if own is None or self._tracer is None or not roots:
            return
        with unseen():
            self._job.substep.packer.downloads.finish()
            scale = self._job.substep.loss_scale.value * self._engine_scale
            own.root = float(roots[0].detach().sum()) / scale if is_plain(roots[0]) else 0.0
            if self._microbatches:
                job_passes.bring_to_units(own, self._microbatches, self._led)
        # The sides are compared without the loss scale. It is a power of two, so dividing by it changes no bit.
        loss = self._tracer.at_loss(roots[0] if scale == 1 else roots[0] / scale, loss_scale=scale)
        with unseen():
            roots[0] = loss if scale == 1 else loss * scale

    def _close_pass(self) -> None:
        own, tracer = self._pass, self._tracer
        assert own is not None
        self._in_pass.close()
        name = f"{own.substep}-{own.rank}-{own.index}"
        with unseen():
            own.trace_file = job_passes.save(self._folder, f"trace-{name}", tracer.traces[0]) if tracer else None
            job_passes.save(self._folder, f"pass-{name}", own)
        self._pass, self._tracer, self._in_backward, self._led, self._microbatches = None, None, False, [], []
        if self._writes:
            self._writes.look()

    # Writes

    def _read_watched(self, stage: str) -> Shard | None:
        if self._key.kind in GRADIENTS:
            return read_gradients(self._job.reader, self._key.kind).get(self._key)
        return read_state(self._job.reader).get(self._key)

    def _stage(self) -> str | None:
        if self._pass is not None and (self._in_backward or self._job.depth["forward"]):
            return None if self._key.kind not in CARRIED else "backward" if self._in_backward else "forward"
        return None if self._gradient_is_final else "optimizer" if self._job.substep.updating else "loop"

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        if (
            self._writes
            and (final or self._key.kind is Kind.GRADIENT)
            and self._key.kind in GRADIENTS
            and not self._gradient_is_final
        ):
            self._writes.look()
            self._gradient_is_final = any(key.name == self._key.name for key in shards)

    def substep_closed(self, substep: SubStep) -> None:
        if self._writes and self._job.steps <= self._plan.steps:
            if self._key.kind not in GRADIENTS:
                self._writes.look()
            with unseen():
                job_passes.save(self._folder, f"writes-{rank_and_size()[0]:05d}", self._writes.history)
