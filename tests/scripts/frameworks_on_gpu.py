"""`trainer` or `lightning` in bf16 on a GPU. `halves` accumulates two microbatches, and `decay` is a fault."""

import sys

import torch
import transformers

WORDS = set(sys.argv[1:])
PARTS, DECAY = 1 + ("halves" in WORDS), 0.1 if "decay" in WORDS else 0.0
torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(128, (32, 64))]

if "trainer" in WORDS:
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "output_dir": "out"}
    batches = {"per_device_train_batch_size": 8 // PARTS, "gradient_accumulation_steps": PARTS}
    arguments = transformers.TrainingArguments(
        **quiet, **batches, max_steps=4, learning_rate=1e-2, weight_decay=DECAY, bf16=True
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
else:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2, weight_decay=DECAY)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(devices=1, max_steps=4, precision="bf16-mixed", accumulate_grad_batches=PARTS, **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(rows, 8 // PARTS))
