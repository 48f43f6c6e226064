"""What the two sides declare, which is all that the judge knows about them."""

import functools
from dataclasses import dataclass, replace

from paritylab._core.formats import coarsest, is_half
from paritylab._judge.policy import POLICIES, Policy


@dataclass(frozen=True, kw_only=True)
class Declared:
    compute: str = "fp32"
    """The coarsest format of the forward and backward pass."""
    reduce: str | None = None
    weights: str | None = None
    """A format to which updated weights are rounded."""
    start: str | None = None
    """A format through which the starting weights have passed."""
    ranks: int = 1
    """The data-parallel ones, among which the batch is split."""
    microbatches: int = 1
    clips: bool = False
    optimizer: str = ""
    device: str = "cpu"
    smooth: bool = False
    """The model is known to have no ReLU, top-k or other choice that rounding could change."""

    def upcast(self, stored: str) -> "Declared":
        """The same side once its half formats are widened. `stored` is then the format of its parameters."""
        return replace(self, compute=coarsest(stored), reduce=None, weights=None, start=None)

    @property
    def total_microbatches(self) -> int:
        return self.ranks * self.microbatches


@dataclass(frozen=True)
class Terms:
    reference: Declared
    candidate: Declared

    @functools.cached_property
    def compute(self) -> str:
        return coarsest(self.candidate.compute, self.reference.compute)

    @functools.cached_property
    def coarse(self) -> str:
        """The coarsest format that gradients pass through."""
        return coarsest(self.compute, self.candidate.reduce, self.reference.reduce)

    @property
    def policy(self) -> Policy:
        return POLICIES[self.coarse]

    @property
    def half_compute(self) -> bool:
        return is_half(self.compute)

    @property
    def fp16(self) -> bool:
        """Whether gradients pass through fp16, where they can overflow and underflow."""
        return any("fp16" in (side.compute, side.reduce) for side in (self.reference, self.candidate))

    @property
    def weights(self) -> str | None:
        return self.candidate.weights or self.reference.weights

    @property
    def same_split(self) -> bool:
        return self.candidate.total_microbatches == self.reference.total_microbatches

    @property
    def splits(self) -> list[int]:
        """The numbers of parts by which a script may have divided its loss or its gradients."""
        sides = self.candidate, self.reference
        return [split for side in sides for split in (side.ranks, side.microbatches, side.total_microbatches)]

    @property
    def same_optimizer(self) -> bool:
        return self.candidate.optimizer == self.reference.optimizer

    @property
    def both_clip(self) -> bool:
        return self.candidate.clips and self.reference.clips

    @property
    def one_clips(self) -> bool:
        """The other side may clip in a hook, so only the gradients that the optimizers get can be compared."""
        return self.candidate.clips != self.reference.clips

    @property
    def same_masks(self) -> bool:
        """Whether one seed gives both sides the same dropout masks. A GPU lays them out by the width of the format."""
        narrow = [side.compute in ("bf16", "fp16") for side in (self.reference, self.candidate)]
        device = self.reference.device
        return device == self.candidate.device and (device == "cpu" or narrow[0] == narrow[1])

    @property
    def smooth(self) -> bool:
        return self.candidate.smooth or self.reference.smooth  # one side's wrapper may hide what the other shows
