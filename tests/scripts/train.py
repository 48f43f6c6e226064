"""An ordinary training script that knows nothing of paritylab. Flags choose the wrapper, and bugs in the loop."""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--wrap", default="none")
parser.add_argument("--bug", default="")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--fp16", action="store_true")
parser.add_argument("--save")
parser.add_argument("--resume")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    dist.init_process_group("gloo")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 48)
        self.up, self.down, self.head = nn.Linear(48, 96), nn.Linear(96, 48), nn.Linear(48, 50)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.down(nn.functional.gelu(self.up(x))))


torch.manual_seed(0)
net = model = Net()
tokens = torch.randint(50, (640, 9))
labels = tokens.roll(-1, 1).masked_fill(torch.arange(9) >= torch.randint(2, 9, (640, 1)), -100)
data = TensorDataset(tokens, labels)
loader = DataLoader(data, 16 // ranks, sampler=DistributedSampler(data, ranks, rank))
averaged = ranks
if args.wrap == "tp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(net, init_device_mesh("cpu", (ranks,)), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    loader, averaged = DataLoader(data, 16, sampler=DistributedSampler(data, 1, 0)), 1
elif args.wrap == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    fully_shard(net.up)
    fully_shard(net)
elif args.wrap == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
elif args.wrap in ("ddp", "zero"):
    model = nn.parallel.DistributedDataParallel(net)

if args.wrap == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=args.fp16)
if args.wrap == "deepspeed":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 2, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0.5, "zero_optimization": zero}
    model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)

first, batches = 0, iter(loader)
if args.resume:
    saved = torch.load(args.resume)
    first = saved["step"]
    for part, state in zip((net, optimizer, scheduler), saved["states"]):
        part.load_state_dict(state)
    for _ in range(0 if args.bug == "shuffle" else first):
        next(batches)

for step, (ids, targets) in zip(range(first, args.steps), batches):
    if args.save and step == 6:
        torch.save({"step": step, "states": [part.state_dict() for part in (net, optimizer, scheduler)]}, args.save)
    count = (targets >= 0).sum()
    if averaged > 1:
        dist.all_reduce(count)
    for part, wanted in zip(ids.chunk(args.accumulate), targets.chunk(args.accumulate)):
        with torch.autocast("cpu", torch.float16, enabled=args.fp16):
            total = nn.functional.cross_entropy(model(part).flatten(0, 1), wanted.flatten(), reduction="sum")
        loss = total / (wanted >= 0).sum() / args.accumulate if args.bug == "mean" else total * averaged / count
        model.backward(loss) if args.wrap == "deepspeed" else scaler.scale(loss).backward()
    if args.bug == "double" and step >= 7:
        net.down.weight.grad *= 2
    if args.wrap == "deepspeed":
        model.step()
    else:
        if args.bug != "unscale":
            scaler.unscale_(optimizer)
        if args.wrap != "tp" and "NO_CLIP" not in os.environ:
            model.clip_grad_norm_(0.5) if args.wrap == "fsdp1" else clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    for _ in range(ranks if args.bug == "scheduler" else 1):
        scheduler.step()

if args.wrap in ("none", "fsdp2"):
    values = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.parameters()]
    if rank == 0:
        print("bits", hashlib.sha256(b"".join(value.detach().numpy().tobytes() for value in values)).hexdigest())
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.3)  # a gloo thread that still runs as Python exits can abort the process
