"""Forecast a seasonal series with a GRU, keeping a running average of the weights and resuming from a checkpoint."""

# prepare: --stop-after 3
# arguments: --resume
# part: other
import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CONTEXT, HORIZON = 10, 3
STEPS_PER_RUN = 6
CHECKPOINT = "checkpoint.pt"


class Forecaster(nn.Module):
    def __init__(self, hidden=12):
        super().__init__()
        self.gru = nn.GRU(1, hidden, batch_first=True)
        self.readout = nn.Linear(hidden, HORIZON)

    def forward(self, history):
        states, _ = self.gru(history.unsqueeze(-1))
        return history[:, -1:] + self.readout(states[:, -1])


# part: data
def make_series(length=200):
    t = np.arange(length)
    noise = np.random.default_rng(5).normal(0, 0.4, length)
    series = 20 + 0.02 * t + 3 * np.sin(2 * np.pi * t / 12) + noise
    series = (series - series.mean()) / series.std()
    return torch.from_numpy(series).float()


def sample_windows(series, batch_size, generator):
    starts = torch.randint(len(series) - CONTEXT - HORIZON + 1, (batch_size, 1), generator=generator)
    windows = series[starts + torch.arange(CONTEXT + HORIZON)]
    return windows[:, :CONTEXT], windows[:, CONTEXT:]


# part: averaging
@torch.no_grad()
def update_average(average, model, step):
    decay = min(0.95, (1 + step) / (4 + step))
    for name, param in model.named_parameters():
        average[name].copy_(decay * average[name] + (1 - decay) * param)


# part: other
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stop-after", type=int, metavar="N", help="take N steps, then write a checkpoint")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint")
    args = parser.parse_args()
    torch.manual_seed(55)
    generator = torch.Generator().manual_seed(56)
    model = Forecaster()
    # part: data
    series = make_series()
    # part: optimizer
    optimizer = torch.optim.RMSprop(model.parameters(), lr=4e-3, alpha=0.9, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)
    # part: averaging
    average = {name: param.detach().clone() for name, param in model.named_parameters()}
    # part: loop
    step = 0

    # part: resume
    if args.resume:
        state = torch.load(CHECKPOINT, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        average = state["average"]
        generator.set_state(state["generator"])
        step = state["step"]

    # part: loop
    for _ in range(STEPS_PER_RUN if args.stop_after is None else args.stop_after):
        # part: data
        history, future = sample_windows(series, 16, generator)
        # part: loss
        loss = F.huber_loss(model(history), future, delta=0.5)
        # part: loop
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        # part: optimizer
        scheduler.step()
        # part: averaging
        update_average(average, model, step)
        # part: other
        print(f"step {step} loss {loss.item():.6f} averaged bias {average['readout.bias'][0]:.6f}")

    if args.stop_after is not None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
        state.update(average=average, generator=generator.get_state(), step=step)
        torch.save(state, CHECKPOINT)


if __name__ == "__main__":
    main()
