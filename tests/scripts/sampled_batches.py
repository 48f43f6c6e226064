"""A language model on batches that it samples by index. Each word turns on a habit or a fault."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

words, rank, ranks = set(sys.argv[1:]), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.add_module("output" if "renamed" in words else "head", nn.Linear(16, 50))
        self.register_buffer("table", torch.arange(4.0) + ("other-table" in words), persistent=False)
        if words & {"spare", "counter"}:
            self.register_buffer("extra", torch.ones(()), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        if "noise" in words:
            x = x * torch.rand(x.shape[:2]).unsqueeze(2)
        if "counter" in words:
            self.extra += 1
        if "packed" in words and "leaky" not in words:
            context = x.unflatten(1, (2, -1)).cumsum(2).flatten(1, 2)
        else:
            context = x.cumsum(1)
        if not words & {"idle-draw", "layer-drop"} or torch.rand(()) >= 0.5 * ("layer-drop" in words):
            x = x + self.mix(context).tanh()
        else:
            x = x + 0 * self.mix(context)
        if "fp8" in words:
            x = x + (x.detach().to(torch.float8_e4m3fn).float() - x.detach())
        return (self.output if "renamed" in words else self.head)(x)


torch.manual_seed(0)
bare, text = Model(), torch.randint(50, (500,))
if ranks > 1:
    dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(bare) if ranks > 1 else bare
optimizer, dice = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(rank + ("other-seed" in words))
if "fault" in words:
    bare.mix.weight.register_hook(lambda gradient: gradient * 1.002)
for _ in range(3):
    starts = torch.randint(490, (8 // ranks + ("more-rows" in words),), generator=dice)
    for part in starts.chunk(parts := 1 + ("halves" in words)):
        tokens, targets = (torch.stack([text[start + shift :][:8] for start in part]) for shift in (0, 1))
        if "packed" in words:
            tokens, targets = tokens.view(-1, 16), targets.view(-1, 16)
        logits = model(tokens).flatten(0, 1)
        if "by-hand" in words:
            loss = -logits.log_softmax(1)[torch.arange(len(logits)), targets.flatten()].mean()
        elif "counted" in words:
            count = (targets > 9).sum()
            loss = F.cross_entropy(logits, targets.flatten(), reduction="sum") / (
                int(count) if "int" in words else count
            )
        else:
            loss = F.cross_entropy(logits, targets.flatten())
        (loss / parts).backward()
    optimizer.step()
    optimizer.zero_grad()
