"""One departed tensor, fetched whole, with what else may explain it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paritylab._core import Key
from paritylab._judge import Terms
from paritylab._measure import Snapshot, derived
from paritylab._measure.sketch import as_real, sketch
from paritylab._measure.sums import distance
from paritylab._state import Region, Shard


def whole_sketch(tensor: Tensor) -> Tensor:
    return sketch(as_real(Shard(tensor, Region(tuple(tensor.shape)))))


@dataclass(kw_only=True)
class Evidence:
    candidate: Tensor | None
    reference: Tensor | None
    limit: float = 0.0
    """The absolute distance that rounding explains."""
    most_unexplained: float = 0.5
    """The share of the error that a signature may put down to rounding."""
    replicas: Mapping[int, Tensor] = field(default_factory=dict)
    shards: list[tuple[int, Region]] = field(default_factory=list)
    factors: Mapping[str, float] = field(default_factory=dict)
    """Numbers that a ratio might equal, by what they are."""
    sketched: bool = False
    """The tensors above are sketches or projections, whose elements mean nothing one by one."""
    start: Tensor | None = None
    """For state, its value before the step. The change is then examined too."""
    start_sketch: Tensor | None = None
    """A sketch of the value before the step, where the value itself was not kept."""
    previous_sketch: Tensor | None = None
    """For a gradient: a sketch of the candidate's gradient at the step before."""
    other_sketches: Callable[[], Mapping[str, Tensor]] = dict
    """Sketches of the reference's other tensors of this kind."""
    microbatches: Callable[[], list[list[Tensor]]] = list
    """The reference's weighted gradient on each of the candidate's microbatches, by rank."""

    def as_sketch(self, tensor: Tensor) -> Tensor:
        return tensor if self.sketched else whole_sketch(tensor)

    def with_start(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The candidate, the reference and the start, all in the form in which the start is known."""
        seen, expected, start = self.candidate, self.reference, self.start
        if seen is None or expected is None:
            return None
        if start is None and self.start_sketch is not None:
            seen, expected, start = self.as_sketch(seen), self.as_sketch(expected), self.start_sketch
        return (seen, expected, start) if start is not None and start.shape == expected.shape else None


def factors_of(terms: Terms, loss_scale: float) -> dict[str, float]:
    split = terms.candidate
    factors = {"world size": split.ranks, "microbatch count": split.microbatches, "loss scale": loss_scale}
    if min(split.ranks, split.microbatches) > 1:
        factors["world size times the microbatch count"] = split.total_microbatches
    return factors


def evidence_for(key: Key, candidate: Snapshot, reference: Snapshot, terms: Terms, **more: Any) -> Evidence:
    """Copies the tensor, so that it outlives the snapshots. A recording gives whole tensors where it has them."""
    sketched = candidate.in_full is not None or candidate.is_sketch(key) or reference.is_sketch(key)
    factors = factors_of(terms, candidate.facts.loss_scale)
    if candidate.in_full and reference.in_full and key in candidate.in_full and key in reference.in_full:
        candidate, reference, sketched = candidate.in_full, reference.in_full, False
    if candidate.is_sketch(key) or reference.is_sketch(key):  # a follower keeps only some tensors whole
        candidate, reference = (
            derived.sketched(side.only([key] * (key in side)), [key.kind]) for side in (candidate, reference)
        )
        if (start := more.get("start")) is not None:
            more["start"] = whole_sketch(start)
    actual, wanted = candidate.fetch([key]).get(key), reference.fetch([key]).get(key)
    seen, expected = (whole.values if whole else None for whole in (actual, wanted))
    # Ranks may differ where the reference's do, as in BatchNorm's statistics.
    differing = actual.replicas if actual and not (wanted and wanted.replicas) else {}
    replicas = {rank: each.clone() for rank, each in differing.items()}
    if replicas and expected is not None:
        seen = max(replicas.values(), key=lambda tensor: distance(tensor, expected))
    seen = seen if seen is None or replicas else seen.clone()
    more |= {"replicas": replicas, "shards": actual.shards if actual else [], "factors": factors, "sketched": sketched}
    return Evidence(candidate=seen, reference=None if expected is None else expected.clone(), **more)


def others_in(sketches: Snapshot, key: Key) -> dict[str, Tensor]:
    alike = [other for other in sketches.keys(key.kind) if other != key]
    return {other.label: whole.values for other, whole in sketches.fetch(alike).items()}
