"""The wrappers that a recipe can train under, and the base classes for writing another."""

from paritylab._core import option
from paritylab.engines.base import DistributedEngine, Engine, Setup, Wrapped
from paritylab.engines.ddp import DDP
from paritylab.engines.deepspeed import DeepSpeed
from paritylab.engines.fairscale_fsdp import FairScaleFSDP
from paritylab.engines.fairscale_offload import FairScaleOffload
from paritylab.engines.fairscale_oss import FairScaleOSS, FairScaleShardedDDP
from paritylab.engines.fsdp1 import FSDP1
from paritylab.engines.fsdp2 import FSDP2
from paritylab.engines.plain import Plain
from paritylab.engines.tensor_parallel import TensorParallel
from paritylab.engines.zero import ZeRO

__all__ = [
    "DDP", "FSDP1", "FSDP2", "DeepSpeed", "DistributedEngine", "Engine", "FairScaleFSDP", "FairScaleOSS",
    "FairScaleOffload", "FairScaleShardedDDP", "Plain", "Setup", "TensorParallel", "Wrapped", "ZeRO", "option",
]  # fmt: skip
