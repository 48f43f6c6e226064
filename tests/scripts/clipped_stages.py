"""Under torchrun, two pipeline stages that each clip by their own norm."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
if rank := os.environ.get("RANK"):
    dist.init_process_group("gloo")
    for position in {"0": [2], "1": [0, 1]}[rank]:
        model[position] = nn.Identity()
    schedule = ScheduleGPipe(PipelineStage(model, int(rank), 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    inputs, targets = torch.randn(4, 8, generator=torch.Generator().manual_seed(step)).split(6, dim=1)
    if rank:
        schedule.step(inputs.contiguous()) if rank == "0" else schedule.step(target=targets)
    else:
        nn.functional.mse_loss(model(inputs), targets).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.02)
    optimizer.step()
    optimizer.zero_grad()
