"""A small language model in bf16. The tutorial and the lab check it. `--own-norm` brings in a bug."""

import argparse
import os

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--own-norm", action="store_true", help="use a hand-written LayerNorm")
options = parser.parse_args()
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class OwnNorm(nn.LayerNorm):
    def forward(self, x):
        variance = x.var(-1, keepdim=True)
        x = (x - x.mean(-1, keepdim=True)) * torch.rsqrt(variance + self.eps)
        return x * self.weight + self.bias


class Model(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed = nn.Embedding(64, width)
        self.norm = OwnNorm(width) if options.own_norm else nn.LayerNorm(width)
        self.hidden, self.head = nn.Linear(width, width), nn.Linear(width, 64)

    def forward(self, tokens):
        return self.head(nn.functional.gelu(self.hidden(self.norm(self.embed(tokens)))))


torch.manual_seed(0)
model = Model()
if ranks > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(100):
    tokens = torch.randint(64, (8, 16)).chunk(ranks)[rank]
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 64)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

if ranks > 1:
    torch.distributed.destroy_process_group()
