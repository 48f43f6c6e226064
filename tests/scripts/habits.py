"""Training loops of other shapes, and ways for a job to fail: `habits.py LOOP [WORD...]`. Words switch things on."""

import copy
import os
import resource
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

loop, *words = sys.argv[1:]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
if "unseeded" not in words:
    torch.manual_seed(0)


def network(outputs=4, inputs=12):
    drop = nn.Dropout(number("rate", 0.2) if "dropout" in words else 0)
    norm = nn.BatchNorm1d(48) if "batchnorm" in words else nn.LayerNorm(48)
    first = nn.LazyLinear(48) if "lazy" in words else nn.Linear(inputs, 48)
    model = nn.Sequential(first, norm, nn.ReLU(), drop, nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, outputs))
    return model.train("eval" not in words)


def batch(step):
    inputs = torch.randn(16, 12, generator=torch.Generator().manual_seed(step))
    return inputs, inputs[:, :4].argmax(1)


def backward(model, inputs, labels):
    parts = 2 if "halves" in words else 1
    for x, y in zip(*(each.chunk(ranks)[rank].chunk(parts) for each in (inputs, labels))):
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in words):
            loss = F.cross_entropy(model(x), y) / parts
        loss.backward()


def number(name, default):
    return next((float(word.partition("=")[2]) for word in words if word.startswith(f"{name}=")), default)


def misbehave(step):
    if step == 3 and "crash" in words:
        print("started as", *words[-1:], os.environ.get("DB", "").rpartition(":")[2])
        raise ValueError("the shard is unreadable")
    if step == 3 and "hang" in words:
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(f"waiting for a lock, in {os.getpid()} {child.pid}", flush=True)
        time.sleep(600)
    if step == 3 and "freeze" in words:
        print(f"stopping the supervisor, in {os.getpid()} {os.getppid()}", flush=True)
        os.kill(os.getppid(), signal.SIGSTOP)
    if step == 3 and "full" in words:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def plain():
    model = net = network()
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9) if "sgd" in words else torch.optim.AdamW(net.parameters())
    if "idle-optimizer" in words or "lr=0" in words:
        optimizer = torch.optim.SGD((net if "lr=0" in words else nn.Linear(2, 2)).parameters(), number("lr", 0.1))
    first, parts = 0, {"model": net, "optimizer": optimizer}
    if "resume" in words:
        first, saved = 4, torch.load("step4.pt")
        for name in parts.keys() - {"optimizer"} if "forgetful" in words else parts:
            parts[name].load_state_dict(saved[name])
    for step in range(first, int(number("steps", 1000))):
        if step == 4 and "save" in words:
            torch.save({name: part.state_dict() for name, part in parts.items()}, "step4.pt")
        misbehave(step)
        backward(model, *batch(step))
        if step >= number("from", 3):
            net[4].weight.grad *= number("scale", 1)
        if step == 2 and "cleared" in words:
            optimizer.zero_grad()
        if "wiped" in words:
            optimizer.zero_grad(set_to_none=False)
        if "own-norm" in words:
            norm = nn.utils.get_total_norm([parameter.grad for parameter in net.parameters()])
            nn.utils.clip_grads_with_norm_(net.parameters(), number("clip", 0.1), norm)
        optimizer.step()
        optimizer.zero_grad()


class Outlying(nn.Sequential):
    """A residual stream with huge values, as trained transformers have. In bf16 they swallow what is added to them."""

    def forward(self, x):
        x = self[1](self[0](x)) + 40 * self[1].weight
        x = x + (checkpoint(self[4], x / 40, use_reentrant=False) if "checkpoint" in words else self[4](x / 40))
        return self[6](x - 40 * self[1].weight).float()


def outliers():
    model = Outlying(*network())
    if ranks > 1:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        backward(model, *batch(step))
        if step >= number("from", 3):
            model[4].weight.grad *= number("scale", 1)
        optimizer.step()
        optimizer.zero_grad()


def by_hand():
    model = network()
    for step in range(8):
        backward(model, *batch(step))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= (0.11 if "bug" in words and step >= 3 else 0.1) * parameter.grad
        model.zero_grad()


def gan():
    generator, critic = network(12, 12), network(1)
    optimizers = [torch.optim.Adam(part.parameters(), 1e-3) for part in (generator, critic)]
    for step in range(8):
        real, noise = batch(step)[0], batch(-1 - step)[0]
        for turn, optimizer in list(enumerate(optimizers))[:: -1 if "critic-first" in words else 1]:
            optimizer.zero_grad()
            for x, z in zip(*(each.chunk(2 if "halves" in words else 1) for each in (real, noise))):
                fake = generator(z)
                loss = F.softplus(critic(fake.detach())) + F.softplus(-critic(x)) if turn else F.softplus(-critic(fake))
                (loss.sum() / 16).backward()
            if turn and "bug" in words and step >= 3:
                critic[4].weight.grad *= 1.01
            optimizer.step()


def averaged():
    model = network()
    ema, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(8):
        backward(model, *batch(step))
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for slow, fast in zip(ema.parameters(), model.parameters()):
                slow.lerp_(fast, 0.02 if "bug" in words and step >= 3 else 0.01)


def late_network():
    first, second = network(), network()
    rates = 1e-3, 1e-2 if "bug" in words else 1e-3
    optimizers = [torch.optim.Adam(part.parameters(), rate) for part, rate in zip((first, second), rates)]
    for step in range(8):
        for model, optimizer in list(zip((first, second), optimizers))[: 1 + (step >= 3)]:
            backward(model, *batch(step))
            optimizer.step()
            optimizer.zero_grad()


def closure():
    model = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 4))
    optimizer = torch.optim.LBFGS(model.parameters(), number("lr", 0.1), max_iter=3)

    def again():
        optimizer.zero_grad()
        backward(model, *batch(0))
        with torch.no_grad():
            return F.cross_entropy(model(batch(0)[0]), batch(0)[1])

    for _ in range(8):
        optimizer.step(again)


def folds():
    for fold in range(3):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 2e-3 if "bug" in words and fold else 1e-3)
        for step in range(3):
            backward(model, *batch(step))
            optimizer.step()
            optimizer.zero_grad()


def unfrozen():
    model = network()
    optimizer = torch.optim.Adam(model[6].parameters(), 1e-3)
    for step in range(8):
        if step == 3:
            optimizer = torch.optim.Adam(model.parameters(), 2e-3 if "bug" in words else 1e-3)
        model.zero_grad()
        backward(model, *batch(step))
        optimizer.step()


def overflowing():
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**20)
    optimizer = torch.optim.Adam(model.parameters(), fused="fused" in words)
    for inputs, labels in map(batch, range(12)):
        with torch.autocast("cpu", torch.float16):
            scaler.scale(F.cross_entropy(model(inputs), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def shuffled():
    model = network()
    optimizer, order = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(int(number("order", 0)))
    data = TensorDataset(*map(torch.cat, zip(*map(batch, range(8)))))
    for inputs, labels in DataLoader(data, 16, shuffle=True, generator=order):
        backward(model, inputs, labels)
        optimizer.step()
        optimizer.zero_grad()


def idle():
    print("only evaluating")
    with torch.no_grad():
        network()(batch(0)[0])


globals()[loop]()
