"""A language model trained as jobs on a GPU usually are. It takes a device, then words such as `bf16 halves`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

DEVICE, WORDS = sys.argv[1], set(sys.argv[2:])
WIDTH, LENGTH = (256, 256) if DEVICE == "cuda" else (16, 8)
STEPS, ROWS, VOCABULARY = 4, 8, 128
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
HALF = torch.bfloat16 if "bf16" in WORDS else torch.float16 if "fp16" in WORDS else None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1 if "dropout" in WORDS else 0.0)

    def forward(self, x):
        heads = (each.unflatten(2, (4, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.drop.p, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(x))
        if "activation" in WORDS and step >= 2:
            hidden = hidden * 1.01
        return x + self.drop(self.down(hidden))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in WORDS else block(x)
        return self.head(x)


if "tf32" in WORDS:
    torch.set_float32_matmul_precision("high")
if "RANK" in os.environ:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl" if DEVICE == "cuda" and torch.cuda.device_count() >= RANKS else "gloo")
if DEVICE == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
torch.manual_seed(0)
text = torch.randint(VOCABULARY, (STEPS * ROWS, LENGTH + 1))
model = decoder = Decoder().to(DEVICE)
if "fsdp" in WORDS:
    from torch.distributed import fsdp

    options = {"mp_policy": fsdp.MixedPrecisionPolicy(HALF, torch.float32)}
    options |= {"offload_policy": fsdp.CPUOffloadPolicy()} if "offload" in WORDS else {}
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, **options)
elif dist.is_initialized():
    model = nn.parallel.DistributedDataParallel(model)
if "compile" in WORDS:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in WORDS or None)
scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, enabled=torch.float16 == HALF)
loader = torch.utils.data.DataLoader(text, ROWS, pin_memory=DEVICE == "cuda", num_workers=int("workers" in WORDS))

for step, batch in enumerate(loader):
    parts = batch.chunk(RANKS)[RANK].to(DEVICE, non_blocking=True).chunk(1 + ("halves" in WORDS))
    for rows in parts:
        with torch.autocast(DEVICE, HALF, enabled=HALF is not None):
            loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        scaler.scale(loss / len(parts)).backward()
    scaler.unscale_(optimizer)
    if "gradient" in WORDS and step >= 2:
        decoder.blocks[1].up.weight.grad *= 1.005
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
torch.save(decoder.state_dict(), "final.pt")
if dist.is_initialized():
    dist.destroy_process_group()
