import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from paritylab._core import ParityError, counted, is_half
from paritylab._core.formats import EPSILON
from paritylab._judge.policy import BLIND_LIMIT, POLICIES
from paritylab._result.about import About
from paritylab._result.finding import Finding
from paritylab._result.log import Log
from paritylab._result.sensitivity import SuggestedTolerance, gradient_sensitivity, suggest
from paritylab._result.tolerance import Tolerance
from paritylab._result.upcast import blames_a_cast, is_blurred, measured_doubts, measured_findings, not_looked_for
from paritylab._result.verdict import Judged, Verdict, decide, judged, widest_limit

if TYPE_CHECKING:
    import pandas as pd

_TABLE = ("drift", "error", "floor", "limit", "slope", "max_abs", "norm", "rank")


def _share(value: float) -> str:
    return f"{np.format_float_positional(100 * float(value), 2, fractional=False, trim='-')}%"


class Outcome:
    """A comparison's verdict, and every measurement behind it. The public `Result` adds what draws or reruns."""

    def __init__(self, log: Log, about: About, tolerance: str | Tolerance, unfinished: str = "") -> None:
        self._log, self._about, self._unfinished = log, about, unfinished
        self.tolerance = tolerance

    @functools.cached_property
    def _verdict(self) -> Verdict:
        return decide(self._log, self.tolerance, self._unfinished, self._about)

    @property
    def _steps_missing(self) -> str:
        """Why steps are missing, for judging again. A run that has diverged may have stopped for that reason."""
        stopped = self.first and self.steps < self._about.steps
        extent = f"{self.steps} of {counted(self._about.steps, 'step')}"
        return self._unfinished or (f"the run ended at its first divergence, after {extent}" if stopped else "")

    @functools.cached_property
    def _judged(self) -> Judged:
        return judged(self._log, self._verdict)

    @functools.cached_property
    def _measured(self) -> tuple[Finding, ...]:
        """The findings under measured floors, whatever the tolerance."""
        return measured_findings(self._log, self._about)

    @functools.cached_property
    def _upcast(self) -> "Outcome | None":
        """The upcast run of a half-precision pair on its own, for tables and charts."""
        if self._log.upcast is None or not is_blurred(self._log, self._about.coarsest_format):
            return None
        log = self._log.upcast.frozen()
        log.findings = [dataclasses.replace(found, upcast=False) for found in self._measured if found.upcast]
        about = About(steps=self._about.steps, anchored=self.anchored, drift=not self.anchored, is_upcast=True)
        return Outcome(log, about, "auto", self._unfinished)

    @property
    def _site(self) -> Any:
        """The code at fault, which only a `Result` can find."""
        return None

    @property
    def _telling(self) -> "Outcome":
        """The run that shows the first finding."""
        return self._upcast if self._upcast and self.first and self.first.upcast else self

    @property
    def upcast(self) -> str | None:
        """It is "fp32" if a half-precision pair was also judged in that, "fp64" if that settled a suspect, or None."""
        log, about = self._log, self._about
        return "fp32" if self._upcast or any(blames_a_cast(each, log, about) for each in log.findings) else about.upcast

    @property
    def verdict(self) -> str:
        """One of "identical", "rounding", "within_tolerance", "diverged" and "inconclusive"."""
        return self._verdict.name

    @property
    def ok(self) -> bool:
        return self.verdict in ("identical", "rounding", "within_tolerance")

    @property
    def first(self) -> Finding | None:
        """Where the candidate left the reference."""
        return next(iter(self._verdict.findings), None)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The first divergence, then later ones that do not follow from it."""
        return self._verdict.findings

    @property
    def reason(self) -> str:
        """Why the verdict is "inconclusive"; otherwise empty."""
        return "; and ".join(doubt.text for doubt in self._verdict.doubts)

    @property
    def reason_codes(self) -> tuple[str, ...]:
        """A code for each part of `reason`, such as ("no_gradient",), for programs to test."""
        return tuple(doubt.code for doubt in self._verdict.doubts)

    @property
    def steps(self) -> int:
        """The number of steps that finished."""
        return len(self._log.losses)

    @property
    def anchored(self) -> bool:
        """Whether each step was judged on its own, from the candidate's state. If not, drift was judged."""
        return self._about.anchored

    @property
    def summary(self) -> str:
        """The verdict in a sentence."""
        steps = f"{self.steps} step{'s' * (self.steps != 1)}"
        if self.first:
            return f"Diverged at {self.first.where}: {self.first.pattern}{self._beside_rounding(self.first)}."
        if self.tolerance == "auto" and self.verdict in ("rounding", "within_tolerance"):
            return self._clean_summary(steps)
        return {
            "identical": f"Identical: every compared tensor has the same bits over {steps}.",
            "within_tolerance": f"Within tolerance: over {steps} every element passes {self._tolerance_text}.",
        }.get(self.verdict, f"Inconclusive, because {self.reason}.")

    def _clean_summary(self, steps: str) -> str:
        about, why, upcast = self._about, not_looked_for(self._log, self._about), self._upcast
        coarse = about.coarsest_format
        partly = upcast and upcast.steps
        blind = f", but smaller faults were not looked for{' everywhere' * bool(partly)}, because {why}" if why else ""
        if self.verdict == "within_tolerance":
            return (
                f"Within tolerance: over {steps} the runs differ by more than rounding is known to explain, and by "
                f"less than a limit of {_share(widest_limit(self._log, about))}{blind}. A smaller fault would pass."
            )
        also = ", and they also agree when both are upcast to fp32" * bool(
            upcast and not why and upcast.verdict != "within_tolerance"
        )
        if not about.anchored:
            hidden = blind or ", but a small fault could hide in it"
            return (
                f"Rounding, as far as drift can tell: over {steps} the runs differ no more than {coarse} rounding "
                f"explains{also}{hidden}."
            )
        also *= is_half(coarse)
        reach = self._reach(upcast if upcast and not why else self) if is_half(coarse) else ""
        return f"Rounding: over {steps} the runs differ only by {coarse} rounding{also}{blind}.{reach}"

    @property
    def _typical_sensitivity(self) -> float:
        found = gradient_sensitivity(self._log.rows, self._about.coarsest_format)
        errors = [float(row["any_error"]) for row in found if np.isfinite(row["any_error"])]
        return float(np.median(errors)) if errors else 0.0

    def _reach(self, sharpest: "Outcome") -> str:
        least, own = sharpest._typical_sensitivity, self._typical_sensitivity
        coarse, hidden = self._about.coarsest_format, own >= BLIND_LIMIT
        if not least or least >= BLIND_LIMIT:
            return " Rounding is so large here that it would hide most faults." * bool(least)
        reach = f" An error of {_share(least)} in a typical gradient would have been found"
        if not own or sharpest is self:
            return f"{reach}."
        if hidden:
            return f"{reach}, unless it occurs only in {coarse}."
        return f"{reach}, or one of {_share(own)} if it occurs only in {coarse}."

    def _beside_rounding(self, found: Finding) -> str:
        """For a half-precision pair: which run showed a finding, and how large it is beside the format's rounding."""
        rows, coarse = self._log.rows, self._about.coarsest_format
        if not self._upcast or self.tolerance != "auto" or found.signature == "different setting":
            return ""
        run = "with both runs upcast to fp32" if found.upcast else f"in the {coarse} runs"
        if found.phase in ("init", "input", "parameter", "optimizer") or not (
            np.isfinite(found.error) and is_half(coarse)
        ):
            return f", seen {run}"
        row = rows.at(found.series, found.step)
        rounding = rows["floor"][row] if row is not None and rows["floor"][row] > 0 else EPSILON[coarse] / 2
        if rounding >= found.error and not found.upcast:  # its slope has failed, and not its size
            return f", seen {run}"
        own = f"{coarse}'s own rounding of {_share(rounding)}"
        is_hidden = found.upcast and found.error < POLICIES[coarse].margin * rounding
        beside = f"too small to tell from {own}" if is_hidden else f"above {own}"
        return f", seen {run} (an error of {_share(found.error)}, {beside})"

    @property
    def _tolerance_text(self) -> str:
        limits = self.tolerance
        return f'the "{limits}" level' if isinstance(limits, str) else f"rtol={limits.rtol:g}, atol={limits.atol:g}"

    @property
    def notes(self) -> list[str]:
        """Anything else that bears on the verdict."""
        notes = [*self._about.notes, *self._log.remarks.notes]
        if self.verdict == "within_tolerance" and self._measured:
            missed = self._measured[0]
            notes.insert(0, f'This tolerance hides a fault: "auto" finds {missed.signature} at {missed.where}.')
        if self.first and self._unfinished:
            notes.append(f"The run is incomplete: {self._unfinished}.")
        return notes

    @property
    def stand_ins(self) -> list[str]:
        """What was imitated or simulated, and so proves nothing about the real thing."""
        return list(self._about.stand_ins)

    @property
    def not_checked(self) -> list[str]:
        doubts = [doubt.text for doubt in measured_doubts(self._log, self._about)]
        return [*self._unchecked, *(f"{text[0].upper()}{text[1:]}." for text in doubts)]

    @property
    def _unchecked(self) -> list[str]:
        """The gaps that leave the verdict clean."""
        left = measured_doubts(self._log, self._about)
        answered = [doubt.text.partition(". ")[0] for doubt in self._log.remarks.doubts_of("auto") if doubt not in left]
        only_in_half = "Faults that exist only in half precision, as far as its rounding hides them"
        return [*self._log.remarks.unchecked, *(f"{only_in_half}: {text}." for text in answered)]

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        """The options that differ, each as the reference's and the candidate's value in words."""
        about = self._about
        return {name: (about.reference.get(name, ""), about.candidate.get(name, "")) for name in about.differing}

    @property
    def environment(self) -> dict[str, str]:
        """What ran where: devices, backend, deterministic settings, versions and hardware."""
        return dict(self._about.environment)

    @property
    def owners(self) -> dict[int, list[str]]:
        """For each of the candidate's ranks, the parameters of which it updates at least a part."""
        return {int(rank): list(names) for rank, names in self._about.owners.items()}

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each step, phase and tensor. `drift`, `error`, `floor` and `limit` are relative to `norm`.

        An upcast run adds `upcast_error` and `upcast_limit`. `departed` and `margin` then cover both runs.
        """
        import pandas as pd

        rows = self._log.rows
        names = {}
        for column, position in (("phase", 0), ("tensor", 1)):
            codes, values = pd.factorize(np.array([key[position] for key in rows.keys], dtype=object))
            names[column] = pd.Categorical.from_codes(codes[rows.series], values)
        numbers, ruled = {column: rows[column] for column in _TABLE}, self._judged
        if self._verdict.applies:
            numbers |= zip(("needed_atol", "atol") if ruled.fixed else ("error", "limit"), (ruled.error, ruled.limit))
        table = pd.DataFrame(
            {"step": rows.step, **names, **numbers, "departed": ruled.departed, "margin": ruled.margin}
        )
        return self._with_upcast(table, self._upcast.table) if self._upcast and self._upcast.steps else table

    def _with_upcast(self, table: "pd.DataFrame", upcast: "pd.DataFrame") -> "pd.DataFrame":
        place = ["step", "phase", "tensor"]
        upcast = upcast.drop_duplicates(place).set_index(place)[["error", "limit", "departed", "margin"]]
        table = table.join(upcast.add_prefix("upcast_"), on=place)
        departed, margin = table.pop("upcast_departed").eq(True), table.pop("upcast_margin")
        if self.tolerance == "auto" and not self._about.obstacles:
            table = table.assign(departed=table.departed | departed, margin=np.fmin(table.margin, margin))
        return table

    @functools.cached_property
    def losses(self) -> "pd.DataFrame":
        """A row for each step: `reference`, `candidate`, their `gap`, and any numbers of the engines' own."""
        import pandas as pd

        frame = pd.DataFrame(self._log.losses or {"step": [], "reference": [], "candidate": []})
        frame.insert(3, "gap", frame["candidate"] - frame["reference"])
        return frame

    def sensitivity(self) -> "pd.DataFrame":
        """For each gradient, the smallest relative error that this comparison would have caught.

        After an upcast run, `half_only_error` is that of a fault which exists only in half precision.
        """
        if self._upcast and not not_looked_for(self._log, self._about):
            as_it_is = self._own_sensitivity()["any_error"]
            return self._upcast._own_sensitivity().assign(half_only_error=as_it_is)
        return self._own_sensitivity()

    def _own_sensitivity(self) -> "pd.DataFrame":
        import pandas as pd

        found = gradient_sensitivity(self._log.rows, self._about.coarsest_format)
        columns = ["tensor", "any_error", "scale_error", "lasting_scale_error", "worst_step", "note"]
        return pd.DataFrame(found, columns=columns).set_index("tensor")

    def suggest_tolerance(self) -> SuggestedTolerance:
        """The tightest round rtol and atol that this healthy run passes with a margin of two."""
        measured = Outcome(self._log, self._about, "auto", self._steps_missing)
        if not measured.ok:
            raise ParityError(f"Only a healthy run can justify a tolerance. {measured.summary}")
        if self._about.sketched:
            raise ParityError("Recordings hold sketches, not elements, and cannot justify a tolerance. Use compare.")
        if not self._about.drift or self._log.remarks.doubts_of("fixed"):
            raise ParityError(f"A tolerance is for the drift. {Outcome(self._log, self._about, 'fp32').summary}")
        return suggest(self._log, self._about.coarsest_format)
