"""Learn embeddings of waveforms in the style of MoCo, with a momentum encoder and a queue of negatives."""

# part: other
import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    samples: int = 24
    batch_size: int = 8
    length: int = 32
    dim: int = 8
    queue_size: int = 24
    epochs: int = 2
    lr: float = 0.05
    temperature: float = 0.2
    key_momentum: float = 0.9


# part: data
def make_waves(count, length):
    time = torch.linspace(0, 2 * torch.pi, length)
    frequency = 1 + 4 * torch.rand(count, 1)
    phase = 2 * torch.pi * torch.rand(count, 1)
    return torch.sin(frequency * time + phase)


def augment(waves):
    gain = 0.7 + 0.6 * torch.rand(len(waves), 1)
    keep = torch.rand_like(waves) > 0.15
    return gain * waves * keep + 0.1 * torch.randn_like(waves)


# part: other
class Trainer:
    def __init__(self, cfg):
        self.cfg = cfg
        self.encoder = nn.Sequential(nn.Linear(cfg.length, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, cfg.dim))
        # part: averaging
        self.key_encoder = copy.deepcopy(self.encoder)
        self.key_encoder.requires_grad_(False)
        # part: data
        self.waves = make_waves(cfg.samples, cfg.length)
        # part: loss
        self.queue = F.normalize(torch.randn(cfg.queue_size, cfg.dim), dim=1)
        # part: optimizer
        self.optimizer = torch.optim.SGD(self.encoder.parameters(), lr=cfg.lr, momentum=0.9, weight_decay=5e-4)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, T_max=cfg.epochs)

    # part: data
    def view_pairs(self):
        order = torch.randperm(len(self.waves))
        for indices in order.split(self.cfg.batch_size):
            batch = self.waves[indices]
            yield augment(batch), augment(batch)

    # part: loss
    def info_nce(self, query_view, key_view):
        queries = F.normalize(self.encoder(query_view), dim=1)
        with torch.no_grad():
            keys = F.normalize(self.key_encoder(key_view), dim=1)
        positive = (queries * keys).sum(dim=1, keepdim=True)
        negative = queries @ self.queue.T
        logits = torch.cat([positive, negative], dim=1) / self.cfg.temperature
        labels = torch.zeros(len(logits), dtype=torch.long)
        return F.cross_entropy(logits, labels), keys

    def enqueue(self, keys):
        self.queue = torch.cat([keys, self.queue])[: self.cfg.queue_size]

    # part: averaging
    @torch.no_grad()
    def update_key_encoder(self):
        momentum = self.cfg.key_momentum
        for key_param, param in zip(self.key_encoder.parameters(), self.encoder.parameters()):
            key_param.mul_(momentum).add_(param, alpha=1 - momentum)

    # part: loop
    def fit(self):
        for epoch in range(self.cfg.epochs):
            for query_view, key_view in self.view_pairs():
                # part: loss
                loss, keys = self.info_nce(query_view, key_view)
                # part: loop
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                # part: averaging
                self.update_key_encoder()
                # part: loss
                self.enqueue(keys)
                # part: other
                print(f"[epoch {epoch}] InfoNCE {loss.item():.6f}")
            # part: optimizer
            self.scheduler.step()


# part: other
if __name__ == "__main__":
    torch.manual_seed(33)
    Trainer(Config()).fit()
