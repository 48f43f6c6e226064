"""A script with dropout, and mistakes that only its masks or seeds show: `random_masks.py [WORD...]`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

words = sys.argv[1:]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(16, 16), nn.Dropout(rate, "inplace" in words), nn.Linear(16, 16)
        self.drop = nn.AlphaDropout(rate) if "alpha" in words else self.drop
        self.drop_prob = rate * ("drop-path" in words)

    def forward(self, x):
        if "drop-path" in words:
            return self.down(self.up(x) * (torch.rand(len(x), 1) >= self.drop_prob if self.drop_prob else 1))
        if "skip" in words:
            dropped = self.drop(x := self.up(x))
            return self.down(x if "unused" in words else dropped) + (dropped if "late-skip" in words else x)
        if "added-in-place" in words:
            return self.down(self.drop(self.up(x).tanh()).add_(x))
        x = self.drop(self.up(x)).tanh() if "early" in words else self.drop(self.up(x).tanh())
        x = self.down(x + torch.randn_like(x) if "noise" in words else x)
        return x if "missing" in words else F.dropout(x, self.drop.p, self.training)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        rates = [0.0, 0.0] if "rate-0" in words else [0.3, 0.1] if "swapped" in words else [0.1, 0.3]
        rates = [0.1, 0.1] if "one-rate" in words else rates
        self.blocks, self.head = nn.ModuleList(map(Block, rates)), nn.Linear(16, 4)

    def forward(self, x):
        x = x.requires_grad_()
        for block in self.blocks:
            options = {"use_reentrant": "reentrant" in words, "preserve_rng_state": "forgetful" not in words}
            x = checkpoint(block, x, **options) if "checkpoint" in words else block(x)
        return self.head(x)


if "unseeded" not in words:
    torch.manual_seed(0)
model = net = Net()
teacher = Net().train("teacher-trains" in words) if "teacher" in words else None
if "seed-by-rank" in words:
    torch.manual_seed(1 + rank)
if "fsdp" in words:
    from torch.distributed.fsdp import fully_shard

    fully_shard(net)
elif ranks > 1 and "by-hand" not in words:
    model = nn.parallel.DistributedDataParallel(net)
if "rate-set-to-0" in words or "rate-set-higher" in words:
    net.blocks[1].drop_prob = 0.5 * ("rate-set-higher" in words)
if "block-in-eval" in words:
    net.blocks[1].eval()
if "compiled" in words:
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(3):
    if "reseeds" in words:
        torch.manual_seed(0)
    batch = torch.randn(16, 16, generator=torch.Generator().manual_seed(step))
    if "shuffles" in words:
        batch = batch[torch.randperm(16)]
    for x in (batch if "whole-batch" in words else batch.chunk(ranks)[rank]).chunk(parts := 1 + ("halves" in words)):
        if "microseeds" in words:
            torch.manual_seed(step)
        with torch.no_grad():
            target = teacher(x.clone()) if teacher else 0
        ((model(x) - target).square().mean() / parts).backward()
        if "draws" in words:
            torch.rand(1)
    for parameter in net.parameters() if "by-hand" in words else ():
        dist.all_reduce(parameter.grad)
        parameter.grad /= ranks
    optimizer.step()
    optimizer.zero_grad()
if ranks == 1:
    print("ends with", net.head.weight.sum().item(), torch.initial_seed(), torch.rand(1).item())
