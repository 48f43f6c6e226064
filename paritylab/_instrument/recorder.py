"""The action that writes a recording."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from paritylab._core import (
    EPSILON,
    Key,
    Kind,
    ParityError,
    RecipeError,
    coarsest,
    counted,
    format_of,
    option,
    validate_options,
)
from paritylab._instrument.about import describe_job, rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.discovery import has_parameters
from paritylab._instrument.hooks import attach
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.observer import Observer
from paritylab._instrument.shadows import Shadow
from paritylab._instrument.substep import SubStep
from paritylab._measure.sketch import signs
from paritylab._state import Shard, Shards, is_a, read_buffers, read_parameters, read_state, shard_of
from paritylab._store import frames
from paritylab._store.downloads import Later
from paritylab._store.packing import UNSCALED, Packer


@dataclass(frozen=True, kw_only=True)
class RecordingOptions:
    steps: int | None = option(None, "Stop recording after this many optimizer steps; the job goes on", minimum=1)
    full_steps: tuple[int, ...] = option((), "Steps at which to store tensors in full, such as 6,7")
    full_names: tuple[str, ...] = option((), "Name patterns of the tensors to store in full")
    inputs: bool = option(False, "Store the inputs' values, not only digests of their rows")
    twin: bool = option(False, "Perturb the starting parameters by one rounding unit, as a floor for diff")
    twin_precision: Literal["fp32", "tf32", "bf16", "fp16"] = option("fp32", "The format whose rounding unit that is")
    overwrite: bool = option(False, "Replace a recording that is already in the folder")

    def __post_init__(self) -> None:
        validate_options(self)
        given: object = self.full_steps
        try:
            steps = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int) else given
            object.__setattr__(self, "full_steps", tuple(map(int, steps)))  # type: ignore[call-overload]
        except (TypeError, ValueError):
            raise RecipeError(f"full_steps must be step numbers, such as 6,7, but got {given!r}.") from None

    def in_full(self, step: int, key: Key) -> bool:
        """Either filter alone means every name at those steps, or those names at every step."""
        named = any(fnmatchcase(key.label, n) or fnmatchcase(key.label, f"{n}.*") for n in self.full_names or "*")
        return named and step in (self.full_steps or (step,))


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0


@torch.no_grad()
def _perturb(reader: JobReader, precision: str) -> None:
    """Move each weight by one rounding, for a twin. It uses the sketch's signs, which are the same on all ranks."""
    for values, region in reader.parameters().values():
        if values.is_floating_point():
            unit = EPSILON[coarsest(format_of(values.dtype), precision)]
            share = unit if unit == EPSILON.get(format_of(values.dtype) or "") else unit / 2
            values.addcmul_(values, signs(region, values.device).view_as(values).to(values), value=share)


def refuse_to_overwrite(folder: Path, files: Iterable[Path]) -> None:
    if any(True for _ in files):
        raise ParityError(f"{folder} already holds a recording. Choose another one, or pass overwrite (--overwrite).")


class Recorder(Action):
    """Returned by `paritylab.record`. Whatever goes wrong in it, the training job goes on."""

    def __init__(
        self,
        folder: Path,
        model: nn.Module | None,
        optimizer: Any,
        options: RecordingOptions,
        known: Iterable[Any] = (),
        whole_job: bool = False,
    ) -> None:
        self._job = Observer(whole_job, known)
        self._job.actions = [self]
        self._folder, self._options = folder.expanduser().resolve(), options
        self._model, self._optimizer = model, optimizer
        self._job.expects_optimizer, self._job.keeps_inputs = optimizer is not None, options.inputs
        self._first_buffers: dict[nn.Module, dict[int, Shard]] = {}
        """Each network's buffers as they were before its first call, which may change them."""
        self._writer: frames.FrameWriter | None = None
        self._written = self._announced = 0
        """How many steps have been written, and how many networks have been named in the file."""
        self._digests: dict[Key, int] = {}
        self._start: Packer | None = None
        self._so_far: Packer | None = None

    @property
    def steps(self) -> int:
        """The number of optimizer steps so far."""
        return self._job.steps

    def __enter__(self) -> "Recorder":
        if not self._options.overwrite:
            refuse_to_overwrite(self._folder, self._files_in_the_way())
        attach(self._job)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)
        if kind is None and not self._job.steps:
            warnings.warn(f"Nothing was recorded in {self._folder}: {self._job.why_nothing()}", stacklevel=2)

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the job, if anything did."""
        self._job.guarded(self._job.close_substep_if_over)
        if error and self._writer:
            done = counted(self._written, "step")
            self._job.remark(f"The job was cut short after {done}, by {type(error).__name__}.")
        self._job.guarded(self.end)
        self._job.patches.close()

    def log(self, **values: Any) -> None:
        """Attach numbers to the step under way, or just ended. `loss` replaces the one seen in backward."""
        numbers = {}
        for name, value in values.items():
            if value.numel() == 1 if isinstance(value, Tensor) else _is_number(value):
                numbers[name] = value
            else:
                warnings.warn(f"log() keeps single numbers only, and left out {name}.", stacklevel=2)
        if self._job.active:
            self._job.tell(self._log, numbers)

    def _log(self, numbers: dict[str, Any]) -> None:
        substep = self._job.substep
        kept = {name: substep.number(value) for name, value in numbers.items()}
        if self._writer and substep.stepped:
            substep.packer.downloads.finish()
            self._writer.append(frames.LOGGED, {name: number.value for name, number in kept.items()})
            return
        for name, number in kept.items():
            substep.logged.setdefault(name, []).append(number)

    def _files_in_the_way(self) -> list[Path]:
        """This rank's file, and on rank 0 also those that no rank of this job will replace."""
        rank, size = rank_and_size()
        current = {frames.file_name(other) for other in range(size)}
        found = self._folder.glob(f"*{frames.SUFFIX}")
        return [p for p in found if p.name == frames.file_name(rank) or (rank == 0 and p.name not in current)]

    def failed(self, error: Exception) -> None:
        self._job.remarks.append(f"The recorder failed after {counted(self._written, 'step')}: {error!r}.")
        print(f"paritylab: {self._job.remarks[-1]} Training goes on, unrecorded.", file=sys.stderr)
        if not isinstance(error, OSError):  # after a partial write, nothing more can be read anyway
            with contextlib.suppress(Exception):
                self.end()

    def end(self) -> None:
        self._job.active = False
        if self._writer:
            self._writer.append(frames.END, {"remarks": self._job.remarks, "unread": list(self._job.optimized.unread)})
            self._writer.close()
            self._writer = None

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        if self._job.called.get(module, -1) >= with_gradients:
            return
        top = self._job.family.top(module)
        if self._writer:
            self._job.add_network(top)
        elif with_gradients and top not in self._first_buffers:
            model = top if self._model is None else self._model
            if self._options.twin and (self._model is None or not self._first_buffers):
                whole = module if is_a(module, "DeepSpeedEngine") else model
                optimizers = [] if self._optimizer is None else [self._optimizer]
                _perturb(JobReader([Network(whole)], optimizers), self._options.twin_precision)
            buffers = nn.Module.buffers(model)
            self._first_buffers[top] = {id(b): Shard(shard_of(b).values.clone(), shard_of(b).region) for b in buffers}
            self._job.generators.add_devices_of(module)

    def before_reading(self) -> None:
        """The networks that are trained before the first step keep their own names, or take their classes'."""
        if self._writer:
            return
        called = (module for module, trained in self._job.called.items() if trained)
        model = self._job.family.model(called) if self._model is None else self._model
        # These were not found by a call with parameters, and would not be found again.
        kept = [each for each in self._job.networks if isinstance(each.root, Shadow) or not has_parameters(each.root)]
        self._job.set_networks([] if model is None else [Network(model), *kept])
        for module in self._job.called:
            self._job.add_network(self._job.family.top(module))
        self._job.look_for_copies(at_once=self._job.whole_job)

    def _packed(self, shards: Shards, step: int, scale: Later = UNSCALED, packer: Packer | None = None) -> Packer:
        packer = packer or Packer()
        options = self._options
        in_full = functools.partial(options.in_full, step) if options.full_steps or options.full_names else None
        packer.add(shards, in_full, scale)
        return packer

    def _read_start(self) -> Packer:
        before = {key: shard for own in reversed(self._first_buffers.values()) for key, shard in own.items()}
        buffers = {
            Key(Kind.BUFFER, network.rename(self._job.reader.name(name))): before[id(buffer)]
            for network in self._job.networks
            for name, buffer in JobReader([network]).model.named_buffers()
            if id(buffer) in before
        }
        return self._packed(read_state(self._job.reader) | buffers, 0)

    def state_found(self, optimizer: Any) -> None:
        if optimizer is not None and not self._writer:
            self._write_start(self._read_start())
        elif optimizer is not None and self._writer and self._job.steps == 1:
            own, state = self._job.reader.held([optimizer]), read_state(self._job.reader)
            entries = {key: state[key] for key in state if key.kind is Kind.OPTIMIZER and key.name in own}
            tensors, data = self._packed(entries, 0).pack()
            self._writer.append(frames.MORE_START, {"tensors": tensors, "owned": self._job.reader.owned()}, data)

    def _write_start(self, start: Packer) -> None:
        (rank, size), reader = rank_and_size(), self._job.reader
        about = describe_job(self._job.networks, reader, self._job.first, self._options.twin)
        header = {"rank": rank, "world_size": size, "about": about, "ties": reader.ties(), "owned": reader.owned()}
        header["smooth"] = self._job.first.smooth and self._job.seen_backward
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._files_in_the_way() if self._options.overwrite else ():
            path.unlink(missing_ok=True)
        self._writer = frames.FrameWriter(self._folder / frames.file_name(rank))
        self._announce_networks()
        tensors, data = start.pack()
        self._writer.append(frames.START, header | {"tensors": tensors}, data)
        self._first_buffers = {}

    def _announce_networks(self) -> None:
        for network in self._job.networks[self._announced :]:
            if network.prefix and self._writer:
                names = list(JobReader([Network(network.root)]).parameters())
                self._writer.append(frames.NETWORK, {"prefix": network.prefix, "names": names})
        self._announced = len(self._job.networks)

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        if final and self._options.steps and self._job.steps > self._options.steps:
            self._job.steps -= 1
            self.end()
            return
        self._packed(shards, self._job.steps - final, scale, self._job.substep.packer)

    def gradients_so_far(self, shards: Shards, scale: Later) -> None:
        self._start = None if self._writer else self._read_start()
        self._so_far = self._packed(shards, self._job.steps, scale)

    def after_update(self) -> None:
        """A step is written after its first update, so that a killed job loses no step. Later changes are appended."""
        if self._job.steps > self._written:
            self._append(read_state(self._job.reader))

    def _append(self, state: Shards) -> None:
        assert self._writer is not None
        self._announce_networks()
        substep, is_new = self._job.substep, self._job.steps > self._written
        self._packed(state, self._job.steps - 1, packer=substep.packer)
        header, data = substep.take_frame(self._job.first.dropout)
        self._writer.append(frames.STEP if is_new else frames.MORE, header, data)
        self._digests |= substep.taken_digests
        self._written = self._job.steps

    def substep_closed(self, substep: SubStep) -> None:
        if substep.by_hand:
            self.before_reading()
            if not self._writer:
                self._write_start(self._start or self._read_start())
            substep.take_gradients_of(self._so_far)
            self._so_far = None
            self._append(read_state(self._job.reader))
        else:
            whole = len(substep.stepped) > 1 or not substep.frames or substep.steps_again
            reader = self._job.reader
            state = read_state(reader) if whole else read_parameters(reader) | read_buffers(reader)
            if (changed := substep.packer.changed(state, self._digests)) or whole:
                self._append(changed)
        if self._job.steps == self._options.steps and len(self._job.optimizers) < 2 and self._job.steps > 1:
            self.end()
