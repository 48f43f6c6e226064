"""The numbers that measuring hands to the judge."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paritylab._core.keys import Key, Kind


def relative(values: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """`values / norms`; absolute where the norm is zero."""
    return values / np.where(norms > 0, norms, 1.0)


@dataclass(frozen=True)
class Gaps:
    """An entry for each key. Where only one side is finite, or shapes differ, the distance is infinite."""

    keys: list[Key]
    distance: np.ndarray
    norm: np.ndarray
    """The norm of the reference's tensor."""
    count: np.ndarray
    peak: np.ndarray
    """The largest absolute difference."""
    span: np.ndarray
    """The norm of what the slope is taken along: the reference's tensor, or its change in this step."""
    slope: np.ndarray
    """The share of the span by which the candidate overshoots."""
    aligned: np.ndarray
    """The length of the reference's tensor along the span."""
    excess: np.ndarray
    """For each rtol asked for, an atol with which torch.allclose passes."""
    rank: np.ndarray
    """The rank whose replica is furthest off; NaN where the candidate's replicas agree."""
    first_rank_only: np.ndarray
    """The reference's own replicas differ, so only the lowest rank's was compared."""
    candidate_finite: np.ndarray
    reference_finite: np.ndarray

    @classmethod
    def of(cls, keys: Sequence[Key], **columns: object) -> "Gaps":
        """Columns that are left out describe finite tensors that agree."""
        given = {"distance": 0.0, "norm": 1.0, "count": 1.0, "slope": 0.0, "aligned": 0.0, "rank": np.nan} | columns
        given = {"peak": given["distance"], "span": given["norm"], "first_rank_only": False} | given
        given = {"candidate_finite": True, "reference_finite": True} | given
        filled = {name: np.broadcast_to(value, len(keys)) for name, value in given.items()}  # type: ignore[call-overload]
        return cls(list(keys), excess=np.empty((len(keys), 0)), **filled)

    @functools.cached_property
    def error(self) -> np.ndarray:
        return relative(self.distance, self.norm)

    @functools.cached_property
    def residual(self) -> np.ndarray:
        """The distance that remains once the slope is taken out."""
        return np.sqrt(np.maximum(self.distance**2 - (self.slope * self.span) ** 2, 0))

    @functools.cached_property
    def positions(self) -> dict[Key, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def are(self, *kinds: Kind) -> np.ndarray:
        return np.array([key.kind in kinds for key in self.keys], dtype=bool)

    def keys_where(self, chosen: np.ndarray) -> list[Key]:
        return [self.keys[position] for position in np.flatnonzero(chosen)]

    def only(self, keys: Sequence[Key]) -> "Gaps":
        chosen = np.array([self.positions[key] for key in keys], dtype=int)
        columns = {field.name: getattr(self, field.name)[chosen] for field in dataclasses.fields(self)[1:]}
        return Gaps(list(keys), **columns)

    def joined(self, other: "Gaps") -> "Gaps":
        """With the entries of `other`, which has no excess."""
        other = dataclasses.replace(other, excess=np.zeros((len(other.keys), self.excess.shape[1])))
        names = (field.name for field in dataclasses.fields(self)[1:])
        columns = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        return Gaps(self.keys + other.keys, **columns)

    def overall(self, chosen: np.ndarray) -> float:
        """The relative error of the chosen tensors, taken as one."""
        return float(np.linalg.norm(self.distance[chosen]) / (np.linalg.norm(self.norm[chosen]) or 1))

    def typical(self, chosen: np.ndarray) -> np.ndarray:
        """The norm that each tensor would have if its elements were as large as the average chosen element."""
        return np.linalg.norm(self.norm[chosen]) * np.sqrt(self.count / max(self.count[chosen].sum(), 1))
