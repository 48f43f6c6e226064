"""Hugging Face's Trainer in bf16: alone, or under `ddp`, `fsdp2`, `zero2` or `zero3`, both with offload.

The fault: each rank takes the mean over its own tokens, although the ranks have uneven numbers of them.
"""

import accelerate
import torch
import transformers
from common import FAULT, LENGTH, RANKS, ROWS, STEPS, VOCABULARY, WORDS, finish, llama, trainer_arguments

tokens = torch.randint(VOCABULARY, (STEPS * ROWS, LENGTH))
labels = tokens.masked_fill(torch.arange(LENGTH) >= torch.randint(3, LENGTH, (len(tokens), 1)), -100)
model, options = llama(), {"use_cpu": True}
if "fsdp2" in WORDS:
    # Accelerate offers FSDP only on accelerators, although it runs on the CPU. This lifts that check.
    initialise = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            fsdp_plugin.set_mixed_precision("bf16")

    accelerate.state.AcceleratorState.__init__ = with_fsdp
    options |= {"fsdp": True, "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}}
elif stage := next((int(word[-1]) for word in WORDS if word.startswith("zero")), None):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # saves a build
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 10_000}
    zero |= {"offload_param": {"device": "cpu"}, "stage3_param_persistence_threshold": 100} if stage == 3 else {}
    config = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    options |= {
        "deepspeed": config
        | {"bf16": {"enabled": True}, "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    }

arguments = transformers.TrainingArguments(
    **trainer_arguments() | options | {"per_device_train_batch_size": ROWS // RANKS // 2},
    gradient_accumulation_steps=2,
    bf16=True,
    average_tokens_across_devices=not FAULT,
)
rows = [{"input_ids": row, "labels": targets} for row, targets in zip(tokens, labels)]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
finish(model)
