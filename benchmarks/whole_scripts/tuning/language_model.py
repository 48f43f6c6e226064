"""A language model with a DataLoader, accumulation, clipping, a schedule and a weight average."""

# prepare: --stop-after 2
# arguments: --resume
# part: other
import argparse
import copy

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--stop-after", type=int)
parser.add_argument("--resume", action="store_true")
# part: optimizer
parser.add_argument("--lr", type=float, default=0.01)
# part: other
args = parser.parse_args()
torch.manual_seed(0)


# part: data
class Windows(Dataset):
    def __init__(self, tokens, length=6):
        self.tokens, self.length = tokens, length

    def __len__(self):
        return len(self.tokens) - 2 * self.length

    def __getitem__(self, at):
        inputs = self.tokens[at : at + self.length]
        targets = self.tokens[at + 1 : at + 1 + self.length]
        return inputs, targets


# part: averaging
@torch.no_grad()
def update_average(average, model, decay=0.9):
    for kept, parameter in zip(average.parameters(), model.parameters()):
        kept.mul_(decay)
        kept.add_(parameter, alpha=1 - decay)


# part: other
model = nn.Sequential(nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 20))
average = copy.deepcopy(model).requires_grad_(False)
# part: data
dataset = Windows(torch.randint(20, (200,)))
loader = DataLoader(dataset, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(1))
# part: optimizer
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + 0.2 * step))
# part: resume
step = 0
if args.resume:
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    average.load_state_dict(saved["average"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    step = saved["step"]
# part: loop
for index, (inputs, targets) in enumerate(loader):
    logits = model(inputs)
    # part: loss
    loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)
    loss = loss + 0.01 * logits.logsumexp(-1).square().mean()
    # part: loop
    (loss / 2).backward()
    if (index + 1) % 2 == 0:
        # part: clipping
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        # part: loop
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        # part: averaging
        update_average(average, model, min(0.9, (1 + step) / (4 + step)))
        # part: other
        step += 1
        if step == (args.stop_after or 8):
            break
if args.stop_after:
    parts = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, "checkpoint.pt")
