"""Signatures of state that has departed: parameters, the optimizer's entries and settings, buffers."""

from collections.abc import Mapping

from paritylab._core import Key, Kind
from paritylab._diagnose.describe import plain_finding
from paritylab._diagnose.evidence import Evidence
from paritylab._diagnose.patterns import Pattern, Signature
from paritylab._diagnose.signatures import signature_of
from paritylab._judge.policy import SAME_SETTING
from paritylab._judge.rules.state import Settings
from paritylab._measure.sums import distance, norm, vectors
from paritylab._result import Finding


def setting_finding(step: int, key: Key, gap: float, candidate: Settings, reference: Settings) -> Finding:
    seen, expected = (settings[key.name][key.entry] for settings in (candidate, reference))
    cause = f"{key.entry} is {seen!r} in the candidate and {expected!r} in the reference."
    return plain_finding(step, key, Signature(Pattern.DIFFERENT_SETTING, cause), gap, SAME_SETTING)


def per_rank_signature() -> Signature:
    return Signature(
        Pattern.BATCH_SPLIT,
        "Each rank updates it from its own rows, and the reference from all of them.",
        advice=(
            "Reduce it over the ranks if it should describe the whole batch. Otherwise split the reference's batch "
            "in the same way."
        ),
    )


def carried_signature(first: Evidence, counters: Mapping[Key, Evidence]) -> Signature:
    """A counter that doubled explains the running averages beside it."""
    for key, evidence in counters.items():
        if signature_of(evidence).pattern is Pattern.APPLIED_TWICE:
            cause = f"It was updated twice in this step: {key.label} advanced twice as far."
            return Signature(Pattern.APPLIED_TWICE, cause)
    return signature_of(first)


def _counter_signature(counter: Evidence) -> Signature | None:
    """What a step counter says about the state beside it."""
    if counter.candidate is None or counter.reference is None:
        return None
    seen, right = float(counter.candidate), float(counter.reference)
    before = float(known[2]) if (known := counter.with_start()) else 0.0
    if seen - before == 2 * (right - before):
        return Signature(Pattern.APPLIED_TWICE, "The optimizer stepped twice: its counter advanced by two.")
    if seen < before or (seen == 1 and right > 1):
        return Signature(Pattern.MISSING, f"The state was reset: its counter is {seen:g} in place of {right:g}.")
    return None


def _took_gradient_twice(evidence: Evidence, momentum: object) -> Signature | None:
    if not isinstance(momentum, float) or not momentum or (known := evidence.with_start()) is None:
        return None
    seen, once, start = vectors(*known)
    if distance(seen, once * momentum + (once - start * momentum)) < 0.03 * distance(seen, once):
        return Signature(Pattern.APPLIED_TWICE, "The optimizer stepped twice on the same gradient.")
    return None


def _lies_along_start(evidence: Evidence) -> bool:
    """Decay takes a share of the weight as it was, which is not that of the new one if the step was long."""
    if (known := evidence.with_start()) is None:
        return True
    seen, expected, start = vectors(*known)
    error = (seen - expected).double()
    along = start * (error.dot(start.double()) / (norm(start) ** 2 or 1))
    return distance(error, along) <= max(0.1 * norm(error), evidence.limit)


def state_signature(key: Key, evidence: Evidence, counter: Evidence | None, settings: Settings) -> Signature:
    """`counter` is of a step counter that departed too, and `settings` are the candidate's."""
    told = _counter_signature(counter) if counter else None
    if key.is_counter and told and told.pattern is Pattern.MISSING:
        told = None  # the moments would have come first, so they were not reset
    if key.kind is Kind.OPTIMIZER:
        told = told or _took_gradient_twice(evidence, settings.get(key.name, {}).get("momentum"))
    signature = told or signature_of(evidence)
    if told or key.kind is not Kind.PARAMETER:
        return signature
    if signature.pattern is Pattern.STALE:
        held = "Its update is missing" if key.name in settings else "The optimizer does not hold this parameter"
        return Signature(Pattern.NOT_UPDATED, f"{held}: it did not change, and the reference's did.")
    share = (signature.ratio or 0) - 1
    scaled = signature.pattern is Pattern.CONSTANT_RATIO and not signature.of_change
    if scaled and abs(share) < 0.05 and _lies_along_start(evidence):
        return Signature(
            Pattern.WEIGHT_DECAY,
            f"Its update differs from the reference's by {share:.3g} times the weight, as other weight decay would "
            "make it.",
        )
    return signature


def unheld_signature(evidence: Evidence) -> Signature:
    """The signature of a parameter that neither side's optimizer holds, such as a weight average."""
    signature = signature_of(evidence)
    if signature.pattern is Pattern.APPLIED_TWICE:  # nothing counts its updates, so a doubled rate looks the same
        signature = Signature(Pattern.CONSTANT_RATIO, "Its change is 2 times the reference's.", 2.0, of_change=True)
    elif signature.pattern is Pattern.STALE:
        signature = Signature(Pattern.NOT_UPDATED, "It did not change, and the reference's did.")
    advice = "No optimizer holds it: check the code that writes it, such as an average's decay or a copy's period."
    return signature._replace(advice=advice)


def state_order(key: Key) -> tuple[bool, bool]:
    """A moment says more than the parameter that it moves, and than its step counter."""
    return key.kind is not Kind.OPTIMIZER, key.is_counter
