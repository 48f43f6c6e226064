"""The verdict that a log earns under a tolerance, and each row as that tolerance judges it."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from paritylab._core import GRADIENTS, Kind
from paritylab._judge import Doubt, Reason
from paritylab._judge.policy import BLIND_LIMIT
from paritylab._judge.rules import runs
from paritylab._result.about import About
from paritylab._result.finding import Finding, phase_order
from paritylab._result.log import EXCESS, Log
from paritylab._result.tolerance import Tolerance, fixed_limits
from paritylab._result.upcast import measured_doubts, measured_findings


@dataclass(frozen=True)
class Verdict:
    name: str
    findings: tuple[Finding, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    fixed: Tolerance | None = None
    """The limits that gave this verdict, unless the measured floors did."""
    applies: bool = True
    """Whether this kind of tolerance can judge these measurements at all."""

    @property
    def needs_rerun(self) -> bool:
        return any(doubt.code == "needs_rerun" for doubt in self.doubts)


def needed_atol(log: Log, rtol: float) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on the atol that each row needs at `rtol`. That need falls with rtol, and is convex in it."""
    rows, rtols = log.rows, log.rtols
    peak = np.nan_to_num(rows["max_abs"].astype(float), nan=0, posinf=math.inf)
    known = {0.0: peak} | {at: rows[column].astype(float) for at, column in zip(rtols, EXCESS)}
    with np.errstate(invalid="ignore"):
        spread = (rows["drift"] - rtol) * rows["norm"] / np.sqrt(rows["elements"])
        lower = np.fmax(np.fmax(peak - rtol * np.nan_to_num(rows["norm"]), np.where(peak > 0, spread * 0.999, 0)), 0)
        upper = peak
        for at, need in known.items():
            if at >= rtol:
                lower = np.fmax(lower, np.where((need > log.resolution) | (at == 0), need, 0))
            if at <= rtol:
                upper = np.fmin(upper, need)
                for beyond in (other for other in known if other > rtol):
                    upper = np.fmin(upper, need + (known[beyond] - need) * (rtol - at) / (beyond - at))
    return np.minimum(lower, upper), upper


def first_failure(log: Log, limits: Tolerance) -> tuple[Finding | None, bool]:
    """The first row that fails a fixed tolerance, and whether the stored measurements can tell.

    They can only if the first row that may fail is known exactly. Otherwise a run with this tolerance could name
    another step, tensor or error.
    """
    rows, (lower, upper) = log.rows, needed_atol(log, limits.rtol)
    may_fail = np.flatnonzero(runs.beyond_tolerance(upper, limits.atol))
    if not len(may_fail):
        return None, True
    step = int(rows.step[may_fail[0]])
    row = min(may_fail[rows.step[may_fail] == step], key=lambda row: phase_order(rows.keys[rows.series[row]][0]))
    if lower[row] < upper[row]:
        return None, False
    phase, tensor = rows.keys[rows.series[row]]
    finding = Finding(
        step=step,
        detected_at=step,
        phase=phase,
        tensor=tensor,
        rank=None if math.isnan(rows["rank"][row]) else int(rows["rank"][row]),
        error=float(lower[row]),
        limit=limits.atol,
        is_absolute=True,
        signature="beyond tolerance",
        rule=runs.beyond_tolerance.__name__,
        cause=(
            f"Its elements differ by up to {rows['max_abs'][row]:.3g}, and fail rtol={limits.rtol:g}, "
            f"atol={limits.atol:g}."
        ),
    )
    return finding, True


def _needs_rerun(log: Log, limits: Tolerance) -> Doubt:
    failing = log.rows.step[runs.beyond_tolerance(needed_atol(log, limits.rtol)[0], limits.atol)]
    known = (
        f". It fails by step {failing[0]}, but where it first fails, or by how much, is not known"
        if len(failing)
        else ""
    )
    return Reason.NEEDS_RERUN(rtol=limits.rtol, atol=limits.atol, known=known)


def _with_cause(failure: Finding, measured: tuple[Finding, ...], doubts: list[Doubt]) -> Finding:
    """A fixed tolerance only says where the runs differ. The cause is taken from what the measured floors found."""
    earlier = [found for found in measured if found.step <= failure.step]
    for found in earlier:
        if (found.step, found.phase, found.tensor) == (failure.step, failure.phase, failure.tensor):
            return dataclasses.replace(found, error=failure.error, limit=failure.limit, is_absolute=True, upcast=False)
    if earlier:
        cause = f"{failure.cause} It follows from {earlier[0].where}: {earlier[0].cause}"
        return dataclasses.replace(failure, cause=cause, signature=earlier[0].signature, advice=earlier[0].advice)
    if doubts:
        return failure
    advice = 'Up to this step the difference is rounding, so this tolerance is too tight. Use tolerance="auto".'
    return dataclasses.replace(failure, advice=advice)


def widest_limit(log: Log, about: About) -> float:
    """The typical limit of the tensors that passed although their errors are beyond rounding. 0 if there are none."""
    rows = log.rows
    # Parameters are left out, since Adam turns the rounding of a gradient that is nearly zero into a whole update.
    judged = rows.of_kind(*GRADIENTS, Kind.OPTIMIZER, Kind.BUFFER, Kind.TRACKED)
    with np.errstate(invalid="ignore"):
        beyond = judged & (runs.needed_allowance(rows["error"], rows["floor"], about.coarsest_format))
        # A tensor that is all noise has a limit of many times its size, which says nothing of the others.
        telling = beyond & (rows["limit"] < BLIND_LIMIT)
    limits = rows["limit"][telling if telling.any() else judged & (rows["limit"] > 0)]
    return float(np.median(limits)) if beyond.any() else 0.0


def decide(log: Log, tolerance: str | Tolerance, unfinished: str, about: About | None = None) -> Verdict:
    """`unfinished` says why steps are missing, if any are."""
    sketched, limits = bool(about and about.sketched), fixed_limits(tolerance)
    undrifted = [Reason.NO_DRIFT()] if about and not about.drift else log.remarks.doubts_of("fixed")
    measured = measured_findings(log, about or About())
    doubts = log.remarks.doubts_of("any") if limits else measured_doubts(log, about or About())
    doubts += [Reason.UNFINISHED(why=unfinished)] if unfinished else []
    if limits is None:
        if measured:
            return Verdict("diverged", measured)
        clean = "within_tolerance" if about and not about.anchored and widest_limit(log, about) else "rounding"
    elif undrifted:
        doubt = undrifted[0]._replace(text=f'{undrifted[0].text}. Use tolerance="auto"')
        return Verdict("inconclusive", doubts=(doubt,), applies=False)
    elif sketched and tolerance != "exact":
        return Verdict("inconclusive", doubts=(Reason.ONLY_SKETCHES(),), applies=False)
    else:
        failure, decided = first_failure(log, limits)
        if failure:
            found = _with_cause(failure, measured, log.remarks.doubts_of("any", "auto"))
            return Verdict("diverged", (found,), fixed=limits)
        if tolerance == "exact" and measured and decided:
            return Verdict("diverged", measured)
        if not decided:
            doubts = [_needs_rerun(log, limits)]
        elif sketched and not log.identical:
            doubts = [Reason.BITS_UNKNOWN()]
        clean = "within_tolerance"
    if doubts:
        return Verdict("inconclusive", doubts=tuple(doubts), fixed=limits)
    return Verdict("identical" if log.identical else clean, fixed=limits)


@dataclass(frozen=True)
class Judged:
    """Under a fixed tolerance, `error` is the atol that a row needs, and `limit` the atol. NaN: not judged."""

    error: np.ndarray
    limit: np.ndarray
    departed: np.ndarray
    margin: np.ndarray
    fixed: Tolerance | None = None
    undecided: np.ndarray | None = None
    """The rows of which too little is stored to tell whether they pass this tolerance."""


def _by_floors(log: Log, verdict: Verdict) -> Judged:
    rows = log.rows
    error, limit, departed, margin = rows["error"], rows["limit"], rows["departed"] > 0, rows.margin
    findings = [found for found in verdict.findings if not found.upcast]
    own = [(row, found) for found in findings if (row := rows.at(found.series, found.step)) is not None]
    if own:
        error, limit = error.astype(float), limit.astype(float)
    for row, found in own:  # a finding may rest on more than its row shows, such as a module's output
        error[row], limit[row], departed[row] = found.error, found.limit, True
        margin[row] = np.fmin(margin[row], found.limit / found.error if found.error else math.inf)
    return Judged(error, limit, departed, margin)


def _by_tolerance(log: Log, limits: Tolerance) -> Judged:
    lower, upper = needed_atol(log, limits.rtol)
    departed = lower > limits.atol
    undecided = ~departed & (upper > limits.atol)
    unknown = np.isnan(log.rows["max_abs"]) | undecided
    error = np.where(unknown, math.nan, np.where(departed, lower, np.maximum(upper, 0)))
    with np.errstate(divide="ignore", invalid="ignore"):
        margin = np.where(error == 0, math.inf, limits.atol / error)
    return Judged(error, np.broadcast_to(limits.atol, len(error)), departed, margin, limits, undecided)


def judged(log: Log, verdict: Verdict) -> Judged:
    if not verdict.applies:
        unknown = np.full(len(log.rows), math.nan)
        return Judged(unknown, unknown, np.zeros(len(unknown), bool), unknown)
    return _by_tolerance(log, verdict.fixed) if verdict.fixed else _by_floors(log, verdict)
