"""An average of the weights, kept in the way that the first argument names. With `dead`, it is never updated."""

import sys

import torch
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def in_closure():
    kept = {weight: weight.detach().clone() for weight in model.parameters()}
    return lambda: [own.lerp_(weight, 0.1) for weight, own in kept.items()]


class InSlots:
    __slots__ = ("kept",)

    def __init__(self):
        self.kept = parameters_to_vector(model.parameters()).detach()

    def __call__(self):
        self.kept = self.kept.lerp(parameters_to_vector(model.parameters()), 0.1)


def in_attributes():
    for weight in model.parameters():
        weight.kept = weight.detach().clone()
    return lambda: [weight.kept.lerp_(weight, 0.1) for weight in model.parameters()]


update = {"closure": in_closure, "vector": InSlots, "attributes": in_attributes}[sys.argv[1]]()
for _ in range(3):
    model(torch.randn(8, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if "dead" not in sys.argv:
        with torch.no_grad():
            update()
