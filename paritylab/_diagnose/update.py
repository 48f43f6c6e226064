"""Explaining what the judge has found in an anchored update, or in clipping."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping

from torch import Tensor

from paritylab._core import CARRIED, STATE, Key, Kind
from paritylab._diagnose import known_causes
from paritylab._diagnose.describe import describe, plain_finding
from paritylab._diagnose.evidence import Evidence, evidence_for, others_in
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._diagnose.signatures import signature_of
from paritylab._diagnose.state import (
    per_rank_signature,
    setting_finding,
    state_order,
    state_signature,
    unheld_signature,
)
from paritylab._judge import Terms
from paritylab._judge.rules.state import Settings
from paritylab._measure import AnchoredPass, AnchoredUpdate, Snapshot, sketched
from paritylab._result import Finding

_COPIED_ELEMENTS = 1 << 22
"""The room for copies of suspects. Beyond it, only the first of each kind is copied."""


def explain_clipping(anchored: AnchoredPass, clipped: Snapshot, key: Key, limit: float) -> Finding:
    evidence = evidence_for(key, anchored.candidate, clipped, anchored.terms, limit=limit)
    signature, raw = signature_of(evidence).after("The gradient departs in clipping."), anchored.candidate
    if signature.pattern is Pattern.CONSTANT_RATIO:
        signature = signature._replace(
            advice="Check the clipping's max_norm and norm_type, and which parameters it is given."
        )
    signature = known_causes.clipping_skipped(signature, evidence, key, raw, raw)
    if not signature.known_cause:
        whole = anchored.reference if any(map(raw.is_sketch, raw.keys(Kind.GRADIENT))) else raw
        signature = known_causes.local_clipping(signature, evidence, whole, raw, key.name)
    return describe(anchored.step, key, evidence, signature)


class UpdateDiagnosis:
    def __init__(self, step: int, update: AnchoredUpdate, terms: Terms, suspects: Mapping[Key, float]) -> None:
        """It copies the `suspects` at once, since the reference's tensors are overwritten before twins can be run."""
        self._step, self._update, self._copies = step, update, dict[Key, Evidence]()
        self._weights: dict[Key, Tensor | None] = {}
        if not suspects:
            return
        sketches, room = sketched(update.reference, STATE), _COPIED_ELEMENTS
        for key in sorted(suspects, key=state_order):
            if room > 0 or not any(state_order(k) == state_order(key) and k.kind is key.kind for k in self._copies):
                start = update.origin.tensor(key)
                self._copies[key] = evidence_for(
                    key,
                    update.candidate,
                    update.reference,
                    terms,
                    limit=suspects[key],
                    start=None if start is None else start.clone(),
                    start_sketch=update.optimizer_before and update.optimizer_before.tensor(key),
                    other_sketches=functools.partial(others_in, sketches, key),
                )
                self._weights[key] = known_causes.weight_of(update.origin, key)
                room -= math.prod((update.reference if key in update.reference else update.candidate).shape(key))

    def coupled_decay(self, name: str, settings: tuple[Settings, Settings]) -> Signature | None:
        own = [side.get(name, {}) for side in settings]
        keys = (key for key in self._copies if key.name == name)
        found = (known_causes.coupled_decay(key, self._copies[key], self._weights[key], own) for key in keys)
        return next(filter(None, found), None)

    def explain_setting(self, key: Key, gap: float, settings: tuple[Settings, Settings]) -> Finding:
        found = setting_finding(self._step, key, gap, *settings)
        names = dict.fromkeys(each.name for each in self._copies)
        if known := next(filter(None, (self.coupled_decay(name, settings) for name in names)), None):
            cause = f"{found.cause} {known.cause}"
            return dataclasses.replace(found, cause=cause, advice=known.advice, known_cause=known.known_cause)
        return found

    def explain_parted(self, key: Key) -> Finding:
        signature = Signature(
            Pattern.ONE_RANK,
            "The ranks got the same gradients, and updated their replicas to different values.",
            advice="Look for random numbers in the update, as in stochastic rounding, and draw the same on all ranks.",
        )
        gaps = self._update.gaps
        return plain_finding(self._step, key, signature, gaps.error[gaps.positions[key]], 0)

    def explain(self, departed: list[Key], zeros: Collection[str], settings: tuple[Settings, Settings]) -> Finding:
        """`zeros` are gradients that the candidate has as zeros in place of None. Its `settings` come first."""
        step, key, gaps = self._step, departed[0], self._update.gaps
        if key.name in zeros and key.kind not in CARRIED:
            cause = "The reference has no gradient here and the candidate has zeros, so its optimizer steps on it."
            return plain_finding(step, key.as_kind(Kind.GRADIENT), Signature(Pattern.ZERO_FOR_NONE, cause), math.inf, 0)
        if (own := self._copies.get(key)) is None:
            error = gaps.error[gaps.positions[key]] if key in gaps.positions else math.inf
            return plain_finding(step, key, UNKNOWN, error, 0)
        if key in self._update.edited and own.replicas:
            return describe(step, key, own, per_rank_signature())
        if key.kind is Kind.PARAMETER and key.name not in settings[0] | settings[1]:
            return describe(step, key, own, unheld_signature(own))
        if known := self.coupled_decay(key.name, settings):
            return describe(step, key, own, known)
        counter = next((self._copies[other] for other in departed if other.is_counter and other in self._copies), None)
        return describe(step, key, own, state_signature(key, own, counter, settings[0]))
