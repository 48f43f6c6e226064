"""How much a clean verdict proves, and which fixed tolerance the measurements justify."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np

from paritylab._core import EPSILON, Kind, counted
from paritylab._judge import policy
from paritylab._result.log import Log, Rows
from paritylab._result.tolerance import Tolerance
from paritylab._result.verdict import needed_atol

_QUANTILE = 0.9
_SAFETY = 2.0


def _reason(limit: float, floor: float, error: float, coarse: str) -> str:
    half = EPSILON[coarse] > EPSILON["fp32"]
    if floor >= policy.ALL_NOISE:
        return "all noise: its true gradient is zero or nearly so"
    if limit <= (0.05 if half else 1e-3):
        return ""
    if half and error > EPSILON[coarse]:
        return f"other kernels, or cancelling sums, in {coarse}"
    return f"cancelling sums in {coarse}" if half else "cancelling sums, a loss near zero, or drift"


def gradient_sensitivity(rows: Rows, coarse: str) -> list[dict[str, float | str]]:
    """A relative error adds to the healthy one, and may happen to oppose it, so each figure includes that."""
    found: list[dict[str, float | str]] = []
    judged = np.flatnonzero(rows.of_kind(Kind.GRADIENT) & np.isfinite(rows["limit"]) & (rows["departed"] == 0))
    judged = judged[np.argsort(rows.series[judged], kind="stable")]
    for group in np.split(judged, np.flatnonzero(np.diff(rows.series[judged])) + 1) if len(judged) else ():
        name = rows.keys[rows.series[group[0]]][1]
        # No share of zero can be seen, but a gradient that is zero at first, as LoRA's, need not stay so.
        group = group[rows["norm"][group] > 0] if rows["norm"][group].any() else group
        limit, error, slope = (rows[column][group].astype(float) for column in ("limit", "error", "slope"))
        anywhere = np.where(rows["norm"][group] == 0, math.inf, limit + error)
        scale = np.fmin(anywhere, rows["scale_limit"][group] + np.abs(slope))
        typical, typical_scale = (float(np.quantile(each, _QUANTILE, method="higher")) for each in (anywhere, scale))
        found.append({
            "tensor": name,
            "any_error": typical,
            "scale_error": typical_scale,
            "lasting_scale_error": typical_scale,
            "worst_step": float(anywhere.max()),
            "note": _reason(typical, float(np.median(rows["floor"][group])), float(np.median(error)), coarse),
        })  # fmt: skip
    return found


@dataclass(frozen=True, kw_only=True)
class SuggestedTolerance(Tolerance):
    """A Tolerance, with the reasons to paste beside it in a test."""

    reason: str = field(compare=False)
    warning: str | None = field(compare=False)

    def __str__(self) -> str:
        return "\n".join([f"rtol={self.rtol:g}, atol={self.atol:g}", self.reason, *filter(None, [self.warning])])


def _rounded_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    if value <= 0:
        return 0.0
    power = math.floor(math.log10(value))
    return next(step for digit in (1, 2, 5, 10) if (step := float(f"{digit}e{power}")) >= value)


def untrained_passes(log: Log, limits: Tolerance) -> int:
    """The number of trained tensors whose starting values would pass."""
    usable = [index for index, rtol in enumerate((0.0, *log.rtols)) if rtol <= limits.rtol]
    return sum(min(needs[index] for index in usable) <= limits.atol for needs in log.untrained.values())


def suggest(log: Log, coarse: str) -> SuggestedTolerance:
    rows = log.rows
    # The rtol covers the typical tensor; elements near zero, and tensors that are all noise, are left to the atol.
    drifts = rows["drift"][np.isfinite(rows["drift"]) & (rows["drift"] > 0) & (rows.step == rows.step.max())]
    losses = rows["drift"][rows.of_kind(Kind.LOSS)]
    rtol = _rounded_up(_SAFETY * max(float(np.median(drifts)) if len(drifts) else 0.0, float(losses.max(initial=0))))
    _, needs = needed_atol(log, rtol)
    atol = _rounded_up(_SAFETY * float(needs.max(initial=0)))
    if atol:
        worst = int(needs.argmax())
        phase, name = rows.keys[rows.series[worst]]
        reason = (
            f"Over {counted(len(log.losses), 'step')} the runs differ only by {coarse} rounding. "
            "The largest difference is "
            f"{rows['max_abs'][worst]:.2g}, in the {phase} {name} at step {rows.step[worst]}; these limits leave a "
            f"margin of {_SAFETY:g}. Drift grows, so they hold for this many steps only."
        )
    else:
        reason = (
            f"Over {counted(len(log.losses), 'step')} no element differs by more than half of the suggested rtol and "
            "atol."
        )
    warning = None
    if passing := untrained_passes(log, Tolerance(rtol=rtol, atol=atol)):
        warning = (
            f"An untrained model would pass too, in {passing} of its {len(log.untrained)} parameters: training moved "
            "them less than these limits. Use assert_parity, more steps or a higher learning rate."
        )
        warnings.warn(warning, stacklevel=3)
    return SuggestedTolerance(rtol=rtol, atol=atol, reason=reason, warning=warning)
