"""The rules for what is copied or updated: the start, a resume, clipping, and the optimizer's settings and step."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paritylab._core.formats import EPSILON, coarsest
from paritylab._core.gaps import Gaps
from paritylab._core.keys import CARRIED, Key, Kind
from paritylab._judge import policy
from paritylab._judge.drift_floors import padded_norms
from paritylab._judge.policy import SAME_SETTING
from paritylab._judge.rule import Floors, Ruling, judge
from paritylab._judge.state_floors import copy_floors, start_floors
from paritylab._judge.terms import Terms

Units = tuple[np.ndarray, np.ndarray]
"""The rounding units in which the candidate and the reference store each tensor."""
Settings = dict[str, dict[str, Any]]
"""The optimizer's settings, by parameter. Parameters of one group share one dict."""

# These choose a kernel or belong to a scheduler, and do not change the mathematics of this step.
_IGNORED = {"foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr", "min_lr", "name"}


def other_start(gaps: Gaps, units: Units, terms: Terms) -> Ruling:
    """Starting values depart if they differ by more than a declared cast or another initialiser explains."""
    least = EPSILON[coarsest("fp64", terms.reference.start, terms.candidate.start)]
    return judge(gaps, start_floors(gaps, *units, least), terms.policy)


def undeclared_formats(gaps: Gaps, seen: np.ndarray, expected: np.ndarray, terms: Terms) -> np.ndarray:
    """Tensors that the candidate stores in a coarser format than any declared. The arrays hold rounding units."""
    declared = np.where(gaps.are(*CARRIED), EPSILON[terms.compute], EPSILON[terms.weights or "fp64"])
    return (expected > 0) & (seen > np.maximum(expected, declared))


def broken_tie(ties: Mapping[str, str], other_parameters: Collection[str]) -> str | None:
    """A further name of one side's tied weight, if the other side has two separate parameters in its place."""
    return next((name for name, first in ties.items() if name in other_parameters and first in other_parameters), None)


def not_restored(gaps: Gaps, units: Units, terms: Terms, apart: float) -> np.ndarray:
    """What a resume loads departs if it is not what was saved. It may be `apart` if another run saved it."""
    floors = copy_floors(gaps, *units)
    if apart:
        rules = policy.POLICIES["fp32"] if apart < policy.OTHER_CHECKPOINT else terms.policy
        padding = padded_norms(gaps, rules.noise_share) - gaps.norm
        slack = apart * gaps.norm + max(apart, rules.changed_choice) * padding
        floors = dataclasses.replace(floors, allowance=np.maximum(floors.allowance, slack))
    departed, wiped = judge(gaps, floors, terms.policy).departed, np.isclose(gaps.slope, -1) & (gaps.norm > 0)
    return departed | (wiped & (departed & wiped).any())  # small tensors were wiped along with the large ones


def same_state(errors: np.ndarray | float) -> np.ndarray:
    """Whether weights with these errors are from the same step of the same run."""
    return np.asarray(errors) <= policy.SAME_STATE


def resumed_from(errors: Sequence[np.ndarray], distances: Sequence[float]) -> tuple[int, bool]:
    """The step of a straight run at which another run begins, and whether that has this very run's checkpoint.

    Both lists have an entry for each step. A faulty resume restores only some tensors, so any match will do.
    """
    if any(matches := [int(same_state(each).sum()) for each in errors]):
        return int(np.argmax(matches)), True
    stands_out = len(distances) > 1 and min(distances) < policy.NEAREST_STEP * sorted(distances)[1]
    return (int(np.argmin(distances)), False) if stands_out else (0, True)


def same_checkpoint(trained: Gaps, moments: Gaps) -> bool:
    """Whether a resumed run has loaded the straight run's checkpoint, and not one of its own.

    Moments with the same bits prove it even if the weights differ, as they do if the average was loaded in their place.
    """
    same_moments = bool(moments.norm.any() and not moments.distance.any())
    return not trained.keys or same_moments or bool(same_state(trained.error).mean() >= policy.RESTORED_SHARE)


def unrelated_moments(moments: Gaps) -> bool:
    """Whether two healthy runs have drifted so far that their moments can only be checked for being there."""
    return bool(moments.keys) and bool(np.median(moments.error) > policy.CLOSE_MOMENTS)


def clipped_differently(gaps: Gaps, rounding: float, other_norm: float) -> Ruling:
    """Both sides clipped the same gradients. Their norms may differ by `rounding`, and by the share `other_norm`."""
    return judge(gaps, Floors(noise=(rounding + other_norm / policy.UPDATES.margin) * gaps.norm), policy.UPDATES)


def update_beyond_floor(gaps: Gaps, floors: Floors) -> Ruling:
    """A parameter or an optimizer entry fails if its update is off by more than a few roundings."""
    return judge(gaps, floors, policy.UPDATES)


def parted_replicas(candidate: bool, reference: bool, other_gradients: bool) -> bool:
    """A parameter departs if the candidate's replicas of it differ at all, although they got the same gradients.

    Nothing brings them together again, however close each one is to the reference.
    """
    return candidate and not (reference or other_gradients)


def one_sided_state(lone: Sequence[Key], nonzero: Sequence[Key], skipped: bool) -> Sequence[Key]:
    """Optimizer state that only one side has departs. At a skipped step, a fused optimizer fills in zeros."""
    return nonzero if skipped else lone


def needs_update_twins(suspects: Collection[Key], settings_differ: bool) -> bool:
    """A step counter has no rounding, and a setting that differs explains the update already."""
    return any(key.kind not in CARRIED and not key.is_counter for key in suspects) and not settings_differ


def noisy_update(gaps: Gaps, shares: np.ndarray, units: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Updates that are far off, and could pass only because twins have shown these `shares` of them to be noise."""
    far_off = gaps.distance > units * gaps.norm + policy.DOUBTFUL_ERROR * change
    return far_off & (shares > policy.DOUBTFUL_ERROR / policy.UPDATES.margin)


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
