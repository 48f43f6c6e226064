"""How much disk a comparison's tapes will take, from what a run has written for its first steps."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from paritylab._core import counted
from paritylab._core.formats import is_half
from paritylab._core.words import in_units
from paritylab._launch.processes import RunRecord

_LIGHT_RUNS = 1.5
"""A follower and often a twin come after a leader. Each writes about what it does without its whole tensors."""


class Space(NamedTuple):
    """In bytes, for a run and for those that are sure to come after it."""

    start: float
    step: float
    written: float
    with_upcast: bool = False

    def needed(self, steps: int) -> float:
        return self.start + steps * self.step


def _by_rank(run: RunRecord, step: int) -> list[dict[str, Any]]:
    """Each rank's last report of that step. Empty until all have gone on to the next, if there is to be one."""
    last = {report["of"]: report for report in run.reports if report["step"] == step}
    return list(last.values()) if len(last) == len(run.said("rank")) and run.step > step else []


def estimated(run: RunRecord, is_followed: bool, may_upcast: bool) -> Space | None:
    """None until the run has got far enough. A follower keeps some tensors of its first step, so its second counts."""
    if not (first := _by_rank(run, 0)):
        return None
    size, start, bulk = (sum(report[name] for report in first) for name in ("size", "start", "bulk"))
    written = sum({report["of"]: report["size"] for report in run.reports}.values())
    if run.plan.leader:
        step = sum(report["size"] for report in second) - size if (second := _by_rank(run, 1)) else 0
        return Space(size - step, step, written) if second else None
    light, whole = (size - bulk) * (1 + _LIGHT_RUNS * is_followed), bulk - start
    start *= 1 + bool(is_followed and run.plan.skip)  # after unwatched steps, the follower's start is its own
    if not (may_upcast and any(is_half(report["format"]) for report in first)):
        return Space(start, whole + light, written)
    wider = 1 + max(report["widened"] for report in first)
    return Space(start * wider, whole * wider + 2 * light, written, with_upcast=True)


def refusal(run: RunRecord, space: Space, advice: str) -> str:
    """Empty if the tapes fit."""
    plan = run.plan
    room, steps = shutil.disk_usage(plan.folder).free + space.written, plan.steps - plan.skip
    if space.needed(steps) <= room:
        return ""
    fitting = max(int((room - space.start) / space.step), 0) if space.step else 0
    return (
        f"The tapes of {counted(steps, 'step')} need about {in_units(space.needed(steps))}, and the disk of "
        f"{Path(plan.folder).parent} has {in_units(room)} free: it has room for {counted(fitting, 'step')}. Ask for "
        f"fewer steps or a later `from_step`, or {advice}."
    )
