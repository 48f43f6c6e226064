"""A model trained whole, or as two pipeline stages under torchrun."""

import os

import torch
import torch.distributed as dist
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 4))
batches = [(torch.randn(8, 40), torch.randn(8, 4)) for _ in range(5)]
loss = nn.functional.mse_loss
if "RANK" in os.environ:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    last = dist.get_rank() == 1
    model = model[2:] if last else model[:2]
    schedule = ScheduleGPipe(PipelineStage(model, dist.get_rank(), 2, torch.device("cpu")), 4, loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for inputs, targets in batches:
    optimizer.zero_grad()
    if "RANK" not in os.environ:
        loss(model(inputs), targets).backward()
    elif last:
        schedule.step(target=targets)
    else:
        schedule.step(inputs)
    optimizer.step()
if "RANK" in os.environ:
    dist.barrier()
    dist.destroy_process_group()
