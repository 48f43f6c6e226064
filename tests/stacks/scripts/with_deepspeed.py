"""DeepSpeed at `zero0` to `zero3`, with accumulation and clipping; perhaps with `offload`, and in `bf16`.

The fault: from step 1 on, the head's gradient is 0.2% too large.
"""

import deepspeed
import torch
from common import FAULT, RANKS, ROWS, WORDS, Decoder, batches, cross_entropy, finish

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # saves a build
deepspeed.init_distributed("gloo")
stage = next(int(word[-1]) for word in WORDS if word.startswith("zero"))
zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 100}
zero |= {"offload_optimizer": {"device": "cpu"}} if "offload" in WORDS else {}
zero |= {"offload_param": {"device": "cpu"}} if "offload" in WORDS and stage == 3 else {}
config = {
    "train_micro_batch_size_per_gpu": ROWS // RANKS // 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "bf16": {"enabled": "bf16" in WORDS},
    "zero_optimization": zero,
    "zero_force_ds_cpu_optimizer": False,
}
model = Decoder()
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
if FAULT:
    model.head.weight.register_hook(lambda gradient: gradient * (1.002 if engine.global_steps else 1))
for batch in batches():
    for tokens, targets in zip(*(each.chunk(2) for each in batch)):
        engine.backward(cross_entropy(engine(tokens), targets))
        engine.step()
finish(model)
