"""Optimizer settings, compared directly: a lost weight decay can hide below the rounding of one update."""

import math
from collections.abc import Iterable
from typing import Any

from paritylab._core.keys import Key, Kind
from paritylab._judge.policy import SAME_SETTING

Settings = dict[str, dict[str, Any]]
"""By parameter. Those of one group are one object."""

# These choose a kernel or belong to a scheduler, and do not change the mathematics of this step.
_IGNORED = {"foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr", "min_lr", "name"}


def _gap(seen: Any, expected: Any) -> float:
    if isinstance(seen, tuple) and isinstance(expected, tuple) and len(seen) == len(expected):
        return max(map(_gap, seen, expected), default=0.0)
    if isinstance(seen, int | float) and isinstance(expected, int | float) and seen != expected:
        return abs(seen - expected) / (abs(expected) or abs(seen))
    return 0.0 if seen == expected else math.inf


def _differences(seen: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    ignored = _IGNORED if expected.get("weight_decay") else _IGNORED | {"decoupled_weight_decay"}
    gaps = {key: _gap(seen[key], value) for key, value in expected.items() if key in seen and key not in ignored}
    return {key: gap for key, gap in gaps.items() if gap > SAME_SETTING}


def differing_settings(candidate: Settings, reference: Settings, trained: Iterable[str]) -> dict[Key, float]:
    """The relative gap of each setting that differs on a parameter that is being trained."""
    by_groups: dict[tuple[int, int], dict[str, float]] = {}
    found: dict[Key, float] = {}
    wanted = set(trained) & candidate.keys()
    for name, expected in reference.items():
        if name in wanted:
            if (pair := (id(candidate[name]), id(expected))) not in by_groups:
                by_groups[pair] = _differences(candidate[name], expected)
            found |= {Key(Kind.SETTING, name, setting): gap for setting, gap in by_groups[pair].items()}
    return found
