"""torch.distributed.pipelining, as `1f1b` or `interleaved`. Each stage numbers its layers from 0.

The fault: the first stage's embedding gets only half its gradient.
"""

import copy

import torch
import torch.distributed as dist
from common import FAULT, RANK, RANKS, WORDS, Decoder, batches, cross_entropy, finish, train
from torch.distributed import pipelining

model = Decoder(layers=4)
if RANKS == 1:
    train(model, torch.optim.AdamW(model.parameters()))
    finish(model)
    raise SystemExit

dist.init_process_group("gloo")
count, stages = 4 if "interleaved" in WORDS else 2, []
for number in range(RANK, count, RANKS):
    part = copy.deepcopy(model)
    part.layers = part.layers[number * 4 // count : (number + 1) * 4 // count]
    part.embed, part.head = part.embed if number == 0 else None, part.head if number == count - 1 else None
    if FAULT and number == 0:
        part.embed.weight.register_hook(lambda gradient: gradient / 2)
    stages.append(pipelining.PipelineStage(part, number, count, torch.device("cpu")))
del model
if "interleaved" in WORDS:
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=cross_entropy)
else:
    schedule = pipelining.Schedule1F1B(stages[0], 4, loss_fn=cross_entropy)
optimizer = torch.optim.AdamW([weight for stage in stages for weight in stage.submod.parameters()])
for tokens, targets in batches(shared=True):
    schedule.step(tokens) if RANK == 0 else schedule.step(target=targets)
    optimizer.step()
    optimizer.zero_grad()
finish(*(stage.submod for stage in stages))
