"""The step loop and the anchored comparator, against a backend that makes its numbers up and trains nothing."""

import dataclasses
import logging
import math

import pytest
import torch

from paritylab._compare import anchored_backward, anchored_update
from paritylab._compare.anchored import AnchoredComparator
from paritylab._compare.loop import ComparisonLoop
from paritylab._compare.side import Start, parameter_shapes
from paritylab._compare.state import ComparisonState
from paritylab._core import LOSS, Key, Kind, World
from paritylab._diagnose.backward import BackwardDiagnosis
from paritylab._diagnose.describe import plain_finding
from paritylab._diagnose.patterns import UNKNOWN
from paritylab._judge import Declared
from paritylab._measure import AnchoredPass, AnchoredUpdate, Facts, Meter, Snapshot
from paritylab._result import About, Log, Outcome, stored_rtols

WORLD, NAMES, STEPS = World.alone(), ("first", "second"), 4
GRADIENT, WEIGHT = Key(Kind.GRADIENT, "second"), Key(Kind.PARAMETER, "second")


def drawn(*seeds):
    return torch.randn(16, 16, generator=torch.Generator().manual_seed(hash(seeds) % 2**31))


def snapshot(tensors, lr=0.1, **facts):
    settings = {name: {"lr": lr} for name in NAMES}
    return Snapshot.on_rank_0(WORLD, {key: {0: each} for key, each in tensors.items()}, Facts(settings, **facts))


def weights(step):
    return {Key(Kind.PARAMETER, name): drawn(n) - 0.1 * step * drawn(n, 1) for n, name in enumerate(NAMES)}


def gradients(step):
    return {LOSS: torch.tensor(2.0)} | {Key(Kind.GRADIENT, name): drawn(n, step, 2) for n, name in enumerate(NAMES)}


def noisy(tensors, amount, seed=0):
    return {key: t * (1 + amount * drawn(seed, 3)) if t.dim() else t for key, t in tensors.items()}


@dataclasses.dataclass
class FakeSide:
    """The right values with rounding of size `noise`. `changes` and `lr` apply from step 2 on."""

    changes: dict = dataclasses.field(default_factory=dict)
    noise: float = 0.0
    lr: float = 0.1
    declared = Declared()

    def changed(self, tensors, step):
        found = {key: self.changes.get(key, lambda t: t)(t) if step >= 2 else t for key, t in tensors.items()}
        return {key: each for key, each in found.items() if each is not None}

    def start(self):
        return Start(state := snapshot(weights(0)), {}, {0: list(NAMES)}, parameter_shapes(state))

    def resume(self, step, check=None):
        pass

    def backward(self, step):
        tensors = self.changed(noisy(gradients(step), self.noise), step)
        return snapshot(tensors, loss=float(tensors[LOSS]), lr=self.lr if step >= 2 else 0.1)

    def update(self, step):
        return snapshot(self.changed(weights(step + 1), step), loss=2.0)

    def unread(self):
        return []


class NoOtherRuns:
    """As if no job could run in another format."""

    in_half = upcast_finds_fault = in_fp64 = lambda *_: None


@dataclasses.dataclass
class FakeBackend:
    cheap_reruns: bool
    reference: FakeSide
    twin_noise: float | None
    """None makes every twin fail."""
    calls: list = dataclasses.field(default_factory=list)
    follower, twin_failure, meter = "reference", "", Meter(WORLD)

    def begin(self, *_):
        self.calls.append("begin")

    def begin_step(self, *_):
        self.calls.append("begin_step")

    def backward(self, context):
        self.calls.append("backward")
        step, candidate, reference = context.step, context.candidate, self.reference.backward(context.step)
        gaps = self.meter(candidate, reference, context.has_all(list(reference.layout)))
        sides = {"candidate": candidate, "reference": reference, "origin": snapshot(weights(step))}
        sides |= {"same_bits": not gaps.peak.any(), "other_runs": NoOtherRuns()}
        return AnchoredPass(step=step, terms=context.terms, gaps=gaps, **sides)

    def twin(self, anchored, variation):
        self.calls.append("twin")
        if self.twin_noise is None:
            return None
        return snapshot(noisy(gradients(anchored.step), self.twin_noise, 1 + variation.seed)), anchored.reference

    def end_backward(self, *_):
        self.calls.append("end_backward")

    def update(self, context):
        self.calls.append("update")
        candidate, reference = context.candidate, self.reference.update(context.step)
        gaps = self.meter(
            candidate, reference, list(reference.layout), origin=(origin := snapshot(weights(context.step)))
        )
        sides = {"candidate": candidate, "reference": reference, "origin": origin}
        return AnchoredUpdate(gaps=gaps, same_bits=not gaps.peak.any(), **sides)

    def end_update(self, *_):
        self.calls.append("end_update")

    def update_twins(self, *_):
        return iter(())


@pytest.fixture(params=[True, False], ids=["cheap reruns", "costly reruns"])
def judged(request):
    def judge(candidate, reference=None, twin_noise=1e-6):
        reference, state = reference or FakeSide(), ComparisonState(Meter(WORLD))
        judge.backend = FakeBackend(request.param, reference, twin_noise)
        sides = {"reference": reference, "candidate": candidate}
        loop = ComparisonLoop(state=state, comparator=AnchoredComparator(state, judge.backend), drift=False, **sides)
        loop.begin(0, candidate.start(), reference.start())
        log = Log(stored_rtols("auto"))
        for record in [*loop.run(range(STEPS)), loop.close()]:
            log.add(record, logged=True)
        return Outcome(log, About(anchored=True, drift=False), "auto")

    return judge


FAULTS = {
    "a scaled gradient": (FakeSide({GRADIENT: lambda t: t * 1.001}), "gradient", "second", "beyond_floor"),
    "a NaN gradient": (FakeSide({GRADIENT: lambda t: t * math.nan}), "gradient", "second", "beyond_floor"),
    "a missing gradient": (FakeSide({GRADIENT: lambda t: None}), "gradient", "second", "one_sided"),
    "a loss that departs alone": (FakeSide({LOSS: lambda t: t + 0.01}), "loss", "loss", "beyond_floor"),
    "a wrong update": (FakeSide({WEIGHT: lambda t: t * 0.999}), "parameter", "second", "update_beyond_floor"),
    "another learning rate": (FakeSide(lr=0.2), "optimizer", "first.lr", "differing_settings"),
}


def test_equal_bits_are_identical_and_the_backend_is_called_in_its_order(judged):
    assert judged(FakeSide()).verdict == "identical"
    step = ["begin_step", "backward", "end_backward", "update", "end_update"]
    assert [call for call in judged.backend.calls if call != "twin"] == ["begin", *step * STEPS]


def test_costly_twins_run_only_for_a_suspect(judged):
    judged(FakeSide(noise=1e-8))
    assert ("twin" in judged.backend.calls) == judged.backend.cheap_reruns


def test_an_error_is_rounding_only_if_twins_show_as_much(judged):
    assert judged(FakeSide(noise=1e-4), twin_noise=1e-4).verdict == "rounding"
    assert judged(FakeSide(noise=1e-3), twin_noise=1e-7).verdict == "diverged"


def test_a_small_error_is_inconclusive_for_jobs_that_cannot_run_in_fp64(judged):
    result = judged(FakeSide(noise=1e-4), twin_noise=1e-7)
    assert result.verdict == "diverged" if judged.backend.cheap_reruns else result.reason_codes == ("no_fp64",)


@pytest.mark.parametrize(("candidate", "phase", "tensor", "rule"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found_by_its_rule_whatever_the_diagnosis_says(judged, candidate, phase, tensor, rule, monkeypatch):
    first = judged(candidate).first
    assert (first.step, first.phase, first.tensor, first.rule) == (2, phase, tensor, rule)

    shrug = lambda keys: plain_finding(2, next(iter(keys)), UNKNOWN, 0.0, math.inf)
    monkeypatch.setattr(anchored_backward, "explain_pass", lambda _, departed, *more: shrug(departed))
    monkeypatch.setattr(anchored_update.UpdateDiagnosis, "explain", lambda _, departed, *more: shrug(departed))
    monkeypatch.setattr(BackwardDiagnosis, "evidence", None)
    undiagnosed = judged(candidate).first
    assert (undiagnosed.step, undiagnosed.series, undiagnosed.rule) == (2, first.series, rule)


def test_an_update_that_departs_a_step_after_its_setting_is_no_finding_of_its_own(judged):
    factors = iter([1.0, 0.999])
    (finding,) = judged(FakeSide({WEIGHT: lambda t: t * next(factors)}, lr=0.2)).findings
    assert finding.rule == "differing_settings" and "parameter: second" in finding.effects


def test_each_doubt_has_its_code(judged):
    not_finite = FakeSide({GRADIENT: lambda t: t * math.nan})
    assert judged(FakeSide(), not_finite).reason_codes == ("reference_not_finite",)
    assert judged(not_finite, not_finite).reason_codes == ("both_not_finite",)
    assert judged(FakeSide(noise=1e-4), twin_noise=None).reason_codes == ("no_twin",)
    of_a_script = () if judged.backend.cheap_reruns else ("unrepeatable",)
    assert judged(FakeSide(noise=0.5), twin_noise=0.5).reason_codes == ("large_error", "high_floor", *of_a_script)


def test_the_log_says_why_twins_ran_and_which_rule_decided(judged, caplog):
    with caplog.at_level(logging.INFO, logger="paritylab"):
        judged(FAULTS["a scaled gradient"][0])
    assert "Step 2: running twins, because the floors so far do not clear second." in caplog.messages
    assert caplog.messages[-1] == "The rule beyond_floor found a difference at step 2, in the gradient of second."
