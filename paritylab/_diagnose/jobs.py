"""Further explanations for a job's backward pass, which cannot be rerun at will. They rest on what its ranks noted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from paritylab._core import EPSILON, Key, Kind, listed
from paritylab._diagnose import known_causes
from paritylab._diagnose.backward import BackwardDiagnosis
from paritylab._diagnose.describe import describe, input_finding, uneven_signature
from paritylab._diagnose.dropout import TRAIN_AGAIN
from paritylab._diagnose.evidence import Evidence
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._measure import AnchoredPass
from paritylab._measure.anchored import JobNotes
from paritylab._measure.modules import Departure
from paritylab._measure.sums import distance
from paritylab._result import Finding

_TAKE_BATCHES = 'To ignore which rows are drawn and compare the rest, pass batches="taped" (--batches taped).'
_MOST = 0.9
_JUMP, _LEAST_SPLIT = 4.0, 1e-3
"""Other batch statistics move an output this many times as far as its input was off, and more than a kernel can."""


def for_scripts(found: Finding) -> Finding:
    """The finding, without the advice that only a recipe can follow."""
    advice = "result.locate() (--locate) finds the line of code."
    return replace(found, advice=advice) if found.advice == UNKNOWN.next_step else found


def with_stale_weights(found: Finding, names: Sequence[str]) -> Finding:
    """For a finding in the passes that follow a step after which only the candidate's weights were not its masters'."""
    cause = f"After the step before, the model's {listed(names)} did not hold the values of the master weights."
    advice = "Check the copy from the optimizer's master weights back into the model."
    return replace(found, signature=Pattern.STALE.value, cause=cause, advice=advice)


def _split_batch_norm(anchored: AnchoredPass, job: JobNotes) -> Finding | None:
    """The first module that is far further off than all before it, if that is a BatchNorm."""
    terms, modules = anchored.terms, anchored.modules
    earlier = EPSILON[terms.compute] / _JUMP
    for call, output in modules.seen["outputs"].items() if job.batch_norms and not terms.same_split else ():
        seen, expected = torch.from_numpy(output), torch.from_numpy(modules.expected["outputs"][call])
        error = distance(seen, expected) / (float(expected.norm()) or 1)
        if call[0] in job.batch_norms and error > max(_JUMP * earlier, _LEAST_SPLIT):
            counts = terms.candidate.total_microbatches, terms.reference.total_microbatches
            signature = Signature(
                Pattern.BATCH_SPLIT,
                f"BatchNorm sees one part of the batch: one of {counts[0]}, and in the reference of {counts[1]}.",
                advice=(
                    "This difference is expected, and no bug. Split the batch in the same way in both, or use "
                    "SyncBatchNorm."
                ),
            )
            limit = earlier * float(expected.norm())
            evidence = Evidence(candidate=seen, reference=expected, limit=limit, sketched=True)
            return describe(anchored.step, Key(Kind.OUTPUT, call[0]), evidence, signature, module=call[0])
        earlier = max(earlier, error)
    return None


def _other_mode(found: Finding, job: JobNotes) -> Finding | None:
    in_eval = [any(found.tensor in rank.get("evaluating", ()) for rank in side) for side in job.headers]
    if found.phase != "forward" or in_eval[0] == in_eval[1]:
        return None
    evaluates, trains = ("candidate", "reference")[:: 1 if in_eval[0] else -1]
    cause = f"The module is in eval mode in the {evaluates}, and in training mode in the {trains}."
    return replace(found, signature=Pattern.DIFFERENT_SETTING.value, cause=cause, advice=TRAIN_AGAIN)


def _newly_unequal(anchored: AnchoredPass) -> Departure | None:
    """If half-precision forward passes agreed until now, the first output to differ shows the fault, however little."""
    if not (anchored.terms.half_compute and (call := anchored.modules.first_unequal())):
        return None
    seen, expected = (side["outputs"][call] for side in (anchored.modules.seen, anchored.modules.expected))
    return Departure(*call, seen.ravel(), expected.ravel(), 0.0, True) if np.mean(seen != expected) > _MOST else None


def _with_known_cause(found: Finding, anchored: AnchoredPass, job: JobNotes, evidence: Evidence) -> Finding:
    key, sides = Key(Kind.GRADIENT, found.tensor), (anchored.candidate, anchored.reference)
    signature = Signature(Pattern(found.signature), found.cause)
    if anchored.terms.one_clips and anchored.terms.reference.clips:
        signature = known_causes.clipping_skipped(signature, evidence, key, anchored.candidate, job.unclipped())
    if not signature.known_cause and anchored.origin:
        settings = [side.facts.settings.get(key.name, {}) for side in sides]
        weight = known_causes.weight_of(anchored.origin, key)
        signature = known_causes.coupled_decay(key, evidence, weight, settings) or signature
    told: Any = {"signature": signature.pattern.value, "cause": signature.cause, "advice": signature.advice}
    return replace(found, known_cause=signature.known_cause, **told) if signature.known_cause else found


def explain_pass(diagnosis: BackwardDiagnosis, departed: Mapping[Key, float], error: float, was_same: bool) -> Finding:
    """As `diagnosis.explain`, with a job's notes if there are any. `was_same`: the forward passes agreed until now."""
    anchored, job = diagnosis.anchored, diagnosis.anchored.job
    if job is None:
        return diagnosis.explain(departed, error)
    if anchored.other_input:
        found = input_finding(anchored.step, anchored.other_input)
        return replace(found, advice=f"{found.advice} {_TAKE_BATCHES}")
    newly = _newly_unequal(anchored) if was_same or job.was_equal else None
    found = diagnosis.in_forward(newly, departed) if newly else diagnosis.explain(departed, error)
    if told := _other_mode(found, job) or _split_batch_norm(anchored, job):
        return told
    if (uneven := anchored.uneven_tokens) and found.phase != "forward":
        key, limit = next(iter(departed.items()))
        odd, even = job.headers if uneven[0] == "candidate" else job.headers[::-1]
        signature = known_causes.mean_of_means(uneven_signature(*uneven), odd, even, anchored.terms.compute)
        return describe(anchored.step, key, diagnosis.evidence(key, limit=limit), signature)
    if (key := Key(Kind.GRADIENT, found.tensor)) in departed and found.phase == key.kind.phase:
        found = _with_known_cause(found, anchored, job, diagnosis.evidence(key, limit=departed[key]))
        if anchored.terms.one_clips and not found.known_cause:
            side = "reference" if anchored.terms.reference.clips else "candidate"
            note = f"Only the {side} calls a known clipping function, so gradients were compared after any clipping."
            found = replace(found, cause=f"{found.cause} {note}")
    if found.signature != Pattern.UNKNOWN.value:
        return found
    if job.other_streams and found.phase in ("forward", "loss"):
        cause = "The model draws random numbers, and the generator is in another state than the reference's."
        advice = Pattern.RANDOM_STREAM.advice
        return replace(found, signature=Pattern.RANDOM_STREAM.value, cause=cause, advice=advice)
    return found
