"""Which twins a recipe gets, and the floors that they give."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from paritylab._compare.backend import Backend
from paritylab._compare.state import ComparisonState
from paritylab._compare.twins import Filter, Twins, log_suspects
from paritylab._core import EPSILON, Gaps, Kind
from paritylab._judge import Floors, policy
from paritylab._judge.floors import (
    FloorCache,
    Noise,
    means_the_same,
    padded_errors,
)
from paritylab._judge.rules import backward as rules
from paritylab._judge.rules import upcast
from paritylab._measure import AnchoredPass, Snapshot, Variation, sketched

logger = logging.getLogger("paritylab")


def _has_other_code(anchored: AnchoredPass) -> bool:
    return bool(anchored.reruns and anchored.reruns.other_code)


def _only_at(twin: Gaps, where: np.ndarray | bool) -> Gaps:
    return dataclasses.replace(twin, distance=twin.distance * where, slope=twin.slope * where)


class EagerTwins(Twins):
    """Where a twin is cheap, floors are measured at the first step, and reused until an error jumps or fails."""

    def __init__(self, state: ComparisonState, backend: Backend) -> None:
        super().__init__(state, backend)
        self._cache = FloorCache()

    def floors(self, anchored: AnchoredPass, gaps: Gaps, worth_twins: Filter) -> Floors:
        step, terms, jumped = anchored.step, anchored.terms, self._cache.jumped(gaps)
        # Half-precision floors are several times lower while the forward passes agree, so a change of that renews them.
        any_new = terms.half_compute and worth_twins(np.ones(len(gaps.keys), dtype=bool)).any()
        outdated = any_new and anchored.same_forward != self.same_forward
        recalled = None if outdated else self._cache.recall(step, gaps, terms)
        self.ran = not recalled or bool(worth_twins(rules.needs_fresh_twins(gaps, recalled, jumped, terms)).any())
        if recalled and not self.ran:
            return recalled
        logger.info("Step %d: running twins, to measure the floors%s.", step, " again" * bool(recalled))
        noise = self._noise(anchored, gaps)
        suspects = lambda: worth_twins(rules.suspects(noise))
        may_shuffle = self._run_ordinary(anchored, noise, suspects)
        self._note_failures(step, noise)
        if suspects().any():
            log_suspects(step, noise, suspects())
            noise.same_forward = anchored.same_forward
            if not anchored.random_advice:  # no twin can clear an error that other masks have made
                self._run_confirming(anchored, noise, suspects, may_shuffle)
        if anchored.less_accurate:  # floors so high would hide a fault at later steps, which fp64 still shows
            self._cache = FloorCache()
        else:
            self._cache.store(step, noise)
        self.same_forward = noise.same_forward
        return noise.floors(confirmed=True)

    def _perturbed(
        self, anchored: AnchoredPass, noise: Noise, seed: int, amount: float, base: Snapshot | None = None, **more: Any
    ) -> Gaps | None:
        variation = Variation(seed=seed, perturbation=amount * (-1) ** seed, jitter=True, **more)
        return self._run(anchored, noise.gaps, variation, base)

    def _run_ordinary(self, anchored: AnchoredPass, noise: Noise, suspects: Callable[[], np.ndarray]) -> bool:
        """Returns whether shuffling the rows leaves the maths the same. With dropout or a hidden state it does not."""
        unit, drew = EPSILON[noise.terms.compute], anchored.reference.facts.used_random
        amount = 0.0 if noise.same_forward else unit
        first = self._perturbed(anchored, noise, 0, amount)
        shuffled = None if drew else self._perturbed(anchored, noise, 1, amount, shuffle=True)
        may_shuffle = shuffled is not None and means_the_same(shuffled, first, unit)
        noise.twins += filter(None, [first, shuffled if may_shuffle else self._perturbed(anchored, noise, 1, amount)])
        # It costs as much as three passes, and could only raise floors that already clear every error.
        needs_exact = noise.terms.compute == "fp32" and (not noise.twins or suspects().any())
        if needs_exact and (exact := self._run(anchored, noise.gaps, Variation(precision="fp64"))):
            # In fp64 a model may draw other numbers, or take another epsilon. Other code is settled in fp64 itself.
            is_gradient = exact.are(Kind.GRADIENT)
            is_far = first and exact.overall(is_gradient) > noise.terms.policy.margin * first.overall(is_gradient)
            other_maths = (drew and not means_the_same(exact, first, unit)) or (is_far and _has_other_code(anchored))
            noise.twins += [] if other_maths else [exact]
        return may_shuffle

    def _run_confirming(
        self, anchored: AnchoredPass, noise: Noise, suspects: Callable[[], np.ndarray], may_shuffle: bool
    ) -> None:
        terms, unit = noise.terms, EPSILON[noise.terms.compute]
        if not terms.same_split or terms.coarse != terms.compute:
            indices = range(terms.candidate.total_microbatches)
            noise.allow_for_microbatches([self._microbatch_norms(anchored, noise.gaps, index) for index in indices])
        own_code = _has_other_code(anchored) and suspects().any() and self._agree_in_fp64(anchored, noise, suspects())
        # Code may take another path in half precision, which fp64 has not tried. There only its own noise counts.
        base = anchored.rerun(Variation(candidates_code=True)) if own_code and terms.half_compute else None
        own_code = own_code and (base is not None or not terms.half_compute)
        excused = self._due_to_own_code(anchored, noise) if anchored.less_accurate else True
        if own_code and not base and (twin := self._run(anchored, noise.gaps, Variation(candidates_code=True))):
            noise.twins.append(_only_at(twin, excused))
        amount = 0.0 if noise.same_forward else unit * policy.POLICIES[terms.compute].wide_perturbation
        for seed in range(policy.ORDINARY_TWINS, policy.ORDINARY_TWINS + policy.CONFIRMING_TWINS):
            # Every second pair runs the candidate's code, unshuffled, since only so was it shown to be the same maths.
            of_candidate = own_code and not seed // 2 % 2
            how: dict[str, Any] = {"candidates_code": True, "base": base} if of_candidate else {"shuffle": may_shuffle}
            if suspects().any() and (twin := self._perturbed(anchored, noise, seed, amount, **how)):
                (noise.wide if amount > unit else noise.twins).append(_only_at(twin, excused) if of_candidate else twin)

    def _due_to_own_code(self, anchored: AnchoredPass, noise: Noise) -> np.ndarray | bool:
        """The errors that the candidate's model and loss give alone. Its engine and hooks have not run in fp64."""
        microbatches = tuple(range(noise.terms.candidate.total_microbatches))
        bare = anchored.rerun(Variation(candidates_code=True, microbatches=microbatches))
        if bare is None or not all(key in bare for key in noise.gaps.keys):
            return True
        apart = self._state.meter(anchored.candidate, bare, noise.gaps.keys)
        # An engine that changes the forward pass also changes how the less accurate code rounds.
        return apart.error[apart.are(Kind.LOSS)].sum() > policy.SAME_FORWARD or (
            padded_errors(apart) <= policy.BEYOND_FP32
        )

    def _microbatch_norms(self, anchored: AnchoredPass, own: Gaps, index: int) -> np.ndarray:
        found = np.zeros(len(own.keys))
        if rerun := anchored.rerun(Variation(microbatches=(index,))):
            reached = np.array([key in rerun for key in own.keys], dtype=bool)
            gaps = self._state.meter.norms(rerun, own.keys_where(reached))
            found[reached] = gaps.norm * gaps.reference_finite
        return found

    def _agree_in_fp64(self, anchored: AnchoredPass, noise: Noise, failing: np.ndarray) -> bool:
        suspects = noise.gaps.only(noise.gaps.keys_where(failing))

        def in_fp64(candidates_code: bool) -> Snapshot | None:
            rerun = anchored.rerun(Variation(precision="fp64", upcast=True, candidates_code=candidates_code))
            return rerun and sketched(rerun, (Kind.LOSS, Kind.GRADIENT, Kind.BUFFER))

        if not ((reference := in_fp64(False)) and (candidate := in_fp64(True))):
            return False
        has_all = all(key in reference and key in candidate for key in suspects.keys)
        gaps = self._state.meter(candidate, reference, suspects.keys) if has_all else None
        if gaps is None or not upcast.vanished(suspects, gaps).all():
            return False
        if noise.terms.half_compute or not rules.beyond_any_twin(noise, failing, anchored.traces_rule_out_choices):
            return True
        if anchored.rerun(Variation(candidates_code=True)) is None:  # as under an autocast, which skips fp64
            return False
        # So large an error is rounding only if fp64 has tried the very code that gave it.
        in_fp32 = anchored.rerun(Variation(upcast=True, candidates_code=True))
        if same_path := in_fp32 is None or in_fp32.facts.call_sites == candidate.facts.call_sites:
            self._note_less_accurate(anchored, noise.gaps, failing)
        return same_path
