"""Train a GRU language model on padded sentences with gradient accumulation, clipping and warmup plus cosine."""

# part: other
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

PAD, BOS, EOS = 0, 1, 2


@dataclass
class Config:
    vocab_size: int = 20
    width: int = 24
    # part: data
    micro_batch: int = 4
    # part: loop
    steps: int = 6
    accumulation: int = 3
    # part: optimizer
    peak_lr: float = 1e-2
    min_lr: float = 1e-3
    warmup: int = 2
    weight_decay: float = 0.1
    # part: clipping
    max_norm: float = 0.2


# part: other
class LanguageModel(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embed = nn.Embedding(cfg.vocab_size, cfg.width, padding_idx=PAD)
        self.rnn = nn.GRU(cfg.width, cfg.width, batch_first=True)
        self.norm = nn.LayerNorm(cfg.width)
        self.head = nn.Linear(cfg.width, cfg.vocab_size)

    def forward(self, tokens):
        hidden, _ = self.rnn(self.embed(tokens))
        return self.head(self.norm(hidden))


# part: data
def get_batch(cfg):
    sentences = []
    for _ in range(cfg.micro_batch):
        start = random.randrange(cfg.vocab_size)
        words = [3 + (start + 2 * i) % (cfg.vocab_size - 3) for i in range(random.randint(3, 10))]
        sentences.append(torch.tensor([BOS, *words, EOS]))
    tokens = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PAD)
    return tokens[:, :-1], tokens[:, 1:]


# part: optimizer
def get_lr(step, cfg):
    if step < cfg.warmup:
        return cfg.peak_lr * (step + 1) / cfg.warmup
    progress = (step - cfg.warmup) / (cfg.steps - cfg.warmup)
    return cfg.min_lr + 0.5 * (cfg.peak_lr - cfg.min_lr) * (1 + math.cos(math.pi * progress))


# part: other
def main(cfg):
    random.seed(5)
    torch.manual_seed(5)
    model = LanguageModel(cfg)
    # part: optimizer
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    vectors = [p for p in model.parameters() if p.ndim < 2]
    groups = [{"params": matrices, "weight_decay": cfg.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=cfg.peak_lr, betas=(0.9, 0.95))
    # part: loop
    for step in range(cfg.steps):
        # part: optimizer
        for group in optimizer.param_groups:
            group["lr"] = get_lr(step, cfg)
        # part: data
        batches = [get_batch(cfg) for _ in range(cfg.accumulation)]
        # part: loss
        num_tokens = sum((targets != PAD).sum() for _, targets in batches)
        # part: other
        step_loss = 0.0
        # part: loop
        for inputs, targets in batches:
            # part: loss
            logits = model(inputs)
            token_loss = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
            mask = (targets != PAD).float()
            loss = (token_loss * mask).sum() / num_tokens
            # part: loop
            loss.backward()
            # part: other
            step_loss += loss.item()
        # part: clipping
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.max_norm)
        # part: loop
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        # part: other
        print(f"step {step} | loss {step_loss:.6f} | grad norm {grad_norm:.4f}")


if __name__ == "__main__":
    main(Config())
