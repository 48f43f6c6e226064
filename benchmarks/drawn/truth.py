"""What a change does to one step, from two fp64 runs that begin the step in the same state."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

FP64_NOISE = 1e-8
"""A relative distance, far above the roundings of a few fp64 steps and below one rounding in fp32."""
COUNTS_FROM = 1e-3
HALF_ONLY_COUNTS_FROM = 0.1
"""For a fault that exists only in bf16, before the optimizer amplifies it. No wider run can show such a fault."""
_PHASES = ("gradient", "optimizer", "parameter", "buffer")


def _all_noise(step):
    """Parameters whose true gradient is zero, such as a key's bias."""
    sizes = {name: norm(values) for (phase, name), values in step.tensors.items() if phase == "gradient"}
    return {name for name, size in sizes.items() if size <= FP64_NOISE * max(sizes.values())}


def _relative(error, size):
    return 0.0 if error == 0 else error / size if size and math.isfinite(error) else math.inf


def movements(healthy, changed):
    """The relative distance of each gradient, update and piece of state that is more than noise and has moved."""
    noise, moved = _all_noise(healthy), {}
    for key in healthy.tensors.keys() | changed.tensors.keys():
        phase, name = key
        if phase not in _PHASES or name in noise or (phase == "optimizer" and name.rpartition(".")[0] in noise):
            continue
        expected, seen = healthy.tensors.get(key), changed.tensors.get(key)
        if expected is None or seen is None:
            moved[key] = math.inf
            continue
        error = norm(seen - expected)
        if _relative(error, norm(expected)) > FP64_NOISE:
            update = norm(expected - healthy.before[key]) if phase == "parameter" else 0
            moved[key] = _relative(error, update or norm(expected))
    return moved


@dataclass(frozen=True, kw_only=True)
class Truth:
    steps: tuple[int, ...]
    """Its step. For a number or switch changed after a step: that step, or the next, in which it first acts."""
    size: float
    """The largest movement."""
    moved: tuple[str, str]
    """The phase and name of the tensor that moved most."""
    direct_size: float
    """Without the optimizer's answer to moved gradients. Adam makes a whole update of one flipped sign."""
    signatures: dict
    """For each tensor that differs, the signatures that are true of it."""


def direct_size(moved):
    if any(phase == "gradient" for phase, _ in moved):
        return max(size for (phase, _), size in moved.items() if phase in ("gradient", "buffer"))
    return max(moved.values())


def is_finite(step):
    return all(np.isfinite(values).all() for (phase, _), values in step.tensors.items() if phase in _PHASES)
