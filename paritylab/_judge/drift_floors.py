"""Floors for two runs that are not anchored, and so drift apart.

No twin can be run from the candidate's state, so the floor is derived from the format, or is a twin's drift. Changed
choices and errors that have piled up get an allowance, which clears an error without showing it to be rounding.
"""

import math

import numpy as np

from paritylab._core.formats import EPSILON
from paritylab._core.gaps import Gaps, relative
from paritylab._core.keys import GRADIENTS, Key, Kind
from paritylab._judge import policy
from paritylab._judge.rule import Floors, Ruling
from paritylab._judge.terms import Terms


def padded_norms(gaps: Gaps, share: float) -> np.ndarray:
    """Each norm, plus a share of all tensors that are comparable in size: gradients, clipped ones, each moment."""
    groups: dict[tuple[Kind, str], list[int]] = {}
    for position, key in enumerate(gaps.keys):
        if key.kind not in (Kind.LOSS, Kind.PARAMETER) and not key.is_counter:
            groups.setdefault((key.kind, key.entry), []).append(position)
    padded = gaps.norm.astype(float)
    for positions in groups.values():
        padded[positions] += share * np.linalg.norm(gaps.norm[positions])
    return padded


def median(values: np.ndarray) -> float:
    return float(np.median(values)) if len(values) else 0.0


class DriftHistory:
    """How far apart the runs were one step earlier. Call `floors`, then `advance`, at each step."""

    def __init__(self, start: Gaps) -> None:
        self._largest: dict[Key, float] = {}
        self.advance(start, 0.0)

    def advance(self, gaps: Gaps, noise_share: float) -> None:
        self._before = gaps
        self._errors = np.nan_to_num(relative(gaps.distance, padded_norms(gaps, noise_share)), posinf=0)
        self._largest |= zip(gaps.keys, self._largest_norms(gaps))

    def _largest_norms(self, gaps: Gaps) -> np.ndarray:
        return np.maximum(gaps.norm, [self._largest.get(key, 0.0) for key in gaps.keys])

    def _earlier(self, values: np.ndarray, keys: list[Key]) -> np.ndarray:
        at = self._before.positions
        return np.nan_to_num([values[at[key]] if key in at else 0.0 for key in keys], posinf=0)

    def _background(self, gaps: Gaps, sizes: np.ndarray) -> np.ndarray:
        """The error that each tensor had, or that gradients typically had, relative to its padded size."""
        before, keys = self._before, gaps.keys
        # When the padding shrinks, a gap that has not grown must not look like a jump.
        same_gap = np.minimum(relative(self._earlier(before.distance, keys), sizes), self._earlier(before.error, keys))
        level = np.maximum(self._earlier(self._errors, keys), same_gap)
        return np.maximum(level, median(level[gaps.are(*GRADIENTS)]))

    def _weights_drift(self, gaps: Gaps, all_noise: np.ndarray) -> float:
        """The largest drift of any parameter whose gradient is more than noise."""
        before, driven = self._before, {key.name for key in gaps.keys_where(all_noise & gaps.are(*GRADIENTS))}
        counts = [key.kind is Kind.PARAMETER and key.name not in driven for key in before.keys]
        return float(self._errors[np.array(counts, dtype=bool)].max(initial=0))

    def floors(self, gaps: Gaps, terms: Terms, twin: Gaps | None, loss_unit: float) -> Floors:
        """The floors of all tensors but parameters, whose updates `update_floors` covers."""
        rules, is_gradient = policy.POLICIES[max(terms.coarse, "fp32", key=EPSILON.__getitem__)], gaps.are(*GRADIENTS)
        sizes = padded_norms(gaps, rules.noise_share)
        all_noise = gaps.norm < policy.ZERO_GRADIENT * sizes
        errors, background = relative(gaps.distance, sizes), self._background(gaps, sizes)
        usual = np.maximum(sizes, gaps.typical(is_gradient) * is_gradient)
        # As the loss nears zero its terms cancel, but they are still rounded at the size that they began with.
        cancelled = EPSILON["fp32"] * policy.DRIFT_CANCELLED * self._largest_norms(gaps)
        noise = np.maximum(rules.drift_rounding * rules.unit * (sizes if rules.half else usual), cancelled)
        if twin is not None:
            twins_drift = np.nan_to_num(twin.distance, posinf=0)
            noise, background = np.maximum(noise, twins_drift), np.maximum(background, relative(twins_drift, sizes))

        allowance = np.maximum(rules.changed_choice, policy.DRIFT_GROWTH * background) * sizes
        allowance[(gaps.count < policy.FEW_ELEMENTS) | all_noise] *= policy.NOISY_ALLOWANCE
        if terms.smooth and not rules.half:
            drift = self._weights_drift(gaps, all_noise)
            drift = max(drift, median(errors[is_gradient])) if drift > rules.margin * rules.unit else drift
            smooth = policy.DRIFT_MAGNIFIED * np.maximum(drift * usual, background * sizes)
            allowance = np.where(is_gradient, np.minimum(allowance, smooth), allowance)

        scale = np.maximum(rules.drift_purity * background, policy.UPDATES.least_scale) * gaps.norm
        sloped = gaps.are(*GRADIENTS, Kind.OPTIMIZER) & (gaps.norm > sizes / 2)
        along = np.where(sloped, np.maximum(scale / rules.scale_margin, cancelled / policy.DRIFT_CANCELLED), math.inf)

        is_loss, counts = gaps.are(Kind.LOSS), np.array([key.is_counter for key in gaps.keys], dtype=bool)
        unit = max(EPSILON[terms.compute], loss_unit, EPSILON["fp32"])
        loss = float(gaps.norm[is_loss].sum())
        rounding = unit * (loss / 2 if unit > EPSILON["fp32"] else rules.margin * (loss + 1))
        moved = self._loss_moved(gaps)
        ceiling = self._ceiling(gaps, terms, errors)
        # The loss moves with a changed top-k choice, but less than the gradients, and only once the weights differ.
        typical = median(errors[is_gradient])
        choice_may_change = moved >= rules.margin * rounding and typical < median(ceiling[is_gradient])
        ceiling[is_loss] = choice_may_change * policy.LOSS_PER_GRADIENT * typical
        allowance = np.where(is_loss, rules.margin * rounding + policy.LOSS_PER_DRIFT * moved, allowance * ~counts)
        noise = np.where(is_loss, rounding, noise * ~counts)
        return Floors(noise=noise, along=along, allowance=allowance, ceiling=ceiling * gaps.norm)

    def _loss_moved(self, gaps: Gaps) -> float:
        """To first order, the weights' drift moves the loss by at most the sum of |gradient| x |drift|."""
        is_gradient = gaps.are(Kind.GRADIENT)
        weights = [key.as_kind(Kind.PARAMETER) for key in gaps.keys_where(is_gradient)]
        return float(gaps.norm[is_gradient] @ self._earlier(self._before.distance, weights))

    def _magnified_rounding(self, gaps: Gaps, terms: Terms) -> float:
        """A trained model's outliers magnify rounding. At the first step only the other gradients show how far."""
        if not terms.half_compute or self._before.are(*GRADIENTS).any():
            return 0.0
        typical = median(relative(gaps.residual, gaps.norm)[gaps.are(Kind.GRADIENT)])
        return policy.OUTLIER_SPREAD * typical * (typical < terms.policy.changed_choice / 2)

    def _ceiling(self, gaps: Gaps, terms: Terms, errors: np.ndarray) -> np.ndarray:
        """How large an error changed choices or unstable training could cause at this step, relative to the norm."""
        drift = median(self._errors[self._before.are(*GRADIENTS)])
        unstable = min(policy.POLICIES["fp32"].drift_purity * drift, policy.MOST_UNSTABLE)
        choices = min(
            policy.CHOICES_PER_ROOT * math.sqrt(max(drift, terms.policy.unit * terms.policy.half)), policy.UNRELATED
        )
        magnified = self._magnified_rounding(gaps, terms)
        ceiling = max(unstable, 0.0 if terms.smooth else choices, magnified)
        # Both causes change what flows back to earlier layers, and so move more than one gradient.
        sizeable = gaps.are(Kind.GRADIENT) & (gaps.count >= policy.FEW_ELEMENTS)
        if len(moved := np.sort(errors[sizeable])) > 1:
            ceiling = min(ceiling, policy.CHOICE_SPREAD * moved[-2])
        # They may scale a gradient that one row dominates. They do not scale most gradients, or make replicas differ.
        scaled = (np.abs(gaps.slope) * gaps.span > terms.policy.purity * gaps.residual) & (gaps.error > magnified)
        far = sizeable & (policy.CHOICE_SPREAD * errors >= errors[sizeable].max(initial=0))
        dense_noise = terms.smooth and terms.policy.half
        telling = (scaled & (dense_noise or 2 * (scaled & far).sum() >= far.sum())) | np.isfinite(gaps.rank)
        # Optimizer state is affected only through its own gradient.
        own = {key.name: error for key, error in zip(gaps.keys, gaps.error) if key.kind is Kind.GRADIENT}
        felt = np.minimum(ceiling, [policy.STATE_PER_GRADIENT * own.get(key.name, 0.0) for key in gaps.keys])
        return np.where(gaps.are(Kind.OPTIMIZER), felt, ceiling * gaps.are(*GRADIENTS)) * ~telling

    def loss_is_borne_out(self, ruling: Ruling) -> bool:
        """Once the weights differ, a changed top-k choice can move the loss too far while the gradients pass."""
        gaps = ruling.gaps
        rounding = ruling.floors.noise[gaps.are(Kind.LOSS)].sum() * policy.POLICIES["fp32"].margin
        return bool(self._loss_moved(gaps) < rounding or ruling.failed[gaps.are(*GRADIENTS)].any())


def settled_gradients(gaps: Gaps, terms: Terms) -> dict[str, bool]:
    """For each parameter with a gradient, whether it agrees well enough for the update to be judged."""
    sizes = padded_norms(gaps, terms.policy.noise_share)
    settled = (gaps.norm > policy.UNPADDED * sizes) & (gaps.distance < policy.SETTLED_GRADIENT * sizes)
    return {key.name: bool(agrees) for key, agrees in zip(gaps.keys, settled) if key.kind is Kind.GRADIENT}


def update_floors(updates: Gaps, weights: np.ndarray, settled: np.ndarray, terms: Terms) -> Floors:
    """`updates` holds the two runs' changes to parameters whose norms are `weights`. Only a gross error counts."""
    rounding = EPSILON[terms.weights or "fp32"] * weights
    margin, coarse = policy.UPDATES.margin, terms.policy.unit
    least = rounding + updates.norm * max(policy.SETTLED_GRADIENT / 2 / margin, coarse)
    along = np.maximum(least, updates.residual * policy.UPDATE_PURITY / policy.UPDATES.scale_margin)
    gross = margin * rounding + policy.GROSS_UPDATE * updates.norm
    allowance = np.where(settled, gross, np.finfo(float).max)
    return Floors(noise=rounding, along=np.where(settled, along, math.inf), allowance=allowance)
