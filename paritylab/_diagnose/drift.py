"""Explaining what the judge has found in two runs that are not anchored, where nothing can be rerun."""

from typing import Protocol

from paritylab._core import CARRIED, GRADIENTS, LOSS, Key, Kind
from paritylab._diagnose.describe import describe
from paritylab._diagnose.evidence import Evidence, evidence_for, others_in
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._diagnose.state import carried_signature, setting_finding, state_signature
from paritylab._judge import Terms
from paritylab._measure import Facts, Snapshot
from paritylab._result import Finding

_UNKNOWN_IN_A_RECORDING = (
    "If a lower precision is meant, declare it with `precision`. Otherwise record this step with `full_steps`, "
    "to see where in the tensor the error lies."
)


class HalfStep(Protocol):
    step: int
    terms: Terms
    candidate: Snapshot
    reference: Snapshot | None
    expected: Facts
    settings: dict[Key, float]


def explain_drift(
    backward: HalfStep, update: HalfStep, departed: dict[Key, float], before: Snapshot, now: Snapshot
) -> Finding:
    """`before` has the candidate's sketches of the step before, and `now` the reference's of this step."""
    facts, early = backward.candidate.facts, any(key.kind in (Kind.LOSS, *GRADIENTS) for key in departed)
    if update.settings and not early:
        key, gap = next(iter(update.settings.items()))
        return setting_finding(update.step, key, gap, facts.settings, backward.expected.settings)

    def evidence(key: Key) -> Evidence:
        half = backward if key.kind in (Kind.LOSS, *GRADIENTS) else update
        assert half.reference is not None
        memory = {"previous_sketch" if half is backward else "start_sketch": before.first(key)}
        others = lambda: others_in(now, key)
        return evidence_for(
            key, half.candidate, half.reference, half.terms, limit=departed[key], other_sketches=others, **memory
        )

    key = next((key for key in departed if key.kind not in CARRIED and not key.is_counter), next(iter(departed)))
    own = evidence(key)
    if key.kind in CARRIED:
        signature = carried_signature(own, {k: evidence(k) for k in departed if now.shape(k) in ((), (1,))})
    else:
        counter = next((evidence(other) for other in departed if other.is_counter and not early), None)
        signature = state_signature(key, own, counter, facts.settings)
    if signature is UNKNOWN and update.candidate.in_full:
        signature = signature._replace(advice=_UNKNOWN_IN_A_RECORDING)
    if key.kind is Kind.CLIPPED:
        signature = signature.after("The gradient departs in clipping.")
    if key.kind in GRADIENTS and facts.clipped_while_scaled and not backward.expected.clipped_while_scaled:
        signature = signature.before("The candidate clips while its gradients still carry the loss scale.")
        signature = signature._replace(advice="Call scaler.unscale_(optimizer) before clipping.")
    if key == LOSS and signature.pattern is not Pattern.NON_FINITE:
        signature = _loss_signature(own, update.terms)
    return describe(update.step, key, own, signature)


def _loss_signature(evidence: Evidence, terms: Terms) -> Signature:
    """The signature of a loss that departs. It is "unknown", since only reruns could show why."""
    values = f"The loss is {float(evidence.candidate):.7g} against {float(evidence.reference):.7g}."  # type: ignore[arg-type]
    advice = "To find the module, use `paritylab check`. For two recipes whose parameters differ, pass `convert`."
    if not terms.same_split:
        advice = (
            f"The candidate splits the batch into {terms.candidate.total_microbatches} parts and the reference into "
            f"{terms.reference.total_microbatches}. Dropout and BatchNorm depend on that, and so does a mean of the "
            "parts' means where their token counts differ: record both with the same split to rule those out."
        )
    return Signature(Pattern.UNKNOWN, values, advice=advice)
