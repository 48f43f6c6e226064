"""Well-known mistakes. Each is named only if making it in the reference's values gives the candidate's."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paritylab._core import EPSILON, Key, Kind
from paritylab._diagnose.evidence import Evidence, whole_sketch
from paritylab._diagnose.patterns import Pattern, Signature
from paritylab._diagnose.signatures import UNEXPLAINED
from paritylab._judge import policy
from paritylab._judge.rules.inputs import Header
from paritylab._measure import Snapshot
from paritylab._measure.sums import distance, norm, vectors
from paritylab._result import Finding

LOCAL_NORM = "local clipping norm"
_CLIP_EPSILON = 1e-6
"""What `clip_grad_norm_` adds to the norm."""


def _sketch_in(snapshot: Snapshot, key: Key) -> Tensor | None:
    if key not in snapshot:
        return None
    values = snapshot.fetch([key])[key].values
    return (values if snapshot.is_sketch(key) else whole_sketch(values)).clone()


def _sketches(evidence: Evidence) -> tuple[Tensor, Tensor] | None:
    seen, expected = evidence.candidate, evidence.reference
    if seen is None or expected is None or seen.shape != expected.shape:
        return None
    return evidence.as_sketch(seen), evidence.as_sketch(expected)


def _reproduces(evidence: Evidence, explanation: Tensor | None) -> bool:
    """`explanation` is a sketch."""
    if explanation is None or not (both := _sketches(evidence)) or both[0].numel() != explanation.numel():
        return False
    seen, expected, explained = vectors(*both, explanation)
    error = distance(seen, expected)
    return distance(seen, explained) <= min(max(UNEXPLAINED * error, evidence.limit), error / 4)


def _ratio(seen: Tensor, expected: Tensor) -> float:
    seen, expected = (each.double() for each in vectors(seen, expected))
    return float(seen.dot(expected)) / (norm(expected) ** 2 or 1)


def mean_of_means(signature: Signature, uneven: list[Header], even: list[Header], unit: str) -> Signature:
    """With the `even` side's weight for each token, the other side's microbatches must give the same loss."""
    shares = [weight * count for rank in uneven for weight, count in rank["tokens"] if count]
    if max(shares) > (1 + policy.EVEN_WEIGHTS) * min(shares):
        cause = "One side gives the tokens of its microbatches or ranks unequal weights, and the other does not."
        return signature._replace(cause=cause, advice="Check what each microbatch's loss is divided by.")
    parts = [zip(rank.get("tokens", ()), rank.get("part_losses", ())) for rank in uneven]
    weight = next(weight for rank in even for weight, count in rank["tokens"] if count) / len(even)
    reweighted = sum(loss * weight / own for of_rank in parts for (own, count), loss in of_rank if count)
    seen, expected = (sum(sum(rank.get("part_losses", ())) for rank in side) / len(side) for side in (uneven, even))
    gap, remains = abs(seen - expected), abs(reweighted - expected)
    if not (seen and expected and remains < min(gap / 4, max(UNEXPLAINED * gap, 8 * EPSILON[unit] * abs(expected)))):
        return signature
    proved = "This is a mean of means: the two losses agree once all tokens are given equal weights."
    return signature.before(proved)._replace(known_cause="mean of means")


def clipping_skipped(signature: Signature, evidence: Evidence, key: Key, seen: Snapshot, raw: Snapshot) -> Signature:
    """`seen` has the candidate's gradients. Clipping by value may leave some of them alone, so all must fit."""
    if not (both := _sketches(evidence)) or not _reproduces(evidence, _sketch_in(raw, key.as_kind(Kind.GRADIENT))):
        return signature
    pairs = ((_sketch_in(seen, own), _sketch_in(raw, own.as_kind(Kind.GRADIENT))) for own in seen.keys(key.kind))
    sizes = [
        (distance(*vectors(a, b)), norm(b)) for a, b in pairs if a is not None and b is not None and a.shape == b.shape
    ]
    remains, total = (math.hypot(*each) for each in zip(*sizes))
    allowed = max(UNEXPLAINED * distance(*vectors(*both)), evidence.limit) / (norm(both[0]) or 1)
    if not remains < allowed * total:
        return signature
    return signature._replace(
        cause="The candidate's gradients are not clipped: they are those that the reference has before clipping.",
        advice=(
            "Clip between backward() and step(), and check max_norm. If you keep model.parameters() in a variable, "
            "make it a list: an iterator is empty after its first use."
        ),
        known_cause="clipping skipped",
    )


def local_clipping(signature: Signature, evidence: Evidence, raw: Snapshot, split: Snapshot, name: str) -> Signature:
    """`raw` has the gradients before clipping. `split` is the candidate's snapshot, which says who holds what."""
    keys, own = split.keys(Kind.GRADIENT), Key(Kind.GRADIENT, name)
    holders = {key: split.regions(key) for key in keys}
    is_split = any(not region.whole for each in holders.values() for _, region in each)
    is_split |= len({frozenset(rank for rank, _ in each) for each in holders.values()}) > 1
    if not is_split or own not in holders or not (both := _sketches(evidence)):
        return signature
    if any(key not in raw or raw.is_sketch(key) for key in keys):
        return signature
    squares, total = defaultdict[int, float](float), 0.0
    for key in keys:
        values = raw.fetch([key])[key].values.contiguous()
        total += norm(values) ** 2
        for rank, region in holders[key]:
            squares[rank] += norm(region.of(values)) ** 2
    values = raw.fetch([own])[own].values.contiguous()
    limit = _ratio(both[1], whole_sketch(values)) * (math.sqrt(total) + _CLIP_EPSILON)
    clipped = values.to(torch.float64, copy=True)
    for region, rank in {region: rank for rank, region in reversed(holders[own])}.items():
        region.of(clipped).mul_(min(1, limit / (math.sqrt(squares[rank]) + _CLIP_EPSILON)))
    if not _reproduces(evidence, whole_sketch(clipped)):
        return signature
    rank = holders[own][0][0]
    return signature._replace(
        cause=f"Each rank clips by the norm of its own gradients ({math.sqrt(squares[rank]):.4g} on rank {rank}), and "
        f"not by that of the whole model ({math.sqrt(total):.4g}).",
        advice="Add up the squared norms over all shards and stages before clipping, or use the wrapper's own method.",
        known_cause=LOCAL_NORM,
    )


def _coupled(side: str, rate: float) -> Signature:
    other = "reference" if side == "candidate" else "candidate"
    return Signature(
        Pattern.WEIGHT_DECAY,
        f"The {side} adds {rate:.4g} times the weight to the gradient (coupled decay, as in Adam), and the {other} "
        "shrinks the weight itself (decoupled decay, as in AdamW).",
        advice="Use the same kind of weight decay on both sides. With DeepSpeed, check adam_w_mode.",
        known_cause="coupled weight decay",
    )


def weight_of(origin: Snapshot, key: Key) -> Tensor | None:
    """A sketch of the parameter as the step began, for the keys whose errors weight decay could explain."""
    fits = key.kind is Kind.GRADIENT or (key.kind is Kind.OPTIMIZER and key.entry in ("exp_avg", "momentum_buffer"))
    return _sketch_in(origin, key.as_kind(Kind.PARAMETER)) if fits else None


def coupled_decay(
    key: Key, evidence: Evidence, weight: Tensor | None, settings: Sequence[Mapping[str, Any]]
) -> Signature | None:
    """For a gradient or a first moment. `settings` are those of its parameter, the candidate's first."""
    if weight is None or not (both := _sketches(evidence)) or weight.numel() != both[1].numel():
        return None
    rates = [each.get("weight_decay") or 0.0 for each in settings]
    for side, sign, own, rate in (("candidate", 1, settings[0], rates[1]), ("reference", -1, settings[1], rates[0])):
        share = 1 - own["betas"][0] if key.entry == "exp_avg" and own.get("betas") else 1
        if rate and _reproduces(evidence, both[1].reshape(-1) + weight.to(both[1]).reshape(-1) * (sign * share * rate)):
            is_decoupled = settings[side == "candidate"].get("decoupled_weight_decay", key.entry != "momentum_buffer")
            return _coupled(side, rate) if is_decoupled else None
    return None


def _same(seen: Sequence[float], expected: Sequence[float]) -> bool:
    return all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(seen, expected))


def with_scheduler_rate(finding: Finding, seen: Sequence[float], expected: Sequence[float]) -> Finding:
    """`seen` and `expected` are the two sides' learning rates from step 0 on."""
    how = (
        "stays at the reference's first one" if len({*expected}) > 2 and _same(seen, [expected[0]] * len(seen)) else ""
    )
    for times in range(2, len(seen)):
        faster, slower = expected[::times], [expected[step // times] for step in range(len(seen))]
        if not how and len({*faster}) > 2 and _same(seen, faster):
            how = f"at each step is the reference's at {times} times that step"
        if not how and len({*slower}) > 1 and len(seen) > times + 1 and _same(seen, slower):
            how = f"moves along the reference's schedule only once in {times} steps"
    if not how:
        return finding
    return dataclasses.replace(
        finding,
        cause=f"{finding.cause} The candidate's schedule runs at another rate: its learning rate {how}.",
        advice="Step the scheduler once for each optimizer step, not for each microbatch, process or epoch. If you "
        "do, check the number of steps that the schedule was built for.",
        known_cause="scheduler rate",
    )
