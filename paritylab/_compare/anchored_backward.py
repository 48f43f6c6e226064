"""Judging an anchored backward pass: the loss, the gradients, and the state that the forward passes change."""

import dataclasses
import functools

import numpy as np

from paritylab._compare.backend import Attributes, Backend
from paritylab._compare.eager_twins import EagerTwins
from paritylab._compare.lazy_twins import LazyTwins
from paritylab._compare.state import OTHER_LOSSES, ComparisonState, StepContext, limits_where
from paritylab._core import CARRIED, EPSILON, LOSS, Gaps, Key, Kind, listed
from paritylab._diagnose.backward import BackwardDiagnosis
from paritylab._diagnose.folding import Rule, Stage
from paritylab._diagnose.jobs import explain_pass
from paritylab._judge import Doubt, Reason, Ruling, policy
from paritylab._judge.history import Blindness
from paritylab._judge.rules import backward as rules
from paritylab._measure import AnchoredPass, Variation
from paritylab._result import Finding


class BackwardComparator:
    def __init__(self, state: ComparisonState, backend: Backend, same_class: frozenset[str]) -> None:
        """`same_class` are the modules that have the same class, in a parent of the same class, on both sides."""
        self.state, self._backend, self._same_class = state, backend, same_class
        self._twins = (EagerTwins if backend.cheap_reruns else LazyTwins)(state, backend)
        self._blindness = Blindness()
        self._overflows: list[tuple[bool, bool]] = []
        self._judges_loss, self._doubted = True, False

    def _is_new(self, key: Key, step: int) -> bool:
        return not self.state.findings.is_known(Stage.CARRIED if key.kind in CARRIED else Stage.BACKWARD, key, step)

    def judge(self, context: StepContext, anchored: AnchoredPass) -> Attributes:
        state, was_same = self.state, self._twins.same_forward
        ruling = self._rule(anchored)
        is_attribute = ruling.gaps.are(Kind.ATTRIBUTE)
        if anchored.gaps.first_rank_only.any():
            state.remarks.unchecked.append("Buffers on ranks other than 0, where each rank keeps its own.")
        if anchored.terms.policy.half:
            state.remarks.other_inputs += anchored.unlike_inputs
        if ruling.failed.any() and anchored.random_advice and not anchored.other_input:
            state.give_up(Reason.OTHER_RANDOM_NUMBERS(advice=anchored.random_advice))
        if state.over or (context.reference and context.identical):  # equal bits are no fault, whatever the floors
            state.enter(ruling, np.zeros(len(is_attribute), dtype=bool))
        elif by_drift := self._ruling_by_drift(context, anchored, ruling):
            self._report(anchored, by_drift, rules.anchor_missed_state, was_same)
            state.give_up(Reason.HIDDEN_STATE(step=anchored.step))
        else:
            self._report(anchored, ruling, rules.beyond_floor, was_same)
            self._judge_overflow(anchored)
        return dict(zip(ruling.gaps.keys_where(is_attribute), ~ruling.failed[is_attribute]))

    def _rule(self, anchored: AnchoredPass) -> Ruling:
        gaps = anchored.gaps
        if anchored.overflowed or anchored.reference_overflowed:
            gaps = gaps.only(gaps.keys_where(~gaps.are(Kind.GRADIENT)))
        is_loss = gaps.are(Kind.LOSS)
        if not self._judges_loss:
            gaps = dataclasses.replace(gaps, distance=np.where(is_loss, 0, gaps.distance))
        is_new = ~gaps.are(Kind.ATTRIBUTE) & [self._is_new(key, anchored.step) for key in gaps.keys]

        def worth_twins(failed: np.ndarray) -> np.ndarray:
            failed = failed & is_new
            return failed & ~is_loss if failed[is_loss].any() and not anchored.same_loss_units else failed

        ruling = rules.beyond_floor(gaps, self._twins.floors(anchored, gaps, worth_twins), anchored.terms)
        alone = ruling.failed[is_loss].any() and not ruling.failed[gaps.are(Kind.GRADIENT)].any()
        has_no_say = alone or (ruling.failed[is_loss].any() and rules.loss_divided_later(gaps, anchored.terms.splits))
        if has_no_say and not anchored.same_loss_units:
            ruling, for_good = rules.loss_in_other_units(ruling)
            if for_good:
                self._judges_loss = False
                self.state.remarks.unchecked.append(OTHER_LOSSES)
        return ruling

    def _ruling_by_drift(self, context: StepContext, anchored: AnchoredPass, ruling: Ruling) -> Ruling | None:
        if not (anchored.repeats_free_run and context.was_identical and context.drift and context.reference):
            return None
        drift = context.drift.gaps
        by_drift = None if any(context.overflows) else rules.anchor_missed_state(ruling, drift, context.terms)
        if by_drift:
            anchored.reference = context.reference  # the diagnosis must look at the tensors that were judged
        return by_drift

    def _report(self, anchored: AnchoredPass, ruling: Ruling, rule: Rule, was_same: bool) -> None:
        state, gaps, step, terms = self.state, ruling.gaps, anchored.step, anchored.terms
        diagnosis, is_gradient = BackwardDiagnosis(anchored, state.meter), gaps.are(Kind.GRADIENT)
        lone = state.enter_lone(self._one_sided(anchored, bool(is_gradient.any())))
        failed = ruling.failed & ~gaps.are(Kind.ATTRIBUTE)
        state.enter(ruling, failed)
        limits = limits_where(ruling, failed) | lone
        in_order = [LOSS, *anchored.reference.keys(Kind.GRADIENT), *anchored.candidate.keys(Kind.GRADIENT)]
        departed = {key: rules.one_sided if key in lone else rule for key in in_order if key in limits}
        error = float(np.median(gaps.error[failed])) if failed.any() else 1.0

        def explain(new: list[Key]) -> Finding:
            return explain_pass(diagnosis, {key: limits[key] for key in new}, error, was_same)

        state.findings.report(Stage.BACKWARD, step, departed, is_gradient.sum(), explain)
        if not departed and self._twins.ran and rule is rules.beyond_floor and terms.half_compute:
            self._judge_outputs(diagnosis, was_same)
        self._report_carried(diagnosis, {key: limit for key, limit in limits.items() if key.kind in CARRIED})
        cleared = is_gradient & ~failed & [self._is_new(key, step) for key in gaps.keys]
        if (doubtful := self._blindness.add(ruling, cleared, terms.policy.margin)) and not self._doubted:
            self._doubted = True
            state.remarks.doubts.append(self._why_doubtful(anchored, gaps.only(doubtful[:1])))

    def _one_sided(self, anchored: AnchoredPass, gradients_count: bool) -> list[Key]:
        """Gradients that only one side has. Zeros in place of None are judged later, by their effect on the update."""
        lone, sides = list[Key](), (anchored.reference, anchored.candidate)
        for side, other in (sides, sides[::-1]):
            keys = [key for key in side.keys(Kind.GRADIENT) if key not in other and key.name in self.state.shared]
            lone += self.state.nonzero(side, keys if gradients_count or not other.keys(Kind.GRADIENT) else [])
        if any(self._is_new(key, anchored.step) for key in lone) and not anchored.same_forward:
            # Rounding can send an expert's only token elsewhere. If a twin shows that, the gradient is no finding.
            amount = EPSILON[anchored.terms.compute] * policy.POLICIES[anchored.terms.compute].wide_perturbation
            for seed in range(policy.CONFIRMING_TWINS):
                twin = anchored.rerun(Variation(seed=seed, perturbation=amount * (-1) ** seed))
                lone = [key for key in lone if twin is None or (key in twin) == (key in anchored.reference)]
                del twin  # so that two twins' gradients are never in memory together
        return lone

    def _judge_outputs(self, diagnosis: BackwardDiagnosis, was_same: bool) -> None:
        anchored = diagnosis.anchored
        if not self._is_new(LOSS, anchored.step):
            return
        report = functools.partial(self.state.findings.report, Stage.BACKWARD, anchored.step, total=1)
        if stale := rules.stale_weights(was_same, self._twins.same_forward, lambda: anchored.stale_module):
            report({LOSS: rules.stale_weights}, explain=lambda _: diagnosis.stale_finding(stale))
            return
        first = next(iter(anchored.departed_outputs), None)
        if first and rules.output_departs_alone(first.widespread, first.module in self._same_class):
            explain = lambda _: explain_pass(diagnosis, {LOSS: 0.0}, 0.0, was_same)
            report({LOSS: rules.output_departs_alone}, explain=explain)

    def _report_carried(self, diagnosis: BackwardDiagnosis, limits: dict[Key, float]) -> None:
        findings, step = self.state.findings, diagnosis.step
        if (cause := findings.latest(Stage.BACKWARD, step)) is not None and findings.spoils_forward(cause):
            findings.fold(list(limits), cause)
            return
        explain = lambda new: diagnosis.explain_carried({key: limits[key] for key in new})
        total = len(diagnosis.reference.keys(Kind.BUFFER, Kind.TRACKED))
        findings.report(Stage.CARRIED, step, dict.fromkeys(limits, rules.beyond_floor), total, explain)

    def _judge_overflow(self, anchored: AnchoredPass) -> None:
        state = self.state
        self._overflows.append((anchored.overflowed, anchored.reference_overflowed))
        if anchored.reference_overflowed and not anchored.overflowed:
            state.remarks.unchecked.append("Gradients at the steps at which only the reference overflowed in fp16.")
        if not anchored.overflowed:
            return
        headroom = policy.OVERFLOW_HEADROOM * anchored.terms.candidate.total_microbatches
        factor = headroom * anchored.candidate.facts.loss_scale / anchored.loss_scale
        if rerun := anchored.rerun(Variation(loss_scale_factor=factor)):
            spoiled = rules.needless_overflow(anchored.gaps, state.meter.norms(rerun, rerun.keys(Kind.GRADIENT)))
            explain = lambda new: BackwardDiagnosis(anchored, state.meter).explain_overflow(new[0], headroom)
            departed = dict.fromkeys(spoiled, rules.needless_overflow)
            state.findings.report(Stage.BACKWARD, anchored.step, departed, len(anchored.gaps.keys), explain)
        elif rules.keeps_overflowing(self._overflows):
            state.remarks.doubts.append(Reason.KEEPS_OVERFLOWING(step=anchored.step + 1 - policy.SKIPS_IN_A_ROW))

    def _why_doubtful(self, anchored: AnchoredPass, gaps: Gaps) -> Doubt:
        again, (key,) = anchored.rerun(Variation()), gaps.keys
        apart = self.state.meter(again, anchored.reference, [key]).distance[0] if again and key in again else 0.0
        if rules.rerun_differs(apart, gaps.distance[0]):
            return Reason.HIDDEN_STATE(step=anchored.step)
        how = "in fp32, or with a larger batch" if anchored.terms.policy.half else "in fp64, or at a larger loss"
        how += "" if again else f", and check that the {self._backend.follower} repeats itself"
        return Reason.LARGE_ERROR(step=anchored.step, name=key.name, error=gaps.error[0], how=how)

    def close(self) -> None:
        if blind := [key.name for key in self._blindness.mostly_blind()]:
            self.state.remarks.doubts.append(Reason.HIGH_FLOOR(names=listed(blind)))
        self._twins.close()
