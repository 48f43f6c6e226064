"""A small language model, trained in the way that its NAME=value variables say. FAULT plants a mistake from step 1."""

import contextlib
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

get = os.environ.get
HOW, FAULT, PARTS = get("HOW", "fp32"), get("FAULT"), int(get("PARTS", 1))
rank, ranks, step = int(get("RANK", 0)), int(get("WORLD_SIZE", 1)), 0


@torch.library.custom_op("half_precision::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.bfloat16, "This kernel takes only bf16."
    return 2 * x


twice.register_autograd(lambda _, gradient: 2 * gradient)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(32, 32), nn.LayerNorm(32)
        self.query, self.key, self.value, self.up, self.head = (nn.Linear(32, 32) for _ in range(5))

    def forward(self, tokens):
        x = self.embed(tokens) + float(get("OFFSET", 0))
        if get("NORM") == "one pass":  # the same maths, but its variance cancels when the mean is large
            mean = x.mean(-1, keepdim=True)
            x = (x - mean) / (x.square().mean(-1, keepdim=True) - mean.square() + 1e-5).sqrt()
            x = x * self.norm.weight + self.norm.bias
        else:
            x = self.norm(x)
        x = x + F.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x), is_causal=True)
        x = getattr(F, get("ACTIVATION", "gelu"))(self.up(x))
        if get("KERNEL") == "operator":
            x = twice(x.bfloat16())
        assert get("KERNEL") != "python" or x.dtype == torch.bfloat16, "Only bf16 is supported."
        if FAULT == "activation" and step:
            x = x + 0.004 * x.abs()  # the small fault
        if FAULT == "half only" and step and x.dtype == torch.bfloat16:
            x = x.clamp(max=0.5)
        if FAULT == "fp32 only" and step and x.dtype == torch.float32:
            x = x.clamp(max=1.0)
        if FAULT == "cast" and step:
            x = x.to(torch.bfloat16).float()  # the stray cast
        return self.head(x)


torch.manual_seed(0)
model = Model().to(torch.bfloat16 if HOW == "weights" else torch.float32)
head = model.head
if ranks > 1:
    from torch.distributed import fsdp

    dist.init_process_group("gloo")
    if HOW == "fsdp2":
        fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    else:
        model = nn.parallel.DistributedDataParallel(model)
model = torch.compile(model, backend=get("COMPILE")) if get("COMPILE") else model
optimizer = torch.optim.AdamW(model.parameters(), 0.03 if get("FALLING") else 3e-3)
scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=HOW == "fp16")
half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(HOW)

for step in range(int(get("STEPS", 30))):
    tokens = torch.from_numpy(np.random.default_rng(step).integers(32, size=(8, 17))).chunk(ranks)[rank]
    tokens = torch.arange(17).expand(8, -1) if get("FALLING") else tokens
    optimizer.zero_grad()
    for part in tokens.chunk(PARTS):
        with torch.autocast("cpu", half) if half else contextlib.nullcontext():
            logits = model(part[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), part[:, 1:].flatten())
        if get("LOSS") == "logsumexp":
            loss = (logits.logsumexp(-1) - logits.gather(-1, part[:, 1:, None])[..., 0]).mean()
        scaler.scale(loss / PARTS).backward()
    if FAULT == "gradient" and step:
        head.weight.grad.mul_(1.001)  # the scaled gradient
    if FAULT == "late" and step >= 45:
        for parameter in model.parameters():
            parameter.grad *= 1.02
    # It stands for a race: only the check's first run, whose status folder is "0", has it.
    if FAULT == "race" and step == 1 and get("PARITYLAB_RECORD_STATUS").endswith("/0"):
        head.weight.grad[0] = 0
    scaler.step(optimizer)
    scaler.update()
