"""Records small jobs on the host and on the SIMULATED device, and prints what each step cost the device, as JSON."""

import contextlib
import json
import sys
from pathlib import Path

import simulated_device
import torch
from torch import nn

import paritylab
from paritylab._measure import sketch

simulated_device.install()
folder, counts = Path(sys.argv[1]), simulated_device.counts


def last_step_cost(name, device, layers=2, width=40, dropout=0.0, scaled=False, **options):
    """With no name, unrecorded."""
    torch.manual_seed(0)
    blocks = [nn.Linear(width, width) for _ in range(layers)]
    model = nn.Sequential(*blocks, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=scaled)
    batches = torch.randn(3, 2, 8, width).to(device)
    batches[1, 0, 0, 0] = torch.inf if scaled else 0
    with paritylab.record(folder / name, **options) if name else contextlib.nullcontext() as run:
        for batch in batches:
            counts.clear()
            optimizer.zero_grad()
            for part in batch:
                loss = model(part).square().mean()
                scaler.scale(loss).backward()
                part.zero_()  # what was recorded must not follow
            if run:
                run.log(last=loss)
            if not scaled:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            if run:
                run.log(first=loss, second=2 * loss)
        return counts.copy()


def added_cost(name, **job):
    recorded = last_step_cost(name, "sim", **job)
    recorded.subtract(last_step_cost(None, "sim", **job))
    return {"waits": recorded["wait"] + recorded["upload"], "kernels": recorded["kernel"]}


def batched_sketches_match():
    from unit.test_sketches import shards_of_every_layout

    shards = shards_of_every_layout()
    moved = [shard._replace(values=shard.values.to("sim")) for shard in shards]
    sketch.CHUNK = 100_000  # so that the largest are taken in parts
    counts.clear()
    found = sketch.sketches(moved)
    waits = counts["wait"] + counts["upload"]
    torch.testing.assert_close([each.cpu() for each in found], list(map(sketch.sketch, shards)), rtol=0, atol=1e-3)
    return {"waits": waits}


jobs = {"plain": {"inputs": True, "full_steps": [1]}, "scaled": {"scaled": True}, "dropout": {"dropout": 0.5}}
for name, job in jobs.items():
    last_step_cost(f"cpu-{name}", "cpu", **job)
jobs |= {"deep": {"layers": 12}, "wide": {"width": 1024}}
costs = {name: added_cost(f"sim-{name}", **job) for name, job in jobs.items()}
print(json.dumps(costs | {"sketches": batched_sketches_match()}))
