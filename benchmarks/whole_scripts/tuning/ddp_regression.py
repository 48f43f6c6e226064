"""Tabular regression with clipping, linear decay and an EMA, in one process or under torchrun."""
# ranks: 2

# part: other
import os

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


# part: data
def load_table(rng, rows=96):
    features = rng.normal(loc=2.0, scale=3.0, size=(rows, 8))
    targets = np.tanh(features / 4) @ rng.normal(size=(8, 1))
    targets += 0.1 * rng.normal(size=(rows, 1))
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    return torch.tensor(features, dtype=torch.float32), torch.tensor(targets, dtype=torch.float32)


def local_batches(features, targets, rng, rank, world_size, global_batch=32):
    order = torch.from_numpy(rng.permutation(len(features)))
    for indices in order.split(global_batch):
        share = indices[rank::world_size]
        yield features[share], targets[share]


# part: averaging
class WeightEMA:
    def __init__(self, module, decay):
        self.decay = decay
        self.shadow = {name: param.detach().clone() for name, param in module.named_parameters()}

    def update(self, module):
        for name, param in module.named_parameters():
            self.shadow[name].lerp_(param.detach(), 1 - self.decay)


# part: other
def main():
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    rank = int(os.environ.get("RANK", "0"))
    distributed = world_size > 1
    torch.manual_seed(8)
    rng = np.random.default_rng(8)
    net = nn.Sequential(nn.Linear(8, 24), nn.ELU(), nn.Linear(24, 1))

    # part: data
    features, targets = load_table(rng)
    # part: loss
    criterion = nn.MSELoss()
    # part: optimizer
    optimizer = torch.optim.SGD(net.parameters(), lr=0.08, momentum=0.8, weight_decay=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1.0, end_factor=0.2, total_iters=6)
    # part: averaging
    ema = WeightEMA(net, decay=0.75)
    # part: other
    if distributed:
        dist.init_process_group("gloo")
    model = DistributedDataParallel(net) if distributed else net

    # part: loop
    for epoch in range(2):
        # part: data
        batches = local_batches(features, targets, rng, rank, world_size)
        # part: loop
        for x, y in batches:
            optimizer.zero_grad()
            # part: loss
            prediction = model(x)
            loss = criterion(prediction, y)
            # part: loop
            loss.backward()
            # part: clipping
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            # part: loop
            optimizer.step()
            # part: optimizer
            scheduler.step()
            # part: averaging
            ema.update(net)
            # part: other
            logged = loss.detach().clone()
            if distributed:
                dist.all_reduce(logged)
            if rank == 0:
                print(f"epoch {epoch}  mse {logged.item() / world_size:.6f}  grad norm {norm.item():.4f}")

    if rank == 0:
        with torch.no_grad():
            averaged = torch.func.functional_call(net, ema.shadow, (features,))
        print(f"EMA mse {criterion(averaged, targets).item():.6f}")
    if distributed:
        dist.barrier()
        del model  # DDP holds the process group, whose threads must stop before Python exits.
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
