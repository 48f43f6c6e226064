"""Train a denoising diffusion model on a ring of 2-D points, with averaged weights and resumable checkpoints."""
# prepare: --stop-after 3
# arguments: --resume

# part: other
import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

TIMESTEPS = 50


class Denoiser(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.time = nn.Embedding(TIMESTEPS, width)
        self.stem = nn.Linear(2, width)
        self.body = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2))

    def forward(self, x, t):
        return self.body(self.stem(x) + self.time(t))


# part: data
def sample_ring(count, generator):
    angle = 2 * math.pi * torch.rand(count, generator=generator)
    radius = 1.5 + 0.1 * torch.randn(count, generator=generator)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)


# part: loss
def diffusion_loss(model, clean, alpha_bar, generator):
    t = torch.randint(TIMESTEPS, (len(clean),), generator=generator)
    noise = torch.randn(clean.shape, generator=generator)
    signal = alpha_bar[t].unsqueeze(1)
    noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
    return F.mse_loss(model(noisy, t), noise)


# part: other
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stop-after", type=int, help="take this many steps, then write checkpoint.pt")
    parser.add_argument("--resume", action="store_true", help="continue from checkpoint.pt")
    args = parser.parse_args()
    torch.manual_seed(41)
    generator = torch.Generator().manual_seed(42)
    model = Denoiser()
    # part: loss
    betas = torch.linspace(1e-3, 0.2, TIMESTEPS)
    alpha_bar = torch.cumprod(1 - betas, dim=0)
    # part: optimizer
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)
    # part: averaging
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    # part: loop
    start = 0
    # part: resume
    if args.resume:
        checkpoint = torch.load("checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        scheduler.load_state_dict(checkpoint["scheduler"])
        average.load_state_dict(checkpoint["average"])
        generator.set_state(checkpoint["generator"])
        start = checkpoint["step"]

    # part: loop
    end = start + (6 if args.stop_after is None else args.stop_after)
    for step in range(start, end):
        # part: data
        clean = sample_ring(48, generator)
        # part: loss
        loss = diffusion_loss(model, clean, alpha_bar, generator)
        # part: loop
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # part: optimizer
        scheduler.step()
        # part: averaging
        average.update_parameters(model)
        # part: other
        print(f"step {step + 1}: loss {loss.item():.6f}")

    if args.stop_after is not None:
        checkpoint = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
            "average": average.state_dict(),
            "generator": generator.get_state(),
            "step": end,
        }
        torch.save(checkpoint, "checkpoint.pt")


if __name__ == "__main__":
    main()
