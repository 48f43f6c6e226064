"""What kind of difference a tensor shows. Each test asks whether one simple explanation reproduces the candidate."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from paritylab._core import EPSILON, format_of
from paritylab._core.precision import rounded
from paritylab._diagnose.evidence import Evidence
from paritylab._diagnose.patterns import UNKNOWN, Pattern, Signature
from paritylab._measure.sums import distance, norm, vectors

UNEXPLAINED = 0.03
"""An explanation may leave this share of the error unexplained, or as much as rounding could cause."""


class _PatternTests:
    def __init__(self, evidence: Evidence, candidate: Tensor, reference: Tensor) -> None:
        self.evidence, self.whole = evidence, (candidate, reference)
        self.seen, self.expected = vectors(candidate, reference)
        self.error = distance(self.seen, self.expected)
        self.most = evidence.most_unexplained * self.error
        self.slack = min(max(evidence.limit, UNEXPLAINED * self.error), self.most)

    def vector(self, tensor: Tensor) -> Tensor:
        return vectors(tensor, self.expected)[0]

    def is_explained_by(self, explanation: Tensor) -> bool:
        return distance(self.seen, self.vector(explanation)) <= self.slack

    def scale_between(self, seen: Tensor, expected: Tensor) -> float | None:
        if not (size := norm(expected)):
            return None
        ratio = float((seen * (expected / size)).sum(dtype=torch.float64)) / size
        remains = distance(seen, expected * ratio)
        return ratio if remains <= min(self.slack * max(abs(ratio), 1), self.most, 0.3 * norm(seen)) else None

    def non_finite(self) -> Signature | None:
        for one, other, whose in ((self.seen, self.expected, "its"), (self.expected, self.seen, "the reference's")):
            if count := int((~one.isfinite() & other.isfinite()).sum()):
                share = "Some" if self.evidence.sketched else f"{count}"
                total = "" if self.evidence.sketched else f" {one.numel()}"
                return Signature(Pattern.NON_FINITE, f"{share} of {whose}{total} elements are NaN or infinity.")
        return None

    def not_reduced(self) -> Signature | None:
        replicas = [self.vector(tensor) for tensor in self.evidence.replicas.values()]
        if replicas and self.evidence.with_start() is None:
            total = sum(replicas[1:], replicas[0])
            if any(distance(combined, self.expected) <= self.slack for combined in (total / len(replicas), total)):
                return Signature(Pattern.NOT_REDUCED, "The ranks disagree, but together they give the right value.")
        return None

    def one_rank(self) -> Signature | None:
        errors = {rank: distance(self.vector(t), self.expected) for rank, t in self.evidence.replicas.items()}
        wrong = [rank for rank, error in errors.items() if not error <= min(self.slack, 1e30)]
        if wrong and len(wrong) < len(errors):
            cause = f"Only {_ranks(wrong)} wrong: the replicas differ, and the others are right."
            return Signature(Pattern.ONE_RANK, cause)
        return None

    def by_shard(self) -> Signature | None:
        shape = self.whole[1].shape
        if self.evidence.sketched or self.seen.numel() != shape.numel():
            return None
        seen, expected = self.seen.view(shape), self.expected.view(shape)
        shards = {rank: (at.of(seen).reshape(-1), at.of(expected).reshape(-1)) for rank, at in self.evidence.shards}
        shards = {rank: pair for rank, pair in shards.items() if pair[1].any() or pair[0].any()}
        errors = {rank: distance(*pair) / (norm(pair[1]) or 1) for rank, pair in shards.items()}
        # A shard is right only if rounding explains it, and it is far closer than the worst for its own size.
        rounding = min(max(self.evidence.limit, 1e-4 * self.error), self.slack) / (norm(self.expected) or 1)
        wrong = [rank for rank, error in errors.items() if error > min(rounding, 0.1 * max(errors.values()))]
        if wrong and len(wrong) < len(shards):
            return Signature(Pattern.ONE_SHARD, f"Only the shard of {_ranks(wrong)} wrong; the other shards are right.")
        ratios = {rank: self.scale_between(*pair) for rank, pair in shards.items()}
        found = [ratio for ratio in ratios.values() if ratio is not None]
        noise = max(1e-4, self.evidence.limit / (norm(self.expected) or 1))
        if len(found) == len(ratios) > 1 and max(found) - min(found) > noise * max(map(abs, found)):
            listed = ", ".join(f"{ratio:.4g} on rank {rank}" for rank, ratio in ratios.items())
            return Signature(Pattern.RATIO_PER_SHARD, f"Each shard is scaled by a ratio of its own: {listed}.")
        return None

    def zero(self) -> Signature | None:
        return None if self.seen.any() else Signature(Pattern.ZERO, "It is all zeros, and the reference's is not.")

    def lost_precision(self) -> Signature | None:
        size = norm(self.expected)
        for name in () if self.evidence.sketched else ("bf16", "fp16", "tf32", "fp32"):
            fits = format_of(self.whole[0].dtype) == name or torch.equal(rounded(self.seen, name), self.seen)
            if fits and (lost := distance(rounded(self.expected, name), self.expected)):
                if self.error <= 4 * lost:
                    cause = f"Its values are rounded to {name}, although the run's precision is higher."
                    return Signature(Pattern.LOST_PRECISION, cause)
                if self.error <= 4 * EPSILON[name] * size:
                    return Signature(
                        Pattern.LOST_PRECISION, f"It was computed in {name}, although the run's precision is higher."
                    )
        return None

    def scaled(self) -> Signature | None:
        ratio = self.scale_between(self.seen, self.expected) if self.seen.numel() > 1 else None
        return None if ratio is None else ratio_signature(ratio, self.evidence.factors, "The candidate's value")

    def changed_wrongly(self) -> Signature | None:
        if (known := self.evidence.with_start()) is None:
            return None
        seen, expected, start = vectors(*known)
        change, expected_change = seen - start, expected - start
        # Sketches of one tensor that were summed in another order differ by a rounding.
        if norm(change) <= (self.evidence.start is None) * min(4 * EPSILON["fp32"] * norm(start), self.slack):
            return Signature(Pattern.STALE, "It did not change in this step, and the reference's did.")
        ratio = self.scale_between(change, expected_change)
        if ratio is not None and abs(ratio - 2) < 1e-3:
            return Signature(Pattern.APPLIED_TWICE, "Its change in this step is exactly twice the reference's.", ratio)
        if ratio is not None and start.any():
            return ratio_signature(ratio, self.evidence.factors, "Its change in this step")._replace(of_change=True)
        return None

    def _sketch_is(self, explanation: Tensor) -> bool:
        seen = self.evidence.as_sketch(self.whole[0])
        return seen.shape == explanation.shape and distance(seen, explanation) <= self.slack

    def stale(self) -> Signature | None:
        previous, expected = self.evidence.previous_sketch, self.evidence.as_sketch(self.whole[1])
        if previous is None or previous.shape != expected.shape:
            return None
        if self._sketch_is(previous):
            return Signature(Pattern.STALE, "It equals the value of the step before.")
        if self._sketch_is(previous.to(expected) + expected):
            return Signature(Pattern.STALE, "It equals the right value plus that of the step before.")
        return None

    def equal_to_another(self) -> Signature | None:
        seen = self.evidence.as_sketch(self.whole[0])
        for name, other in self.evidence.other_sketches().items() if self.seen.numel() > 1 else ():
            if distance(seen, other) <= min(self.slack, 0.1 * norm(seen)):
                cause = f"It holds the values that belong to {name}."
                return Signature(Pattern.EQUAL_TO_ANOTHER_TENSOR, cause, other=name)
        return None

    def permuted(self) -> Signature | None:
        if self.evidence.sketched or self.error < 0.05 * norm(self.expected):
            return None
        # Any two large samples of one distribution look alike once sorted, so the slack does not apply.
        gap = distance(self.seen.sort().values, self.expected.sort().values)
        if gap <= min(max(self.evidence.limit, 1e-6 * self.error), 0.02 * self.error):
            return Signature(Pattern.PERMUTED, "It has the right values in the wrong places.")
        return None

    def partial_batch(self) -> Signature | None:
        by_rank = [list(map(self.vector, of_rank)) for of_rank in self.evidence.microbatches()]
        ranks, microbatches = len(by_rank), len(by_rank[0]) if by_rank else 0
        for rank, of_rank in enumerate(by_rank if ranks > 1 else ()):
            own = sum(of_rank[1:], of_rank[0])
            if self.is_explained_by(own * ranks) or self.is_explained_by(own):
                return Signature(Pattern.NOT_REDUCED, f"It is rank {rank}'s own gradient, not the mean over ranks.")
        for index in range(microbatches if microbatches > 1 else 0):
            alone = torch.stack([of_rank[index] for of_rank in by_rank]).sum(0)
            if self.is_explained_by(alone) or self.is_explained_by(alone * microbatches):
                return Signature(Pattern.ONE_MICROBATCH, f"It is the gradient of microbatch {index} alone.")
        return None


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]} is" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} are"


def matching_factors(ratio: float, factors: Mapping[str, float]) -> list[str]:
    named = [each for name, f in factors.items() for each in ((f"the {name}", f), (f"one over the {name}", 1 / f))]
    return [name for name, value in named if value != 1 and math.isclose(ratio, value, rel_tol=0.01)]


def ratio_signature(ratio: float, factors: Mapping[str, float], subject: str) -> Signature:
    if abs(ratio + 1) < 0.02:
        return Signature(Pattern.SIGN_FLIPPED, f"{subject} is the reference's with the opposite sign.", ratio)
    matches = matching_factors(ratio, factors)
    known = f", which equals {' and '.join(matches)}" if matches else ""
    return Signature(Pattern.CONSTANT_RATIO, f"{subject} is {ratio:.5g} times the reference's{known}.", ratio)


def signature_of(evidence: Evidence) -> Signature:
    if evidence.candidate is None:
        return Signature(Pattern.MISSING, "The candidate has none, and the reference has one.")
    if evidence.reference is None:
        return Signature(Pattern.EXTRA, "The candidate has one, and the reference has none.")
    if evidence.candidate.shape != evidence.reference.shape:
        shapes = f"{list(evidence.candidate.shape)}, and the reference's is {list(evidence.reference.shape)}"
        return Signature(Pattern.UNKNOWN, f"Its shape is {shapes}.")
    tests = _PatternTests(evidence, evidence.candidate, evidence.reference)
    # The more specific an explanation is, the earlier it is tried.
    by_place = tests.one_rank, tests.non_finite, tests.not_reduced, tests.zero, tests.by_shard
    by_value = tests.lost_precision, tests.scaled, tests.changed_wrongly, tests.stale, tests.equal_to_another
    for test in (*by_place, *by_value, tests.permuted, tests.partial_batch):
        if signature := test():
            return signature
    return UNKNOWN
