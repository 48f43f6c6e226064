"""What needs the SIMULATED device in the calling process. It prints what it found, and records into a folder."""

import json
import pickle
import sys
from pathlib import Path

import simulated_device
import torch
import torch.distributed as dist

import paritylab
from paritylab._core.staging import staged_through_host
from paritylab._launch.serialization import arriving_on, serialized
from scripts import handwritten

simulated_device.install()
DEVICE = torch.device(simulated_device.KIND, 0)


def refusal(action):
    try:
        action()
    except (RuntimeError, TypeError) as error:
        return str(error)
    return ""


def counted(action):
    simulated_device.counts.clear()
    action()
    return dict(simulated_device.counts)


def arrivals(tensor):
    pickled, found = serialized(lambda: tensor, "reference", {}), []
    for device in (torch.device("cpu"), DEVICE):
        with arriving_on(device):
            arrived = pickle.loads(pickled)()
        found.append([arrived.device.type, arrived.tolist()])
    return found


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh(DEVICE.type, (1,)))


def record(folder, wrap, scale=1.0):
    torch.manual_seed(0)
    model = wrap(handwritten.make_model().to(DEVICE))
    optimizer = handwritten.make_optimizer(model)
    with paritylab.record(folder, model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            loss = handwritten.compute_loss(model, [part.to(DEVICE) for part in handwritten.make_batch(step)])
            (loss * (scale if step == 2 else 1.0)).backward()
            optimizer.step()


if __name__ == "__main__":
    folder, ones = Path(sys.argv[1]), torch.ones(3, device=DEVICE)
    found = {
        "mixed": refusal(lambda: ones + torch.ones(3)),
        "scalar": refusal(lambda: ones + torch.tensor(1.0)),
        "numpy": refusal(ones.numpy),
        "item": counted(lambda: (ones * 2).sum().item()),
        "foreach": counted(lambda: torch._foreach_norm([ones] * 5)),
        "shipped from the device": arrivals(ones),
        "shipped from the host": arrivals(torch.ones(3)),
    }
    dist.init_process_group(f"cpu:gloo,{DEVICE.type}:gloo", store=dist.HashStore(), rank=0, world_size=1)
    with staged_through_host(DEVICE.type):
        record(folder / "plain", lambda model: model)
        record(folder / "faulty", lambda model: model, scale=1.5)
        record(folder / "ddp", torch.nn.parallel.DistributedDataParallel)
        record(folder / "fsdp2", fsdp2)
    dist.destroy_process_group()
    print(json.dumps(found))
