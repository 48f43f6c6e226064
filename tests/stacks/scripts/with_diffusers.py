"""diffusers' EMAModel, which keeps its average in a list; `foreach` or not. The fault: it is never updated."""

import torch
from common import FAULT, WORDS, Decoder, finish, train
from diffusers.training_utils import EMAModel

model = Decoder()
optimizer, average = torch.optim.AdamW(model.parameters()), EMAModel(model.parameters(), foreach="foreach" in WORDS)
if not FAULT:
    optimizer.register_step_post_hook(lambda *_: average.step(model.parameters()))
train(model, optimizer)
finish(model)
