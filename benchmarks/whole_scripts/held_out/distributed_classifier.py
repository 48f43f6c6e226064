"""Classify Gaussian clusters with an EMA of the weights, as one process or with DDP under torchrun."""

# ranks: 2
# part: other
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

hparams = SimpleNamespace(features=10, classes=4, samples=48, global_batch=16, epochs=2, seed=66)


# part: data
def build_loader(rank, world_size):
    generator = torch.Generator().manual_seed(hparams.seed)
    centres = 1.5 * torch.randn(hparams.classes, hparams.features, generator=generator)
    labels = torch.randint(hparams.classes, (hparams.samples,), generator=generator)
    points = centres[labels] + torch.randn(hparams.samples, hparams.features, generator=generator)
    points = (points - points.mean(dim=0)) / points.std(dim=0)
    dataset = TensorDataset(points, labels)
    sampler = DistributedSampler(dataset, num_replicas=world_size, rank=rank, shuffle=True, seed=hparams.seed)
    return DataLoader(dataset, batch_size=hparams.global_batch // world_size, sampler=sampler, num_workers=0)


# part: other
def report(epoch, loss, grad_norm, rank, world_size):
    total = loss.detach().clone()
    if world_size > 1:
        dist.all_reduce(total)
    if rank == 0:
        print(f"epoch {epoch}  loss {total.item() / world_size:.6f}  grad norm {grad_norm:.4f}")


def train(rank, world_size):
    torch.manual_seed(hparams.seed)
    net = nn.Sequential(nn.Linear(hparams.features, 20), nn.LayerNorm(20), nn.SiLU(), nn.Linear(20, hparams.classes))
    model = DistributedDataParallel(net) if world_size > 1 else net
    # part: data
    loader = build_loader(rank, world_size)
    # part: loss
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    # part: optimizer
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, nesterov=True, weight_decay=1e-3)
    total_steps = hparams.epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=total_steps, eta_min=0.01)
    # part: averaging
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8))

    # part: loop
    model.train()
    for epoch in range(hparams.epochs):
        # part: data
        loader.sampler.set_epoch(epoch)
        # part: loop
        for points, labels in loader:
            optimizer.zero_grad(set_to_none=True)
            logits = model(points)
            # part: loss
            loss = criterion(logits, labels)
            # part: loop
            loss.backward()
            # part: clipping
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.75)
            # part: loop
            optimizer.step()
            # part: optimizer
            scheduler.step()
            # part: averaging
            ema.update_parameters(net)
            # part: other
            report(epoch, loss, grad_norm, rank, world_size)

    if rank == 0:
        points, labels = loader.dataset.tensors
        ema.eval()
        with torch.no_grad():
            print(f"EMA loss on the training set {criterion(ema(points), labels).item():.6f}")


def main():
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    rank = int(os.environ.get("RANK", "0"))
    if world_size > 1:
        dist.init_process_group("gloo", rank=rank, world_size=world_size)
    train(rank, world_size)
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
