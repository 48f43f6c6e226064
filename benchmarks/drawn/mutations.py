"""Ways to spoil a tensor. None draws from torch's generators, and each gives the same answer when it is repeated."""

import math
from dataclasses import dataclass

import numpy as np
import torch


def _typical(values):
    wide = values.detach().double()
    return wide.where(wide.abs() < 1e30, 0).square().mean().sqrt().item()  # masks hold the largest finite number


def _normal(values, seed):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(values.numel())).view(values.shape).to(values)


def _positions(values):
    return torch.arange(values.numel(), device=values.device).view(values.shape)


def _one_element(values, seed):
    return _positions(values) == seed % values.numel()


def _one_row(values, seed):
    rows = len(values) if values.dim() else 1
    return _positions(values) // (values.numel() // rows) == seed % rows


def _clamp(values, size, seed):
    bound = values.detach().abs().max().item() / (1 + abs(size))
    return values.clamp(-bound, bound)


# Each maps (values, signed size, seed) to new values.
ELEMENTWISE = {
    "scale": lambda x, size, seed: x * (1 + size if size > 0 else 1 / (1 - size)),
    "skew": lambda x, size, seed: x + size * x.abs(),
    "zero": lambda x, size, seed: x * 0,
    "negate": lambda x, size, seed: -x,
    "round to bf16": lambda x, size, seed: x + (x.detach().type(torch.bfloat16).to(x.dtype) - x.detach()),
}
"""These mean the same on a shard as on the whole tensor."""
KINDS = ELEMENTWISE | {
    "shift": lambda x, size, seed: x + size * _typical(x),
    "noise": lambda x, size, seed: x + size * _typical(x) * _normal(x, seed),
    "jitter": lambda x, size, seed: x * (1 + size * _normal(x, seed)),
    "clamp": _clamp,
    "scale one row": lambda x, size, seed: torch.where(_one_row(x, seed), x * (1 + size), x),
    "shift one element": lambda x, size, seed: torch.where(_one_element(x, seed), x + 10 * size * _typical(x), x),
    "leak from neighbour": lambda x, size, seed: x + size * x.flatten().roll(1).view(x.shape),
    "drop the tail": lambda x, size, seed: x * (_positions(x) < x.numel() / (1 + abs(size)) - 1),
    "roll": lambda x, size, seed: x.flatten().roll(1).view(x.shape),
    "NaN": lambda x, size, seed: torch.where(_one_element(x, seed), x * math.nan, x),
}
_SIZELESS = ("zero", "negate", "round to bf16", "roll", "NaN")
_DECADES, _HALF_ONLY_DECADES = (-4, 0), (-1.5, 0.5)


@dataclass(frozen=True)
class Mutation:
    kind: str
    size: float
    seed: int

    def __call__(self, values):
        if not values.numel():
            return values
        # In the same layout, since the model may go on to take a view.
        return torch.empty_like(values).copy_(KINDS[self.kind](values, self.size, self.seed))

    def __str__(self):
        return self.kind if self.kind in _SIZELESS else f"{self.kind} by {self.size:.2g}"


def draw_mutation(rng, precision, kinds=KINDS, half_only=False):
    """Mutations without a size are gross and never drawn again, so they get less weight."""
    names = [name for name in kinds if (name, precision) != ("round to bf16", "bf16")]
    (kind,) = rng.choices(names, [1 if name in _SIZELESS else 5 for name in names])
    decades = _HALF_ONLY_DECADES if half_only else _DECADES
    return Mutation(kind, rng.choice((-1, 1)) * 10 ** rng.uniform(*decades), rng.randrange(2**30))
