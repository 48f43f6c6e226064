"""Judging an anchored update: the reference's clipping and optimizer, given the candidate's own gradients."""

import logging
import math

import numpy as np

from paritylab._compare.backend import Attributes, Backend
from paritylab._compare.state import ComparisonState, StepContext, limits_where
from paritylab._core import CARRIED, EPSILON, Key, Kind, listed
from paritylab._diagnose.folding import Rule, Stage
from paritylab._diagnose.state import state_order
from paritylab._diagnose.update import UpdateDiagnosis, explain_clipping
from paritylab._judge import Reason, Ruling, policy, state_floors
from paritylab._judge.rules import state as rules
from paritylab._judge.rules.state import differing_settings
from paritylab._measure import AnchoredPass, AnchoredUpdate, Clipping, Snapshot, sketched
from paritylab._result import Finding

logger = logging.getLogger("paritylab")


def _norm_rounding(gradients: Snapshot) -> float:
    keys = gradients.keys(Kind.GRADIENT)
    elements = sum(math.prod(gradients.shape(key)) for key in keys)
    return state_floors.norm_rounding(max(map(gradients.unit, keys), default=0.0), elements)


def _fine_unit(context: StepContext) -> float:
    return min(EPSILON[context.terms.compute], EPSILON["fp32"])


def _units(context: StepContext, update: AnchoredUpdate) -> np.ndarray:
    """A Python float in the optimizer's state has the rounding of the tensors that it was computed from."""
    units, numbers = (
        np.array([update.reference.unit(key) for key in update.gaps.keys]),
        update.candidate.facts.number_entries,
    )
    is_number = np.array([key.kind is Kind.OPTIMIZER and key.entry in numbers for key in update.gaps.keys], dtype=bool)
    return np.where(is_number & (units == EPSILON["fp64"]), _fine_unit(context), units)


def _quantized_on_one_side(update: AnchoredUpdate) -> frozenset[str]:
    return update.candidate.facts.quantized ^ update.reference.facts.quantized


class UpdateComparator:
    """In each step, call `prepare` after the backward pass, then `judge_clipping` if both sides clip, then `judge`."""

    def __init__(self, state: ComparisonState, backend: Backend) -> None:
        self.state, self._backend = state, backend
        self._shares: dict[Key, tuple[int, float]] = {}
        """For each tensor, the step at which twins last measured its update, and the share of it that was noise."""
        self._doubted = False

    def prepare(
        self, context: StepContext, anchored: AnchoredPass | None = None, zeros: frozenset[str] = frozenset()
    ) -> None:
        candidate, self._zeros = (anchored or context).candidate, zeros
        self._settings = candidate.facts.settings, context.expected.settings
        odd_ranks = anchored.gaps.rank[anchored.gaps.are(Kind.GRADIENT)] if anchored else []
        self._replicas_differ = bool(np.isfinite(odd_ranks).any())
        # If the candidate clips inside its step, as DeepSpeed does, each side's update has its own norm's rounding.
        unseen_clip = context.terms.both_clip and not (
            candidate.keys(Kind.CLIPPED) and anchored and anchored.clipping and anchored.clipping.gaps.keys
        )
        self._clip_share = 2 * _norm_rounding(candidate) if unseen_clip else 0.0

    def judge_clipping(self, anchored: AnchoredPass, clipping: Clipping) -> None:
        findings, step = self.state.findings, anchored.step
        ruling = rules.clipped_differently(clipping.gaps, _norm_rounding(anchored.candidate), clipping.other_norm)
        self.state.enter(ruling, ruling.departed)
        limits = limits_where(ruling, ruling.departed)
        if (cause := findings.latest(Stage.BACKWARD, step)) is not None and self._replicas_differ:
            findings.fold(list(limits), cause)  # ranks with different gradients also clip differently
            return
        explain = lambda new: explain_clipping(anchored, clipping.reference, new[0], limits[new[0]])
        departed = dict.fromkeys(limits, rules.clipped_differently)
        findings.report(Stage.CLIPPING, step, departed, len(ruling.limit), explain)

    def judge(self, context: StepContext, update: AnchoredUpdate) -> Attributes:
        state, gaps, step, units = self.state, update.gaps, context.step, _units(context, update)
        change, is_attribute = self._changes(update, units), gaps.are(Kind.ATTRIBUTE)
        ruling, lone = self._rule(context, update, units, change), state.enter_lone(self._one_sided(context, update))
        is_known = lambda k: state.findings.is_known(Stage.CARRIED if k.kind in CARRIED else Stage.UPDATE, k, step)
        limits = lone | limits_where(ruling, ruling.failed & ~is_attribute)
        new = {key: limit for key, limit in limits.items() if not is_known(key)}
        diagnosis = UpdateDiagnosis(step, update, context.terms, new)
        attributes = dict(zip(gaps.keys_where(is_attribute), ~ruling.failed[is_attribute]))
        self._backend.end_update(context, attributes)
        suspects = [key for key in gaps.keys_where(ruling.suspect) if key in new]
        if rules.needs_update_twins(suspects, bool(context.settings)):
            logger.info(
                "Step %d: running twins of the update, to settle %s.", step, listed([k.label for k in suspects])
            )
            state.suspect(step, suspects[0], gaps.error[gaps.positions[suspects[0]]])
            self._measure_shares(context, update)
            ruling = self._rule(context, update, units, change)
            cleared = [key for key in suspects if not ruling.failed[gaps.positions[key]]]
            is_noisy = lambda key: self._shares.get(key, (0, 0.0))[1] > policy.NOISY_UPDATE
            state.remarks.noisy_updates += [key.label for key in cleared if is_noisy(key)]
        failed = ruling.failed & ~is_attribute
        parted = self._parted(update, [key for key in gaps.keys_where(~failed) if not is_known(key)])
        if coarse := listed(sorted(_quantized_on_one_side(update))):
            state.remarks.unchecked.append(
                f"Small errors in the updates of {coarse}, whose moments only one side quantizes."
            )
        state.enter(
            ruling,
            failed | [key in parted for key in gaps.keys],
            where=~gaps.are(*CARRIED) | (gaps.distance > 0) | context.was_identical,
        )
        departed: dict[Key, Rule] = dict.fromkeys(lone, rules.one_sided_state)
        departed |= dict.fromkeys(gaps.keys_where(failed), rules.update_beyond_floor)
        departed |= dict.fromkeys(parted, rules.parted_replicas)
        self._report(context, update, departed, diagnosis)
        shares = np.array([self._shares.get(key, (0, 0.0))[1] for key in gaps.keys])
        if (noisy := gaps.keys_where(rules.noisy_update(gaps, shares, units, change) & ~failed)) and not self._doubted:
            self._doubted = True
            state.remarks.doubts.append(Reason.NOISY_UPDATE(step=step, name=noisy[0].label))
        return attributes

    def _parted(self, update: AnchoredUpdate, keys: list[Key]) -> list[Key]:
        """Sums that differ between ranks are only a hint, so the replicas themselves are then compared."""
        gaps = update.gaps
        hinted = [key for key in keys if key.kind is Kind.PARAMETER and np.isfinite(gaps.rank[gaps.positions[key]])]
        differ = lambda side, key: bool(side.fetch([key])[key].replicas)
        return [
            key
            for key in hinted
            if rules.parted_replicas(
                differ(update.candidate, key), differ(update.reference, key), self._replicas_differ
            )
        ]

    def _changes(self, update: AnchoredUpdate, units: np.ndarray) -> np.ndarray:
        """The norm of each tensor's change in this step. That of optimizer state is measured only if it differs."""
        gaps, before = update.gaps, update.optimizer_before
        if not update.optimizer_anchored:
            return state_floors.unanchored_changes(gaps)
        differs = gaps.are(Kind.OPTIMIZER) & (gaps.distance > units * gaps.norm)
        change = np.where(gaps.are(Kind.OPTIMIZER), gaps.norm * differs, gaps.span)
        if before and differs.any() and (known := differs & [key in before for key in gaps.keys]).any():
            after = sketched(update.reference, (Kind.OPTIMIZER,))
            change[known] = np.nan_to_num(self.state.meter(before, after, gaps.keys_where(known)).distance, posinf=0)
        return change

    def _rule(self, context: StepContext, update: AnchoredUpdate, units: np.ndarray, change: np.ndarray) -> Ruling:
        gaps, groups = update.gaps, {id(group): group for group in self._settings[0].values()}.values()
        betas = (beta for group in groups for beta in group.get("betas") or () if isinstance(beta, float))
        known = (self._shares.get(key, (0, 0.0)) for key in gaps.keys)
        shares = np.array([share * (context.step - then < policy.FLOOR_LIFETIME) for then, share in known])
        if context.terms.same_optimizer and shares.any():
            whole = np.array([not update.candidate.is_sharded(key) for key in gaps.keys])
            shares[state_floors.repeats_exactly(gaps, whole, shares)] = 0
        inherited = self._clip_share + np.array([update.own_gradient_errors.get(key.name, 0.0) for key in gaps.keys])
        coarse = _quantized_on_one_side(update)
        inherited += policy.QUANTIZED_STATE * np.array([key.name in coarse for key in gaps.keys])
        shares = shares + inherited * (units > 0)
        floors = state_floors.update_floors(gaps, units, change, context.terms, state_floors.decay_gain(betas), shares)
        return rules.update_beyond_floor(gaps, floors)

    def _measure_shares(self, context: StepContext, update: AnchoredUpdate) -> None:
        """Some optimizers magnify rounding, or compute in a half format as Muon does. Twins show by how much."""
        amount = _fine_unit(context) * (policy.UPDATES.wide_perturbation if update.passes_in_update else 1)
        found: dict[Key, float] = {}
        for twin, change in self._backend.update_twins(context, update.gaps.keys, amount):
            for key, share in zip(twin.keys, state_floors.noise_shares(twin, change)):
                found[key] = max(found.get(key, 0.0), share)
        if not found and self._backend.twin_failure:
            self.state.remarks.notes.append(f"No twin could confirm a suspect update. {self._backend.twin_failure}")
        self._shares |= {key: (context.step, share) for key, share in found.items()}

    def _one_sided(self, context: StepContext, update: AnchoredUpdate) -> list[Key]:
        state, sides = self.state, (update.reference, update.candidate)
        lone, tracked = (
            [key for side, other in (sides, sides[::-1]) for key in side.keys(kind) if key not in other]
            for kind in (Kind.OPTIMIZER, Kind.TRACKED)
        )
        state.remarks.doubts += [Reason.ONE_SIDED_TRACKING(name=key.name) for key in tracked[:1]]
        quantized = update.candidate.facts.quantized | update.reference.facts.quantized
        if lone and (not context.terms.same_optimizer or any(key.name in quantized for key in lone)):
            entries = ", ".join(sorted({key.entry for key in lone}))
            unchecked = f"Optimizer state that only one side keeps ({entries}) was checked only through the updates."
            state.remarks.unchecked.append(unchecked)
            return []
        # A parameter that the candidate's optimizer does not hold is found anyway, as one that was not updated.
        lone = [key for key in lone if key.name in self._settings[0] and key.name in state.shared]
        nonzero = [key for side in sides for key in state.nonzero(side, [key for key in lone if key in side])]
        return list(rules.one_sided_state(lone, nonzero, update.candidate.facts.skipped))

    def _report(
        self, context: StepContext, update: AnchoredUpdate, departed: dict[Key, Rule], diagnosis: UpdateDiagnosis
    ) -> None:
        step, findings, gaps = context.step, self.state.findings, update.gaps
        cause = findings.latest(Stage.BACKWARD, step)
        cause = findings.latest(Stage.CLIPPING, step) if cause is None else cause
        if cause is not None and self._replicas_differ:  # replicas with different gradients must update differently
            findings.fold(list(departed), cause)
            for stage in (Stage.UPDATE, Stage.BACKWARD):
                findings.spoil(stage, cause, step)
            return

        def explain(new: list[Key]) -> Finding:
            if new[0] in context.settings:
                return diagnosis.explain_setting(new[0], context.settings[new[0]], self._settings)
            if departed[new[0]] is rules.parted_replicas:
                return diagnosis.explain_parted(new[0])
            return diagnosis.explain(new, self._zeros, self._settings)

        updated = {key: departed[key] for key in sorted(departed, key=state_order) if key.kind not in CARRIED}
        settings: dict[Key, Rule] = dict.fromkeys(context.settings, differing_settings)
        # Another setting explains its parameter's update, also if that departs only some steps later.
        with_settings = {key.name for key in settings}
        effects = [key for key in updated if key.name in with_settings]
        others = {key: rule for key, rule in updated.items() if key.name not in with_settings}
        findings.report(Stage.UPDATE, step, settings | others, len(gaps.keys), explain)
        if effects and (setting := findings.latest(Stage.UPDATE, step)) is not None:
            findings.fold(effects, setting)
        carried = {key: rule for key, rule in departed.items() if key.kind in CARRIED}
        if (cause := findings.latest(Stage.UPDATE, step)) is None:
            findings.report(Stage.CARRIED, step, carried, len(carried), explain)
            return
        findings.fold(list(carried), cause)  # an average of the weights departs because they do
        # Later gradients depart too if replicas now differ, or if no optimizer zeroes some parameter's gradient.
        replicas_differ = np.isfinite(gaps.rank[gaps.are(Kind.PARAMETER)]).any()
        if replicas_differ or any(key.name not in self._settings[0] for key in updated):
            findings.spoil(Stage.BACKWARD, cause, step)
