"""A Trainer job that rotates checkpoints, logs to TensorBoard and resumes: `... OUT STEPS [HUB_REPO]`."""

import os
import sys

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

out, steps, *repo = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
arguments = transformers.TrainingArguments(
    out,
    max_steps=int(steps),
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
    learning_rate=1e-2,
    use_cpu=True,
    save_steps=1,
    save_total_limit=1,
    logging_steps=1,
    report_to=["tensorboard"],
    disable_tqdm=True,
    push_to_hub=bool(repo),
    hub_model_id=repo[0] if repo else None,
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (320, 12))]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=get_last_checkpoint(out) if os.path.isdir(out) else None)  # noqa: PTH112
trainer.save_model()
