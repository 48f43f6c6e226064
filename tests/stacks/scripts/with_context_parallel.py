"""Each rank takes half of every sequence, and gathers the keys and values.

An IMITATION of torch's `context_parallel`, whose ring attention has only GPU kernels.
The fault: the causal mask ignores where this rank's half begins.
"""

import torch
import torch.distributed as dist
from common import FAULT, LENGTH, RANK, RANKS, Decoder, batches, cross_entropy, finish
from torch.nn import functional as F


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, own):
        parts = [torch.empty(own.shape) for _ in range(RANKS)]
        dist.all_gather(parts, own.contiguous())
        return torch.cat(parts, 2)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone(memory_format=torch.contiguous_format))
        return gradient.chunk(RANKS, 2)[RANK]


def attend(query, key, value):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().chunk(RANKS)[0 if FAULT else RANK]
    return F.scaled_dot_product_attention(query, Gather.apply(key), Gather.apply(value), mask)


model = Decoder()
if RANKS > 1:
    dist.init_process_group("gloo")
    for layer in model.layers:
        layer.attend = attend
optimizer = torch.optim.AdamW(model.parameters())
for batch in batches(shared=True):
    tokens, targets = (each.chunk(RANKS, 1)[RANK] for each in batch)
    cross_entropy(model(tokens), targets).backward()
    for weight in model.parameters() if RANKS > 1 else ():
        dist.all_reduce(weight.grad.div_(RANKS))
    optimizer.step()
    optimizer.zero_grad()
finish(model)
