"""What the stacks' scripts share. Each takes words such as `zero2 fault`, and trains for three steps."""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

WORDS = set(sys.argv[1:])
FAULT = "fault" in WORDS
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS, ROWS, LENGTH, VOCABULARY = 3, 8, 16, 64
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.manual_seed(0)


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.drop, self.attend = nn.Dropout(dropout), causal_attention

    def forward(self, x):
        heads = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))
        return x + self.drop(self.mlp(x))


class Decoder(nn.Module):
    def __init__(self, layers=2, width=32, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return x if self.head is None else self.head(x)


def batches(shared=False):
    """Tokens and targets for each step: this rank's rows, or all of them if the ranks share a batch."""
    text = torch.randint(VOCABULARY, (STEPS, ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    for rows in text:
        rows = rows if shared else rows.chunk(RANKS)[RANK]
        yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def train(model, optimizer, shared=False, after_backward=lambda: None):
    for tokens, targets in batches(shared):
        cross_entropy(model(tokens), targets).backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def trainer_arguments():
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "output_dir": "out"}
    return quiet | {"max_steps": STEPS, "per_device_train_batch_size": ROWS // RANKS, "learning_rate": 1e-2}


def finish(*models):
    """Print a digest of this rank's weights, and how many graphs were compiled."""
    digest = hashlib.sha256()
    for weight in (weight for model in models for weight in model.parameters()):
        weight = getattr(weight, "ds_tensor", None) if hasattr(weight, "ds_id") else weight
        weight = weight.to_local() if hasattr(weight, "to_local") else weight
        digest.update(torch.Tensor(weight.detach().float()).numpy().tobytes())
    compiler = sys.modules.get("torch._dynamo.utils")
    graphs = compiler.counters["stats"]["unique_graphs"] if compiler else 0
    rank = dist.get_rank() if dist.is_initialized() else 0
    os.write(
        1,
        f"\nrank {rank} bits {digest.hexdigest()} graphs {graphs}\n".encode(),
    )
    if dist.is_initialized():  # a gloo thread that still runs as Python exits can abort the process
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3)
