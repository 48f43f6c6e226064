"""Writing a job's tape: the state as it comes into view, then the gradients and the state of each sub-step."""

import math
import shutil
from typing import Any

from torch import nn

from paritylab._core import Key, Kind, ParityError
from paritylab._core.memory import spare_memory
from paritylab._instrument.about import describe_job, rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.discovery import has_parameters
from paritylab._instrument.networks import JobReader, Network
from paritylab._instrument.observer import Observer
from paritylab._instrument.shadows import Shadow
from paritylab._instrument.substep import SubStep
from paritylab._instrument.taping.follower import Follower
from paritylab._instrument.taping.plan import Plan
from paritylab._measure.sketch import as_real
from paritylab._state import Region, Shards, read_state
from paritylab._store.downloads import Later
from paritylab._store.entries import Entry
from paritylab._store.tape_files import TapeFiles


def _real(shards: Shards) -> Shards:
    return {key: as_real(shard) for key, shard in shards.items()}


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

    def open(self) -> None:
        """This waits until there is something to write, since a launcher's process has the hooks too."""
        if not self.files.is_open:
            (rank, size), plan = rank_and_size(), self._plan
            header = {"world_size": size, "skip": plan.skip, "without_dropout": plan.without_dropout}
            self.files.open(rank, header | {"batches": plan.batches})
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
        is_new = lambda key: key not in self._started and not (key.kind is Kind.OPTIMIZER and key.name in stepped)
        new = _real({key: shard for key, shard in read_state(reader).items() if is_new(key)})
        self._started, self._masters = self._started | new.keys(), holders
        self._start |= self._follower.take_start(new) if self._follower else self.files.all_whole(new)

    def _check_room(self) -> None:
        plan, slots = self._plan, self._job.reader.slots()
        sizes = [math.prod(slot.value.region.shape) * slot.value.values.itemsize for slot in slots]
        trained = sum(size for size, slot in zip(sizes, slots) if slot.is_trained)
        free, each = shutil.disk_usage(plan.folder).free - sum(sizes), plan.copies * trained
        if each * (plan.steps - plan.skip) > free:
            raise ParityError(
                f"Its tapes need {(each * (plan.steps - plan.skip) + sum(sizes)) / 1e9:.3g} GB, and the disk of "
                f"{plan.folder} has room for {max(int(free / (each or 1)), 0)} steps. Ask for fewer steps or a later "
                "`from_step`, or choose a larger disk, for temporary tapes with TMPDIR."
            )

    def _taken(self, shards: Shards, scale: Later, final: bool | None) -> dict[Key, Entry]:
        self._job.substep.packer.downloads.finish()
        if not self._is_taping:
            return {}
        if self._follower:
            return self._follower.take_gradients(_real(shards), scale.value, final)
        return self.files.all_whole(_real(shards), scale.value)

    def gradients(self, shards: Shards, scale: Later, final: bool) -> None:
        self._gradients |= self._taken(shards, scale, final)

    def gradients_so_far(self, shards: Shards, scale: Later) -> None:
        self._so_far = self._taken(shards, scale, None)

    def _state_entries(self) -> list[Entry]:
        state, files = _real(read_state(self._job.reader)), self.files
        self._started |= state.keys()
        if self._follower:
            return self._follower.take_state(state)
        # A follower keeps its own optimizer state, so a sketch is enough to compare with.
        sketch = lambda key, shard: files.sketched(files.described(key, shard)[0], shard)
        return [(sketch if key.kind is Kind.OPTIMIZER else files.whole)(key, shard) for key, shard in state.items()]

    def substep_closed(self, substep: SubStep) -> None:
        job, plan = self._job, self._plan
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
        entries += self._state_entries()
        line |= {"start": [entry.encoded() for entry in self._start.values()]}
        self.files.finish_substep(line | {"tensors": [entry.encoded() for entry in entries]})
        self._start, self._gradients, self._so_far = {}, {}, {}
        plan.report(step=line["step"])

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
