"""What a recording says about the job: versions, flags, hardware and number formats."""

import os
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

from paritylab._core import coarsest, format_of
from paritylab._core.environment import hardware, versions
from paritylab._core.secrets import redacted
from paritylab._instrument.first_step import FirstStep
from paritylab._instrument.networks import Network
from paritylab._state import StateReader, is_a, members_of

_LIBRARIES = (
    "accelerate",
    "bitsandbytes",
    "deepspeed",
    "fairscale",
    "lightning",
    "peft",
    "torchao",
    "transformers",
    "trl",
)
WRAPPERS = "DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel", "ShardedDataParallel", "DeepSpeedEngine"


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def describe_job(networks: Sequence[Network], reader: StateReader, first: FirstStep, twin: bool) -> dict[str, str]:
    modules = [module for network in networks for module in network.root.modules()]
    slots = reader.slots()
    # Offloaded weights lie on the host, whatever computes with them.
    devices = [*first.loss_devices, *(slot.value.values.device for slot in slots[:1])]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    wrappers = [name for name in WRAPPERS if any(is_a(module, name) for module in modules)]
    inner = members_of(reader.local_optimizer)
    wrappers += [type(outer).__name__ for outer in members_of(reader.optimizer) if all(outer is not i for i in inner)]
    # Another network, such as a frozen teacher, may be kept in a coarser format than what is trained.
    trained = [slot for slot in slots if slot.is_trained] or slots
    return {
        "ranks": str(rank_and_size()[1]),
        "wrappers": ", ".join(wrappers).replace("FSDPModule", "FSDP2") or "none",
        "optimizer": " + ".join(dict.fromkeys(type(each).__name__ for each in inner if each.param_groups)) or "by hand",
        "precision": first.precision(modules, device),
        "weights": coarsest(*(format_of(slot.value.values.dtype) for slot in trained)),
        "twin": str(twin),
        "device": device.type,
        "hardware": hardware(device),
        "threads": str(torch.get_num_threads()),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()),
        "cudnn.benchmark": str(torch.backends.cudnn.benchmark),
        # Not its arguments: they may hold access tokens.
        "script": redacted(os.path.basename(sys.argv[0])) if sys.argv else "",  # noqa: PTH119
        **versions([name for name in _LIBRARIES if name in sys.modules]),
    }
