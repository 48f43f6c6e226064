"""What selfcheck runs, and whether it held: pairs whose verdict is known, healthy and with a planted fault."""

import contextlib
import functools
import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from paritylab import engines
from paritylab._api.comparison import compare
from paritylab._api.diffing import diff
from paritylab._api.recording import record
from paritylab._api.result import Result
from paritylab._core import ParityError
from paritylab._core.errors import MissingExtraError
from paritylab.examples import convnet, gpt, mlp, plant
from paritylab.recipe import Hooks, Recipe, Resume

STEPS = 4
FAULTY_STEP = 2
_HUNG_SECONDS = 120
_FORMATS = ("fp32", "tf32", "fp16", "bf16")
_SCALE = 1.001  # The rounding of the three narrow formats hides this, so only the upcast run can find it.
_FIRST_WITH_TF32 = (8, 0)
_PRINTED_LINES = 10


class Place(NamedTuple):
    step: int
    phase: str
    tensor: str


@dataclass(frozen=True)
class Fault:
    words: str
    place: Place


class _Planting(NamedTuple):
    fault: Fault
    into: Callable[[Recipe], Recipe]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[str], Result]
    """device -> result"""
    fault: Fault | None = None
    precision: str = "fp32"
    same_bits: bool = False
    """A healthy pair that must be identical, not merely clean."""


def _planted(words: str, kind: str, phase: str, tensor: str, size: float) -> _Planting:
    into = functools.partial(plant, fault=kind, tensor=tensor, step=FAULTY_STEP, size=size)
    return _Planting(Fault(words, Place(FAULTY_STEP, phase, tensor)), into)


def _scaled(tensor: str) -> _Planting:
    return _planted(f"gradient {_SCALE - 1:.1%} too large", "scaled-gradient", "gradient", tensor, _SCALE)


def _lost_on_loading(tensor: str, key: str) -> _Planting:
    def forget(run: Any) -> None:
        if run.step == FAULTY_STEP:
            run.state(tensor, key).zero_()

    fault = Fault("momentum lost on load", Place(FAULTY_STEP, "optimizer", f"{tensor}.{key}"))
    return _Planting(fault, lambda recipe: recipe.replace(hooks=Hooks(after_wrap=forget)))


def _modest_loss_scale(run: Any) -> None:
    """The usual one starts near overflow, and a step that it skips has no gradient to find a fault in."""
    run.scaler.load_state_dict(run.scaler.state_dict() | {"scale": 1024.0})


def _compared(reference: Recipe, candidate: Recipe, device: str) -> Result:
    return compare(reference, candidate, STEPS, device=device, stop_at_first=True, timeout=_HUNG_SECONDS)


def _pair(name: str, reference: Recipe, planting: _Planting, **changes: Any) -> Iterator[Check]:
    healthy = reference.replace(**changes)
    if healthy.precision == "fp16":
        healthy = healthy.replace(hooks=Hooks(after_wrap=_modest_loss_scale))
    for candidate, fault in ((healthy, None), (planting.into(healthy), planting.fault)):
        yield Check(name, functools.partial(_compared, reference, candidate), fault, candidate.precision)


def _transformer(dropout: float = 0.0) -> Recipe:
    return gpt(layers=1, width=32, rows=4, context=16, dropout=dropout)


def _engines() -> Iterator[Check]:
    scaled = _scaled("fc2.weight")
    noisy = _planted("1% noise in a gradient", "noisy-gradient", "gradient", "fc2.weight", 0.01)
    one_rank = _planted("one rank 1% off", "last-rank-gradient", "gradient", "fc2.weight", 1.01)
    decayed = _planted("weight decayed by 0.1%", "extra-decay", "parameter", "fc2.weight", 1e-3)
    yield from _pair("Plain, 2 microbatches", mlp(), noisy, microbatches=2)
    for name, engine, fault in [
        ("DDP", engines.DDP(), one_rank),
        ("ZeRO", engines.ZeRO(), decayed),
        ("FSDP1", engines.FSDP1(), scaled),
        ("FSDP1, offload", engines.FSDP1(offload=True), noisy),
        ("FSDP2", engines.FSDP2(), one_rank),
        ("FSDP2, offload", engines.FSDP2(offload=True), decayed),
        ("TensorParallel", engines.TensorParallel(plan={"fc1": "colwise", "fc2": "rowwise"}), scaled),
        ("DeepSpeed, offload", engines.DeepSpeed(stage=3, offload_optimizer=True), scaled),
        ("FairScaleOSS", engines.FairScaleOSS(), noisy),
        # With their libraries' defaults, these two have real faults.
        ("FairScaleShardedDDP", engines.FairScaleShardedDDP(reduce_buffer_size=0), scaled),
        ("FairScaleOffload", engines.FairScaleOffload(wait_for_copies=True), scaled),
        ("FairScaleFSDP", engines.FairScaleFSDP(), scaled),
    ]:
        yield from _pair(name, mlp(), fault, engine=engine)


def _kernels() -> Iterator[Check]:
    for name, reference, tensor, engine in [
        ("attention", _transformer(), "blocks.0.attention.value.weight", engines.FSDP2()),
        ("convolution", convnet(batchnorm=False, size=8), "block2.conv.weight", engines.DDP()),
    ]:
        for precision in _FORMATS:
            yield from _pair(f"{name}, {precision}", reference, _scaled(tensor), engine=engine, precision=precision)
    # Long enough for fused attention to split its backward pass over blocks of keys.
    repeated = gpt(layers=1, width=32, rows=1, context=512)
    yield Check("attention, run twice", functools.partial(_compared, repeated, repeated), same_bits=True)


def _dropout() -> Iterator[Check]:
    reference, tensor = _transformer(dropout=0.1), "blocks.0.fc1.weight"
    changes = {"engine": engines.FSDP2(), "checkpoint": "blocks.*"}
    yield from _pair("dropout, recomputed", reference.replace(engine=engines.DDP()), _scaled(tensor), **changes)
    yield from _pair("dropout, bf16", reference, _scaled(tensor), precision="bf16")


def _resume() -> Iterator[Check]:
    fault, resume = _lost_on_loading("fc2.weight", "exp_avg"), Resume(at=FAULTY_STEP)
    yield from _pair("resume, FSDP2 offload", mlp(), fault, engine=engines.FSDP2(offload=True), resume=resume)


def _record_loop(folder: Path, device: str, microbatches: int, faulty: str | None = None) -> Path:
    """A loop as a user would write it. From `FAULTY_STEP` on, the gradient of `faulty` is doubled."""
    recipe: Any = mlp()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        model = recipe.model().to(device)
    optimizer = recipe.optimizer(model)
    with record(folder, model, optimizer):
        for step in range(STEPS):
            if faulty and step == FAULTY_STEP:
                model.get_parameter(faulty).register_hook(lambda gradient: 2 * gradient)
            optimizer.zero_grad()
            for part in zip(*(tensor.to(device).chunk(microbatches) for tensor in recipe.data(step))):
                (recipe.loss(model, part) / microbatches).backward()
            optimizer.step()
    return folder


def _recorded(faulty: str | None, device: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="paritylab-") as scratch:
        reference = _record_loop(Path(scratch, "reference"), device, 1)
        return diff(reference, _record_loop(Path(scratch, "candidate"), device, 2, faulty))


def _recordings() -> Iterator[Check]:
    fault = Fault("gradient doubled", Place(FAULTY_STEP, "gradient", "fc2.weight"))
    yield Check("record and diff", functools.partial(_recorded, None))
    yield Check("record and diff", functools.partial(_recorded, fault.place.tensor), fault)


def all_checks() -> list[Check]:
    # Recordings train in this process, so they come last: a CUDA error in one would outlive it.
    return [*_engines(), *_kernels(), *_dropout(), *_resume(), *_recordings()]


@dataclass(frozen=True)
class Row:
    check: Check
    status: Literal["held", "failed", "skipped"]
    reason: str = ""
    """Why it failed or was skipped."""
    verdict: str | None = None
    found: Place | None = None
    margin: float | None = None
    stand_ins: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0


def _margin(check: Check, result: Result) -> float | None:
    """How many times a healthy pair's closest error is below its limit, or a fault's error above it."""
    table = result.table
    margins = table["margin"]
    if check.fault:
        step, phase, tensor = check.fault.place
        margins = 1 / margins[(table.step == step) & (table.phase == phase) & (table.tensor == tensor)]
    return None if margins.isna().all() else float(margins.min())


def _objection(check: Check, result: Result, found: Place | None) -> str:
    """Why a check's verdict is wrong. Empty if it is right."""
    if check.fault:
        planted = "step {}, in the {} {}".format(*check.fault.place)
        if found is None:
            return f"Missed the fault planted at {planted}. {result.summary}"
        return "" if found == check.fault.place else f"The fault was planted at {planted}. {result.summary}"
    if result.first:
        return f"False alarm. {result.first}"
    if not result.ok:
        return f"A healthy pair was not cleared. {result.summary}"
    if check.same_bits and result.verdict != "identical":
        return f"Two equal runs should have the same bits. {result.summary}"
    return ""


def _judged(check: Check, result: Result) -> Row:
    found = Place(first.step, first.phase, first.tensor) if (first := result.first) else None
    objection = _objection(check, result, found)
    told = {name: getattr(result, name) for name in ("verdict", "stand_ins", "notes", "environment")}
    return Row(check, "failed" if objection else "held", objection, found=found, margin=_margin(check, result), **told)


def _attempted(check: Check, device: str) -> Row:
    printed = io.StringIO()
    try:
        if check.precision == "tf32" and device == "cuda" and torch.cuda.get_device_capability() < _FIRST_WITH_TF32:
            return Row(check, "skipped", "This GPU has no TF32.")
        with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
            return _judged(check, check.run(device))
    except MissingExtraError as error:
        return Row(check, "skipped", str(error))
    except Exception as error:  # whatever went wrong, the other checks still tell something
        said = str(error) if isinstance(error, ParityError) else f"{type(error).__name__}: {error}"
        return Row(check, "failed", "\n".join([said, *printed.getvalue().splitlines()[-_PRINTED_LINES:]]))


def run_check(check: Check, device: str) -> Row:
    started = time.monotonic()
    row = _attempted(check, device)
    return replace(row, seconds=time.monotonic() - started)
