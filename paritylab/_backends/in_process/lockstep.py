"""Two recipes on the same ranks. All ranks build them. Rank 0 then runs the loop, and the others repeat its calls."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
from torch import nn

from paritylab._backends.in_process.anchor import Anchor
from paritylab._backends.in_process.backend import RecipeBackend
from paritylab._backends.in_process.converted import ConvertedSide
from paritylab._backends.in_process.feed import Batches, Feed
from paritylab._backends.in_process.inquiry import Inquiry, RerunContext
from paritylab._backends.in_process.recipe_side import RecipeSide, other_input
from paritylab._backends.in_process.reruns import Reruns
from paritylab._backends.in_process.reused import KeptSide, ReusedSide
from paritylab._backends.in_process.upcasting import RecipeUpcast
from paritylab._compare.anchored import AnchoredComparator
from paritylab._compare.drift import DriftComparator
from paritylab._compare.loop import Comparator, ComparisonLoop
from paritylab._compare.side import Side, Start
from paritylab._compare.starts import check_shapes
from paritylab._compare.state import ComparisonState
from paritylab._core import EPSILON, Kind, RecipeError, World, coarsest, listed, on_every_rank
from paritylab._core.environment import hardware
from paritylab._core.memory import spare_memory
from paritylab._core.orders import dismiss, follow
from paritylab._core.perturbation import perturb
from paritylab._instrument.patches import Patches
from paritylab._judge import Reason
from paritylab._launch.budget import check_fits, needed_bytes
from paritylab._launch.job import SIDES, Answered, Event, Job, Ready, Stepped
from paritylab._measure import Meter
from paritylab._result import Remarks
from paritylab._state import wrapper_prefix
from paritylab.recipe import Recipe

UNANCHORED = (
    "Only larger faults can be found: the reference could not be given the candidate's weights at each step, because "
    "{}."
)


@on_every_rank
def _new_anchor(
    reference: RecipeSide, candidate: RecipeSide, drift: bool, same_layout: bool, same_code: bool
) -> Reruns:
    """Without `drift`, the reference itself becomes the anchor."""
    side = reference
    if drift:
        side = RecipeSide("anchored reference", reference.pickled, reference.batches)
        side.build()
        side.finish_building(reference.prefix)
        side.stored = reference.stored
    candidate.traced = True
    return Reruns(Anchor(side, is_only_reference=not drift), candidate, same_layout, same_code)


def _at_precision(precision: str, recipe: Recipe) -> Recipe:
    return recipe if precision == "fp16" else recipe.replace(precision=precision)  # fp16 would skip other steps


@on_every_rank
def _new_twin(reference: RecipeSide, precision: str, perturbation: float) -> RecipeSide:
    """The reference once more, with other rounding."""
    twin = RecipeSide("twin", reference.pickled, reference.batches, functools.partial(_at_precision, precision))
    twin.build(lambda model: perturb([parameter.data for parameter in model.parameters()], perturbation, 0))
    twin.finish_building(reference.prefix)
    return twin


class Lockstep:
    def __init__(self, job: Job, world: World, emit: Callable[[Event], None], gate: Callable[[int], None]) -> None:
        """Only rank 0 calls `emit`, and `gate`, which returns when a step may begin."""
        self.job, self.world, self.emit, self.gate = job, world, emit, gate
        self.batches, self.meter = Batches(world), Meter(world)
        arguments = SIDES[0], job.recipes[SIDES[0]], self.batches
        self.reference = RecipeSide(*arguments)
        if job.reference_steps is not None:
            kept = job.reference_steps
            self.reference = ReusedSide(*arguments, kept) if kept else KeptSide(*arguments, job.settings.steps)
        self.candidate = RecipeSide(SIDES[1], job.recipes[SIDES[1]], self.batches)
        self._inquiry: Inquiry | None = pickle.loads(job.inquiry) if job.inquiry else None
        self._backend: RecipeBackend | None = None

    def run(self) -> None:
        self._build()
        if not self.world.is_rank_0:
            follow(self.world)
            return
        try:
            self._lead()
        finally:
            dismiss(self.world)

    def _check_fits(self, model: nn.Module) -> None:
        spare_memory(model)
        if self.world.is_rank_0:
            recipes = self.reference.recipe, self.candidate.recipe
            needed = needed_bytes(model, *recipes, self.job.settings.drift, self.job.convert is not None)
            check_fits(needed, self.world, self.job.placement, self.reference.engine.ranks)
            self._estimate = needed

    def _build(self) -> None:
        reference, candidate = self.reference, self.candidate
        reference.build(self._check_fits)
        candidate.build(spare_memory)
        stream = self.world.share(reference.trainer and reference.trainer.streams[0])
        if candidate.trainer and candidate.recipe.seed == reference.recipe.seed:
            # Building a replacement layer draws random numbers too, and must not shift the dropout masks.
            candidate.trainer.streams[0] = stream
        names = [side.parameter_names() for side in (reference, candidate)]
        converted = self.job.convert is not None  # `convert` gets the candidate's names as they are
        reference.finish_building("" if converted else wrapper_prefix(*names))
        candidate.finish_building("" if converted else wrapper_prefix(*reversed(names)))

    def _reason_not_to_anchor(self, candidate: Start, reference: Start) -> str:
        if fixed := [engine for engine in self.reference.recipe.engines if not engine.writable]:
            return f"the state of {type(fixed[0]).__name__} cannot be written (Plain, DDP, FSDP and DeepSpeed can be)"
        lacking = reference.shapes.keys() - candidate.shapes.keys()
        return "the candidate lacks some of the reference's parameters" if lacking else ""

    def _take_same_start(self, candidate: Start, reference: Start, remarks: Remarks) -> Start:
        def unequal_buffers(start: Start) -> set[str]:
            gaps = self.meter(
                candidate.state, start.state, [k for k in start.state.keys(Kind.BUFFER) if k in candidate.state]
            )
            return {key.name for key in gaps.keys_where(gaps.distance > 0)}

        before = unequal_buffers(reference)
        self.reference.take_weights(candidate.state)
        if taken := listed(sorted(before - unequal_buffers(reference := self.reference.start()))):
            remarks.unchecked.append(f"Buffers that differed until same_start=True overwrote the reference's: {taken}.")
        return reference

    def _begin(self) -> ComparisonLoop:
        job, reference, state = self.job, self.reference, ComparisonState(self.meter)
        if self._inquiry:
            state.capture = self._inquiry.capture
        candidate: Side = self.candidate
        expected, names = reference.start(), {}
        if job.convert is not None:
            candidate = converted = ConvertedSide(self.candidate, pickle.loads(job.convert), expected)
            names = converted.converter.sources
            if dropped := [name for name in converted.converter.dropped if name in converted.converter.parameters]:
                state.remarks.doubts.append(Reason.CONVERT_DROPS(names=listed(dropped)))
        check_shapes(seen := candidate.start(), expected, may_convert=job.convert is None)
        reason = self._reason_not_to_anchor(seen, expected)
        if reason and (job.settings.same_start or not job.settings.drift):
            setting = "same_start=True" if job.settings.same_start else "drift=False"
            raise RecipeError(f"{setting} writes the candidate's state into the reference, but {reason}.")
        if job.settings.same_start:
            expected = self._take_same_start(seen, expected, state.remarks)
        comparator: Comparator
        if reason:
            coarse = coarsest(*(side.declared.compute for side in (reference, candidate)))
            precision = coarsest(reference.recipe.precision, self.candidate.recipe.precision)
            twin = _new_twin(reference, precision, EPSILON[coarse] / (1 + (coarse != "fp32")))
            comparator = DriftComparator(state, twin, functools.partial(other_input, reference, self.candidate))
        else:
            reruns = _new_anchor(reference, self.candidate, job.settings.drift, job.convert is None, job.same_code)
            reruns.convert = candidate.converted if isinstance(candidate, ConvertedSide) else None
            self._backend = RecipeBackend(self.meter, reruns, reference if job.settings.drift else None)
            comparator = AnchoredComparator(state, self._backend)
        loop = ComparisonLoop(
            state=state,
            reference=reference,
            candidate=candidate,
            comparator=comparator,
            tolerance=job.settings.tolerance,
            drift=job.settings.drift,
            stop_at_first=job.settings.stop_at_first and not self._inquiry,
            candidates_names=names,
        )
        loop.begin(0, seen, expected)
        state.remarks.notes += [UNANCHORED.format(reason)] if reason else []
        about: dict[str, Any] = {"anchored": not reason, "coarsest_format": loop.terms.coarse}
        about["owners"] = {str(rank): owned for rank, owned in seen.owners.items()}
        memory = f"{self._estimate / 2**20:,.0f} MiB"
        self.emit(Ready(about | {"environment": {"hardware": hardware(self.world.device), "estimated memory": memory}}))
        return loop

    def _lead(self) -> None:
        loop, job = self._begin(), self.job
        seeds = {side.name: side.recipe.seed for side in (self.reference, self.candidate)}
        feeds = {side: Feed(pickle.loads(data), seeds[side]) for side, data in job.data.items()}

        def fetched(step: int) -> int:
            self.gate(step)
            self.batches.fetch(step, feeds)
            return step

        if self._inquiry:
            context = RerunContext(loop, self._backend, self.reference, self.candidate, fetched)
            self.emit(Answered(cloudpickle.dumps(self._inquiry.answer(context))))
            return
        for record in loop.run(map(fetched, range(job.settings.steps)), last=job.settings.steps - 1):
            if self.world.upcast:
                self.emit(Ready(self.world.upcast.about()))
            elif self._backend and self._backend.reruns.tried_fp64:
                self.emit(Ready({"upcast": "fp64"}))
            self.emit(Stepped(record, False, self.reference.kept if isinstance(self.reference, KeptSide) else None))
        self.emit(Stepped(loop.close(), last=True))


def compare_recipes(job: Job, world: World, emit: Callable[[Event], None], gate: Callable[[int], None]) -> None:
    """The `main` of a comparison's job. Each rank calls it."""
    with Patches() as patches:
        world.upcast = job.upcast and RecipeUpcast(job.upcast, patches)
        Lockstep(job, world, emit, gate).run()
