"""A script that treats its output folder as real ones do: `saving.py OUT [WORD...]`. It resumes if it can."""

import ctypes
import os
import shutil
import sys
import time
from pathlib import Path
from urllib.request import urlopen

out, words = Path(sys.argv[1]), sys.argv[2:]
if os.environ.get("RANK", "0") == "0":
    shutil.rmtree(out / "cache", ignore_errors=True)  # before torch is imported
(out / "cache").mkdir(parents=True, exist_ok=True)
history = (out / "history.csv").open("a", buffering=1)
url = next((word for word in words if word.startswith("http")), None)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from torch import nn  # noqa: E402

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
average = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).requires_grad_(False)
if ranks > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer, first = torch.optim.Adam(net.parameters(), 1e-2), 0
if "waits" in words:
    print("waiting", flush=True)
    while not Path("data-seed").exists():
        time.sleep(0.02)
data_seed = int(Path("data-seed").read_text()) if "waits" in words else 0
if "fresh" not in words and (out / "last.pt").exists():
    saved = torch.load(out / "last.pt")
    net.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"] + 1


def save(step):
    for old in out.glob("checkpoint-*"):
        shutil.rmtree(old)
    (out / "draft").mkdir()
    save_file(net.state_dict(), out / "draft/model.safetensors")
    (out / "draft").rename(out / f"checkpoint-{step}")
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, out / "last.pt")
    libc = ctypes.CDLL(None)
    libc.close(libc.creat(bytes(out / "native.bin"), 0o644))
    assert torch.load(out / "last.pt")["step"] == step and not (out / "native.bin").stat().st_size
    assert [path.name for path in out.glob("checkpoint-*")] == [f"checkpoint-{step}"]
    assert torch.equal(load_file(out / f"checkpoint-{step}/model.safetensors")["0.bias"], net[0].bias)


for step in range(first, first + 4):
    generator = torch.Generator().manual_seed(data_seed + step)
    x, y = (torch.randn(16, width, generator=generator).chunk(ranks)[rank] for width in (8, 4))
    for part in zip(x.chunk(parts := 1 + ("halves" in words)), y.chunk(parts)):
        (nn.functional.mse_loss(model(part[0]), part[1]) / parts).backward()
    if "bug" in words:
        net[0].weight.grad *= 1.5
    optimizer.step()
    optimizer.zero_grad()
    print(step, file=history)
    if rank == 0 and (step == 3 or "once" not in words):
        save(step)
    if rank == 0 and url and ("logs" in words or ("in-loop" in words and step == 3)):
        urlopen(f"{url}/step-{step}")
    if "barrier" in words and ranks > 1:
        dist.barrier()
    for slow, fast in zip(average.parameters(), net.parameters()) if "average" in words else ():
        slow.lerp_(fast.detach(), 0.2 if "late-bug" in words and step == 3 else 0.1)
if rank == 0:
    if "loads-average" in words:
        net.load_state_dict(average.state_dict())
    torch.save(net.state_dict(), out / "final.pt")
    if url:
        urlopen(f"{url}/published")
if ranks > 1:
    dist.barrier()
