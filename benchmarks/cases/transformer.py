"""An ordinary training script: a transformer under AdamW with clipping. It knows nothing of paritylab."""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, CONTEXT = 1024, 64

parser = argparse.ArgumentParser()
for name, default in {"layers": 4, "width": 256, "rows": 8, "steps": 20, "parts": 1, "frozen": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("bf16", "fused", "fsdp", "relu", "cuda"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--fault", type=int, default=sys.maxsize, help="from this step on, a gradient is 1%% too large")
parser.add_argument("--simulated", action="store_true", help="run on the SIMULATED device, and print its counts")
options = parser.parse_args()
device = "cuda" if options.cuda else "cpu"

if options.simulated:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    import simulated_device

    simulated_device.install()
    device = simulated_device.KIND
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")

torch.manual_seed(0)
width, activation = options.width, "relu" if options.relu else "gelu"
layers = [
    nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, activation, batch_first=True, norm_first=True)
    for _ in range(options.layers)
]
model = nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
model.to(device)[1 : 1 + options.frozen].requires_grad_(False)
print(f"{sum(p.numel() for p in model.parameters())} parameters in {len(list(model.parameters()))} tensors")
if options.fsdp:
    from torch.distributed.fsdp import fully_shard

    for module in (*layers, model):
        fully_shard(module)
elif ranks > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=options.fused or None)

for step in range(options.steps):
    for ids in (
        torch.randint(VOCABULARY, (options.rows, CONTEXT + 1)).chunk(ranks)[rank].to(device).chunk(options.parts)
    ):
        with torch.autocast(device, torch.bfloat16, enabled=options.bf16):
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        if options.simulated:  # after the forward pass, at which a watcher finishes the step before
            print("SIMULATED", json.dumps(vars(simulated_device.memory) | simulated_device.counts | {"step": step}))
        (loss / options.parts).backward()
    if step >= options.fault:
        layers[-1].linear1.weight.grad *= 1.01
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
