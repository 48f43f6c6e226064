"""What a backend has measured of one anchored step. The judge's rules and the diagnosis both draw on this evidence."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from paritylab._core import EPSILON, Gaps, Key
from paritylab._judge import Terms
from paritylab._judge.rules import backward as rules
from paritylab._judge.rules import inputs
from paritylab._judge.rules.inputs import Header, OtherInput
from paritylab._measure.modules import Call, Departure, ModuleComparison
from paritylab._measure.snapshot import Snapshot
from paritylab._measure.trace import Trace

_TRACED_TWINS = 3


@dataclass(frozen=True, kw_only=True)
class Variation:
    """A change to the reference's backward pass. With none, it is the anchored one, at the declared precision."""

    seed: int = 0
    perturbation: float = 0.0
    """Each parameter moves by up to this share of its value. The sign flips the direction."""
    jitter: bool = False
    """Scale the loss and unscale the gradients, which rounds the backward pass differently."""
    shuffle: bool = False
    other_masks: bool = False
    """Draw other random numbers, which shows how far other dropout masks move a tensor."""
    precision: str | None = None
    """The format to compute in, in place of the declared one."""
    upcast: bool = False
    """Note the `call_sites`. With the precision "fp64", also widen what the code casts to fp32, as norms do."""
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


class Clipping(NamedTuple):
    """The candidate's clipped gradients, against the reference's clipping of the same raw gradients."""

    gaps: Gaps
    reference: Snapshot
    other_norm: float = 0.0
    """The share by which the norms may differ, if the reference's script took its norm from its own gradients."""


class OtherRuns(Protocol):
    """What the same two jobs show in other formats. Each answer may start jobs, so ask only about a suspect."""

    def in_half(self, step: int) -> Gaps | None:
        """For an upcast run: the errors of the run as it is. That has run already."""

    def upcast_finds_fault(self, step: int) -> bool:
        """For a half-precision run: whether the upcast run has a finding at this step or before."""

    def in_fp64(self, step: int) -> Gaps | None:
        """The errors with both jobs upcast to fp64. None if they cannot be."""

    def other_path_in_fp64(self, step: int) -> bool:
        """Whether the candidate's code runs its operators from other places in fp64 than in fp32."""

    def repeated(self, step: int) -> tuple[Snapshot, Snapshot] | None:
        """Sketches of the candidate's backward pass in a second run from the same state, and in its first run."""


@dataclass(kw_only=True)
class JobNotes:
    """What two jobs noted of a step. It takes the place of the reruns that a job cannot do."""

    headers: tuple[list[Header], list[Header]]
    """The candidate's and the reference's, each by rank."""
    earlier_rows: set[int]
    """Digests of the rows that the candidate got at earlier steps."""
    batch_norms: frozenset[str]
    was_equal: bool
    """The two sides had the same bits at the step before."""
    other_streams: bool
    """The models draw random numbers, and their generators are in different states."""
    random_advice: str
    """Set if the sides could not draw the same random numbers from the start, so that no error proves a fault."""
    one_substep: bool
    candidate_follows: bool
    unclipped: Callable[[], Snapshot]
    """The reference's gradients before clipping."""


@dataclass(kw_only=True)
class AnchoredPass:
    """Both sides' backward passes from one state. The costly evidence is measured at most once, when first needed."""

    step: int
    terms: Terms
    candidate: Snapshot
    reference: Snapshot
    gaps: Gaps
    """Of the loss, the raw gradients, and the state that the forward passes change."""
    origin: Snapshot
    """The parameters and buffers with which the step began."""
    same_bits: bool = False
    """The reference, run just as it is written, gave the candidate's bits."""
    previous: Snapshot | None = None
    """Sketches of the candidate's gradients at the step before."""
    clipping: Clipping | None = None
    loss_scale: float = 1.0
    """The loss scale at which the reference ran."""
    reference_overflowed: bool = False
    repeats_free_run: bool = False
    """The reference ran on a copy of its state, and should give what the free-running reference gave from that."""
    other_attributes: list[Key] = field(default_factory=list)
    reruns: Experiments | None = None
    other_runs: OtherRuns | None = None
    """Takes the place of `reruns` where the sides are jobs."""
    job: JobNotes | None = None
    job_twins: list[Snapshot] = field(default_factory=list)
    """Each twin job that has been run for this step with module traces."""
    less_accurate: bool = False
    """An error far beyond fp32's usual rounding has vanished in fp64."""
    does_not_repeat: bool = False
    """A second run of the candidate's job gave other gradients from the same state."""

    @functools.cached_property
    def overflowed(self) -> bool:
        return rules.overflowed(self.candidate.facts.may_overflow, self.gaps.candidate_finite, self.gaps)

    def rerun(self, variation: Variation) -> Snapshot | None:
        """None if the backend has no cheap reruns, or if the model cannot run that way."""
        return self.reruns.backward(variation) if self.reruns else None

    def rerun_traces(self, variation: Variation) -> list[Trace]:
        return rerun.traces if (rerun := self.rerun(variation)) else []

    @functools.cached_property
    def other_input(self) -> OtherInput | None:
        if self.job:
            return inputs.other_model_input(*self.job.headers, self.job.earlier_rows)
        return self.reruns.other_input() if self.reruns else None

    @functools.cached_property
    def random_advice(self) -> str:
        """Empty unless other random numbers could explain an error at this step."""
        seen, expected = self.candidate.facts, self.reference.facts
        if seen.used_random and expected.used_random and seen.mask_kernels != expected.mask_kernels:
            return "Their attention kernels differ, and each draws its own dropout masks. Set that dropout to 0 in both"
        advice = self.job.random_advice if self.job else ""
        if advice and self.job and self.job.one_substep and self.modules.reaches_the_end:
            return "" if rules.drew_alike(self.modules.output_errors().values()) else advice
        return advice

    @property
    def unlike_inputs(self) -> list[str]:
        """The names of inputs that differ, also if only in their format or padding."""
        sides = self.job.headers if self.job else ([], [])
        kinds = [{(each["name"], each["kind"]) for rank in side for each in rank["inputs"]} for side in sides]
        return [self.other_input.name] if self.other_input else sorted({name for name, _ in kinds[0] ^ kinds[1]})

    @functools.cached_property
    def uneven_tokens(self) -> tuple[str, float, float] | None:
        return inputs.uneven_tokens(*self.job.headers) if self.job else None

    @functools.cached_property
    def modules(self) -> ModuleComparison:
        traces = self.candidate.traces and (self.reference.traces or self.rerun_traces(Variation(trace=True)))
        ordered = not self.job or inputs.same_order(*self.job.headers)
        return ModuleComparison(
            self.candidate.traces, traces, self.terms, ordered, bool(self.job and self.job.candidate_follows)
        )

    @property
    def same_forward(self) -> bool:
        """Whether every module's output agrees. A job traces only the first sub-step, which says nothing of others."""
        return (not self.job or self.job.one_substep) and self.modules.same_forward

    @property
    def traces_rule_out_choices(self) -> bool:
        """A changed choice needs unequal outputs, and moves the first output or gradient at a few positions only."""
        if self.same_forward and not any(self.modules.output_errors().values()):
            return True
        if first := next(self.modules.departures("outputs", self.twin_traces), None):
            return first.widespread
        first = next(self.modules.departures("gradients", self.twin_traces), None)
        # If all gradients depart, a script may only have scaled its loss.
        return bool(first and first.widespread and self.modules.reached_before(first))

    @functools.cached_property
    def same_loss_units(self) -> bool:
        """Whether the losses can be compared. A recipe's always can, since paritylab itself weighs its microbatches."""
        seen, expected = (side.facts.loss for side in (self.candidate, self.reference))
        if not self.job or seen is None or not expected:
            return not self.job
        # A backward pass without a forward pass of its own, as in gradient caching, adds a value that is no loss.
        passes = [sum(rank["backward_passes"] for rank in side) for side in self.job.headers]
        call = next(iter(self.modules.seen["gradients"]), None)
        # Older tapes do not say whether the script called `backward(gradient)`, which scales the loss unseen.
        scaled_unseen = any(rank.get("given_gradient", True) for side in self.job.headers for rank in side)
        if call is None or scaled_unseen or passes != [len(self.candidate.traces), len(self.reference.traces)]:
            return False
        norms = [np.linalg.norm(side["gradients"][call]) for side in (self.modules.seen, self.modules.expected)]
        return rules.same_loss_units(seen / expected, float(norms[0] / norms[1]), self.terms.splits)

    @property
    def twin_traces(self) -> list[list[Trace]]:
        return self._traced_reruns if self.reruns else [twin.traces for twin in self.job_twins]

    @functools.cached_property
    def _traced_reruns(self) -> list[list[Trace]]:
        # In half precision, half a unit is as far as rounding to that format moves a weight.
        half, unit = self.terms.half_compute, EPSILON[self.terms.compute]
        amount = 0.0 if half and self.same_forward else unit / 2 if half else unit
        twins = (Variation(seed=2 * n, perturbation=amount, jitter=True, trace=True) for n in range(_TRACED_TWINS))
        return list(map(self.rerun_traces, twins))

    @functools.cached_property
    def departed_outputs(self) -> list[Departure]:
        unequal = self.modules.first_unequal() is not None
        return list(self.modules.departures("outputs", self.twin_traces)) if unequal else []

    @functools.cached_property
    def stale_module(self) -> Call | None:
        """The first module that differs at all, if its parameters of one step earlier give exactly its output."""
        call = self.modules.first_unequal() if self.terms.half_compute else None
        stale = call and self.modules.reproduces(self.rerun_traces(Variation(stale=call[0], trace=True)), call)
        return call if stale else None


@dataclass(kw_only=True)
class AnchoredUpdate:
    """Both sides' state after an optimizer step on the same gradients."""

    candidate: Snapshot
    reference: Snapshot
    gaps: Gaps
    origin: Snapshot
    """The parameters and buffers with which the step began. Slopes are taken along the change from these."""
    same_bits: bool = False
    optimizer_before: Snapshot | None = None
    """Sketches of the candidate's optimizer state as the step began."""
    optimizer_anchored: bool = True
    """The reference began with the candidate's optimizer state. A job keeps its own."""
    passes_in_update: bool = False
    """The optimizer ran further passes through a closure, as L-BFGS does. Those are not anchored."""
    own_gradient_errors: Mapping[str, float] = field(default_factory=dict)
    """The largest errors so far of the gradients that the follower updates with: its own, or rounded ones."""
    edited: Collection[Key] = ()
    """Parameters that the forward pass itself changes, as an embedding's max_norm does."""
