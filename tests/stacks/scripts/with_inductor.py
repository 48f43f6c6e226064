"""torch.compile of a model with dropout and a graph break, of the optimizer's `step`, or of the `whole` step.

The fault: the compiled model scales its attention twice.
"""

import torch
from common import FAULT, WORDS, Decoder, batches, causal_attention, cross_entropy, finish


class Interrupted(Decoder):
    def forward(self, tokens):
        x = self.embed(tokens)
        torch._dynamo.graph_break()
        return self.head(self.layers[0](x))


def step(tokens, targets):
    cross_entropy(model(tokens), targets).backward()
    update()
    optimizer.zero_grad()


model = Interrupted(layers=1, dropout=0.1)
if FAULT:
    model.layers[0].attend = lambda query, key, value: causal_attention(query / 4, key, value)
optimizer = torch.optim.AdamW(model.parameters())
update = torch.compile(lambda: optimizer.step()) if "step" in WORDS else optimizer.step
model = torch.compile(model) if "model" in WORDS else model
step = torch.compile(step) if "whole" in WORDS else step
for batch in batches():
    step(*batch)
finish(model)
