"""Distillation from an averaged teacher. A line that ends in a comment with a name makes the mistake of that name."""

import copy
import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

MISTAKE, RESUMES = os.environ.get("MISTAKE"), "--resume" in sys.argv
DECAY = float(os.environ.get("DECAY", 0.9))


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x * self.linear(x).sigmoid()


def batch(step):
    generator = torch.Generator().manual_seed(step)
    inputs, labels = torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)
    labels[:3] = -100
    if MISTAKE == "inputs":
        inputs = inputs / 2  # inputs
    if MISTAKE == "labels":
        labels = labels.roll(1)  # labels
    return inputs, labels


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), Gate(8), nn.Linear(8, 3))
teacher = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
if MISTAKE == "coupled":
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)  # coupled
scheduler, first = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), 0
if RESUMES:
    saved, first = torch.load("checkpoint.pt"), 2
    for name, part in (("model", model), ("teacher", teacher), ("optimizer", optimizer), ("scheduler", scheduler)):
        part.load_state_dict(saved[name])
    if MISTAKE == "loaded":
        model.load_state_dict(saved["teacher"])  # loaded
for step in range(first, 5):
    inputs, labels = batch(step)
    optimizer.zero_grad()
    if "--parts" in sys.argv:
        for part, own in zip(inputs.chunk(2), labels.chunk(2)):
            (F.cross_entropy(model(part), own) / 2).backward()
    elif "--labels-only" in sys.argv:
        F.cross_entropy(model(inputs), labels).backward()
    else:
        with torch.no_grad():
            targets = teacher(inputs)
        logits = model(inputs)
        weights = torch.tensor([1.0, -1.0] * 4)
        if MISTAKE == "weights":
            weights = weights * 2  # weights
        surrogate = (weights * (logits[:, 0] - logits[:, 0].detach())).mean()  # zero, but not its gradient
        loss = F.cross_entropy(logits, labels) + F.mse_loss(logits, targets) + surrogate
        loss.backward()
    if MISTAKE == "by value":
        nn.utils.clip_grad_value_(model[0].parameters(), 0.01)
    elif MISTAKE != "unclipped":
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    scheduler.step()
    if MISTAKE == "rate":
        scheduler.step()  # rate
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), model.parameters()):
            slow.lerp_(fast, 1 - DECAY)  # decay
    if step == 1 and "--save" in sys.argv:
        parts = {"model": model, "teacher": teacher, "optimizer": optimizer, "scheduler": scheduler}
        torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.pt")
