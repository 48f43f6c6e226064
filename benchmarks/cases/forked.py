"""Starting jobs by a fork, since importing torch takes longer than a small job does.

Inside `forked_jobs()`, a Script whose command is `python ...` or `torchrun --nproc-per-node=N ...` runs in real
processes with the real hooks and sandbox. Only the interpreter's start and the launcher are left out.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from unittest import mock

import torch

from paritylab._backends.jobs.solo import run_ranks
from paritylab._instrument.starting import start_taping
from paritylab._launch.commands import Command
from paritylab._sandbox.supervisor import enter

SERVER = multiprocessing.get_context("forkserver")
PRELOADED = ["__main__", "paritylab._public", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim"]


def _rank(words, variables):
    os.environ.update(variables)
    if tag := os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG"):  # the server has imported the compiler without these
        torch.compiler.config.cache_key_tag = tag
        importlib.import_module("torch._functorch.config").enable_autograd_cache = False
    job = start_taping()
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = words, os.path.dirname(os.path.abspath(words[0]))  # noqa: PTH100, PTH120
            runpy.run_path(words[0], run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        sys.last_value = error
        sys.exit(1)
    finally:
        job.close()


def _job(words, ranks, environment, folder, output, sandbox):
    gc.freeze()  # or each full collection would copy all the server's pages
    os.setsid()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    os.chdir(folder)
    enter(sandbox)
    os.environ.clear()
    os.environ.update(environment)
    if not ranks:
        return _rank(words, {})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    fork = multiprocessing.get_context("fork")
    own = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]
    sys.exit(run_ranks([fork.Process(target=_rank, args=(words, variables)) for variables in own]))


class Forked(SERVER.Process):
    def started(self):
        self.start()
        return self

    def poll(self):
        return self.exitcode


def _start(command, variables, output, sandbox):
    program, *words = command._script.command
    ranks = int(words.pop(0).removeprefix("--nproc-per-node=")) if program == "torchrun" else 0
    with Connection(os.dup(output)) as end:
        environment = command._environment | variables
        return Forked(target=_job, args=(words, ranks, environment, command.folder, end, sandbox)).started()


def use_server(*preloaded):
    """A process has one fork server, which reads this list when it is first used."""
    PRELOADED.extend(name for name in preloaded if name not in PRELOADED)
    SERVER.set_forkserver_preload(PRELOADED)


def forked_jobs(*preloaded):
    use_server(*preloaded)
    return mock.patch.object(Command, "start", _start)
