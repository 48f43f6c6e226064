"""Floors of what is copied or updated: the start, a resume, clipping and the optimizer's step."""

import math
from collections.abc import Iterable

import numpy as np

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps, relative
from paritylab._core.keys import Kind
from paritylab._judge import policy
from paritylab._judge.rule import Floors
from paritylab._judge.terms import Terms


def copy_floors(gaps: Gaps, seen: np.ndarray, expected: np.ndarray, least: float = 0.0) -> Floors:
    """For values that were only copied, and perhaps cast, from the rounding unit `expected` to `seen`."""
    cast = np.where(seen == expected, 0, np.maximum(seen, expected))
    return Floors(noise=np.zeros(len(gaps.keys)), allowance=np.maximum(cast, least) * gaps.norm)


def start_floors(gaps: Gaps, seen: np.ndarray, expected: np.ndarray, least: float = 0.0) -> Floors:
    initialisers = policy.SAME_START * np.minimum(expected, EPSILON["fp32"]).max(initial=0)
    return copy_floors(gaps, seen, expected, max(initialisers, least))


def norm_rounding(unit: float, elements: float) -> float:
    """The relative error of a global norm. It grows with the number of terms, which sharding changes."""
    units = max(policy.NORM_ROUNDING, math.sqrt(elements) / policy.UPDATES.margin)
    return max(unit, min(unit, EPSILON["fp32"]) * units)


def decay_gain(betas: Iterable[float]) -> float:
    """A kernel that forms 1 - beta in fp32 magnifies its rounding by 1 / (1 - beta)."""
    slowest = max((beta for beta in betas if 0 < beta < 1), default=0.0)
    return max(policy.CHANGE_ROUNDING, 1 / (policy.UPDATES.margin * (1 - slowest)))


def repeats_exactly(gaps: Gaps, whole: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Parameters whose update has no rounding to magnify, whatever twins show of the optimizer.

    They are not sharded, their moments have the same bits, and so have most updates that twins call noisy.
    """
    noisy = gaps.are(Kind.PARAMETER) & whole & (shares > policy.NOISY_UPDATE)
    other_moments = {key.name for key in gaps.keys_where(gaps.are(Kind.OPTIMIZER) & (gaps.distance > 0))}
    same_kernels = 2 * (noisy & (gaps.distance == 0)).sum() >= noisy.sum()
    return noisy & same_kernels & np.array([key.name not in other_moments for key in gaps.keys], dtype=bool)


def update_floors(
    gaps: Gaps, stored: np.ndarray, change: np.ndarray, terms: Terms, gain: float, shares: np.ndarray | float = 0.0
) -> Floors:
    """One rounding of each value, and a few of its `change`; `shares` of the change are known to be noise too."""
    is_parameter = gaps.are(Kind.PARAMETER)
    units = np.maximum(stored, is_parameter * EPSILON[terms.weights] / 2) if terms.weights else stored
    derived = np.maximum(policy.CHANGE_ROUNDING * units, np.minimum(units, EPSILON["fp32"]) * gain)
    # Rounding averages out of a slope over many elements. That of weight decay does not, since it is one factor.
    spread = relative(gaps.distance, gaps.peak) ** 2 >= policy.FEW_ELEMENTS
    sloped = is_parameter & spread & (units == stored) & (units > 0)
    decayed = np.maximum(units, policy.DECAY_ROUNDING * np.minimum(units, EPSILON["fp32"])) * gaps.aligned
    # A norm that is taken in half precision scales a whole update, and two twins are few for one number.
    scaled = shares * np.where(shares > policy.NOISY_UPDATE, policy.POLICIES["bf16"].scale_margin, 1)
    along = np.where(sloped, (2 * decayed + scaled * change) / policy.UPDATES.scale_margin, math.inf)
    return Floors(noise=units * gaps.norm + (derived + shares) * change, along=along, ceiling=math.inf)


def noise_shares(twin: Gaps, change: np.ndarray) -> np.ndarray:
    """The share of each tensor's `change` by which a twin's update differs, beyond the rounding of the two values."""
    beyond_rounding = np.maximum(twin.distance - 2 * EPSILON["fp32"] * twin.norm, 0) * (change > 0)
    return np.nan_to_num(relative(beyond_rounding, change), posinf=0)


def unanchored_changes(gaps: Gaps) -> np.ndarray:
    """Each tensor's change in a job that keeps its own optimizer state, and with it the rounding of earlier steps."""
    return np.where(gaps.are(Kind.OPTIMIZER), policy.UNANCHORED_STATE * gaps.norm, gaps.span)
