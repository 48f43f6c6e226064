"""Pretrain a small transformer to fill in masked tokens, with gradient accumulation."""

# part: other
import torch
import torch.nn.functional as F
from torch import nn

PAD, MASK, FIRST_WORD = 0, 1, 2
IGNORE = -100
CONFIG = {"vocab": 24, "length": 12, "width": 16, "batch": 4, "accumulate": 2, "steps": 6, "warmup": 2, "lr": 5e-3}


class Encoder(nn.Module):
    def __init__(self, vocab, length, width):
        super().__init__()
        self.words = nn.Embedding(vocab, width, padding_idx=PAD)
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens):
        hidden = self.words(tokens) + self.positions
        return self.head(self.block(hidden, src_key_padding_mask=tokens == PAD))


# part: data
def sample_sentences(cfg, generator):
    shape = (cfg["batch"], 1)
    position = torch.arange(cfg["length"])
    start = torch.randint(cfg["vocab"] - FIRST_WORD, shape, generator=generator)
    stride = torch.randint(1, 4, shape, generator=generator)
    lengths = torch.randint(7, cfg["length"] + 1, shape, generator=generator)
    tokens = FIRST_WORD + (start + stride * position) % (cfg["vocab"] - FIRST_WORD)
    return tokens.masked_fill(position >= lengths, PAD)


def corrupt(tokens, vocab, generator):
    chosen = (torch.rand(tokens.shape, generator=generator) < 0.3) & (tokens != PAD)
    labels = tokens.masked_fill(~chosen, IGNORE)
    draw = torch.rand(tokens.shape, generator=generator)
    random_words = torch.randint(FIRST_WORD, vocab, tokens.shape, generator=generator)
    inputs = tokens.masked_fill(chosen & (draw < 0.8), MASK)
    inputs = torch.where(chosen & (draw >= 0.9), random_words, inputs)
    return inputs, labels


# part: optimizer
def build_optimizer(model, cfg):
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    vectors = [p for p in model.parameters() if p.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=cfg["lr"], betas=(0.9, 0.98), eps=1e-6)


def learning_rate(step, cfg):
    if step < cfg["warmup"]:
        return cfg["lr"] * (step + 1) / (cfg["warmup"] + 1)
    remaining = (cfg["steps"] - step) / (cfg["steps"] - cfg["warmup"])
    return cfg["lr"] * remaining


# part: other
def main(cfg):
    torch.manual_seed(202)
    generator = torch.Generator().manual_seed(7)
    model = Encoder(cfg["vocab"], cfg["length"], cfg["width"])
    # part: optimizer
    optimizer = build_optimizer(model, cfg)

    # part: loop
    for step in range(cfg["steps"]):
        # part: optimizer
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, cfg)
        # part: data
        sentences = [sample_sentences(cfg, generator) for _ in range(cfg["accumulate"])]
        micro_batches = [corrupt(tokens, cfg["vocab"], generator) for tokens in sentences]
        # part: loss
        num_masked = sum(int((labels != IGNORE).sum()) for _, labels in micro_batches)
        # part: other
        logged_loss = 0.0
        # part: loop
        for inputs, labels in micro_batches:
            logits = model(inputs)
            # part: loss
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE, reduction="sum")
            loss = loss / max(num_masked, 1)
            # part: loop
            loss.backward()
            # part: other
            logged_loss += loss.item()
        # part: clipping
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
        # part: loop
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        # part: other
        print(f"step {step}: loss={logged_loss:.6f} grad_norm={grad_norm:.4f}")


if __name__ == "__main__":
    main(CONFIG)
