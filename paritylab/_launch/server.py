"""A fork server with torch already imported. It never imports the user's script and never starts CUDA."""

import contextlib
import gc
import importlib
import os
import signal
import socket
import traceback
from multiprocessing.connection import Connection

from paritylab._core.torch_private import COMPILER_MODULES
from paritylab._launch.preloading import Preloader
from paritylab._launch.supervisor import supervise

_PRELOADED = (
    "paritylab._public",
    *COMPILER_MODULES,
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
)


def serve(descriptor: int) -> None:
    """Fork a supervisor for each connection that arrives, until the caller's process is gone."""
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # so that collections in the workers do not copy these pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    caller, preloader = os.getppid(), Preloader()
    with socket.socket(fileno=descriptor) as requests:
        requests.settimeout(1)
        while os.getppid() == caller:
            try:
                message, descriptors, *_ = socket.recv_fds(requests, 1, 1)
            except TimeoutError:
                continue
            if not message:
                break
            connection = Connection(descriptors[0])
            with contextlib.suppress(EOFError, OSError):
                preloader.load(*connection.recv())
            if os.fork() == 0:
                try:
                    requests.close()
                    supervise(connection)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            connection.close()
    os._exit(0)
