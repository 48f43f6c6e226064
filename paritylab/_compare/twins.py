"""What recipes and scripts share in running twins of a backward pass. Only the twins' distances are kept."""

import logging
from collections.abc import Callable

import numpy as np

from paritylab._compare.backend import Backend
from paritylab._compare.state import ComparisonState
from paritylab._core import EPSILON, Gaps, Kind, coarsest, listed
from paritylab._judge import Floors, Reason
from paritylab._judge.floors import (
    Noise,
    least_floors,
    padded_errors,
)
from paritylab._measure import AnchoredPass, Snapshot, Variation

logger = logging.getLogger("paritylab")

Filter = Callable[[np.ndarray], np.ndarray]
"""Keeps those of the failing tensors that would make a new finding, and so are worth further twins."""
_LESS_ACCURATE = (
    "At step {step}, {name} is off by {error:.2g} in fp32 and agrees in fp64. The two sides do the same maths, but "
    "one of them far less accurately."
)


class Twins:
    """Call `floors` once for each anchored pass, and `close` after the last."""

    def __init__(self, state: ComparisonState, backend: Backend) -> None:
        self._state, self._backend = state, backend
        self.same_forward = False
        """Whether the forward passes agreed when floors were last measured."""
        self.ran = False
        """Whether the last floors came from twins of that very step."""
        self._least_accurate = 0.0

    def floors(self, anchored: AnchoredPass, gaps: Gaps, worth_twins: Filter) -> Floors:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def _noise(self, anchored: AnchoredPass, gaps: Gaps) -> Noise:
        terms, (seen, expected) = anchored.terms, (anchored.candidate.facts, anchored.reference.facts)
        units = np.array([anchored.reference.unit(key) for key in gaps.keys])
        units[gaps.are(Kind.LOSS)] = EPSILON[coarsest(seen.loss_format, expected.loss_format)]
        least = least_floors(gaps, terms, units, seen.loss_scale)
        return Noise(gaps, terms, least, terms.half_compute and anchored.same_forward)

    def _run(
        self, anchored: AnchoredPass, own: Gaps, variation: Variation, base: Snapshot | None = None
    ) -> Gaps | None:
        """A twin's distances from the anchored pass, or from `base`."""
        if (found := self._backend.twin(anchored, variation)) is None:
            return None
        found = found[0], base or found[1]
        reached = np.array([key in found[0] and key in found[1] for key in own.keys], dtype=bool)
        gaps = self._state.meter(*found, own.keys_where(reached))
        if not np.isfinite(gaps.distance[gaps.are(Kind.LOSS, Kind.GRADIENT)]).all():
            return None
        if not anchored.reruns and variation.trace:
            anchored.job_twins.append(found[0])
        # If the twin lacks a gradient, rounding has routed the batch past that module, so all of it counts as noise.
        distance, slope = own.norm * own.are(Kind.GRADIENT), -1.0 * own.are(Kind.GRADIENT)
        distance[reached], slope[reached] = np.nan_to_num(gaps.distance, posinf=0), gaps.slope
        return Gaps.of(own.keys, distance=distance, slope=slope, norm=own.norm, count=own.count)

    def _note_less_accurate(self, anchored: AnchoredPass, gaps: Gaps, cleared: np.ndarray) -> None:
        """Beyond bf16's rounding, a less accurate formula does as much harm as a fault, and cannot be told from one."""
        anchored.less_accurate, errors, remarks = True, padded_errors(gaps) * cleared, self._state.remarks
        worst = int(np.argmax(errors))
        told = {"step": anchored.step, "name": gaps.keys[worst].label, "error": gaps.error[worst]}
        if errors[worst] > EPSILON["bf16"] >= self._least_accurate:
            remarks.doubts.append(Reason.ONLY_IN_FP32(**told))
        elif not self._least_accurate:
            remarks.notes.append(_LESS_ACCURATE.format(**told))
        self._least_accurate = max(self._least_accurate, errors[worst])

    def _note_failures(self, step: int, noise: Noise) -> None:
        if failure := self._backend.twin_failure:
            self._state.remarks.notes.append(
                f"Rounding was measured with fewer twins than usual, so the limits are less certain. {failure}"
            )
        if not noise.twins:
            self._state.give_up(Reason.NO_TWIN(step=step))


def log_suspects(step: int, noise: Noise, suspects: np.ndarray) -> None:
    names = listed([key.label for key in noise.gaps.keys_where(suspects)])
    logger.info("Step %d: running twins, because the floors so far do not clear %s.", step, names)
