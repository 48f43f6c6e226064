"""Collectives by way of the host, for ranks that share a GPU: NCCL refuses those, and gloo takes CUDA tensors in part.

Every call on a process group, from Python or C++, ends in one of c10d's operators. Staging there covers subgroups,
DDP's reducer and DTensor's functional collectives alike, and the groups stay ordinary gloo groups.
"""

import functools
import threading
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.futures import Future

from paritylab._core.interception import intercepted, run_kernel
from paritylab._core.torch_private import CONCATENATING, RECEIVES, boxed_work, transfers, unboxed_work
from paritylab._core.trees import map_tensors, named_tensors


def staged_through_host(kind: str) -> AbstractContextManager[None]:
    """While it lasts, process groups carry tensors of this kind of device as copies on the host."""
    return intercepted("c10d", transfers(), functools.partial(_stage, kind))


def _tensors(tree: Any) -> list[Tensor]:
    return list(named_tensors(tree).values())


def _host_copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True)
    return copy if copy.is_sparse else copy.contiguous()


def _stage(kind: str, operator: Any, *args: Any) -> Any:
    if not any(tensor.device.type == kind for tensor in _tensors(args)):
        return run_kernel(operator, *args)
    name = operator.overloadpacket.__name__
    copies = map_tensors(_host_copy, args)
    # NCCL takes these in any shape, and SyncBatchNorm relies on that. Gloo would cut them along their first dimension.
    given = map_tensors(lambda copy: copy.view(-1), copies) if name in CONCATENATING else copies
    returned = run_kernel(operator, *given)
    if name == "send":
        return returned
    work = unboxed_work(returned[1] if isinstance(returned, tuple) else returned)
    landed: Future[list[Tensor]] = Future()

    def land() -> None:
        try:
            work.wait()
            for target, copy in zip(_tensors(args[0]), _tensors(copies[0])):
                # Blocking, so any stream may read it afterwards. Like a collective, it leaves versions alone.
                (target.detach() if target.is_sparse else target.data).copy_(copy)
        except Exception as error:
            landed.set_exception(error)  # type: ignore[arg-type]
        else:
            landed.set_result(_tensors(args[0]))

    if name in RECEIVES:
        threading.Thread(target=land, daemon=True).start()  # the sender may first want a message from this rank
    else:
        land()
        landed.wait()  # raises what went wrong
    return (args[0], boxed_work(landed)) if isinstance(returned, tuple) else boxed_work(landed)
