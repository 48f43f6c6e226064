"""Which further runs a script gets for a suspect, and the floors that they give."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from paritylab._compare.backend import Backend
from paritylab._compare.state import ComparisonState
from paritylab._compare.twins import Filter, Twins, log_suspects
from paritylab._core import EPSILON, Gaps
from paritylab._judge import Doubt, Floors, Reason, Terms, policy
from paritylab._judge.floors import (
    Noise,
    floors_from_half,
    padded_errors,
    without_changed_choices,
)
from paritylab._judge.rules import backward as rules
from paritylab._judge.rules import upcast
from paritylab._measure import AnchoredPass, Variation
from paritylab._measure.anchored import OtherRuns

_NOT_IN_FP64 = "The two sides could not run in fp64, so a correct but less accurate kernel would look the same."
MOST_LAZY_TWINS = policy.ORDINARY_TWINS + 2 * len(policy.SCRIPT_PERTURBATIONS)


def _lazy_variations(terms: Terms, same_forward: bool) -> Iterator[tuple[Variation, float]]:
    """In the order in which they are tried, each with its multiple of the wide perturbation, or with 0."""
    for seed in range(MOST_LAZY_TWINS):
        amount, pair = (-1) ** seed * EPSILON[terms.compute], (seed - policy.ORDINARY_TWINS) // 2
        if pair > 0 and (same_forward or terms.smooth):
            return  # no choice can have changed, so wider twins would show nothing new
        if same_forward:
            yield Variation(seed=seed, jitter=True, trace=True), 0
        elif terms.half_compute:
            precision = terms.compute if pair >= 0 else None
            yield Variation(seed=seed, perturbation=amount, precision=precision, trace=True), 0
        else:
            wide = policy.SCRIPT_PERTURBATIONS[pair] if pair >= 0 else 0
            amount *= wide * terms.policy.wide_perturbation or 1
            yield Variation(seed=seed, perturbation=amount, trace=not wide), wide


class LazyTwins(Twins):
    """Where a twin is a whole run of a script, one is started only while a suspect needs it."""

    def __init__(self, state: ComparisonState, backend: Backend) -> None:
        super().__init__(state, backend)
        self._far_steps = self._steps = 0
        self._lacks_fp64 = False
        self._unsettled: Doubt | None = None

    def floors(self, anchored: AnchoredPass, gaps: Gaps, worth_twins: Filter) -> Floors:
        assert anchored.other_runs is not None
        noise, others = self._noise(anchored, gaps), anchored.other_runs
        suspects = lambda: worth_twins(rules.suspects(noise))
        if suspects().any() and (in_half := others.in_half(anchored.step)):
            noise.least = np.maximum(noise.least, floors_from_half(gaps, in_half))
        # Twins of a job that cannot draw the other side's random numbers would only repeat its own.
        if suspects().any() and not anchored.random_advice:
            log_suspects(anchored.step, noise, suspects())
            self._run_until_settled(anchored, noise, suspects, others)
            if self._lacks_fp64 and (left := suspects()).any() and rules.only_fp64_could_tell(noise, left):
                noise.least = np.maximum(noise.least, np.where(left, gaps.distance, 0))
                self._unsettled = self._unsettled or Reason.NO_FP64(
                    step=anchored.step, error=padded_errors(gaps)[left].max()
                )
            if suspects().any():
                self._note_failures(anchored.step, noise)
                self._state.remarks.notes += [_NOT_IN_FP64] * self._lacks_fp64
        self._steps, self._far_steps = self._steps + 1, self._far_steps + rules.far_from_all_twins(noise)
        self.same_forward, self.ran = noise.same_forward, bool(noise.twins)
        return noise.floors(confirmed=True)

    def _run_until_settled(
        self, anchored: AnchoredPass, noise: Noise, suspects: Callable[[], np.ndarray], others: OtherRuns
    ) -> None:
        gaps, terms = noise.gaps, noise.terms
        for variation, wide in _lazy_variations(terms, noise.same_forward):
            if twin := self._run(anchored, gaps, variation):
                twin = dataclasses.replace(twin, distance=twin.distance / (wide or 1))
                twin = twin if terms.policy.half else without_changed_choices(twin, gaps, terms.policy)
                (noise.wide if wide else noise.twins).append(twin)
            elif self._backend.twin_failure:
                return
            if not (left := suspects()).any():
                return
            worst = int(np.argmax(np.where(left, padded_errors(gaps), -1)))
            self._state.suspect(anchored.step, gaps.keys[worst], gaps.error[worst])
            if noise.twins and self._is_settled(anchored, noise, left, others):
                return

    def _is_settled(self, anchored: AnchoredPass, noise: Noise, suspects: np.ndarray, others: OtherRuns) -> bool:
        """Whether no further twin is needed. A run in a wider format settles more than twins, so it is asked first."""
        if anchored.other_input or anchored.uneven_tokens or not np.isfinite(noise.gaps.distance[suspects]).all():
            return True
        if noise.terms.policy.half:
            return others.upcast_finds_fault(anchored.step) or rules.beyond_any_twin(noise, suspects, False)
        if len(noise.twins) < policy.ORDINARY_TWINS and rules.near_their_limits(noise, suspects):
            return False
        is_plain = rules.beyond_any_twin(noise, suspects, anchored.traces_rule_out_choices)
        # A half-precision pair has run twice already, so a plain fault is not confirmed a second time.
        if is_plain and others.in_half(anchored.step):
            return True
        return self._settle_in_fp64(anchored, noise, suspects, others, is_plain) or is_plain

    def _settle_in_fp64(
        self, anchored: AnchoredPass, noise: Noise, suspects: np.ndarray, others: OtherRuns, is_large: bool
    ) -> bool:
        """An error that stays in fp64 is a fault. One that vanishes is rounding, a race, or a path for fp32 alone."""
        gaps = noise.gaps
        if (in_fp64 := others.in_fp64(anchored.step)) is None:
            self._lacks_fp64 = noise.terms.compute == "fp32" and not is_large
            return False
        if not (vanished := suspects & upcast.vanished(gaps, in_fp64)).any():
            return True
        keys = gaps.keys_where(vanished)
        if (again := others.repeated(anchored.step)) is None or not all(key in again[0] for key in keys):
            return False
        apart = self._state.meter(*again, keys).distance
        anchored.does_not_repeat = rules.rerun_differs(apart.sum(), gaps.distance[vanished].sum())
        if not (anchored.does_not_repeat or (is_large and others.other_path_in_fp64(anchored.step))):
            noise.least = np.maximum(noise.least, np.where(vanished, gaps.distance, 0))
            if is_large:
                self._note_less_accurate(anchored, gaps, vanished)
        return True

    def close(self) -> None:
        self._state.remarks.doubts += [self._unsettled] if self._unsettled else []
        if rules.unrepeatable(self._far_steps, self._steps):
            self._state.remarks.doubts.append(Reason.UNREPEATABLE(side=self._backend.follower))
