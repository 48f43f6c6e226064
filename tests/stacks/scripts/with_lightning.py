"""Lightning, which starts a second process itself under `ddp`. The fault: it clips by value, not by norm."""

import lightning
import torch
from common import FAULT, LENGTH, ROWS, STEPS, VOCABULARY, WORDS, Decoder, cross_entropy, finish


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder()

    def training_step(self, rows):
        return cross_entropy(self.decoder(rows[:, :-1]), rows[:, 1:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


devices, task, text = 1 + ("ddp" in WORDS), Task(), torch.randint(VOCABULARY, (STEPS * ROWS, LENGTH + 1))
quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
clipping = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value" if FAULT else "norm"}
# On several ranks Lightning injects a sampler that shuffles, so one process needs the same.
sampler = torch.utils.data.DistributedSampler(text, 1, 0) if devices == 1 else None
trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_steps=STEPS, **clipping, **quiet)
trainer.fit(task, torch.utils.data.DataLoader(text, ROWS // devices, sampler=sampler))
finish(task)
