"""The one rule. Comparisons differ only in where their floors come from."""

import math
from dataclasses import dataclass

import numpy as np

from paritylab._core.gaps import Gaps, relative
from paritylab._judge.policy import FEW_ELEMENTS, POLICIES, Policy


@dataclass(frozen=True, kw_only=True)
class Floors:
    """What a healthy error can be. Each is an absolute norm, with an entry for each key."""

    noise: np.ndarray
    """Measured or derived rounding, in any direction."""
    along: np.ndarray | float = math.inf
    """The part of it that is a pure scale. A changed choice raises only `noise`. If infinite, no slope is judged."""
    allowance: np.ndarray | float = 0.0
    """An error that passes although it is not shown to be rounding."""
    ceiling: np.ndarray | float = 0.0
    """An error that fails but is smaller than this could be healthy after all, and is only a suspect."""


@dataclass(frozen=True)
class Ruling:
    """Keys that are neither suspect nor departed are clear."""

    gaps: Gaps
    floors: Floors
    limit: np.ndarray
    """The largest distance that passes."""
    scale_limit: np.ndarray
    """The largest slope that passes."""
    suspect: np.ndarray
    departed: np.ndarray

    @property
    def failed(self) -> np.ndarray:
        return self.suspect | self.departed

    @property
    def by_scale(self) -> np.ndarray:
        return np.abs(self.gaps.slope) > self.scale_limit

    @property
    def tightest(self) -> np.ndarray:
        """The distance that would have passed, by the test that failed."""
        by_scale = self.by_scale
        along = np.where(by_scale, self.scale_limit, 0) * self.gaps.span
        return np.minimum(self.limit, np.where(by_scale, along, np.inf))


def judge(gaps: Gaps, floors: Floors, policy: Policy) -> Ruling:
    few = gaps.count < FEW_ELEMENTS
    limit = np.maximum(np.where(few, POLICIES["fp32"].margin, policy.margin) * floors.noise, floors.allowance)

    impure = np.minimum(policy.purity * relative(gaps.residual, gaps.span), policy.most_scale)
    rounded = policy.scale_margin * relative(np.asarray(floors.along), gaps.span)
    scale_limit = np.maximum(np.maximum(impure, rounded), policy.least_scale)
    scale_limit = np.where(few | (gaps.span == 0), math.inf, scale_limit)

    failed = (gaps.distance > limit) | (np.abs(gaps.slope) > scale_limit)
    suspect = failed & (gaps.distance < floors.ceiling)
    return Ruling(gaps, floors, limit, scale_limit, suspect, failed & ~suspect)
