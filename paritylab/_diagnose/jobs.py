"""Diagnosing a job's backward pass, which cannot be rerun at will: the evidence is what its ranks noted."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from paritylab._core.formats import EPSILON
from paritylab._core.keys import Key, Kind
from paritylab._diagnose.backward import BackwardDiagnosis
from paritylab._diagnose.describe import describe
from paritylab._diagnose.dropout import TRAIN_AGAIN
from paritylab._diagnose.evidence import Evidence
from paritylab._diagnose.experiments import Inputs, Variation
from paritylab._diagnose.finding import Finding
from paritylab._diagnose.inputs import Header, same_order, uneven_tokens, wrong_recorded_input
from paritylab._diagnose.modules import Departure, ModuleComparison
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._measure.reading import Reading
from paritylab._measure.sums import distance
from paritylab._measure.trace import Trace

_TAKE_BATCHES = 'If the order of the data is not in question, pass batches="taped" (--batches taped).'
_MOST = 0.9
_JUMP, _LEAST_SPLIT = 4.0, 1e-3
"""Other statistics move an output this many times as far as its input was off, and by more than a kernel can."""


def for_scripts(found: Finding) -> Finding:
    """Without the advice that only a recipe can follow."""
    advice = "result.locate() finds the code at fault. Or change one option of the command at a time."
    return replace(found, advice=advice) if found.advice == UNKNOWN.next_step else found


class NoExperiments:
    def backward(self, variation: Variation) -> Reading | None:
        return None

    def repeat_candidate(self) -> Reading | None:
        return None

    def inputs(self) -> Inputs:
        return Inputs({}, {}, [], False)


@dataclass
class JobDiagnosis(BackwardDiagnosis):
    headers: tuple[list[Header], list[Header]] = ([], [])
    """The candidate's and the reference's."""
    earlier_rows: set[int] = field(default_factory=set)
    twins: list[list[Trace]] = field(default_factory=list)
    batch_norms: frozenset[str] = frozenset()
    """Modules that take statistics over the rows of one part of the batch."""
    was_same: bool = False
    """The forward passes agreed to the bit at the step before."""
    other_streams: bool = False
    """The forward passes draw random numbers, from generators that were alike at first and no longer are."""

    @property
    def _twin_traces(self) -> list[list[Trace]]:
        return self.twins

    @functools.cached_property
    def modules(self) -> ModuleComparison:
        reference = self.base.traces if self.candidate.traces else []
        return ModuleComparison(self.candidate.traces, reference, self.terms, same_order(*self.headers))

    @functools.cached_property
    def wrong_input(self) -> Finding | None:
        return wrong_recorded_input(self.step, *self.headers, self.earlier_rows)

    @functools.cached_property
    def uneven_tokens(self) -> Signature | None:
        return uneven_tokens(*self.headers)

    def _split_batch_norm(self) -> Finding | None:
        """The first module that is far further off than all before it, if that is a BatchNorm."""
        if self.terms.same_split or not self.batch_norms:
            return None
        earlier = EPSILON[self.terms.compute] / _JUMP
        for call, seen in self.modules.seen["outputs"].items():
            ours, theirs = torch.from_numpy(seen), torch.from_numpy(self.modules.expected["outputs"][call])
            error = distance(ours, theirs) / (float(theirs.norm()) or 1)
            if call[0] in self.batch_norms and error > max(_JUMP * earlier, _LEAST_SPLIT):
                parts = self.terms.candidate.parts, self.terms.reference.parts
                signature = Signature(
                    Pattern.BATCH_SPLIT,
                    f"BatchNorm sees one part of the batch: one of {parts[0]}, and in the reference of {parts[1]}.",
                    advice="This is no fault of the wrapper. Split the batch alike, or use SyncBatchNorm.",
                )
                evidence = Evidence(
                    candidate=ours, reference=theirs, limit=earlier * float(theirs.norm()), sketched=True
                )
                return describe(self.step, Key(Kind.OUTPUT, call[0]), evidence, signature, module=call[0])
            earlier = max(earlier, error)
        return None

    def _other_mode(self, found: Finding) -> Finding | None:
        ours, theirs = ({name for rank in side for name in rank.get("evaluating", ())} for side in self.headers)
        if found.phase != "forward" or (found.tensor in ours) == (found.tensor in theirs):
            return None
        evaluates, trains = ("candidate", "reference")[:: 1 if found.tensor in ours else -1]
        cause = f"The module is in eval mode in the {evaluates}, and in training mode in the {trains}."
        return replace(found, signature=Pattern.DIFFERENT_SETTING.value, cause=cause, advice=TRAIN_AGAIN)

    def _newly_unequal(self) -> Departure | None:
        """Twins' noise hides where a half-precision forward pass begins to differ, but kernels that agreed do not."""
        if not (self.was_same and self.terms.half_compute and (call := self.modules.first_unequal())):
            return None
        seen, expected = (side["outputs"][call] for side in (self.modules.seen, self.modules.expected))
        return (
            Departure(*call, seen.ravel(), expected.ravel(), 0.0, True) if np.mean(seen != expected) > _MOST else None
        )

    def explain(self, departed: Mapping[Key, float], error: float) -> Finding:
        if found := self.wrong_input:
            return replace(found, advice=f"{found.advice} {_TAKE_BATCHES}")
        newly = self._newly_unequal()
        found = self.in_forward(newly, departed) if newly else super().explain(departed, error)
        if told := self._other_mode(found) or self._split_batch_norm():
            return told
        if found.signature != Pattern.UNKNOWN.value and not self.uneven_tokens:
            return found
        if self.uneven_tokens and found.phase != "forward":
            key, limit = next(iter(departed.items()))
            return describe(self.step, key, self._evidence(key, limit=limit), self.uneven_tokens)
        if self.other_streams and found.phase in ("forward", "loss"):
            cause = "The model draws random numbers, and the generator is in another state than the reference's."
            signature = Signature(Pattern.RANDOM_STREAM, cause)
            return replace(found, signature=signature.pattern.value, cause=cause, advice=signature.next_step)
        return found
