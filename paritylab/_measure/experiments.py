"""The reruns of one backward pass that comparing and diagnosis may ask for."""

from dataclasses import dataclass
from typing import Protocol

from paritylab._judge.rules.inputs import OtherInput
from paritylab._measure.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class Variation:
    """A change to the reference's backward pass. With none, it is the anchored one, at the declared precision."""

    seed: int = 0
    perturbation: float = 0.0
    """Each parameter moves by up to this share of its value. The sign flips the direction."""
    jitter: bool = False
    """Scale the loss and unscale the gradients, which rounds the backward pass differently."""
    shuffle: bool = False
    precision: str | None = None
    """The format to compute in, in place of the declared one."""
    microbatches: tuple[int, ...] | None = None
    """Run only these of the candidate's microbatches, with its loss weights and random streams."""
    stale: str | None = None
    """A module whose parameters go back one more step."""
    candidates_code: bool = False
    """Run the candidate's model and loss, without its engine and hooks."""
    loss_scale_factor: float = 1.0
    trace: bool = False


class Experiments(Protocol):
    """Reruns that cost no more than a backward pass. Call them only while that step's `AnchoredPass` is judged."""

    def backward(self, variation: Variation) -> Snapshot | None:
        """The loss, gradients and carried state; None if the model cannot run that way."""

    def repeat_candidate(self) -> Snapshot | None:
        """This step's backward pass in a second copy of the candidate; None if its state cannot be written."""

    def other_input(self) -> OtherInput | None:
        """How this step's batch differs between the sides, if it does."""

    def weighs_differently(self) -> bool:
        """Whether the reference's `loss_weight` would weigh the candidate's microbatches differently."""

    @property
    def other_code(self) -> bool:
        """Whether the candidate has its own model or loss, which `Variation.candidates_code` can run."""
