"""A job as people run it on a cluster. It takes its rank from any launcher, and shares files between its ranks."""

import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

words = sys.argv[1:]


def variable(*names, default):
    return int(next((os.environ[name] for name in names if name in os.environ), default))


rank = variable("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", default=0)
ranks = variable("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS", default=1)
if ranks > 1:
    address = "env://" if "MASTER_ADDR" in os.environ else "tcp://node1:29500"
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=ranks)
barrier = dist.barrier if ranks > 1 else lambda: None

torch.manual_seed(0)
if rank == 0:  # the others read what it prepares, from another node
    Path("prepared").mkdir()
    torch.save(torch.randn(40, 8, 48), "prepared/data.part")
    Path("prepared/data.part").rename("prepared/data.pt")
    Path("out/last.pt").unlink()
Path("/tmp/host").write_text(socket.gethostname())
with Path("train.log").open("a") as log:
    log.write(f"rank {rank}\n")
barrier()
data = torch.load("prepared/data.pt")
assert not Path("out/last.pt").exists() and Path("/tmp/host").read_text() == socket.gethostname()
assert len(Path("train.log").read_text().splitlines()) == 1 + ranks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(48, 96), nn.Linear(96, 48)

    def forward(self, x):
        hidden = torch.tanh(self.up(x))
        if "fault" in words and step >= 2:
            hidden = hidden * 1.01  # the fault
        return self.down(hidden)


torch.manual_seed(1)
model = nn.parallel.DistributedDataParallel(Net()) if ranks > 1 else Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step, batch in enumerate(data[: 3 if "short" in words else None]):
    rows = batch.chunk(ranks)[rank]
    (model(rows) - rows).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    torch.save(model.state_dict(), f"out/step-{step}-{rank}.pt")
    if "hang" in words and step == 2:
        print("hanging", flush=True)
        time.sleep(600)
    if "crash" in words and step == 2:
        time.sleep(600) if rank == 0 else sys.exit("The second node has a problem")
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.3)  # a gloo thread that still runs as Python exits can abort the process
