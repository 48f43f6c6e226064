"""An LSTM that carries its state from step to step. With `reset`, it begins each step with zeros."""

import sys

import torch

torch.manual_seed(0)
model, state = torch.nn.LSTM(4, 8), (torch.zeros(1, 2, 8), torch.zeros(1, 2, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    output, state = model(torch.randn(5, 2, 4), state)
    state = tuple(torch.zeros_like(each) if "reset" in sys.argv else each.detach() for each in state)
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
