"""Which twins of a backward pass are run, and the floors that they give. Only their distances are kept."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from paritylab._compare.backend import Backend
from paritylab._compare.state import ComparisonState
from paritylab._core import EPSILON, Gaps, Kind, coarsest, listed
from paritylab._judge import Floors, Reason, Terms, policy
from paritylab._judge.floors import (
    FloorCache,
    Noise,
    beyond_fp32,
    floors_from_half,
    least_floors,
    means_the_same,
    without_changed_choices,
)
from paritylab._judge.rules import backward as rules
from paritylab._judge.rules import upcast
from paritylab._measure import AnchoredPass, Snapshot, Variation, sketched
from paritylab._measure.anchored import OtherRuns

logger = logging.getLogger("paritylab")

Filter = Callable[[np.ndarray], np.ndarray]
"""Keeps those of the failing tensors that would make a new finding, and so are worth further twins."""
MOST_LAZY_TWINS = policy.ORDINARY_TWINS + 2 * len(policy.SCRIPT_PERTURBATIONS)


class Twins:
    """Call `floors` once for each anchored pass, and `close` after the last."""

    def __init__(self, state: ComparisonState, backend: Backend) -> None:
        self._state, self._backend = state, backend
        self.same_forward = False
        """Whether the forward passes agreed when floors were last measured."""
        self.ran = False
        """Whether the last floors came from twins of that very step."""
        self._told_less_accurate = False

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
            anchored.job_twins.append(found[0].traces)
        # If the twin lacks a gradient, rounding has routed the batch past that module, so all of it counts as noise.
        distance, slope = own.norm * own.are(Kind.GRADIENT), -1.0 * own.are(Kind.GRADIENT)
        distance[reached], slope[reached] = np.nan_to_num(gaps.distance, posinf=0), gaps.slope
        return Gaps.of(own.keys, distance=distance, slope=slope, norm=own.norm, count=own.count)

    def _note_less_accurate(self, anchored: AnchoredPass, cleared: Gaps) -> None:
        anchored.less_accurate = True
        if not self._told_less_accurate:
            self._told_less_accurate, worst = True, int(np.argmax(cleared.distance))
            self._state.remarks.notes.append(
                f"At step {anchored.step}, {cleared.keys[worst].label} is off by {cleared.error[worst]:.2g} in fp32 "
                "and agrees in fp64. The two sides do the same maths, but one of them far less accurately."
            )

    def _note_failures(self, step: int, noise: Noise) -> None:
        if failure := self._backend.twin_failure:
            self._state.remarks.notes.append(f"Floors come from fewer twins than usual. {failure}")
        if not noise.twins:
            self._state.give_up(Reason.NO_TWIN(step=step))


def _only_at(twin: Gaps, where: np.ndarray | bool) -> Gaps:
    return dataclasses.replace(twin, distance=twin.distance * where, slope=twin.slope * where)


def _log_suspects(step: int, noise: Noise, suspects: np.ndarray) -> None:
    names = listed([key.label for key in noise.gaps.keys_where(suspects)])
    logger.info("Step %d: running twins, because the floors so far do not clear %s.", step, names)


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
        may_shuffle = self._run_ordinary(anchored, noise)
        self._note_failures(step, noise)
        suspects = lambda: worth_twins(rules.suspects(noise))
        if suspects().any():
            _log_suspects(step, noise, suspects())
            noise.same_forward = anchored.same_forward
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

    def _run_ordinary(self, anchored: AnchoredPass, noise: Noise) -> bool:
        """Returns whether shuffling the rows leaves the maths the same. With dropout or a hidden state it does not."""
        unit, drew = EPSILON[noise.terms.compute], anchored.reference.facts.used_random
        amount = 0.0 if noise.same_forward else unit
        first = self._perturbed(anchored, noise, 0, amount)
        shuffled = None if drew else self._perturbed(anchored, noise, 1, amount, shuffle=True)
        may_shuffle = shuffled is not None and means_the_same(shuffled, first, unit)
        found = [first, shuffled if may_shuffle else self._perturbed(anchored, noise, 1, amount)]
        if noise.terms.compute == "fp32" and (exact := self._run(anchored, noise.gaps, Variation(precision="fp64"))):
            found.append(exact if not drew or means_the_same(exact, first, unit) else None)  # fp64 may draw others
        noise.twins += filter(None, found)
        return may_shuffle

    def _run_confirming(
        self, anchored: AnchoredPass, noise: Noise, suspects: Callable[[], np.ndarray], may_shuffle: bool
    ) -> None:
        terms, unit = noise.terms, EPSILON[noise.terms.compute]
        if not terms.same_split or terms.coarse != terms.compute:
            indices = range(terms.candidate.total_microbatches)
            noise.allow_for_microbatches([self._microbatch_norms(anchored, noise.gaps, index) for index in indices])
        other_code = anchored.reruns and anchored.reruns.other_code and suspects().any()
        own_code = other_code and self._agree_in_fp64(anchored, noise, suspects())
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
        return apart.error[apart.are(Kind.LOSS)].sum() > policy.SAME_FORWARD or ~beyond_fp32(apart)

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
        if noise.terms.half_compute or not rules.beyond_any_twin(noise, failing, anchored.forward_rules_out_choices):
            return True
        # So large an error is rounding only if fp64 has tried the very code that gave it.
        in_fp32 = anchored.rerun(Variation(upcast=True, candidates_code=True))
        if same_path := in_fp32 is None or in_fp32.facts.call_sites == candidate.facts.call_sites:
            self._note_less_accurate(anchored, suspects)
        return same_path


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

    def floors(self, anchored: AnchoredPass, gaps: Gaps, worth_twins: Filter) -> Floors:
        assert anchored.other_runs is not None
        noise, others = self._noise(anchored, gaps), anchored.other_runs
        suspects = lambda: worth_twins(rules.suspects(noise))
        if suspects().any() and (in_half := others.in_half(anchored.step)):
            noise.least = np.maximum(noise.least, floors_from_half(gaps, in_half))
        # Twins of a job that cannot draw the other side's random numbers would only repeat its own.
        if not (anchored.job and anchored.job.random_advice) and suspects().any():
            _log_suspects(anchored.step, noise, suspects())
            self._run_until_settled(anchored, noise, suspects, others)
            if suspects().any():
                self._note_failures(anchored.step, noise)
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
            if not (left := suspects()).any() or (noise.twins and self._is_settled(anchored, noise, left, others)):
                return

    def _is_settled(self, anchored: AnchoredPass, noise: Noise, suspects: np.ndarray, others: OtherRuns) -> bool:
        """Whether no further twin is needed. A run in a wider format settles more than twins, so it is asked first."""
        if anchored.other_input or anchored.uneven_tokens or not np.isfinite(noise.gaps.distance[suspects]).all():
            return True
        if noise.terms.policy.half:
            return others.upcast_finds_fault(anchored.step) or rules.beyond_any_twin(noise, suspects, False)
        if len(noise.twins) < policy.ORDINARY_TWINS and rules.near_their_limits(noise, suspects):
            return False
        is_plain = rules.beyond_any_twin(noise, suspects, anchored.forward_rules_out_choices)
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
                self._note_less_accurate(anchored, gaps.only(keys))
        return True

    def close(self) -> None:
        if rules.unrepeatable(self._far_steps, self._steps):
            self._state.remarks.doubts.append(Reason.UNREPEATABLE(side=self._backend.follower))
