"""The backend for two recipes. The anchor is a copy of the reference in the same processes, so reruns are cheap.

While the runs are bit-identical, the free-running reference's step is the anchored one. The anchor then *sleeps*: it
only takes each new state, and computes nothing until the runs first differ.
"""

import functools
from collections.abc import Iterator

import numpy as np

from paritylab._backends.in_process.recipe_side import RecipeSide
from paritylab._backends.in_process.reruns import Reruns
from paritylab._compare.backend import Attributes
from paritylab._compare.side import Start
from paritylab._compare.state import StepContext
from paritylab._core import CARRIED, STATE, Gaps, Key, Kind
from paritylab._judge import Terms, policy
from paritylab._measure import AnchoredPass, AnchoredUpdate, Clipping, Meter, Snapshot, Variation, sketched

_FIRST_SCALE, _SCALE_STEP, _SCALES = 2.0**16, 16, 5
"""An anchored pass that overflows in fp16 is tried again at smaller loss scales, down to 1."""


def _has_same_bits(gaps: Gaps) -> bool:
    return not gaps.peak[~gaps.are(Kind.ATTRIBUTE)].any()


class RecipeBackend:
    cheap_reruns, follower = True, "reference"

    def __init__(self, meter: Meter, reruns: Reruns, free_running: RecipeSide | None) -> None:
        self._meter, self.reruns, self._anchor, self._free_running = meter, reruns, reruns.anchor, free_running
        self._previous: Snapshot | None = None
        self._rounded: dict[str, float] = {}
        self._slept_through: StepContext | None = None
        """This step's backward pass, if the anchor has not been given its gradients."""

    @property
    def twin_failure(self) -> str:
        return "A twin ran out of memory. Use a smaller model or batch." if self.reruns.out_of_memory else ""

    def begin(self, candidate: Start, terms: Terms, attributes: Attributes) -> None:
        self._awake = not (terms.same_optimizer and self._anchor.may_sleep())
        self._attributes = attributes
        self._adopt(candidate.state, terms, self._free_running, self._attributes_that(True, terms))

    def _attributes_that(self, agree: bool, terms: Terms) -> list[Key]:
        """The anchor takes only attributes that agree. If the sides split the batch differently, none is compared."""
        return [key for key, agrees in self._attributes.items() if agrees == agree and terms.same_split]

    def _adopt(self, state: Snapshot, terms: Terms, free_running: RecipeSide | None, attributes: list[Key]) -> None:
        with_history = terms.half_compute and not self._anchor.large
        self._anchor.adopt(state, attributes, terms.same_optimizer, free_running, with_history)
        self._state = state

    def begin_step(self, step: int, terms: Terms) -> None:
        if self._anchor.side.resumes_at(step):  # the anchor resumes when the reference does, perhaps on other ranks
            self._anchor.side.resume(step)
            self.reruns.forget_copies(of_reference=True)
            self._adopt(self._state, terms, self._free_running, self._attributes_that(True, terms))
        self._optimizer_before = sketched(self._state, (Kind.OPTIMIZER,))
        del self._state  # its views would keep tensors alive that the step replaces

    def backward(self, context: StepContext) -> AnchoredPass | None:
        self._awake, self._slept_through = self._awake or not context.identical, context
        self._settings = context.expected.settings if context.reference else None
        # The last step is run even while the anchor sleeps, since sensitivity() needs floors.
        anchored = self._anchored_pass(context) if self._awake or context.last else None
        self._overflowed = bool(anchored and anchored.overflowed)
        self._previous = sketched(context.candidate, (Kind.GRADIENT,))
        return anchored

    def _anchored_pass(self, context: StepContext) -> AnchoredPass:
        terms, candidate = context.terms, context.candidate
        scaled = candidate.facts if candidate.facts.may_overflow or context.reference is None else context.expected
        in_fp16 = self._anchor.side.recipe.precision == "fp16"
        scale = _FIRST_SCALE if in_fp16 and not scaled.may_overflow else scaled.loss_scale
        for _ in range(_SCALES):
            reference = self.reruns.anchored(scale, terms.one_clips, trace=terms.half_compute)
            for side in (reference, candidate) if terms.half_compute else ():
                side.send_traces_home()
            keys = context.has_all(reference.keys(Kind.LOSS, Kind.GRADIENT, *CARRIED))
            if candidate.facts.may_overflow:  # a scaler leaves its scale on gradients that no optimizer holds
                keys = [key for key in keys if key.kind is not Kind.GRADIENT or key.name in reference.facts.settings]
            # The clipping is begun before the gaps are read, so that both share one wait for the device.
            measurement, clipping = self._meter.begin(candidate, reference, keys), None
            if terms.both_clip and candidate.keys(Kind.CLIPPED) and not self._anchor.clips_inside_step:
                clipped = self._anchor.clipped(candidate)
                order = context.has_all([key.as_kind(Kind.CLIPPED) for key in reference.keys(Kind.GRADIENT)])
                clipping = Clipping(self._meter(candidate, clipped, [key for key in order if key in clipped]), clipped)
            gaps = measurement.gaps
            if not terms.fp16 or gaps.reference_finite[gaps.are(Kind.GRADIENT)].all() or scale == 1:
                break
            scale = max(scale / _SCALE_STEP, 1.0)
        # DeepSpeed rounds the candidate's gradients to the format of its own buffers as it takes them.
        units = {
            key.name: reference.unit(key)
            for key in keys
            if key.kind is Kind.GRADIENT and reference.unit(key) > candidate.unit(key)
        }
        self._rounded = {name: unit / 2 for name, unit in units.items() if self._anchor.clips_inside_step}
        same_keys = {*candidate.keys(Kind.GRADIENT)} == {*reference.keys(Kind.GRADIENT)}
        return AnchoredPass(
            step=context.step,
            terms=terms,
            candidate=candidate,
            reference=reference,
            gaps=gaps,
            origin=self._anchor.origin,
            same_bits=self.reruns.at_own_precision and same_keys and _has_same_bits(gaps),
            previous=self._previous,
            clipping=clipping,
            loss_scale=scale,
            repeats_free_run=self.reruns.at_own_precision,
            other_attributes=self._attributes_that(False, terms),
            reruns=self.reruns,
        )

    def twin(self, anchored: AnchoredPass, variation: Variation) -> tuple[Snapshot, Snapshot] | None:
        return (twin, anchored.reference) if (twin := self.reruns.backward(variation)) else None

    def end_backward(self, context: StepContext, zeros: frozenset[str], attributes: Attributes) -> None:
        """The anchor takes the candidate's gradients now, before the candidate's optimizer may change them."""
        self._attributes, candidate = attributes, context.candidate
        if self._awake:
            will_clip = context.terms.both_clip and self._anchor.clips_inside_step
            final = ([] if will_clip else candidate.keys(Kind.CLIPPED)) or candidate.keys(Kind.GRADIENT)
            clip = context.terms.both_clip and not candidate.keys(Kind.CLIPPED)
            keys = [key for key in final if key.name not in zeros]
            self._anchor.take_gradients(candidate, keys, self._attributes_that(True, context.terms), clip)
            self._slept_through = None
        self.reruns.forget_copies(of_reference=False)

    def update(self, context: StepContext) -> AnchoredUpdate | None:
        anchor, candidate, asleep = self._anchor, context.candidate, self._slept_through
        reference = context.reference if asleep else anchor.update(context.step, self._settings, self._overflowed)
        if reference is None or (context.reference and context.identical):
            self._adopt(candidate, context.terms, self._free_running if asleep else None, [])
            return None
        if asleep:  # the gradients were identical, so the free-running update is the anchored one. Twins need those
            own = self.reruns.anchored(asleep.candidate.facts.loss_scale, asleep.terms.reference.clips, trace=False)
            anchor.take_gradients(own, own.keys(Kind.GRADIENT), [], clip=False)
            self._awake = True
        # Only the anchor has been given each rank's own buffers, so against the free run the first rank must do.
        keys = context.has_all(reference.keys(*STATE))
        gaps = self._meter(candidate, reference, keys, origin=anchor.origin, first_rank_suffices=bool(asleep))
        same_keys = not context.terms.same_optimizer or all(key in reference for key in candidate.keys(Kind.OPTIMIZER))
        return AnchoredUpdate(
            candidate=candidate,
            reference=reference,
            gaps=gaps,
            origin=anchor.origin,
            same_bits=same_keys and _has_same_bits(gaps),
            optimizer_before=self._optimizer_before,
            passes_in_update=anchor.takes_closure,
            own_gradient_errors=self._rounded,
            edited=anchor.edited,
        )

    def end_update(self, context: StepContext, attributes: Attributes) -> None:
        self._attributes, free_running = attributes, self._free_running if self._slept_through else None
        self._adopt(context.candidate, context.terms, free_running, self._attributes_that(True, context.terms))

    def update_twins(
        self, context: StepContext, keys: list[Key], perturbation: float
    ) -> Iterator[tuple[Gaps, np.ndarray]]:
        """They are twins of one further update, since the anchor no longer has the state that this one began with."""
        if self._anchor.clips_inside_step:
            return
        same_optimizer = context.terms.same_optimizer
        trial = functools.partial(self._anchor.trial_update, context.candidate, same_optimizer, context.step)
        before, plain = sketched(context.candidate, (Kind.OPTIMIZER, Kind.PARAMETER)), trial(0.0, 0)
        keys = [key for key in keys if key in plain and key in before]
        change = self._meter(plain, before, keys).distance
        for seed in range(policy.ORDINARY_TWINS):
            yield self._meter(trial(perturbation * (-1) ** seed, seed), plain, keys), change
