"""Model families. All share one outline, so that every fault can be planted in each of them.

stem -> block (core -> out -> drop) -> gain -> mix1 -> [norm] -> mix2 -> head
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from paritylab import Recipe
from paritylab.examples import models

WIDTH, CLASSES, ROWS, LENGTH = 32, 8, 24, 8
IGNORED = -100


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.linspace(0.5, 1.5, WIDTH), persistent=False)

    def forward(self, x):
        return x * self.table.to(x.dtype)


class FeatureNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stats = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.stats(x.flatten(0, -2)).view_as(x)


class HalvedLinear(nn.Linear):
    """Another kernel for the same mathematics: two half products, added."""

    def forward(self, x):
        (left, right), (first, second) = x.chunk(2, -1), self.weight.chunk(2, -1)
        return F.linear(left, first) + F.linear(right, second, self.bias)


def linear(other_kernel, inputs=WIDTH, outputs=WIDTH):
    return (HalvedLinear if other_kernel else nn.Linear)(inputs, outputs)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


class Winners(nn.Module):
    def forward(self, x):
        values, places = x.topk(WIDTH // 4, dim=-1)
        return torch.zeros_like(x).scatter(-1, places, values)


class Recurrent(nn.Module):
    def __init__(self, unrolled):
        super().__init__()
        self.lstm, self.unrolled = nn.LSTM(WIDTH, WIDTH, batch_first=True), unrolled

    def forward(self, x):
        # oneDNN has no half-precision LSTM on most CPUs.
        if not self.unrolled and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            return self.lstm(x)[0]
        cell = hidden = x.new_zeros(len(x), WIDTH)
        outputs = []
        for item in x.unbind(1):
            gates = F.linear(item, self.lstm.weight_ih_l0, self.lstm.bias_ih_l0)
            enter, keep, new, show = (gates + F.linear(hidden, self.lstm.weight_hh_l0, self.lstm.bias_hh_l0)).chunk(
                4, 1
            )
            cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
            outputs.append(hidden := show.sigmoid() * cell.tanh())
        return torch.stack(outputs, 1)


class Experts(nn.Module):
    def __init__(self, other_kernel):
        super().__init__()
        self.router = linear(other_kernel, outputs=4)
        self.experts = nn.ModuleList(
            named(up=linear(other_kernel), act=nn.SiLU(), down=linear(False)) for _ in range(4)
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(-1).topk(2, dim=-1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = (chosen == number).nonzero(as_tuple=True)
            mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * shares[rows, places, None]).to(mixed.dtype))
        return x + mixed.view_as(x)


class TwoWayGRU(nn.Module):
    def __init__(self, other_kernel):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.gate, self.norm = linear(other_kernel), nn.RMSNorm(WIDTH)

    def forward(self, x):
        mixed = x + self.gru(x)[0] * self.gate(x).sigmoid()
        return self.norm(mixed.to(self.norm.weight.dtype))


class Switch(nn.Module):
    """Each token goes to one ReLU expert, beside a gated one that all share."""

    def __init__(self, other_kernel):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(WIDTH), linear(other_kernel, outputs=3)
        self.shared = named(up=linear(other_kernel, outputs=2 * WIDTH), gate=nn.GLU())
        self.experts = nn.ModuleList(named(up=linear(other_kernel), act=nn.ReLU()) for _ in range(3))

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        share, chosen = self.router(tokens).softmax(-1).max(dim=-1, keepdim=True)
        mixed = self.shared(tokens)
        for number, expert in enumerate(self.experts):
            rows = (chosen[:, 0] == number).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * share[rows]).to(mixed.dtype))
        return x + mixed.view_as(x)


class Mixer(nn.Module):
    """A causal convolution along the sequence, then a gated MLP."""

    def __init__(self, other_kernel):
        super().__init__()
        self.along = nn.Conv1d(WIDTH, WIDTH, 3, padding=2, groups=4)
        self.norm, self.up, self.gate = nn.LayerNorm(WIDTH), linear(other_kernel), linear(other_kernel)

    def forward(self, x):
        mixed = x + self.along(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)
        normed = self.norm(mixed.to(self.norm.weight.dtype))
        return mixed + self.up(normed) * F.silu(self.gate(normed))


class SparseAttention(nn.Module):
    """Each token attends to its three best matches, and a leaky ReLU follows."""

    def __init__(self, other_kernel):
        super().__init__()
        self.query, self.key, self.value = linear(other_kernel), linear(False), linear(other_kernel)
        self.after = named(fc=linear(other_kernel), act=nn.LeakyReLU(0.1))

    def forward(self, x):
        best, places = (self.query(x) @ self.key(x).mT / WIDTH**0.5).topk(3, dim=-1)
        shares = best.softmax(-1)
        weights = shares.new_zeros(*x.shape[:2], x.shape[1]).scatter(-1, places, shares)
        return x + self.after(x + weights @ self.value(x))


class ChannelsLast(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.contiguous(memory_format=torch.channels_last)).contiguous()


def convolutions(other_kernel):
    conv = (ChannelsLast if other_kernel else nn.Conv2d)(8, 8, 3, padding=1)
    return named(act=nn.ReLU(), pool=nn.MaxPool2d(2), conv=conv, norm=nn.GroupNorm(2, 8), relu=nn.ReLU(),
                 shrink=nn.AdaptiveAvgPool2d(2), flatten=nn.Flatten())  # fmt: skip


def vectors(seed, generator, rows):
    inputs = torch.randn(rows, 16, generator=generator)
    scores = inputs @ torch.randn(16, CLASSES, generator=torch.Generator().manual_seed(seed))
    return inputs, (scores + torch.randn(scores.shape, generator=generator)).argmax(1)


def images(seed, generator, rows):
    patterns = torch.randn(CLASSES, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    return patterns[labels] + 1.5 * torch.randn(rows, 3, 8, 8, generator=generator), labels


def sequences(seed, generator, rows):
    tokens = torch.randint(16, (rows, LENGTH), generator=generator)
    slips = torch.rand(rows, LENGTH, generator=generator) < 0.1
    return tokens, (tokens // 2 + tokens.cummax(1).values + slips + seed) % CLASSES


@dataclass(frozen=True)
class Family:
    name: str
    stem: Callable
    core: Callable
    data: Callable
    weight: str
    """A weight inside the core."""
    module: str
    """A module inside the core, called once per pass, whose scale no later norm takes out."""
    first_cast: str
    """The first module whose weights autocast casts."""
    kinks: bool = False
    """It has ReLU or top-k."""
    held_out: bool = False

    def model(self, dropout=0.0, batchnorm=False, other_kernel=False):
        stem = self.stem()
        block = named(core=self.core(other_kernel), out=nn.Linear(WIDTH, WIDTH), drop=nn.Dropout(dropout))
        tail = {"gain": Gain(), "mix1": nn.Linear(WIDTH, WIDTH), **({"norm": FeatureNorm(WIDTH)} if batchnorm else {})}
        tail |= {
            "act1": nn.GELU(),
            "mix2": nn.Linear(WIDTH, WIDTH),
            "act2": nn.GELU(),
            "head": nn.Linear(WIDTH, CLASSES),
        }
        return named(stem=stem, block=block, **tail)

    def recipe(self, seed, optimizer, rows=ROWS, **model_options):
        return Recipe(
            model=lambda: self.model(**model_options),
            data=lambda step: self.data(seed, torch.Generator().manual_seed(seed * 100_003 + step + 1), rows),
            loss=cross_entropy,
            optimizer=lambda model: OPTIMIZERS[optimizer](model.parameters()),
            seed=seed,
        )


def logits_of(model, inputs):
    logits = model(inputs).flatten(0, -2)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def cross_entropy(model, batch):
    return F.cross_entropy(logits_of(model, batch[0]), batch[1].flatten())


OPTIMIZERS = {
    "adamw": lambda parameters, **more: torch.optim.AdamW(parameters, **{"lr": 3e-3, **more}),
    "sgd": lambda parameters, **more: torch.optim.SGD(parameters, **{"lr": 0.03, "momentum": 0.9, **more}),
}


def perceptron(name, activation, kinks):
    def core(other_kernel):
        return named(act=activation(), fc=linear(other_kernel), again=activation())

    stem = lambda: nn.Linear(16, WIDTH)
    return Family(name, stem, core, vectors, "block.core.fc.weight", "block.core.fc", "stem", kinks)


def embedding():
    return nn.Embedding(16, WIDTH)


FAMILIES = [
    perceptron("mlp", nn.Tanh, kinks=False),
    perceptron("relu-mlp", nn.ReLU, kinks=True),
    perceptron("winners-mlp", Winners, kinks=True),
    Family(
        "conv",
        lambda: nn.Conv2d(3, 8, 3, padding=1),
        convolutions,
        images,
        "block.core.conv.weight",
        "block.core.norm",
        "stem",
        True,
    ),
    Family(
        "transformer",
        embedding,
        lambda other_kernel: models.Block(WIDTH, 2, 0.0, nn.GELU, fused=not other_kernel),
        sequences,
        "block.core.fc1.weight",
        "block.core.fc1",
        "block.core.attention.query",
    ),
    Family("recurrent", embedding, Recurrent, sequences, "block.core.lstm.weight_hh_l0", "block.core", "block.core"),
    Family(
        "experts",
        embedding,
        Experts,
        sequences,
        "block.core.experts.1.up.weight",
        "block.core",
        "block.core.router",
        True,
    ),
    Family("gru", embedding, TwoWayGRU, sequences, "block.core.gru.weight_hh_l0", "block.core", "block.core.gru"),
    Family(
        "switch",
        embedding,
        Switch,
        sequences,
        "block.core.experts.0.up.weight",
        "block.core",
        "block.core.router",
        True,
    ),
    Family(
        "mixer", embedding, Mixer, sequences, "block.core.along.weight", "block.core", "block.core.along", held_out=True
    ),
    Family(
        "sparse-attention",
        embedding,
        SparseAttention,
        sequences,
        "block.core.value.weight",
        "block.core",
        "block.core.query",
        kinks=True,
        held_out=True,
    ),
]
