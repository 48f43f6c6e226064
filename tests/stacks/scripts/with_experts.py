"""A mixture of four experts, of which each rank keeps its share, and to which tokens travel by all-to-all.

Each rank numbers its experts from 0. If they are `stacked`, it keeps a slice of one tensor.
The fault: the experts' gradients are not divided by the number of ranks.
"""

import torch
import torch.distributed as dist
from common import FAULT, RANK, RANKS, WORDS, Decoder, finish, train
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

EXPERTS, WIDTH = 4, 32
OWN = slice(RANK * EXPERTS // RANKS, (RANK + 1) * EXPERTS // RANKS)


def exchange(values, received, sent):
    if RANKS == 1:
        return values
    return all_to_all_single(values.new_empty(sum(received), *values.shape[1:]), values, received, sent)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        if "stacked" in WORDS:
            self.experts = nn.Parameter((torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)[OWN].clone())
        else:
            experts = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(EXPERTS)]
            self.experts = nn.ModuleList(experts[OWN])

    def forward(self, x):
        rows = x.flatten(0, 1)
        share, choice = self.router(rows).softmax(1).max(1)
        order, sent = choice.argsort(stable=True), choice.bincount(minlength=EXPERTS).view(RANKS, -1).sum(1)
        received, sent = exchange(sent, [1] * RANKS, [1] * RANKS).tolist(), sent.tolist()
        arrived, wanted = (exchange(each[order], received, sent) for each in (rows, choice))
        done = torch.zeros_like(arrived)
        for number, expert in enumerate(self.experts, OWN.start):
            own = arrived[wanted == number]
            done[wanted == number] = own @ expert if "stacked" in WORDS else expert(own)
        return (exchange(done, sent, received)[order.argsort()] * share[:, None]).view_as(x)


def reduce_gradients():
    for name, weight in model.named_parameters() if RANKS > 1 else ():
        if "experts" not in name:
            dist.all_reduce(weight.grad.div_(RANKS))
        elif not FAULT:
            weight.grad /= RANKS


model = Decoder(layers=1)
model.layers[0].mlp = Mixture()
if RANKS > 1:
    dist.init_process_group("gloo")
train(model, torch.optim.AdamW(model.parameters()), after_backward=reduce_gradients)
finish(model)
