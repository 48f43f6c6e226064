"""A Trainer LoRA job, a Lightning job or an Accelerate loop, with the framework's own sampler and clipping."""

import hashlib
import os
import sys
import tempfile

import torch
from torch import nn

framework, *bug = sys.argv[1:]
ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("DEVICES", 1))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.manual_seed(0)
tokens = torch.randint(64, (320, 12))


def double_from_step_7(parameter, current_step):
    if bug:
        parameter.register_hook(lambda gradient: gradient * (2 if current_step() >= 7 else 1))


def lora_trainer():
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir="."),
        max_steps=20,
        per_device_train_batch_size=8 // ranks,
        learning_rate=1e-2,
        max_grad_norm=0.01,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]
    )
    double_from_step_7(base.model.layers[1].self_attn.v_proj.lora_B.default.weight, lambda: trainer.state.global_step)
    trainer.train()
    return model


def lightning_trainer():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(64, 40)
            self.net = nn.Sequential(nn.Linear(40, 40), nn.GELU(), nn.Linear(40, 64))

        def training_step(self, ids):
            return nn.functional.cross_entropy(self.net(self.embed(ids[:, :-1])).flatten(0, 1), ids[:, 1:].flatten())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=3e-3)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    loader = torch.utils.data.DataLoader(tokens, 8 // ranks)
    if ranks == 1:
        # On several ranks Lightning injects a shuffling sampler, even into a loader that does not shuffle.
        loader = torch.utils.data.DataLoader(tokens, 8, sampler=torch.utils.data.DistributedSampler(tokens, 1, 0))
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, max_steps=20, gradient_clip_val=0.1, **quiet)
    model = Task()
    double_from_step_7(model.net[0].weight, lambda: trainer.global_step)
    trainer.fit(model, loader)
    return model


def accelerate_loop():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Embedding(64, 40), nn.Linear(40, 40), nn.GELU(), nn.Linear(40, 64))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), lr=3e-3), torch.utils.data.DataLoader(tokens, 8 // ranks)
    )
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return model


trained = {"trainer": lora_trainer, "lightning": lightning_trainer, "accelerate": accelerate_loop}[framework]()
if os.environ.get("RANK", "0") == "0":
    print("bits", hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in trained.parameters())).hexdigest())
if torch.distributed.is_initialized():  # a gloo thread that still runs as Python exits can abort the process
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
