"""Writing a job's tape: the state as it comes into view, then the gradients and the state of each sub-step."""

import math
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from paritylab._core import Key, Kind, ParityError
from paritylab._core.memory import spare_memory
from paritylab._core.words import in_units
from paritylab._instrument.about import describe_job, rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.discovery import has_parameters
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.observer import Observer
from paritylab._instrument.shadows import Shadow
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.clipped import stored_gradients
from paritylab._instrument.taping.exchange import gradient_errors
from paritylab._instrument.taping.follower import Follower
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.assembly import elements
from paritylab._measure.sketch import as_real, is_small
from paritylab._sandbox import reports
from paritylab._state import Region, Shards, read_state
from paritylab._store.downloads import Later
from paritylab._store.entries import SKETCH, WHOLE, Entry
from paritylab._store.summaries import Held
from paritylab._store.tape import format_in_use
from paritylab._store.tape_files import TapeFiles

_BULKY = Kind.GRADIENT, Kind.PARAMETER


def _held(shards: Shards) -> dict[Key, Held]:
    return {key: Held.of(as_real(shard)) for key, shard in shards.items()}


class FindNetworks(Action):
    """Finds each network before its first forward pass, so that a follower can overwrite its weights in time."""

    def __init__(self, job: Observer) -> None:
        self._job, self._may_be_first = job, True

    def before_model(self, module: nn.Module, with_gradients: bool) -> None:
        job = self._job
        # A lazy module gets its parameters in its first call, so the first step looks again at each call.
        if with_gradients and not (job.called.get(module) and (job.steps or self._is_known(module))):
            top = job.family.top(module)
            inside = set(top.modules()) - {top}
            if wrapped := [network for network in job.networks if network.root in inside]:
                # The script called this network before it wrapped it. The wrapper now takes its place.
                others = [network for network in job.networks if network not in wrapped]
                job.network_found(wrapped[0]._replace(root=top), others)
            else:
                self._add(top)

    def before_reading(self) -> None:
        job = self._job
        for module in list(job.called):
            if not self._is_known(module):
                self._add(job.family.top(module))
        if not job.steps and not job.substep.stepped:
            job.look_for_copies(at_once=True)

    def name_network(self, network: Network, others: list[Network]) -> Network:
        spare_memory(network.root)
        return network

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        self._may_be_first &= not self._job.networks
        return {}

    def _add(self, root: nn.Module) -> None:
        """The first network that trains keeps its own names. Later ones get their variable's name as a prefix."""
        is_first = self._may_be_first and all(network.prefix for network in self._job.networks)
        if is_first and has_parameters(root) and any(parameter.requires_grad for parameter in root.parameters()):
            self._job.network_found(Network(root))
        else:
            self._job.add_network(root)

    def _is_known(self, module: nn.Module) -> bool:
        return any(network.root is module for network in self._job.networks) or not self._job.is_new(module)


class TapeWriter(Action):
    """Without a `follower` it stores every tensor and changes none. With one, it leaves each tensor to the follower."""

    def __init__(self, job: Observer, plan: Plan, files: TapeFiles, follower: Follower | None) -> None:
        self._job, self._plan, self.files, self._follower = job, plan, files, follower
        self._start: dict[Key, Entry] = {}
        self._gradients: dict[Key, Entry] = {}
        self._so_far: dict[Key, Entry] = {}
        self._started: set[Key] = set()
        self._masters: dict[str, tuple[int, Region]] = {}
        self._announced: set[str] = set()
        self._start_bytes = 0

    def open(self) -> None:
        """This waits until there is something to write, since a launcher's process has the hooks too."""
        if not self.files.is_open:
            (rank, size), plan = rank_and_size(), self._plan
            header = {"world_size": size, "skip": plan.skip, "without_dropout": plan.without_dropout}
            self.files.open(rank, header | {"batches": plan.batches})
            reports.mark(plan.status, reports.JOINED)
            plan.report(rank=rank)

    @property
    def _is_taping(self) -> bool:
        return self._job.live and self._job.steps <= self._plan.steps

    def state_found(self, optimizer: Any) -> None:
        if not self._job.live:
            return
        self.open()
        if not (self._started or self._follower):
            self._check_room()
        # Master weights that have only now been found take the place of what was read for their parameters.
        reader, stepped = self._job.reader, set() if optimizer is None else self._job.substep.trained
        holders = {
            slot.name: (id(slot.holder), slot.value.region) for slot in reader.slots() if slot.parameter is not None
        }
        moved = {name for name in holders | self._masters if holders.get(name) != self._masters.get(name)} - stepped
        self._started -= {Key(Kind.PARAMETER, name) for name in moved if not self.files.substeps}
        # What an optimizer has just made in its first step is no starting state.
        trained = self._job.substep.trained if self._started else stepped  # with `from_step`, all of it is
        is_new = lambda key: key not in self._started and not (key.kind is Kind.OPTIMIZER and key.name in trained)
        new = _held({key: shard for key, shard in read_state(reader).items() if is_new(key)})
        self._started, self._masters = self._started | new.keys(), holders
        before = self.files.size
        self._start |= self._follower.take_start(new) if self._follower else self.files.stored_once(new)
        self._start_bytes += self.files.size - before

    def _check_room(self) -> None:
        """The caller measures the first step, and refuses what will not fit. Here it is only whether that step does."""
        slots, free = self._job.reader.slots(), shutil.disk_usage(self._plan.folder).free
        sizes = (math.prod(s.value.region.shape) * s.value.values.itemsize * (1 + s.is_trained) for s in slots)
        # Other ranks may have written their part of the start already.
        if (needed := sum(sizes)) > free + sum(path.stat().st_size for path in Path(self._plan.folder).rglob("*.bin")):
            raise ParityError(
                f"Its first step alone needs {in_units(needed)}, and the disk of {self._plan.folder} has "
                f"{in_units(free)} free: room for 0 steps. Choose a folder, or a `workdir`, on a larger disk."
            )

    def _taken(self, shards: Shards, scale: Later, final: bool | None) -> dict[Key, Entry]:
        self._job.substep.packer.downloads.finish()
        if not self._is_taping:
            return {}
        if self._follower:
            return self._follower.take_gradients(_held(shards), scale.value, final)
        return stored_gradients(self.files, _held(shards), self._gradients, scale.value)

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        self._gradients |= self._taken(shards, scale, final)

    def gradients_so_far(self, shards: Shards, scale: Later) -> None:
        self._so_far = self._taken(shards, scale, None)

    def _may_leave_out(self, substep: SubStep) -> bool:
        """A follower can compute the parameters only if it is given the gradients that updated them."""
        whole_from, is_hidden = (
            self._plan.whole_from,
            substep.by_hand or substep.clips_inside or substep.passes_in_update,
        )
        return (whole_from is None or self._job.steps <= whole_from) and not is_hidden

    def _state_entries(self, substep: SubStep) -> dict[Key, Entry]:
        state, files = _held(read_state(self._job.reader)), self.files
        self._started |= state.keys()
        if self._follower:
            return self._follower.take_state(state)
        # A follower keeps its own optimizer state, so a sketch is enough to compare with.
        found = files.stored({key: each for key, each in state.items() if key.kind is Kind.OPTIMIZER}, SKETCH)
        weights = {key: each for key, each in state.items() if key.kind is Kind.PARAMETER}
        trained = {key: each for key, each in weights.items() if key.name in substep.trained}
        if self._may_leave_out(substep):
            found |= files.unchanged({key: each for key, each in weights.items() if key not in trained})[0]
            large = {key: each for key, each in weights.items() if not (key in found or is_small(each.shard.region))}
            found |= files.with_checksums(large)
        found |= files.stored({key: each for key, each in trained.items() if key not in found}, WHOLE)
        for kind in (Kind.PARAMETER, Kind.BUFFER):  # apart, since replicas often differ in their buffers only
            found |= files.stored_once(
                {key: each for key, each in state.items() if key.kind is kind and key not in found}
            )
        return {key: found[key] for key in state}

    def substep_closed(self, substep: SubStep) -> None:
        job, plan = self._job, self._plan
        if not job.live:
            plan.report(skipped=job.steps)
        if not self._is_taping:
            return
        self.open()
        if substep.by_hand:
            job.before_reading()
        gradients = self._so_far if substep.by_hand else self._gradients | substep.overflowed
        entries = [entry for key, entry in gradients.items() if substep.by_hand or key.name in substep.trained]
        line = substep.header(job.first.dropout and not plan.without_dropout)
        line |= {"step": job.steps - 1 - plan.skip, "norm_taken": substep.norm_taken, "dropped": False, "rates": None}
        line |= {"numbers": sorted(job.reader.number_keys()), "passes_in_update": substep.passes_in_update}
        line |= {"given_gradient": substep.given_gradient, "loss_scale": line["loss_scale"] * substep.borrowed_scale}
        unscale = 1 / (line["loss_scale"] * substep.jitter * rank_and_size()[1])
        for action in job.actions:  # before the state is taken, which in a follower overwrites it
            line |= action.header_fields(unscale, not line["step"])
        entries += self._state_entries(substep).values()
        line["unconfirmed"] = bool(self._follower and self._follower.is_unconfirmed)
        self.files.finish_substep(line, self._start.values(), entries)
        self._start, self._gradients, self._so_far = {}, {}, {}
        self._report(line, entries)

    def _report(self, line: dict[str, Any], entries: list[Entry]) -> None:
        """What the live view draws, and what the caller needs to work out how much disk the tapes will take."""
        told = {"of": rank_and_size()[0], "loss": line["loss"], "size": self.files.size, **gradient_errors(entries)}
        if not line["step"]:
            whole = [e for e in entries if e.form == WHOLE and e.key.kind is not Kind.CLIPPED]
            sizes = [(elements(entry.region), entry.dtype.itemsize) for entry in whole if entry.key.kind in _BULKY]
            widened = sum(count * max(size, 4) for count, size in sizes) / (sum(map(math.prod, sizes)) or 1)
            told |= {"start": self._start_bytes, "widened": max(widened, 1)}
            told |= {"format": format_in_use(line), "bulk": self.files.bulk}
            weights = sum(elements(e.region) * e.dtype.itemsize for e in entries if e.key.kind is Kind.PARAMETER)
            told |= {"weights": weights, "activations": line["activations"]}
        self._plan.report(step=line["step"], **told)

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        job, reader = self._job, self._job.reader
        new = [network for network in job.networks if network.prefix not in self._announced]
        self._announced |= {network.prefix for network in new}
        names = {network.prefix: list(JobReader([network._replace(prefix="")]).parameters()) for network in new}
        shadows = [network.prefix for network in job.networks if isinstance(network.root, Shadow)]
        each_step: dict[str, Any] = {
            "networks": names,
            "shadows": shadows,
            "unread": list(job.optimized.unread),
            "quantized": reader.quantized_state(),
        }
        each_step["stale"] = [
            slot.name for slot in reader.slots() if slot.parameter is not None and not slot.is_refreshed
        ]
        if not opening:
            return each_step
        about = describe_job(job.networks, reader, job.first, twin=False)
        return each_step | {
            "ties": reader.ties(),
            "owned": reader.owned(),
            "modules": {name: type(module).__name__.removeprefix("FSDP") for name, module in reader.modules().items()},
            "smooth": job.first.smooth and job.seen_backward,
            "compiled": job.first.compiled,
            "autocast": job.first.autocast,
            "half_weights": job.first.half_weights,
            "declared": "fp32" if self._plan.upcast else self._plan.declared,
            "about": {name: value for name, value in about.items() if name != "twin"},
        }
