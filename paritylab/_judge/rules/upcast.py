"""The rules for a pair that has also run in a wider format."""

from collections.abc import Collection

import numpy as np

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps
from paritylab._core.keys import Kind
from paritylab._core.upcast import INPUT, PASSES, UPDATE, Obstacle
from paritylab._judge import policy
from paritylab._judge.floors import padded_errors
from paritylab._judge.reasons import Reason

_OF_PASSES = {kind.phase for kind in (Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT, Kind.BUFFER)}
_AFFECTED = {
    INPUT: {Kind.INPUT.phase, *_OF_PASSES},
    PASSES: _OF_PASSES,
    UPDATE: {kind.phase for kind in (Kind.OPTIMIZER, Kind.PARAMETER, Kind.TRACKED)},
}
TOO_NOISY = {
    reason.name.lower()
    for reason in (
        Reason.LARGE_ERROR,
        Reason.NOISY_UPDATE,
        Reason.HIGH_FLOOR,
        Reason.JUMP_BY_CHOICE,
        Reason.JUMP_BY_ROUNDING,
    )
}
"""Doubts that say only that half precision is too coarse to judge in. A whole upcast run answers them."""


def may_be_rounding(phase: str, is_pure_scale: bool, obstacles: Collection[Obstacle]) -> bool:
    """Whether a finding of the upcast run could be the rounding of a part that stayed narrow."""
    return not is_pure_scale and any(phase in _AFFECTED.get(obstacle.affects, ()) for obstacle in obstacles)


def vanished(gaps: Gaps, in_fp64: Gaps) -> np.ndarray:
    """The tensors whose errors go away with both sides in fp64. Their two codes are then the same maths."""
    at = in_fp64.positions
    after = np.array([in_fp64.distance[at[key]] if key in at else np.inf for key in gaps.keys])
    norms = np.array([in_fp64.norm[at[key]] if key in at else 0.0 for key in gaps.keys])
    shrunk = after <= np.maximum(
        policy.VANISHED_ERROR * gaps.distance, policy.SKETCH_ROUNDING * EPSILON["fp32"] * norms
    )
    # A small fault can lie under a less accurate kernel's error, so shrinking is not enough.
    stays = set(in_fp64.keys_where(padded_errors(in_fp64) > policy.BEYOND_FP32))
    return shrunk & [key not in stays for key in gaps.keys]
