"""Judging drift, for recordings and for references whose state cannot be written.

Errors pile up here, so a tensor is held against how far it was off one step earlier, or against a twin's drift.
"""

import math

import numpy as np

from paritylab.capture.measure import Gaps, measure, relative
from paritylab.capture.snapshot import CLIPPED, LOSS, Key, Snapshot
from paritylab.engines.precision import EPSILON, coarsest
from paritylab.judge import thresholds
from paritylab.judge.describe import describe, evidence_for
from paritylab.judge.diagnosis import buffer_signature
from paritylab.judge.drift import ordered_keys
from paritylab.judge.finding import Finding
from paritylab.judge.folding import Findings
from paritylab.judge.log import Sheet, worth_a_row
from paritylab.judge.pairing import worst_gaps
from paritylab.judge.signatures import UNKNOWN, Evidence, Signature
from paritylab.judge.terms import Terms
from paritylab.judge.update import counter_signature, state_signature


def _kind(key: Key) -> str:
    """Tensors of one kind are comparable in size: raw gradients, clipped ones, each moment."""
    phase, name = key
    return name.rpartition(".")[2] if phase == "optimizer" else CLIPPED if name.endswith(CLIPPED) else phase


def _padded_norms(keys: list[Key], gaps: Gaps, terms: Terms) -> np.ndarray:
    """Each norm plus a share of its kind's, so that a tensor that is all noise does not count as an error."""
    kinds = np.array([_kind(key) for key in keys])
    share = max(thresholds.DRIFT_NOISE_SHARE, terms.epsilon)
    padded = gaps.norm.copy()
    for kind in set(kinds) - {"loss", "parameter", "step"}:
        padded[kinds == kind] += share * np.linalg.norm(gaps.norm[kinds == kind])
    return padded


class DriftJudge:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self._loss_is_comparable = True
        self._level: dict[Key, float] = {}
        self._parameter_gap: dict[str, float] = {}
        self._previous = [Snapshot(), Snapshot()]
        self._over = False

    def begin(self, candidate: Snapshot, reference: Snapshot) -> None:
        keys = [key for key in reference.keys("parameter") if key in candidate.tensors]
        self._parameter_gap = {
            key[1]: gap for key, gap in zip(keys, worst_gaps(candidate, reference, keys)[0].distance)
        }
        self._remember(candidate, reference)

    def _remember(self, candidate: Snapshot, reference: Snapshot) -> None:
        self._previous = [
            Snapshot(
                {
                    key: tensor.clone()
                    for key, tensor in side.tensors.items()
                    if key[0] != "optimizer" or not tensor.dim()
                }
            )
            for side in (candidate, reference)
        ]

    def judge(
        self,
        step: int,
        candidate: Snapshot,
        reference: Snapshot,
        twin: Snapshot | None,
        terms: Terms,
        sheet: Sheet,
        earlier_causes: list[tuple[Finding | None, list[Key]]],
    ) -> None:
        """`earlier_causes` are this step's input and setting findings, which need no floor."""
        if candidate.skipped != reference.skipped and not self._over and not self.findings:
            self._over = True
            sheet.remarks.blind.append(
                f"only one run skipped step {step} for overflow, so they are out of step from there"
            )
        skip = ("gradient",) if candidate.skipped or reference.skipped else ()
        wanted = [key for key in ordered_keys(reference) if key[0] not in skip]
        keys = [key for key in wanted if key in candidate.tensors]
        gaps, ranks = worst_gaps(candidate, reference, keys, slopes=True)
        sizes = _padded_norms(keys, gaps, terms)
        error = relative(gaps.distance, sizes)
        background = self._background(keys, sizes, reference, twin)
        limit, scale_limit = self._limits(keys, gaps, sizes, background, terms)
        exceeded = (error > limit) | (np.abs(gaps.slope) > scale_limit)
        self._judge_loss(
            keys, gaps, limit, exceeded, terms, coarsest(candidate.loss_format, reference.loss_format), sheet
        )
        self._judge_updates(keys, gaps, sizes, error, limit, exceeded, candidate, reference, terms)
        self._note_blindness(step, keys, limit, sheet)
        exceeded &= not self._over
        rescale = relative(sizes, gaps.norm)
        sheet.put(
            keys,
            where=worth_a_row(keys, gaps.count),
            error=relative(gaps.distance, gaps.norm),
            floor=limit * rescale / thresholds.DRIFT_GROWTH,
            limit=limit * rescale,
            slope=gaps.slope,
            scale_limit=scale_limit,
            departed=exceeded,
            rank=ranks,
        )
        absolute = np.minimum(limit * sizes, np.where(np.isfinite(scale_limit), scale_limit, 1e30) * gaps.norm)
        departed = {key: float(at) for key, at, out in zip(keys, absolute, exceeded) if out}
        if not self._over:
            departed |= dict.fromkeys(self._lone(wanted, candidate, reference, terms), 0.0)
        self._report(
            step,
            [key for key in wanted if key in departed],
            departed,
            candidate,
            reference,
            terms,
            earlier_causes,
            sheet,
        )
        self._level = dict(zip(keys, error))
        self._parameter_gap = {key[1]: gap for key, gap in zip(keys, gaps.distance) if key[0] == "parameter"}
        self._remember(candidate, reference)

    def _background(self, keys: list[Key], sizes: np.ndarray, reference: Snapshot, twin: Snapshot | None) -> np.ndarray:
        level = np.nan_to_num([self._level.get(key, 0.0) for key in keys], posinf=0)
        if twin is not None:
            pairs = [(twin.tensors.get(key, reference.tensors[key]), reference.tensors[key]) for key in keys]
            level = np.maximum(level, np.nan_to_num(relative(measure(pairs).distance, sizes), posinf=0))
        is_gradient = np.array([key[0] == "gradient" for key in keys], dtype=bool)
        return np.maximum(level, np.median(level[is_gradient]) if is_gradient.any() else 0.0)

    def _limits(
        self, keys: list[Key], gaps: Gaps, sizes: np.ndarray, background: np.ndarray, terms: Terms
    ) -> tuple[np.ndarray, np.ndarray]:
        least = thresholds.HALF_DRIFT_LIMIT if terms.half else thresholds.DRIFT_LIMIT
        small = gaps.count < thresholds.MIN_ELEMENTS
        limit = np.maximum(least, thresholds.DRIFT_GROWTH * background) * np.where(small, thresholds.DRIFT_GROWTH, 1)
        limit[[key[1].endswith((".step", ".num_batches_tracked")) for key in keys]] = 0
        smallest_scale = max(thresholds.DRIFT_MIN_SCALE, thresholds.HALF_SLOPE * terms.epsilon)
        purity = thresholds.DRIFT_PURE_SCALE / (2 if terms.half else 1)
        scale_limit = np.maximum(purity * np.maximum(relative(gaps.residual, gaps.norm), background), smallest_scale)
        meaningful = ~small & (gaps.norm > sizes / 2) & np.array([key[0] in ("gradient", "optimizer") for key in keys])
        return limit, np.where(meaningful, scale_limit, math.inf)

    def _judge_loss(
        self,
        keys: list[Key],
        gaps: Gaps,
        limit: np.ndarray,
        exceeded: np.ndarray,
        terms: Terms,
        loss_format: str,
        sheet: Sheet,
    ) -> None:
        """To first order, the parameters' drift moves the loss by at most the sum of |gradient| x |drift|."""
        if LOSS not in keys:
            return
        at, is_gradient = keys.index(LOSS), np.array([key[0] == "gradient" for key in keys])
        moved = sum(
            size * self._parameter_gap.get(key[1], 0.0) for key, size in zip(keys, gaps.norm) if key[0] == "gradient"
        )
        unit = max(EPSILON[terms.compute], EPSILON[loss_format])
        rounding = unit * (4 * gaps.norm[at] if unit > EPSILON["fp32"] else 64 * (gaps.norm[at] + 1))
        limit[at] = relative(rounding + thresholds.DRIFT_GROWTH * moved, gaps.norm[at])
        # Once parameters differ, a flipped top-k can move the loss further, so a gradient must bear it out.
        confirmed = moved < rounding or exceeded[is_gradient].any()
        error = relative(gaps.distance, gaps.norm)
        typical = np.median(error[is_gradient]) if is_gradient.any() else math.inf
        if error[at] > limit[at] and typical < 0.03 * min(error[at], 1) and self._loss_is_comparable:
            self._loss_is_comparable = False
            sheet.remarks.unchecked.append(
                "The losses: they differ while the gradients agree, so the two loops report them differently."
            )
        exceeded[at] = self._loss_is_comparable and confirmed and is_gradient.any() and error[at] > limit[at]

    def _judge_updates(
        self,
        keys: list[Key],
        gaps: Gaps,
        sizes: np.ndarray,
        error: np.ndarray,
        limit: np.ndarray,
        exceeded: np.ndarray,
        candidate: Snapshot,
        reference: Snapshot,
        terms: Terms,
    ) -> None:
        """Adam turns noise into whole updates, so only a gross or purely scaled update counts."""
        position = {key: at for at, key in enumerate(keys)}
        before = [side.tensors for side in self._previous]
        judged = [key for key in keys if key[0] == "parameter" and all(key in side for side in before)]
        pairs = [(candidate.tensors[k] - before[0][k], reference.tensors[k] - before[1][k]) for k in judged
                 if candidate.tensors[k].is_floating_point()]  # fmt: skip
        judged = [key for key in judged if candidate.tensors[key].is_floating_point()]
        updates = measure(pairs, slopes=True)
        for key, gap, size, slope, residual in zip(
            judged, updates.distance, updates.norm, updates.slope, updates.residual
        ):
            at, gradient = position[key], position.get(("gradient", key[1]))
            clear = gradient is None or (gaps.norm[gradient] > 0.9 * sizes[gradient] and error[gradient] < 0.02)
            rounding = thresholds.MARGIN * EPSILON[terms.weights or "fp32"] * gaps.norm[at]
            scaled = (
                gaps.count[at] >= thresholds.MIN_ELEMENTS and abs(slope) * size > thresholds.DRIFT_PURE_SCALE * residual
            )
            allowed = rounding + size * (max(0.01, 8 * terms.epsilon) if scaled else 0.95)
            exceeded[at] = (clear and gap > allowed) or math.isinf(gaps.distance[at])
            limit[at] = relative(allowed + self._parameter_gap.get(key[1], 0.0), sizes[at])

    def _lone(self, wanted: list[Key], candidate: Snapshot, reference: Snapshot, terms: Terms) -> list[Key]:
        def owed(key: Key) -> bool:
            if key[0] == "gradient":
                return key[1] in candidate.parameter_names and bool(reference.tensors[key].any())
            return key[0] == "optimizer" and terms.same_optimizer and key[1].rpartition(".")[0] in candidate.settings

        return [key for key in wanted if key not in candidate.tensors and owed(key)]

    def _note_blindness(self, step: int, keys: list[Key], limit: np.ndarray, sheet: Sheet) -> None:
        limits = [at for key, at in zip(keys, limit) if key[0] == "gradient"]
        if limits and np.median(limits) >= 0.9 * thresholds.BLIND_LIMIT and not self._over and not self.findings:
            self._over = True
            sheet.remarks.blind.append(
                f"from step {step} on the runs have drifted so far that a doubled gradient would pass, so the "
                f"comparison is blind. To go further, start both runs from one checkpoint of step {step}"
            )

    def _report(
        self,
        step: int,
        keys: list[Key],
        limits: dict[Key, float],
        candidate: Snapshot,
        reference: Snapshot,
        terms: Terms,
        earlier_causes: list[tuple[Finding | None, list[Key]]],
        sheet: Sheet,
    ) -> None:
        (wrong_input, _), (setting, setting_keys) = earlier_causes
        before = self._previous[0].tensors

        def evidence(key: Key) -> Evidence:
            memory = {"previous" if key[0] == "gradient" else "start": before.get(key)}
            ours, theirs = candidate.full, reference.full
            if ours and theirs and key in ours.tensors and key in theirs.tensors:
                ours.loss_scale = candidate.loss_scale
                return evidence_for(key, ours, theirs, terms, limit=limits[key], **memory)
            return evidence_for(
                key, candidate, reference, terms, limit=limits[key], sketched=ours is not None, **memory
            )

        def explain(_: list[Key]) -> Finding:
            early = [key for key in keys if key[0] in ("loss", "gradient")]
            if earlier := wrong_input if early else setting:
                return earlier
            state = [key for key in keys if key[0] != "buffer" and not key[1].endswith(".step")]
            key = (state or keys)[0]
            if key[0] == "buffer":
                signature = buffer_signature({key: evidence(key) for key in keys})
            else:
                counted = None if early else counter_signature(keys, candidate, reference, self._previous[0])
                signature = counted or state_signature(key, evidence(key), candidate)
            if key[1].endswith(CLIPPED):
                signature = signature._replace(cause=f"The gradient departs in clipping. {signature.cause}")
            if key[0] == "gradient" and candidate.clipped_while_scaled:
                cause = f"{signature.cause} The candidate clips while its gradients still carry the loss scale."
                signature = signature._replace(cause=cause, advice="Call scaler.unscale_(optimizer) before clipping.")
            if key == LOSS and signature.name != "non-finite":
                signature = self._loss_signature(candidate, reference, terms)
            return describe(step, key, evidence(key), signature)

        everything = [*setting_keys, *keys]
        # After the first fault the runs part for good, and nothing later can be told from its effects.
        if everything and self.findings:
            self.findings.fold(everything, 0)
        elif everything:
            finding = explain(everything)
            if terms.half and finding.signature == "unknown" and finding.phase == "gradient" and finding.error < 0.9:
                self._over = True
                sheet.remarks.blind.append(
                    f"at {finding.where}, the error jumps to {finding.error:.0%}. A fault could do that, or a "
                    f"ReLU or top-k that flips in {terms.coarse}. Compare in fp32, or as recipes"
                )
            else:
                self.findings.fold(everything, self.findings.add(finding))

    def _loss_signature(self, candidate: Snapshot, reference: Snapshot, terms: Terms) -> Signature:
        values = f"The loss is {candidate.loss:.7g} against {reference.loss:.7g}."
        if terms.parts == terms.reference_parts:
            return UNKNOWN._replace(cause=values, advice="Compare the two as recipes to find the module.")
        parts = (
            f"The candidate splits the batch into {terms.parts} parts and the reference into {terms.reference_parts}"
        )
        if candidate.used_random or any(name.endswith("running_mean") for _, name in reference.keys("buffer")):
            cause = f"{values} {parts}, and dropout and BatchNorm depend on the split."
            return Signature("batch split", cause, advice="Use a reference with the same ranks and microbatches.")
        cause = f"{values} {parts}: a mean of the parts' means is wrong where their token counts differ."
        return Signature("loss weight", cause, advice="Weigh each part by its count: in a recipe, set `loss_weight`.")
