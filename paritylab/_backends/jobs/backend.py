"""The backend for scripts. One job has written a tape, and the other has followed it, so this only reads the two tapes.

Either side may be the follower: the reference usually is, and the candidate is when the reference is a saved tape.
A twin is one more run of the follower, which starts only when a suspect needs it.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from paritylab._backends.jobs.following import check_followed
from paritylab._backends.jobs.taped import TapedSide
from paritylab._backends.jobs.taped_snapshot import TapedSnapshot, TapeMeter
from paritylab._compare.backend import Attributes
from paritylab._compare.side import Start
from paritylab._compare.state import StepContext
from paritylab._core import EPSILON, GRADIENTS, STATE, Gaps, Key, Kind
from paritylab._instrument.taping.plan import Rounding
from paritylab._judge import Terms
from paritylab._judge.policy import BEYOND_FP32
from paritylab._judge.rules.backward import overflowed
from paritylab._judge.rules.inputs import same_split
from paritylab._judge.state_floors import unanchored_changes
from paritylab._launch.commands import Launcher
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.processes import RunRecord
from paritylab._measure import AnchoredPass, AnchoredUpdate, Clipping, Snapshot, Variation
from paritylab._measure.anchored import JobNotes, OtherRuns
from paritylab._state.keyed import GradientOrder
from paritylab._store.entries import SAME, Entry, are_whole
from paritylab._store.headers import remember_rows
from paritylab._store.tape import Entries

_UPDATED = Kind.OPTIMIZER, Kind.PARAMETER


class TwinJobs:
    def __init__(self, jobs: JobRunner, launcher: Launcher, follower: RunRecord, side: TapedSide) -> None:
        """If `follower` has in fact led, its twins follow its own tape."""
        self._jobs, self._launcher, self._follower, self._side = jobs, launcher, follower, side
        self._runs: dict[Rounding, RunRecord] = {}
        self.failure = ""

    def at(self, step: int, rounding: Rounding, throughout: bool = False) -> TapedSide | None:
        """The twin with this rounding, positioned at that step. None if it failed before it got there.

        One that is likely to be needed `throughout` takes all steps at once.
        """
        side, plan = self._side, self._follower.plan
        needed, substeps = step - side.first_step + 1, side.substeps(step).stop
        run = self._runs.get(rounding)
        if run is None or (run.plan.steps - plan.skip < needed and not run.failure):
            tape = self._jobs.wait(self._follower)
            check_followed(side.leader, self._follower)
            available = min(tape.steps if tape else needed, plan.steps - plan.skip)
            steps = plan.skip + self._jobs.steps_of_rerun(max(needed, available * throughout), available, bool(run))
            plan = dataclasses.replace(
                plan, folder="", steps=steps, peeks=False, twin=rounding, autocast=plan.autocast or rounding.autocast
            )
            plan = dataclasses.replace(plan, leader=plan.leader or (self._follower.plan.folder,))
            run = self._runs[rounding] = self._jobs.start(
                side.label, self._launcher, plan, f"measuring rounding, to judge a difference at step {step}"
            )
        tape = self._jobs.wait(run, lambda tape: tape.substeps >= substeps)
        if tape is None or tape.substeps < substeps:
            self.failure = self.failure or run.failure or f"The {run.label} ended before step {step}."
            return None
        check_followed(side.leader or side.tape, run, substeps)
        return side.twin(tape, step)


def could_draw_alike(candidate: TapedSide, reference: TapedSide) -> bool:
    # Inductor draws masks of its own, and other ones for each graph. Only equal losses show that they were the same.
    openings = candidate.opening, reference.opening
    losses = [[rank["loss"] for rank in opening] for opening in openings]
    if losses[0] != losses[1] and any(rank.get("compiled") for opening in openings for rank in opening):
        return False
    return Terms(reference.declared, candidate.declared).same_masks and same_split(candidate.headers, reference.headers)


def draws_other_numbers(candidate: TapedSide, reference: TapedSide) -> bool:
    """Whether the models draw random numbers, and cannot have drawn the same at the step that they stand at."""
    drew = any(header["random"] or header["dropout"] for header in candidate.headers + reference.headers)
    streams = [[header.get("streams") for header in side.headers] for side in (candidate, reference)]
    return drew and not (could_draw_alike(candidate, reference) and streams[0] == streams[1])


class AnchoredTapes:
    """The tapes of a leader and its follower, read side by side."""

    def __init__(self, candidate: TapedSide, reference: TapedSide) -> None:
        self._sides = candidate, reference
        self._follower, self._leader = self._sides if candidate.leader else self._sides[::-1]

    def _widest_substeps(self, step: int) -> dict[Key, int]:
        """In a step of several sub-steps, each parameter and buffer is judged in the one where it differs most."""
        gaps: dict[Key, tuple[float, int]] = {}
        for substep in substeps if len(substeps := self._follower.substeps(step)) > 1 else ():
            seen, expected = (TapedSnapshot(side.tensors(substep)) for side in self._sides)
            keys = [key for key in expected.keys(Kind.PARAMETER, Kind.BUFFER) if key in seen]
            for key, distance in zip(keys, TapeMeter()(seen, expected, keys).distance):
                gaps[key] = max(gaps.get(key, (0.0, 0)), (distance, substep))
        return {key: substep for key, (_, substep) in gaps.items()}

    def snapshots(self, step: int, *kinds: Kind) -> list[TapedSnapshot]:
        """The candidate's and the reference's tensors of these kinds, as they are compared."""
        self._substep_of = self._widest_substeps(step)
        found = [side.snapshot(step, kinds, self._substep_of) for side in self._sides]
        if Kind.GRADIENT not in kinds:
            return found
        one_clips = Terms(*(side.declared for side in reversed(self._sides))).one_clips
        found = [each.as_the_optimizer_sees() if one_clips else each for each in found]
        # A gradient that no optimizer uses may be left over from another network's pass, on one side only.
        trained = found[0].facts.settings.keys() | found[1].facts.settings.keys()
        lone = {*found[0].keys(*GRADIENTS)} ^ {*found[1].keys(*GRADIENTS)}
        idle = {key for key in lone if trained and key.name not in trained}
        order = GradientOrder(self._follower.opening[0].get("gradient_order"))
        keys = ([*order.sorted(each.keys(*GRADIENTS)), *each.keys(*STATE)] for each in found)
        return [each.only(key for key in own if key not in idle).with_loss() for each, own in zip(found, keys)]

    def backward_gaps(self, step: int) -> Gaps | None:
        """The errors of a step's loss, gradients and buffers. None if a tape ends before it."""
        if any(side.first_step + side.tape.steps <= step for side in self._sides):
            return None
        tapes = AnchoredTapes(*(side.twin(side.tape, step) for side in self._sides))  # the sides stay at their step
        candidate, reference = tapes.snapshots(step, *GRADIENTS, Kind.BUFFER)
        keys = [key for key in reference.keys(Kind.LOSS, Kind.GRADIENT, Kind.BUFFER) if key in candidate]
        return TapeMeter()(candidate, reference, keys)


class JobBackend(AnchoredTapes):
    cheap_reruns = False

    def __init__(
        self,
        candidate: TapedSide,
        reference: TapedSide,
        other_runs: OtherRuns,
        twins: TwinJobs | None = None,
        as_written: TapedSide | None = None,
        random_advice: str = "",
        uses_random_numbers: bool = True,
    ) -> None:
        """`random_advice` is empty unless the two sides cannot draw the same random numbers.

        The follower's run `as_written`, in fp32, is its first twin if it was run again in a half format.
        """
        self._other_runs, self._as_written, self._uses_random_numbers = other_runs, as_written, uses_random_numbers
        super().__init__(candidate, reference)
        self._twins, self._random_advice = twins, random_advice
        self.follower, self._meter = self._follower.label, TapeMeter()
        self._previous: TapedSnapshot | None = None
        self._optimizer_before: Snapshot | None = None
        self._earlier_rows: set[int] = set()
        self._gradient_errors: dict[str, float] = {}
        self._was_equal = False

    @property
    def twin_failure(self) -> str:
        return self._twins.failure if self._twins else ""

    def begin(self, candidate: Start, terms: Terms, attributes: Attributes) -> None:
        self._batch_norms = frozenset(n for n, kind in candidate.module_kinds.items() if kind.startswith("BatchNorm"))

    def begin_step(self, step: int, terms: Terms) -> tuple[Start, Start] | None:
        if step == self._follower.first_step or not (own := self._follower.starts(step)):
            return None
        taped: Entries = {}
        for substep in reversed(self._leader.substeps(step)):
            taped |= self._leader.state_before(substep)
        starts, shared = {self._follower: own, self._leader: taped}, [key for key in own if key in taped]
        candidate, reference = (side.start_of({key: starts[side][key] for key in shared}) for side in self._sides)
        return (candidate, reference) if shared else None

    def _origin(self, step: int, like: TapedSnapshot) -> TapedSnapshot:
        """The parameters and buffers with which the judged sub-steps began, sharded as they are in `like`."""
        substeps = self._leader.substeps(step)
        before, found = {substep: self._leader.state_before(substep) for substep in substeps}, {}
        for key in like.keys(Kind.PARAMETER, Kind.BUFFER):
            sources = before[self._substep_of.get(key, substeps[0])].get(key, [])
            if are_whole(sources) and sources[0].region.shape == like.shape(key):
                found[key] = [Entry(*entry[:3], SAME, rank=entry.rank, sources=sources) for entry in like.entries[key]]
        return TapedSnapshot(found)

    def backward(self, context: StepContext) -> AnchoredPass:
        step, follower, meter = context.step, self._follower, self._meter
        candidate, reference = both = self.snapshots(step, *GRADIENTS, Kind.BUFFER)
        gaps = meter(
            candidate, reference, [k for k in reference.keys(Kind.LOSS, Kind.GRADIENT, Kind.BUFFER) if k in candidate]
        )
        if None in (candidate.facts.loss, reference.facts.loss):  # a script may call backward() on no single number
            gaps = dataclasses.replace(gaps, distance=np.where(gaps.are(Kind.LOSS), 0, gaps.distance))
        for snapshot, side in zip(both, self._sides):
            snapshot.read_traces = side.traces(step) if gaps.distance.any() else list
        followed = both[self._sides.index(follower)]
        self._followed = followed.only(gaps.keys).sketched()
        compared, is_gradient, clipping = candidate.keys(*GRADIENTS, *STATE), gaps.are(Kind.GRADIENT), None
        same = not gaps.distance.any() and len(compared) == len(reference.layout) - 1
        same = same and len(TapeMeter.equal_keys(candidate, reference, compared)) == len(compared)
        if context.terms.both_clip:
            own_norm = any(header["norm_taken"] for header in follower.headers)
            clipped = meter(candidate, reference, [key for key in reference.keys(Kind.CLIPPED) if key in candidate])
            clipping = Clipping(clipped, reference, 2 * gaps.overall(is_gradient) if own_norm else 0.0)
        if any(header["by_hand"] for header in follower.headers):
            for key, error in zip(gaps.keys_where(is_gradient), np.nan_to_num(gaps.error[is_gradient], posinf=1)):
                self._gradient_errors[key.name] = max(self._gradient_errors.get(key.name, 0.0), error)
        cast = (key for key in gaps.keys_where(is_gradient) if candidate.dtype(key) != reference.dtype(key))
        for key in cast:  # the follower rounds the leader's gradient as it takes it
            if (unit := followed.unit(key)) > max(min(candidate.unit(key), reference.unit(key)), EPSILON["fp32"]):
                self._gradient_errors[key.name] = max(self._gradient_errors.get(key.name, 0.0), unit / 2)
        anchored = AnchoredPass(
            step=step,
            terms=context.terms,
            candidate=candidate,
            reference=reference,
            gaps=gaps,
            origin=self._origin(step, reference),
            same_bits=same and not follower.as_written and candidate.facts.loss == reference.facts.loss,
            previous=self._previous and self._previous.sketched(),
            clipping=clipping,
            reference_overflowed=overflowed(reference.facts.may_overflow, gaps.reference_finite, gaps),
            other_runs=self._other_runs,
            job=JobNotes(
                headers=(self._sides[0].headers, self._sides[1].headers),
                earlier_rows=self._earlier_rows,
                batch_norms=self._batch_norms,
                was_equal=self._was_equal,
                other_streams=self._uses_random_numbers and draws_other_numbers(*self._sides),
                random_advice=self._random_advice,
                one_substep=len(follower.substeps(step)) == 1,
                candidate_follows=follower is self._sides[0],
                unclipped=lambda: self._sides[1].snapshot(step, (Kind.GRADIENT,), self._substep_of),
            ),
        )
        self._previous, self._was_equal = candidate, not gaps.distance.any()
        return anchored

    def twin(self, anchored: AnchoredPass, variation: Variation) -> tuple[Snapshot, Snapshot] | None:
        half = variation.precision if variation.precision in ("bf16", "fp16") else None
        autocast = None if half == self._follower.declared.compute else half
        rounding = Rounding(
            seed=variation.seed, perturbation=variation.perturbation, jitter=variation.jitter, autocast=autocast
        )
        step, written = anchored.step, self._as_written
        if written and not variation.seed and written.tape.substeps >= written.substeps(step).stop:
            twin: TapedSide | None = written.twin(written.tape, step)
        else:
            # Sides that merely round differently do so at every step, and the first twin gives the floors for that.
            errors = anchored.gaps.error[anchored.gaps.are(Kind.GRADIENT)]
            rounds = anchored.terms.policy.half or bool(((errors > 0) & (errors < BEYOND_FP32)).any())
            twin = self._twins.at(step, rounding, rounds and not variation.seed) if self._twins else None
        if twin is None:
            return None
        snapshot = twin.backward(anchored.step)
        snapshot = snapshot.as_the_optimizer_sees().with_loss() if anchored.terms.one_clips else snapshot
        sketches = snapshot.sketched()
        sketches.read_traces = twin.traces(step) if variation.trace else list
        return sketches, self._followed

    def end_backward(self, context: StepContext, zeros: frozenset[str], attributes: Attributes) -> None:
        remember_rows(self._earlier_rows, self._sides[0].headers)

    def update(self, context: StepContext) -> AnchoredUpdate:
        candidate, reference = self._updated = self.snapshots(context.step, *_UPDATED)
        keys = [key for key in reference.keys(*_UPDATED) if key in candidate]
        self._before = self._origin(context.step, reference)
        return AnchoredUpdate(
            candidate=candidate,
            reference=reference,
            gaps=self._meter(candidate, reference, keys, origin=self._before, first_rank_suffices=False),
            origin=self._before,
            same_bits=len(TapeMeter.equal_keys(candidate, reference, keys)) == len(candidate.layout) == len(keys),
            optimizer_before=self._optimizer_before,
            optimizer_anchored=False,
            passes_in_update=bool(self._follower.headers[0].get("passes_in_update")),
            own_gradient_errors=self._gradient_errors,
        )

    def end_update(self, context: StepContext, attributes: Attributes) -> None:
        self._optimizer_before = self._updated[0].part(Kind.OPTIMIZER)

    def update_twins(
        self, context: StepContext, keys: list[Key], perturbation: float
    ) -> Iterator[tuple[Gaps, np.ndarray]]:
        if context.terms.policy.half and self._other_runs.upcast_finds_fault(context.step):
            return
        rounding = Rounding(seed=0, perturbation=perturbation, of_updates=True)
        if self._twins and (twin := self._twins.at(context.step, rounding)):
            snapshot = twin.snapshot(context.step, _UPDATED, self._substep_of)
            keys = [key for key in keys if key in snapshot]
            own = self._updated[self._sides.index(self._follower)].sketched()
            gaps = self._meter(snapshot, own, keys, origin=self._before.sketched())
            yield gaps, unanchored_changes(gaps)
