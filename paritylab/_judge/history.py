"""What shows only over many steps: floors that stay too high, and a small slope that lasts."""

import math
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from paritylab._core.gaps import relative
from paritylab._core.keys import Key, Kind
from paritylab._judge import policy
from paritylab._judge.policy import LASTING_SLOPE, WINDOWS
from paritylab._judge.rule import Ruling

_LONGEST = max(length for length, _ in WINDOWS)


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


class Lasting(NamedTuple):
    onset: int
    slope: float
    limit: float


class SlopeHistory:
    def __init__(self) -> None:
        self._recent: dict[Key, deque[tuple[int, float, float]]] = defaultdict(lambda: deque(maxlen=2 * _LONGEST))

    def add(self, step: int, key: Key, slope: float, bias: float, unit: float) -> Lasting | None:
        """`bias` is how far this step's noise could have moved the slope for good, as other kernels' can."""
        recent = self._recent[key]
        recent.append((step, slope, bias))
        if abs(slope) < LASTING_SLOPE * unit:
            return None
        steps, slopes, biases = np.array(recent).T
        for length, needed in WINDOWS:
            window = slopes[-length:]
            median = float(np.median(window))
            limit = max(LASTING_SLOPE * unit, float(np.median(biases[-length:])))
            if len(window) < length or abs(median) <= limit:
                continue
            if abs(window.mean()) * math.sqrt(length) > needed * window.std(ddof=1):
                # The onset that best fits a jump from no error to this one.
                gain = np.cumsum((slopes * median - median**2 / 2)[::-1])
                return Lasting(int(steps[-1 - int(gain.argmax())]), median, limit)
        return None
