"""QLoRA: frozen 4-bit layers with adapters, and an 8-bit optimizer; in one microbatch, or in two if `accumulating`.

The fault: the second microbatch's loss is not divided by their number.
"""

import bitsandbytes as bnb
from common import FAULT, WORDS, Decoder, batches, cross_entropy, finish
from torch import nn


class Adapted(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.base = bnb.nn.Linear4bit(linear.in_features, linear.out_features, quant_type="nf4")
        self.base.load_state_dict(linear.state_dict())
        self.base.requires_grad_(False).to("cpu")  # moving it quantizes it
        self.down, self.up = nn.Linear(linear.in_features, 8, bias=False), nn.Linear(8, linear.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


model, parts = Decoder(layers=1, width=64).requires_grad_(False), 1 + ("accumulating" in WORDS)
model.layers[0].qkv = Adapted(model.layers[0].qkv)
optimizer = bnb.optim.AdamW8bit([weight for weight in model.parameters() if weight.requires_grad], min_8bit_size=256)
for batch in batches():
    for number, (tokens, targets) in enumerate(zip(*(each.chunk(parts) for each in batch))):
        (cross_entropy(model(tokens), targets) / (1 if FAULT and number else parts)).backward()
    optimizer.step()
    optimizer.zero_grad()
finish(model)
