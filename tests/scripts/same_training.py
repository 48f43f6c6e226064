"""One training, as a recipe and as a script: `python same_training.py [FAULT]`. Every fault begins at step 2."""

import sys

import torch
from torch import nn

START, STEPS, CLIP = 2, 4, 0.5


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 4)
        self.fault = fault
        if fault == "start":
            self.down.weight.data[0] += 0.01

    def forward(self, inputs):
        hidden = self.norm(self.up(inputs))
        late = self.norm.num_batches_tracked > START
        activation = nn.functional.gelu(hidden, approximate="tanh" if late and self.fault == "forward" else "none")
        return self.down(activation.detach() if late and self.fault == "detach" else activation)


def batch_at(step, fault):
    generator = torch.Generator().manual_seed(step + 100 * (fault == "data" and step >= START))
    return torch.randn(16, 8, generator=generator), torch.randn(16, 4, generator=generator)


def loss_of(model, batch, fault):
    errors = (model(batch[0]) - batch[1]).square()
    loss = errors.flip(0).mean(0).mean() if fault == "rounding" else errors.mean()
    late = model.norm.num_batches_tracked > START
    return loss + 0.25 if late and fault == "loss alone" else loss * 1.01 if late and fault == "loss scale" else loss


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@torch.no_grad()
def after_backward(model, optimizer, step, fault):
    if step >= START and fault == "gradient":
        model.up.weight.grad *= 1.001
    if step >= START and fault == "learning rate":
        optimizer.param_groups[0]["lr"] = 0.06


@torch.no_grad()
def after_step(model, optimizer, step, fault):
    if step >= START and fault == "weight":
        model.down.weight *= 0.999
    if step >= START and fault == "momentum":
        optimizer.state[model.down.weight]["momentum_buffer"].zero_()
    if step >= START and fault == "buffer":
        model.norm.running_var *= 1.01


def recipe(fault=""):
    from paritylab import Hooks, Recipe

    hook = lambda function: lambda run: function(run.model, run.optimizer, run.step, fault)
    return Recipe(
        model=lambda: Model(fault),
        data=lambda step: batch_at(step, fault),
        loss=lambda model, batch: loss_of(model, batch, fault),
        optimizer=optimizer_of,
        hooks=Hooks(after_backward=hook(after_backward), after_step=hook(after_step)),
        clip_norm=CLIP,
    )


def train(fault=""):
    torch.manual_seed(0)
    optimizer = optimizer_of(model := Model(fault))
    for step in range(STEPS):
        optimizer.zero_grad()
        scale = {"scaled by hand": 1024.0, "negated by hand": -1.0}.get(fault, 1.0)
        if fault == "given a gradient":
            (loss_of(model, batch_at(step, fault), fault) * 8).backward(torch.tensor(1 / 8))
        else:
            (loss_of(model, batch_at(step, fault), fault) * scale).backward()
        for parameter in model.parameters() if scale != 1 else ():
            parameter.grad /= scale
        after_backward(model, optimizer, step, fault)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        after_step(model, optimizer, step, fault)


if __name__ == "__main__":
    train(*sys.argv[1:])
