"""One account from two runs of a pair: as it is, and upcast to fp32.

The upcast run says whether the maths is the same. The run as it is says whether the candidate is as accurate as its
format allows, and is the only one that shows lost precision, races, and paths that only half precision takes.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paritylab._core.formats import EPSILON, is_half
from paritylab._core.keys import Kind
from paritylab._core.site import Line, text_of
from paritylab._core.upcast import INPUT, PASSES, Obstacle, Upcast
from paritylab._core.words import counted, listed
from paritylab._judge import policy
from paritylab._judge.reasons import Doubt, Reason, Scope
from paritylab._judge.rules import upcast as rules
from paritylab._result.about import About
from paritylab._result.finding import Finding, phase_order
from paritylab._result.log import Log

LOST_PRECISION, UNKNOWN = "lost precision", "unknown"
TURNED_OFF = "upcasting was turned off"
_PARTED_INPUTS = Obstacle(INPUT, "one side rounds its data where upcasting cannot widen it, as in NumPy or in place")
_OTHER_MATHS = Obstacle(
    PASSES, "the sides differ only when upcast, so one of them picks a constant or a code path by dtype"
)
_ONLY_IN_HALF = (
    "Upcast to fp32 the two sides agree here, so look for lost precision, a race, or a path that only half precision "
    "takes."
)


def to_fp32(coarsest_format: str) -> Upcast:
    return Upcast("fp32", "fp16" if coarsest_format == "fp16" else "bf16")


def _order(found: Finding) -> tuple[int, int]:
    return found.step, phase_order(found.phase)


def is_blurred(log: Log, coarsest_format: str) -> bool:
    """Whether half precision may hide faults in this run. An optimizer can use it unseen, as Muon does."""
    return is_half(coarsest_format) or bool(log.remarks.noisy_updates)


def may_be_a_cast(found: Finding) -> bool:
    """Whether a finding in an fp32 pair looks like the rounding of a half format."""
    is_small = 0 < found.error < policy.POLICIES["fp32"].margin * EPSILON["bf16"]
    return found.signature == LOST_PRECISION or (found.signature == UNKNOWN and is_small)


def steps_to_upcast(log: Log, coarsest_format: str, stop_at_first: bool) -> int:
    """How many of the finished run's steps to judge again in fp32. An fp32 pair needs that only to prove a cast."""
    first, steps = min(log.findings, key=_order, default=None), len(log.losses)
    as_far_as_first = min(first.detected_at - int(log.losses[0]["step"]) + 1, steps) if first and steps else steps
    if is_blurred(log, coarsest_format):
        return 0 if log.identical else as_far_as_first if stop_at_first else steps
    return as_far_as_first if first and may_be_a_cast(first) else 0


def after_failure(failure: str, steps: int) -> str:
    """Why the upcast run ended early, from the message with which it failed."""
    lines = [line.strip() for line in failure.splitlines() if line.strip()]
    errors = [found[0] for line in lines if (found := re.search(r"\b\w*(Error|Exception): .*", line))]
    why = errors[0] if errors else lines[0].partition(" The end of its output")[0]
    when = f" after {counted(steps, 'step')}" if steps else ""
    return f"the run upcast to fp32 failed{when} ({why[:300].rstrip('.')})"


def what_was_widened(
    candidate: Iterable[Sequence[Any]], reference: Iterable[Sequence[Any]], obstacles: Iterable[Sequence[str]]
) -> dict[str, Any]:
    """The fields of `About` for an upcast run, from the lines at which each side asked for a half format."""
    shared = {text_of(Line(*line)) for line in reference}
    own = dict.fromkeys(tuple(line) for line in candidate if text_of(Line(*line)) not in shared)
    return {"half_casts": list(own), "obstacles": list(dict.fromkeys(map(tuple, obstacles)))}


def _typical_gradient(log: Log, step: int) -> float:
    """The median error of a step's gradients, each taken as at least its floor. NaN if there are none."""
    rows = log.rows
    errors = np.fmax(rows["error"], rows["floor"])[rows.of_kind(Kind.GRADIENT) & (rows.step == step)]
    return float(np.median(errors)) if len(errors) else np.nan


def _is_not_in_the_job(own: Log, upcast: Log, about: About) -> bool:
    """Whether the first upcast finding is too large to have been rounded away, and yet the run as it is lacks it."""
    if not upcast.findings:
        return False
    step, margin = min(found.step for found in upcast.findings), policy.POLICIES["fp32"].margin
    as_it_is = np.maximum(_typical_gradient(own, step), EPSILON[about.coarsest_format])
    return bool(_typical_gradient(upcast, step) > margin * as_it_is)


def _obstacles(own: Log, upcast: Log, about: About) -> list[Obstacle]:
    if is_half(about.coarsest_format) and _is_not_in_the_job(own, upcast, about):
        return [_OTHER_MATHS]
    same_inputs = about.anchored and not own.remarks.other_inputs
    parted = same_inputs and any(found.phase == "input" for found in upcast.findings)
    return [Obstacle(*each) for each in about.obstacles] + [_PARTED_INPUTS] * parted


def upcast_findings(own: Log, upcast: Log, about: About) -> list[Finding]:
    """Those that count. Rounding that is still there when upcast is rounding that could not be widened."""
    obstacles = _obstacles(own, upcast, about)
    return [
        dataclasses.replace(found, upcast=True)
        for found in sorted(upcast.findings, key=_order)
        if found.signature != LOST_PRECISION
        and _OTHER_MATHS not in obstacles
        and not rules.may_be_rounding(found.phase, found.ratio is not None, obstacles)
    ]


def _vanishes(found: Finding, upcast: Log) -> bool:
    reached = upcast.losses and upcast.losses[-1]["step"] >= found.detected_at
    stays = lambda other: other.series == found.series or (other.phase != "init" and other.step <= found.detected_at)
    return bool(reached) and not any(map(stays, upcast.findings))


def _with_cast(found: Finding, about: About) -> Finding:
    places = listed([f"{Path(file).name}:{number}" for file, number, _ in about.half_casts])
    proof = f"The error goes away once the candidate's casts to half precision, at {places}, are widened."
    if found.signature == LOST_PRECISION:
        return dataclasses.replace(found, cause=f"{found.cause} {proof}")
    advice = "Remove the cast. If it is intended, pass its format as `precision`."
    return dataclasses.replace(found, signature=LOST_PRECISION, cause=proof, advice=advice)


def blames_a_cast(found: Finding, log: Log, about: About) -> bool:
    """Whether the upcast run has proved that the candidate's own casts cause this finding of the run as it is."""
    fits = found.signature == LOST_PRECISION if is_half(about.coarsest_format) else may_be_a_cast(found)
    return bool(log.upcast and about.half_casts and fits and not found.upcast and _vanishes(found, log.upcast))


def measured_findings(log: Log, about: About) -> tuple[Finding, ...]:
    """The findings of both runs, the earliest first. A fault that both show is told once, by the sharper run."""
    own, upcast = sorted(log.findings, key=_order), log.upcast
    if upcast is None:
        return tuple(own)
    is_half_pair = is_half(about.coarsest_format)
    sharper = upcast_findings(log, upcast, about) if is_blurred(log, about.coarsest_format) else []

    def told(found: Finding) -> Finding:
        if blames_a_cast(found, log, about):
            return _with_cast(found, about)
        wide = next(
            (other for other in upcast.findings if (other.step, other.series) == (found.step, found.series)), None
        )
        if wide and found.signature == LOST_PRECISION != wide.signature:  # it stays when upcast, so it is no rounding
            return dataclasses.replace(found, signature=wide.signature, cause=wide.cause, advice=wide.advice)
        if is_half_pair and found.phase not in ("init", "input") and _vanishes(found, upcast):
            return dataclasses.replace(found, cause=f"{found.cause} {_ONLY_IN_HALF}")
        return found

    is_earlier = lambda found: found.step < sharper[0].step or (found.phase == "init" != sharper[0].phase)
    return (*(told(found) for found in own if not sharper or is_earlier(found)), *sharper)


def _further_doubts(log: Log, scope: Scope) -> list[Doubt]:
    known = {doubt.code for doubt in log.remarks.doubts} - rules.TOO_NOISY
    return [doubt for doubt in log.upcast.remarks.doubts_of(scope) if doubt.code not in known] if log.upcast else []


def not_looked_for(log: Log, about: About) -> str:
    """Why faults below a half format's rounding were not looked for, or not everywhere. Empty if they were."""
    if not is_blurred(log, about.coarsest_format) or log.identical:
        return ""
    if about.not_upcast or log.upcast is None:
        return about.not_upcast or "recordings cannot be run again in fp32. Use `paritylab check`"
    reasons = [why for _, why in _obstacles(log, log.upcast, about)]
    reasons += [f"upcast to fp32, {doubt.text.partition('. ')[0]}" for doubt in _further_doubts(log, "auto")]
    if not reasons and log.upcast.findings and not upcast_findings(log, log.upcast, about):
        reasons.append(f"rounding that could not be widened is left at {log.upcast.findings[0].where}")
    return "; and ".join(reasons)


def measured_doubts(log: Log, about: About) -> list[Doubt]:
    """What keeps the verdict from being clean under measured floors."""
    doubts = log.remarks.doubts_of("any", "auto")
    if about.coarsest_format == "fp8" and (why := not_looked_for(log, about)):
        doubts = [Reason.FLOAT8(why=why), *doubts]
    if log.upcast is None or not is_blurred(log, about.coarsest_format):
        return doubts
    answered = set() if not_looked_for(log, about) else rules.TOO_NOISY
    return [doubt for doubt in doubts if doubt.code not in answered] + _further_doubts(log, "any")
