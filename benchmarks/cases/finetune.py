"""Fine-tuning pretrained SmolLM2-135M in bf16: under autocast in one process, or under FSDP2 with torchrun.

With the argument "faulty", one gradient is 0.5% too large from step 1.
"""

import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).train()
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(topics["execmodel"]).input_ids
if ranks > 1:
    dist.init_process_group("gloo")
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

for step, batch in enumerate(torch.tensor(tokens[: 20 * 2 * 12]).view(20, 2, 12)):
    rows = batch.chunk(ranks)[rank]
    with torch.autocast("cpu", torch.bfloat16, enabled=ranks == 1):
        loss = model(rows, labels=rows).loss
    loss.backward()
    if "faulty" in sys.argv and step:
        model.model.layers[15].mlp.down_proj.weight.grad.mul_(1.005)
    optimizer.step()
    optimizer.zero_grad()
