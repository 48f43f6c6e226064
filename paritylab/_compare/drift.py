"""The comparator for runs that cannot be anchored, such as two recordings. It judges their drift, on sketches."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from paritylab._compare.side import Side, Start
from paritylab._compare.state import OTHER_LOSSES, ComparisonState, StepContext, limits_where
from paritylab._core import EPSILON, GRADIENTS, Gaps, Key, Kind, World, coarsest
from paritylab._diagnose.describe import input_finding, plain_finding, uneven_signature
from paritylab._diagnose.drift import explain_drift
from paritylab._diagnose.folding import Rule
from paritylab._judge import Doubt, Reason, Ruling, Terms, drift_floors
from paritylab._judge.rules import drift as rules
from paritylab._judge.rules import inputs
from paritylab._judge.rules.backward import loss_reported_differently, one_sided
from paritylab._judge.rules.inputs import Header, OtherInput
from paritylab._judge.rules.state import differing_settings, update_beyond_floor
from paritylab._measure import Meter, Snapshot, sketched
from paritylab._measure.derived import as_the_optimizer_sees

_BACKWARD = (Kind.LOSS, *GRADIENTS)
_STATE = (Kind.OPTIMIZER, Kind.PARAMETER, Kind.BUFFER, Kind.TRACKED)
_Versions = dict[Key, dict[int, Tensor]]


def _sketches(snapshot: Snapshot, kinds: tuple[Kind, ...]) -> _Versions:
    """The sketches on rank 0, with each rank's version where they differ."""
    short = snapshot if snapshot.in_full else sketched(snapshot, kinds)
    return {key: whole.replicas or {0: whole.values} for key, whole in short.fetch(short.keys(*kinds)).items()}


class DriftComparator:
    """It makes one finding at most: after the first fault, later ones cannot be told from its effects."""

    def __init__(
        self,
        state: ComparisonState,
        twin: Side | None,
        other_input: Callable[[], OtherInput | None],
        headers: Callable[[], tuple[list[Header], list[Header]]] = lambda: ([], []),
    ) -> None:
        """Of jobs, `headers` gives what the candidate's and the reference's ranks noted of the step."""
        self.state, self._twin, self._other_input, self._headers = state, twin, other_input, headers
        self._world = World.alone()
        self._meter = Meter(self._world)
        self._loss_counts = True
        self._first_step: int | None = None

    def _local(self, versions: _Versions) -> Snapshot:
        return Snapshot.on_rank_0(self._world, versions)

    def begin(self, candidate: Start, reference: Start, terms: Terms, attributes: dict[Key, bool]) -> None:
        self._before = [self._local(_sketches(side.state, _STATE)) for side in (candidate, reference)]
        seen, expected = self._before
        self._history = drift_floors.DriftHistory(
            self._meter(seen, expected, [key for key in expected.keys(Kind.PARAMETER) if key in seen])
        )

    def begin_step(self, step: int, terms: Terms) -> None:
        if self._twin:
            self._twin.resume(step)

    def backward(self, context: StepContext) -> None:
        assert context.reference is not None
        snapshots = [context.candidate, context.reference]
        self._first_step = context.step if self._first_step is None else self._first_step
        if self._twin:
            twin = self._twin.backward(context.step)
            snapshots.append(as_the_optimizer_sees(twin) if context.terms.one_clips else twin)
        self._first_half, self._sketched = context, [_sketches(snapshot, _BACKWARD) for snapshot in snapshots]

    def update(self, context: StepContext) -> None:
        assert context.reference is not None
        state, step, terms, first_half = self.state, context.step, context.terms, self._first_half
        snapshots = [context.candidate, context.reference, *([self._twin.update(step)] if self._twin else [])]
        candidate, reference, *twin = (
            self._local(early | _sketches(late, _STATE)) for early, late in zip(self._sketched, snapshots)
        )
        if context.candidate.facts.skipped != context.reference.facts.skipped:
            state.give_up(Reason.ONE_SKIPPED(step=step))
        wanted = reference.keys(Kind.LOSS, *(() if any(first_half.overflows) else GRADIENTS), *_STATE)
        gaps = self._meter(candidate, reference, [key for key in wanted if key in candidate])
        noise = self._meter(twin[0], reference, gaps.keys) if twin and all(k in twin[0] for k in gaps.keys) else None
        loss_unit = EPSILON[coarsest(first_half.candidate.facts.loss_format, first_half.expected.loss_format)]
        ruling = rules.beyond_drift(gaps, self._history.floors(gaps, terms, noise, loss_unit), terms)
        failed = ruling.failed & ~gaps.are(Kind.PARAMETER) & (~gaps.are(Kind.LOSS) | self._loss_departs(ruling))
        if not self._loss_counts:
            state.remarks.unchecked.append(OTHER_LOSSES)
        if rules.drifted_apart(ruling):
            state.give_up(Reason.DRIFTED_APART(step=step))
        updates = self._judge_updates(gaps, terms, candidate, reference)
        limits = limits_where(ruling, failed) | limits_where(updates, updates.failed)
        limits |= self._lone(context, wanted, candidate, reference)
        departed = {key: limits[key] for key in wanted if key in limits and not state.over}
        self._report(context, departed, ruling, (candidate, reference))
        state.enter(ruling, np.array([key in departed and not state.over for key in gaps.keys], dtype=bool))
        self._history.advance(gaps, terms.policy.noise_share)
        self._before = [candidate, reference]

    def _loss_departs(self, ruling: Ruling) -> bool:
        if ruling.failed[ruling.gaps.are(Kind.LOSS)].any() and loss_reported_differently(ruling.gaps):
            self._loss_counts = False
        return self._loss_counts and self._history.loss_is_borne_out(ruling)

    def _judge_updates(self, gaps: Gaps, terms: Terms, candidate: Snapshot, reference: Snapshot) -> Ruling:
        """Adam turns noise into whole updates, so elements whose gradient is mostly noise are left out."""
        sides = list(zip((candidate, reference), self._before))
        keys = [key for key in gaps.keys_where(gaps.are(Kind.PARAMETER)) if all(key in old for _, old in sides)]
        changes: list[_Versions] = [{}, {}]
        for key in keys:
            seen, expected = (side.first(key.as_kind(Kind.GRADIENT)) for side in (candidate, reference))
            for found, (new, old) in zip(changes, sides):
                after, before = new.first(key), old.first(key)
                assert after is not None and before is not None
                change = after - before.to(after.device)  # an offloading engine moves its parameters
                if seen is not None and expected is not None and seen.shape == expected.shape == change.shape:
                    change = change.masked_fill(
                        ((seen.to(expected) - expected).abs() > expected.abs() / 2).to(change.device), 0
                    )
                found[key] = {0: change}
        updates = self._meter(self._local(changes[0]), self._local(changes[1]), keys)
        settled = drift_floors.settled_gradients(gaps, terms)
        judged = np.array([settled.get(key.name, True) for key in keys], dtype=bool)
        return update_beyond_floor(updates, drift_floors.update_floors(updates, gaps.only(keys).norm, judged, terms))

    def _lone(
        self, context: StepContext, wanted: list[Key], candidate: Snapshot, reference: Snapshot
    ) -> dict[Key, float]:
        lacking, held = [key for key in wanted if key not in candidate], self._first_half.candidate.facts.settings
        trained = held.keys() | self._first_half.expected.settings.keys()  # another network's may be left over, or not
        gradients = [key for key in lacking if key.kind is Kind.GRADIENT and key.name in self.state.shared]
        gradients = [key for key in gradients if key.name in trained or not trained]
        entries = [k for k in lacking if k.kind is Kind.OPTIMIZER and k.name in held and context.terms.same_optimizer]
        if context.candidate.facts.skipped:  # a fused optimizer fills its state with zeros at a step that it skips
            entries = one_sided(self._meter.norms(reference, entries))
        return dict.fromkeys([*one_sided(self._meter.norms(reference, gradients)), *entries], 0.0)

    def _report(
        self, context: StepContext, departed: dict[Key, float], ruling: Ruling, now: tuple[Snapshot, Snapshot]
    ) -> None:
        state, step, everything = self.state, context.step, [*context.settings, *departed]
        if not everything:
            return
        if state.findings:
            return state.findings.fold(everything, 0)
        early, headers = [key for key in departed if key.kind in _BACKWARD], self._headers()
        rule: Rule = rules.beyond_drift if early or not context.settings else differing_settings
        if early and (other := self._other_input()):
            finding = input_finding(step, other)
        elif early and (uneven := inputs.uneven_tokens(*headers)):
            at = ruling.gaps.positions.get(early[0])
            gaps, limit = ruling.gaps, departed[early[0]]
            sizes = (np.inf, 0) if at is None else (gaps.error[at], limit / (gaps.norm[at] or 1))
            finding = plain_finding(step, early[0], uneven_signature(*uneven), *sizes)
        elif rule is rules.beyond_drift and (doubt := self._doubt(context, departed, early, ruling)):
            state.give_up(doubt)
            return
        else:
            finding = explain_drift(self._first_half, context, departed, self._before[0], now[1])
        state.findings.fold(everything, state.findings.add(finding, rule))

    def _doubt(
        self, context: StepContext, departed: dict[Key, float], early: list[Key], ruling: Ruling
    ) -> Doubt | None:
        terms, step, drew = context.terms, context.step, early and self._first_half.expected.used_random
        doubt = rules.other_masks(inputs.same_split(*self._headers()), terms) if drew else None
        return doubt or rules.may_be_healthy(
            ruling, early or departed, next(iter(departed)), terms, step, step == self._first_step
        )

    def close(self) -> None:
        """Nothing is left to judge, since drift is judged at each step."""
