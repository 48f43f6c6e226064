"""Tracing a departed loss or gradient back to its first cause: the input, a module, the loss or a gradient."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritylab._core import LOSS, Key, Kind, listed
from paritylab._diagnose.describe import describe, input_finding
from paritylab._diagnose.evidence import Evidence, evidence_for, others_in
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._diagnose.signatures import matching_factors, ratio_signature, signature_of
from paritylab._diagnose.state import carried_signature, per_rank_signature
from paritylab._judge import policy
from paritylab._measure import AnchoredPass, Meter, Variation, sketched
from paritylab._measure.modules import Call, Departure, ModuleComparison
from paritylab._measure.sums import distance
from paritylab._result import Finding

_MOST_MICROBATCHES = 16
_REPEATS = 3
_MOST_MAGNIFIED = 1000
"""A module's output that is off by less than the gradients' error over this is not what moved them."""
_ROUNDING_ONLY = 1e-4
"""An output is passed over in that way only below this error, which a less accurate kernel can cause."""
_ONE_OF_MANY_MASKS = 0.2
"""One other mask moves the gradients next to it by at least this share of what all other masks together do."""
_OUTPUT_UNEXPLAINED = 0.1
"""Many faults nearly scale an output, as any in a norm's statistics does, and half-precision noise hides the rest."""


class BackwardDiagnosis:
    """Explains what the judge has found in one backward pass. It runs an experiment only if an answer needs it."""

    def __init__(self, anchored: AnchoredPass, meter: Meter) -> None:
        self.anchored, self.meter, self.step, self.terms = anchored, meter, anchored.step, anchored.terms
        self.candidate, self.reference = anchored.candidate, anchored.reference

    @property
    def modules(self) -> ModuleComparison:
        return self.anchored.modules

    def evidence(self, key: Key, **more: Any) -> Evidence:
        return evidence_for(key, self.candidate, self.reference, self.terms, **more)

    @functools.cached_property
    def _other_weights(self) -> bool:
        return bool(self.anchored.reruns and self.anchored.reruns.weighs_differently())

    def _reproduces(self, microbatches: range, keys: list[Key]) -> bool:
        """Whether the reference comes far closer to the candidate on these of the candidate's microbatches."""
        rerun = self.anchored.rerun(Variation(microbatches=tuple(microbatches)))
        keys = [key for key in keys if rerun and all(key in side for side in (rerun, self.candidate, self.reference))]
        if rerun is None or not keys:
            return False
        now, before = (self.meter(self.candidate, side, keys).distance.sum() for side in (rerun, self.reference))
        return bool(now < 0.25 * before)

    @property
    def _other_split(self) -> bool:
        return not self.terms.same_split or self._other_weights

    def _split_explains(self, keys: list[Key]) -> bool:
        return self._other_split and self._reproduces(range(self.terms.candidate.total_microbatches), keys)

    def _split_signature(self) -> Signature:
        split, drew = self.terms.candidate, self.reference.facts.used_random
        mixing = "A layer that mixes rows, such as BatchNorm, sees only one part at a time"
        depends = "Dropout draws different masks for each part" if drew else mixing
        options = [f"engine=DDP(world_size={split.ranks})" if split.ranks > 1 else "engine=Plain()"]
        options += [f"microbatches={split.microbatches}"] * (split.microbatches > 1 or split.ranks == 1)
        like_for_like = f"reference.replace({', '.join(options)})"
        return Signature(
            Pattern.BATCH_SPLIT,
            f"The candidate splits the batch into {split.total_microbatches} parts and the reference into "
            f"{self.terms.reference.total_microbatches}. {depends}. With the same split, the reference gives the "
            "candidate's result.",
            advice=f"This is expected, and no bug. Divide the reference's batch in the same way, with {like_for_like}.",
        )

    def _microbatches(self, key: Key) -> list[list[Tensor]]:
        split, whole = self.terms.candidate, self.reference.tensor(key)
        if not 1 < split.total_microbatches <= _MOST_MICROBATCHES or whole is None:
            return []

        def microbatch(index: int) -> Tensor:
            rerun = self.anchored.rerun(Variation(microbatches=(index,)))
            values = rerun.tensor(key) if rerun else None
            return torch.zeros_like(whole) if values is None else values

        return [
            [microbatch(first + n) for n in range(split.microbatches)]
            for first in range(0, split.total_microbatches, split.microbatches)
        ]

    def _other_weights_explain(self, keys: list[Key]) -> bool:
        """Whether the whole batch's gradient is some weighted sum of its microbatches', as for a mean over tokens."""
        gradients = [k for k in keys if k.kind is Kind.GRADIENT and k in self.reference and k in self.candidate]
        if not gradients:
            return False
        evidence = self.evidence(key := max(gradients[:8], key=lambda key: np.prod(self.reference.shape(key))))
        gradients_by_part = [each for of_rank in self._microbatches(key) for each in of_rank]
        microbatches = [evidence.as_sketch(each).flatten().double().cpu() for each in gradients_by_part]
        seen, whole = (evidence.as_sketch(t).flatten().double().cpu() for t in (evidence.candidate, evidence.reference))  # type: ignore[arg-type]
        if not 0 < len(microbatches) < len(whole) / 2:
            return False
        matrix = torch.stack(microbatches, dim=1)
        best = matrix @ torch.linalg.lstsq(matrix, whole[:, None], driver="gelsd").solution[:, 0]
        return distance(best, whole) < 0.25 * distance(seen, whole)

    def _does_not_repeat(self, key: Key, limit: float) -> Signature | None:
        def once() -> Tensor | None:
            repeat = self.anchored.reruns and self.anchored.reruns.repeat_candidate()
            values = repeat.tensor(key) if repeat else None
            return None if values is None else values.clone()

        first = once()
        if self.anchored.does_not_repeat or (
            first is not None
            and any((again := once()) is not None and distance(again, first) > limit for _ in range(1, _REPEATS))
        ):
            cause = "The candidate gives different values each time that it runs this step."
            return Signature(Pattern.DOES_NOT_REPEAT, cause)
        return None

    def _as_far_as_other_masks(self, departed: Mapping[Key, float]) -> bool:
        """Whether the gradients are as far off as other masks would put them. A script cannot be rerun to show that."""
        if not self.reference.facts.used_random or not (rerun := self.anchored.rerun(Variation(other_masks=True))):
            return self.reference.facts.used_random
        keys = [key for key in departed if key.kind is Kind.GRADIENT and key in rerun and key in self.candidate]
        own, by_masks = (self.meter(side, self.reference, keys).distance for side in (self.candidate, rerun))
        # A model may draw numbers that change nothing, as for a LayerDrop rate of 0.
        return bool(((own > _ONE_OF_MANY_MASKS * by_masks) & (by_masks > _ONE_OF_MANY_MASKS * own)).any())

    def _forward_signature(self, found: Departure, evidence: Evidence, departed: Mapping[Key, float]) -> Signature:
        def lost_to(name: str) -> Signature:
            return Signature(
                Pattern.LOST_PRECISION, f"The module computes in {name}, although the run's precision is higher."
            )

        if lower := self.modules.lower_format(found.module):
            return lost_to(lower)
        if (signature := signature_of(evidence)) is not UNKNOWN:
            return signature
        for name in () if self.terms.half_compute or found.error > 0.1 else ("tf32", "fp16", "bf16"):
            if self.modules.reproduces(
                self.anchored.rerun_traces(Variation(precision=name, trace=True)), (found.module, found.call)
            ):
                return lost_to(name)
        if unrepeatable := self._does_not_repeat(*next(iter(departed.items()), (LOSS, 0.0))):
            return unrepeatable
        if found.module in self.modules.reference[0].drew_random and self._as_far_as_other_masks(departed):
            return Signature(Pattern.RANDOM_STREAM, "The module draws different random numbers than the reference's.")
        return UNKNOWN

    def in_forward(self, found: Departure, departed: Mapping[Key, float]) -> Finding:
        if stale := self.anchored.stale_module:
            return self.stale_finding(stale)
        every_microbatch = Variation(microbatches=tuple(range(self.terms.candidate.total_microbatches)), trace=True)
        split = self.anchored.rerun_traces(every_microbatch) if self._other_split else []
        by_split = self.modules.reproduces(split, (found.module, found.call))
        if by_split and self.terms.half_compute:
            # Half-precision floors can hide the first module that the split changes.
            found = next(ModuleComparison(split, self.modules.reference, self.terms).departures("outputs", []), found)
        first, (call, shown, inputs_agree) = found, self.modules.culprit(found, self.anchored.twin_traces)
        found = shown or first
        # A split also reorders the rows that an expert gets, which says nothing of the module around it.
        by_split = by_split and (shown is None or call[0] == first.module or self.modules.reproduces(split, call))
        seen, expected = torch.from_numpy(found.seen), torch.from_numpy(found.expected)
        evidence = Evidence(
            candidate=seen, reference=expected, limit=found.limit, sketched=True, most_unexplained=_OUTPUT_UNEXPLAINED
        )
        signature = self._split_signature() if by_split else self._forward_signature(found, evidence, departed)
        if call[0] != first.module:
            signature = signature if shown or by_split else UNKNOWN
        if not inputs_agree:
            signature = signature.before("Its inputs could not be compared, so the fault may be in earlier code.")
        elif call[0] != first.module:
            signature = signature.before(f"Its inputs agree, but it hands {first.module} an input that differs.")
        if call[1]:
            signature = signature.before(f"This is call {call[1] + 1} of the module.")
        if self.anchored.other_attributes and not by_split:
            differing = listed([key.label for key in self.anchored.other_attributes])
            signature = signature.before(f"These tensor attributes differ from the reference's: {differing}.")
        module = call[0] if inputs_agree else None
        return describe(self.step, Key(Kind.OUTPUT, call[0]), evidence, signature, module=module)

    def stale_finding(self, call: Call) -> Finding:
        seen, expected = (torch.from_numpy(s["outputs"][call]) for s in (self.modules.seen, self.modules.expected))
        signature = Signature(Pattern.STALE, "The module computes with its parameters of the step before.")
        evidence = Evidence(candidate=seen, reference=expected, sketched=True)
        return describe(self.step, Key(Kind.OUTPUT, call[0]), evidence, signature, module=call[0])

    def _in_loss(self, limit: float) -> Finding:
        evidence = self.evidence(LOSS, limit=limit)
        signature, seen, expected = signature_of(evidence), float(evidence.candidate), float(evidence.reference)  # type: ignore[arg-type]
        if signature.pattern is not Pattern.NON_FINITE:
            agree = ", and every module's output agrees" if self.candidate.traces else ""
            traced = self.modules.reference if agree else []
            if traced and (unlike := sorted(self.modules.sliced & traced[0].widths.keys())):
                agree = f". The outputs of {listed(unlike)} differ in width; all others agree"
            signature = UNKNOWN._replace(cause=f"The loss is {seen:.7g} against {expected:.7g}{agree}.")
            # Any two numbers have a ratio, so only a telling one is named.
            if expected and (seen == -expected or matching_factors(seen / expected, evidence.factors)):
                signature = ratio_signature(seen / expected, evidence.factors, "The candidate's loss")
        return describe(self.step, LOSS, evidence, signature)

    def _ratio_per_shard(self, departed: Mapping[Key, float]) -> Signature | None:
        """A tensor that lies within one shard shows a single ratio; one that spans several tells more."""
        held = self.candidate.layout
        spanning = (
            key for key in departed if sum(bool(h.region.start) and all(h.region.size) for h in held.get(key, ())) > 1
        )
        if (key := next(spanning, None)) is None:
            return None
        signature = signature_of(self.evidence(key, limit=departed[key]))
        return signature.before(f"That is in {key.name}.") if signature.pattern is Pattern.RATIO_PER_SHARD else None

    def _in_gradient(self, departed: Mapping[Key, float]) -> Finding:
        key, limit = next(iter(departed.items()))
        evidence = self.evidence(
            key,
            limit=limit,
            previous_sketch=self.anchored.previous and self.anchored.previous.tensor(key),
            other_sketches=lambda: others_in(sketched(self.reference, (Kind.GRADIENT,)), key),
            microbatches=lambda: self._microbatches(key),
        )
        signature, traces = signature_of(evidence), self.candidate.traces
        if signature.pattern is Pattern.CONSTANT_RATIO:
            signature = self._ratio_per_shard(departed) or signature
        found = None
        if module := self.modules.first_recomputed_differently():
            cause = f"The forward pass agrees, but {module} gives another output when it is recomputed."
            signature = Signature(Pattern.RECOMPUTED_DIFFERENTLY, cause, advice=self._recomputation_advice())
        elif traces and (found := next(self.modules.departures("gradients", self.anchored.twin_traces), None)):
            module = found.module
        recomputed = any(module in trace.recomputed for trace in traces)
        last = found and self.modules.reached_before(found)
        # A script cannot be rerun with other masks, so its error must be as large as they usually make it.
        testable = self.anchored.reruns or (found and found.error > policy.LEAST_MASK_ERROR)
        if signature is UNKNOWN and recomputed and testable and self._as_far_as_other_masks(departed):
            # Recomputation stops at the last saved tensor, so the random module's second output is never seen.
            cause = (
                f"The forward pass agrees, but the gradient goes wrong at {module}, which is recomputed with dropout."
            )
            signature = Signature(Pattern.RECOMPUTED_DIFFERENTLY, cause, advice=self._recomputation_advice())
        if signature is UNKNOWN:
            signature = self._does_not_repeat(key, limit) or signature
        if last:
            signature = signature.before(
                f"Going backward, the gradient still agrees at the output of {last}, and is wrong at the output of "
                f"{module}."
            )
        # Any later user of that output may have spoiled its gradient, so no module is shown to be at fault.
        return describe(self.step, key, evidence, signature)

    def _recomputation_advice(self) -> str:
        used = ["the generator"] * self.reference.facts.used_random + ["autocast"] * self.terms.half_compute
        restore = f"Checkpointing must restore {' and '.join(used)}. " if used else ""
        return restore + Pattern.RECOMPUTED_DIFFERENTLY.advice

    def explain(self, departed: Mapping[Key, float], error: float) -> Finding:
        """`departed` maps each key to its absolute limit, the first computed first. `error` is their typical one."""
        if other := self.anchored.other_input:
            return input_finding(self.step, other)
        least = min(error / _MOST_MAGNIFIED, _ROUNDING_ONLY)
        outputs = [] if self.anchored.less_accurate else self.anchored.departed_outputs
        if found := next((found for found in outputs if found.error > least), None):
            return self.in_forward(found, departed)
        key, limit = next(iter(departed.items()))
        if not self._split_explains(list(departed)):
            return self._in_loss(limit) if key == LOSS else self._in_gradient(departed)
        signature = self._split_signature()
        if self._other_weights or self._other_weights_explain(list(departed)):
            cause = (
                f"The losses of the {self.terms.candidate.total_microbatches} parts of the batch, combined as "
                "`loss_weight` says, do not give the loss of the whole batch. With other weights they would."
            )
            signature = Signature(Pattern.LOSS_WEIGHT, cause)
        return describe(self.step, key, self.evidence(key, limit=limit), signature)

    def _from_own_rows(self, evidence: Evidence, key: Key) -> bool:
        """Whether the first rank's value is the reference's on that rank's rows alone."""
        split, own = self.terms.candidate, self.candidate.tensor(key)
        first_rank = Variation(microbatches=tuple(range(split.microbatches)))
        rerun = self.anchored.rerun(first_rank) if split.ranks > 1 else None
        alone = rerun.tensor(key) if rerun else None
        if own is None or alone is None or evidence.reference is None:
            return False
        return distance(own, alone) < 0.25 * distance(own, evidence.reference)

    def explain_carried(self, departed: Mapping[Key, float]) -> Finding:
        def evidence(key: Key) -> Evidence:
            return self.evidence(key, limit=departed[key], start=self.anchored.origin.tensor(key))

        first = evidence(key := next(iter(departed)))
        if self._from_own_rows(first, key):
            return describe(self.step, key, first, per_rank_signature())
        if self._split_explains(list(departed)):
            return describe(self.step, key, first, self._split_signature())
        counters = {k: evidence(k) for k in departed if k in self.reference and self.reference.shape(k) in ((), (1,))}
        return describe(self.step, key, first, carried_signature(first, counters))

    def explain_overflow(self, key: Key, headroom: int) -> Finding:
        cause = (
            f"It overflowed at a loss scale of {self.candidate.facts.loss_scale:g} and the step was skipped, "
            f"but the reference stays finite at {headroom} times that scale."
        )
        return describe(self.step, key, self.evidence(key), Signature(Pattern.NON_FINITE, cause))
