"""Loops that keep gradients, master weights or averages in places of their own. Each word is a habit or a fault."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

words, rank, ranks = set(sys.argv[1:]), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16))
model = model.bfloat16() if "bf16" in words else model
weights, stash = list(model.parameters()), {}


def move_gradient(weight):
    stash[weight] = weight.grad.float() + stash.get(weight, 0)
    if "attribute" in words:
        weight.gathered = stash[weight]
    weight.grad = None


class ReadsTheStash(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in weights:
            weight -= 0.1 * stash[weight]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, output):
        centred, mean = output - self.centre, output.detach().mean(0)
        if ranks > 1 and "local" not in words:
            dist.all_reduce(mean.div_(ranks))
        self.centre = self.centre.lerp(mean, 0.1)
        return centred


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


if words & {"masters", "attribute", "stash"}:
    for weight in weights:
        weight.register_post_accumulate_grad_hook(move_gradient)
masters = None
if "masters" in words:  # in reverse, so that their order does not tell the equal ones apart
    masters = [weight.detach().float().clone() for weight in reversed(weights)]
elif words & {"flat", "scrambled"}:
    order = torch.randperm(len(flat(weights)), generator=torch.Generator().manual_seed(0))
    order = order if "scrambled" in words else order.sort()[0]
    masters = [flat(weights)[order].chunk(ranks)[rank].clone()]
if words & {"attribute", "stash"}:
    optimizer = ReadsTheStash(weights, {"lr": 0.1})
else:
    optimizer = torch.optim.SGD(masters or weights, 0.1, momentum=0 if "no-momentum" in words else 0.9)
average = {name: weight.detach().clone() for name, weight in model.named_parameters()} if "average" in words else {}
velocity = [torch.zeros_like(weight) for weight in weights] if "velocity" in words else []

criterion = Centred() if "centre" in words else nn.Identity()

for step in range(4):
    rows = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)).to(weights[0].dtype).chunk(ranks)[rank]
    for part in rows.chunk(parts := 1 + ("halves" in words)):
        ((criterion(model(part).float()) - part.flip(1)).square().mean() / parts).backward()
    gradients = [stash[weight] if stash else weight.grad for weight in weights]
    for gradient in gradients if ranks > 1 else ():
        dist.all_reduce(gradient.div_(ranks))
    if "fault" in words and step == 2:
        gradients[3] *= 1.001
    if "masters" in words:
        for master, gradient in zip(masters, reversed(gradients)):
            master.grad = gradient
    elif masters:
        masters[0].grad = flat(gradients)[order].chunk(ranks)[rank]
    for kept, gradient in zip(velocity, gradients):
        kept.lerp_(gradient, 0.1)
    if "clip" in words:
        nn.utils.clip_grad_norm_(masters or weights, 0.1)
    optimizer.step()
    if masters and "never-copied" not in words:
        updated = masters[::-1]
        if "masters" not in words:
            shares = [torch.empty_like(masters[0]) for _ in range(ranks)] if ranks > 1 else masters
            if ranks > 1:
                dist.all_gather(shares, masters[0])
            updated = torch.cat(shares)[order.argsort()].split([weight.numel() for weight in weights])
        for weight, values in zip(weights, updated):
            weight.data.copy_(values.view_as(weight))
    if "dither" in words:
        weights[0].data.mul_(1 + 1e-7 * rank)
    if average:  # a new dict of new tensors each time
        share = 0.2 if "faster" in words and step == 2 else 0.1
        average = {name: average[name].lerp(weight.detach(), share) for name, weight in model.named_parameters()}
    stash.clear()
    model.zero_grad()
