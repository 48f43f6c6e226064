"""A loop under Accelerate, with accumulation. The fault: it clips after every microbatch."""

import accelerate
import torch
from common import FAULT, LENGTH, RANKS, ROWS, STEPS, VOCABULARY, Decoder, cross_entropy, finish

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model, text = Decoder(), torch.randint(VOCABULARY, (STEPS * ROWS, LENGTH + 1))
loader = torch.utils.data.DataLoader(text, ROWS // RANKS // 2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for rows in loader:
    with accelerator.accumulate(model):
        accelerator.backward(cross_entropy(model(rows[:, :-1]), rows[:, 1:]))
        if accelerator.sync_gradients or FAULT:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
finish(model)
