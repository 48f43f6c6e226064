"""The life of one rank's process."""

import contextlib
import importlib
import logging
import os
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paritylab._core import ParityError, World
from paritylab._core.attention import noting_mask_kernels
from paritylab._core.determinism import deterministic_kernels
from paritylab._core.errors import is_out_of_memory
from paritylab._core.global_state import paired
from paritylab._core.interception import intercepted, run_kernel
from paritylab._core.staging import staged_through_host
from paritylab._core.torch_private import PACK_PADDED_SEQUENCE, inductor_config
from paritylab._core.world import FOREVER
from paritylab._launch.job import Failed, Gate, Job, Said
from paritylab._launch.placement import STAGED, Placement
from paritylab._launch.serialization import arriving_on

_OWN_CODE = str(Path(__file__).parents[1] / "_")
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
_TORCH_PLUMBING = str(Path(sysconfig.get_paths()["purelib"], "torch", "nn", "modules", "module.py"))


def _pack_with_host_lengths(operator: Any, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    """A batch goes to the device whole, since nothing tells its lengths from its labels. torch refuses them there."""
    return run_kernel(operator, padded, lengths.cpu(), batch_first)


@contextlib.contextmanager
def configured(job: Job, rank: int) -> Iterator[None]:
    """Set up this process as a rank: its device, threads and deterministic kernels."""
    placement = job.placement
    if placement.driver:
        importlib.import_module(placement.driver).install()
    device, second = map(torch.device, placement.devices[rank])
    with contextlib.ExitStack() as stack:
        stack.enter_context(paired(device, second))
        stack.enter_context(arriving_on(device))
        torch.set_num_threads(placement.threads)
        inductor_config().fallback_random = True  # compiled code would draw different dropout masks from the same seed
        if job.settings.deterministic:
            stack.enter_context(deterministic_kernels())
        if placement.kind != "cpu":
            torch.get_device_module(placement.kind).set_device(device)
            stack.enter_context(intercepted("aten", [PACK_PADDED_SEQUENCE], _pack_with_host_lengths))
            stack.enter_context(noting_mask_kernels())
        if placement.backend == STAGED:
            stack.enter_context(staged_through_host(placement.kind))
        yield


def group_backend(placement: Placement) -> str:
    if placement.kind == "cpu":
        return "gloo"
    # Spelled out, since some releases' DeviceMesh adds an NCCL group to a plain "gloo".
    return f"cpu:gloo,{placement.kind}:{'gloo' if placement.backend == STAGED else placement.backend}"


def _forward_warnings(channel: Connection) -> None:
    """The caller shows them, so that its filters apply, and each is shown once and not once per rank."""
    warnings.showwarning = lambda message, category, *_, **__: channel.send(
        Said("warning", f"{category.__name__}: {message}")
    )
    # Scalers skip steps and sharded optimizers delegate them; torch takes both for a wrong order of calls.
    warnings.filterwarnings("ignore", r".*`?lr_scheduler\.step\(\)`? before")
    # Raised for any model that ends in a Linear. Wrong gradients, if they came of it, would be found.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    # FSDP1 says these of any group that has a backend for each kind of device.
    warnings.filterwarnings("ignore", "`_get_pg_default_device` will be|Multiple backends are registered")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|deepspeed")


class _ForwardedLog(logging.Handler):
    def __init__(self, channel: Connection) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(Said("log", record.getMessage()))


def join_group(job: Job, rank: int, scratch: Path) -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    size = job.placement.ranks
    store = dist.FileStore(str(scratch / "rendezvous"), size)
    dist.init_process_group(group_backend(job.placement), store=store, rank=rank, world_size=size, timeout=FOREVER)


def failure(error: BaseException, rank: int, position: tuple[str, int, str]) -> Failed:
    side, step, phase = position
    place = f"The {side or 'comparison'} failed on rank {rank} at step {step} ({phase})"
    if isinstance(error, ParityError):
        return Failed(f"{place}. {error}")
    frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    # A library's frame that calls paritylab, such as a decorator's, is not part of the user's traceback.
    callees = [file for file, *_ in frames[1:]] + [""]
    is_plumbing = lambda file, callee: (
        file == _TORCH_PLUMBING or (file.startswith(_LIBRARIES) and callee.startswith(_OWN_CODE))
    )
    users = [
        frame
        for frame, callee in zip(frames, callees)
        if not (frame[0].startswith(_OWN_CODE) or is_plumbing(frame[0], callee))
    ]
    text = "".join(traceback.format_exception_only(error)).strip()
    if is_out_of_memory(error):
        place += ": it ran out of memory. Use a smaller model or batch, or `paritylab record` each run on its own"
    return Failed(f"{place}.", users or frames, text)


def run_rank(job: Job, rank: int, scratch: Path, channel: Connection, report: Callable[[str, int, str], None]) -> None:
    world = None
    try:
        devices = job.placement.devices[rank]
        _forward_warnings(channel)
        logger = logging.getLogger("paritylab")
        logger.handlers, logger.propagate = [_ForwardedLog(channel)], False
        logger.setLevel(logging.INFO)
        with configured(job, rank):
            if job.placement.backend:
                join_group(job, rank, scratch)
            world = World(rank, job.placement.ranks, devices, scratch, report)
            gate = Gate()

            def next_command(step: int) -> str:
                report("", step, "paused")
                return channel.recv()

            job.main(job, world, channel.send, lambda step: gate.wait(channel.poll, lambda: next_command(step)))
    except BaseException as error:
        channel.send(failure(error, rank, world.position if world else ("", 0, "start")))
