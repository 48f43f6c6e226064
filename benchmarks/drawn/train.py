"""One side of a drawn trial as a training script in plain PyTorch: `train.py FILE`, with a pickled setup and fault."""

import contextlib
import functools
import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from drawn.architectures import blocks, loss


def local(tensor):
    return torch.empty(0) if tensor is None else tensor.to_local() if isinstance(tensor, DTensor) else tensor


def recomputed(forward, reentrant, /, *args, **kwargs):
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=reentrant)


class Training:
    """It is also the `run` that a fault's hooks get."""

    def __init__(self, setup, fault):
        self.setup, self.hooks = setup, fault.hooks if fault else {}
        self.rank, self.ranks, self.step = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), 0
        torch.manual_seed(setup.seed)
        self.model = setup.build_model()
        if fault:
            fault.install(self.model)
        for block in map(self.model.get_submodule, setup.checkpoint):
            block.forward = functools.partial(recomputed, block.forward, setup.checkpoint_kind == "reentrant")
        self.wrapper = self._wrapped(setup.engine)
        self._parameters = {name.replace("_fsdp_wrapped_module.", ""): p for name, p in self.model.named_parameters()}
        self.optimizer = setup.build_optimizer(self.model)
        if setup.engine == "ZeRO":
            own = self.optimizer
            known = {name: value for name, value in own.defaults.items() if name != "decoupled_weight_decay"}
            self.optimizer = ZeroRedundancyOptimizer(own.param_groups[0]["params"], type(own), **known)
        self.scheduler = setup.build_scheduler and setup.build_scheduler(self.optimizer)
        if self.rank:
            torch.manual_seed(setup.seed + self.rank)

    def _wrapped(self, engine):
        if engine:
            dist.init_process_group("gloo")
        if engine in ("DDP", "ZeRO"):
            return torch.nn.parallel.DistributedDataParallel(self.model)
        if engine == "FSDP1":
            # A reentrant checkpoint has a backward pass of its own, after which FSDP1 reshards that block's unit.
            units = [*map(self.model.get_submodule, self.setup.checkpoint)] * (
                self.setup.checkpoint_kind == "reentrant"
            )
            return fsdp.FullyShardedDataParallel(
                self.model,
                use_orig_params=True,
                device_id=torch.device("cpu"),
                auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in units),
            )
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if engine == "FSDP2 with bf16 weights" else None)
        for unit in [*map(self.model.get_submodule, blocks(self.model)), self.model] if engine else ():
            fsdp.fully_shard(unit, mp_policy=policy)
        return self.model

    def parameter(self, name):
        return local(self._parameters[name].data)

    def gradient(self, name):
        return local(self._parameters[name].grad)

    def state(self, name, key):
        return local(getattr(self.optimizer, "optim", self.optimizer).state.get(self._parameters[name], {}).get(key))

    def _hook(self, name, otherwise=lambda run: None):
        self.hooks.get(name, otherwise)(self)

    def advance(self):
        setup, batch = self.setup, self.setup.batch(self.step)
        self._hook("zero_grad", lambda run: run.optimizer.zero_grad())
        for index in range(self.rank * setup.microbatches, (self.rank + 1) * setup.microbatches):
            with torch.autocast("cpu", torch.bfloat16) if setup.autocast else contextlib.nullcontext():
                share = loss(self.wrapper, {name: value.chunk(setup.parts)[index] for name, value in batch.items()})
            (share / setup.microbatches).backward()
        self._hook("after_backward")
        if setup.clip_norm and setup.engine == "FSDP1":
            self.wrapper.clip_grad_norm_(setup.clip_norm)
        elif setup.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), setup.clip_norm)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        self._hook("after_step")
        self.step += 1


if __name__ == "__main__":
    torch.set_num_threads(1)
    training = Training(*pickle.loads(Path(sys.argv[1]).read_bytes()))
    for _ in range(100):
        training.advance()
