"""torchtitan's container of two optimizers over FSDP2, or a plain AdamW in one process.

The fault: one of the optimizers loses its second moments after each step.
"""

import torch
import torch.distributed as dist
from common import FAULT, RANKS, Decoder, finish, train

model = Decoder()
if RANKS == 1:
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4, betas=(0.9, 0.95), weight_decay=0.1)
else:
    from torch.distributed.fsdp import fully_shard
    from torchtitan.components.optim import AdamW, OptimizersContainer

    dist.init_process_group("gloo")
    for module in (*model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    members = [AdamW.Config(pattern=pattern, fused=False) for pattern in ("head", ".*")]
    optimizer = OptimizersContainer.Config(optimizers=members).build(model_parts=[model])
    if FAULT:
        forget = lambda member, *_: [state["exp_avg_sq"].zero_() for state in member.state.values()]
        optimizer.optimizers[0].register_step_post_hook(forget)
train(model, optimizer)
finish(model)
