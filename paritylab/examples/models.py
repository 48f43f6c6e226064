"""Small models for the built-in recipes. Each is a Sequential, so that every engine can wrap it."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mlp(features: int, width: int, classes: int, dropout: float, activation: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            fc1=nn.Linear(features, width),
            act1=activation(),
            fc2=nn.Linear(width, width),
            act2=activation(),
            drop=nn.Dropout(dropout),
            fc3=nn.Linear(width, width),
            act3=activation(),
            head=nn.Linear(width, classes),
        )
    )


def convnet(width: int, classes: int, batchnorm: bool) -> nn.Sequential:
    def block(inputs: int, outputs: int) -> nn.Sequential:
        norm = nn.BatchNorm2d(outputs) if batchnorm else nn.GroupNorm(2, outputs)
        conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(OrderedDict(conv=conv, norm=norm, act=nn.ReLU(), pool=nn.MaxPool2d(2)))

    return nn.Sequential(
        OrderedDict(
            block1=block(3, width),
            block2=block(width, 2 * width),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(2 * width, classes),
        )
    )


class Embeddings(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.head_width, self.fused = width // heads, fused

    def forward(self, x: Tensor) -> Tensor:
        layers = self.query, self.key, self.value
        query, key, value = (layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in layers)
        if self.fused:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            scores = query @ key.transpose(-1, -2) / self.head_width**0.5
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
            mixed = scores.masked_fill(future, -torch.inf).softmax(-1).to(value.dtype) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, activation: type[nn.Module], fused: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width, heads, fused)
        self.norm2 = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, 4 * width)
        self.act = activation()
        self.fc2 = nn.Linear(4 * width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.fc2(self.act(self.fc1(self.norm2(x)))))
