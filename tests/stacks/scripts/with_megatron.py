"""megatron-core's DistributedDataParallel and its optimizer, over bf16 weights; `distributed` shards the masters.

The classes are real, but they ask for a GPU, so `torch.cuda` is an IMITATION that gives them the CPU.
The fault: the gradients are summed over the ranks, and not averaged.
"""

from unittest import mock

import torch
import torch.distributed as dist
from common import FAULT, RANKS, WORDS, Decoder, batches, cross_entropy, finish

vars(torch.jit).setdefault("script", None)  # megatron-core 0.16 looks it up without using it, and torch 2.16 has none

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig


def on_cpu(factory):
    return lambda *args, **kwargs: factory(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


torch.tensor, torch.zeros, kind = on_cpu(torch.tensor), on_cpu(torch.zeros), torch.Tensor.type
torch.Tensor.type = lambda tensor, *args: kind(tensor, *args) if args else kind(tensor).replace("torch.", "torch.cuda.")
torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.stream = torch.cuda.current_stream = torch.cuda.synchronize = mock.MagicMock()

dist.init_process_group("gloo", **{} if RANKS > 1 else {"store": dist.HashStore(), "rank": 0, "world_size": 1})
parallel_state.initialize_model_parallel()
sharded, decoder = "distributed" in WORDS, Decoder().bfloat16()
decoder.config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=2, calculate_per_token_loss=FAULT)
reducing = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=sharded)
model = DistributedDataParallel(decoder.config, reducing, decoder)
settings = {"lr": 1e-3, "min_lr": 0.0, "bf16": True, "params_dtype": torch.bfloat16, "clip_grad": 10.0}
optimizer = get_megatron_optimizer(OptimizerConfig(use_distributed_optimizer=sharded, **settings), [model])
for tokens, targets in batches():
    model.zero_grad_buffer()
    optimizer.zero_grad()
    cross_entropy(model(tokens), targets).backward()
    model.finish_grad_sync()
    optimizer.step()
finish(decoder)
