"""Floors that are too high to prove anything, which shows only over many steps."""

from collections import Counter

import numpy as np

from paritylab._core.gaps import relative
from paritylab._core.keys import Key, Kind
from paritylab._judge import policy
from paritylab._judge.rule import Ruling


class Blindness:
    def __init__(self) -> None:
        self._blind_steps: Counter[Key] = Counter()
        self._steps = 0

    def add(self, ruling: Ruling, cleared: np.ndarray, margin: float) -> list[Key]:
        """Take in one step, and return the gradients that were `cleared` despite a large error."""
        gaps = ruling.gaps
        typical = gaps.typical(gaps.are(Kind.GRADIENT))
        matters, many = cleared & (gaps.norm > policy.NEGLIGIBLE * typical), gaps.count >= policy.FEW_ELEMENTS
        sharpest = np.minimum(relative(ruling.limit, gaps.norm), ruling.scale_limit)
        self._steps += bool(cleared.any())
        self._blind_steps.update(gaps.keys_where(matters & many & (sharpest >= policy.BLIND_LIMIT)))
        # A few elements can cancel to almost nothing, so their error is doubted only beyond the usual `margin`.
        beyond_twins = gaps.distance > margin * ruling.floors.noise
        return gaps.keys_where(matters & (many | beyond_twins) & (gaps.error > policy.DOUBTFUL_ERROR))

    def mostly_blind(self) -> list[Key]:
        """Gradients that could have been doubled unnoticed at most steps."""
        return [key for key, steps in self._blind_steps.items() if 2 * steps > self._steps]
