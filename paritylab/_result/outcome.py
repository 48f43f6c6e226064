import functools
from typing import TYPE_CHECKING

import numpy as np

from paritylab._core import ParityError, is_half
from paritylab._result.about import About
from paritylab._result.finding import Finding
from paritylab._result.log import Log
from paritylab._result.sensitivity import SuggestedTolerance, gradient_sensitivity, suggest
from paritylab._result.tolerance import Tolerance
from paritylab._result.verdict import Judged, Verdict, decide, judged, widest_limit

if TYPE_CHECKING:
    import pandas as pd

_TABLE = ("drift", "error", "floor", "limit", "slope", "max_abs", "norm", "rank")


def _share(value: float) -> str:
    return f"{float(f'{100 * value:.2g}'):g}%"


class Outcome:
    """A comparison's verdict, and every measurement behind it. The public `Result` adds what draws or reruns."""

    def __init__(self, log: Log, about: About, tolerance: str | Tolerance, unfinished: str = "") -> None:
        self._log, self._about, self._unfinished = log, about, unfinished
        self.tolerance = tolerance

    @functools.cached_property
    def _verdict(self) -> Verdict:
        return decide(self._log, self.tolerance, self._unfinished, self._about)

    @functools.cached_property
    def _judged(self) -> Judged:
        return judged(self._log, self._verdict)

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
            return f"Diverged at {self.first.where}: {self.first.signature}."
        if self.verdict == "rounding" and not self._about.anchored:
            return (
                f"Rounding, as far as drift can tell: {steps} fit {self._about.coarsest_format} rounding, "
                "but a small fault could hide in it."
            )
        if self.verdict == "within_tolerance" and self.tolerance == "auto":
            return (
                f"Within tolerance: over {steps} the runs differ by more than rounding is known to explain, but "
                f"by less than a limit of {_share(widest_limit(self._log, self._about))}. A smaller fault would pass."
            )
        rounding = f"Rounding: over {steps} the runs differ only by {self._about.coarsest_format} rounding."
        if self.verdict == "rounding":
            return rounding + self._reach
        return {
            "identical": f"Identical: every compared tensor has the same bits over {steps}.",
            "within_tolerance": f"Within tolerance: over {steps} every element passes {self._tolerance_text}.",
        }.get(self.verdict, f"Inconclusive, because {self.reason}.")

    @property
    def _reach(self) -> str:
        """How small a fault a half-precision verdict could see."""
        coarse = self._about.coarsest_format
        found = gradient_sensitivity(self._log.rows, coarse, self.anchored) if is_half(coarse) else []
        if not (errors := [float(row["any_error"]) for row in found if np.isfinite(row["any_error"])]):
            return ""
        typical = _share(float(np.median(errors)))
        return f" A fault of {typical} in a typical gradient would have shown; fp32 sees smaller ones."

    @property
    def _tolerance_text(self) -> str:
        limits = self.tolerance
        return f'the "{limits}" level' if isinstance(limits, str) else f"rtol={limits.rtol:g}, atol={limits.atol:g}"

    @property
    def notes(self) -> list[str]:
        """Anything else that bears on the verdict."""
        notes = [*self._about.notes, *self._log.remarks.notes]
        if self.verdict == "within_tolerance" and self._log.findings:
            missed = self._log.findings[0]
            notes.insert(0, f'This tolerance hides a fault: "auto" finds {missed.signature} at {missed.where}.')
        if self.first and self._unfinished:
            notes.append(f"The run is incomplete: {self._unfinished}.")
        if not self._about.drift:
            notes.append("Drift was not measured. Pass drift=True (--drift) to plot it.")
        return notes

    @property
    def stand_ins(self) -> list[str]:
        """What was imitated or simulated, and so proves nothing about the real thing."""
        return list(self._about.stand_ins)

    @property
    def not_checked(self) -> list[str]:
        remarks = self._log.remarks
        doubts = [doubt.text for doubt in remarks.doubts_of("any", "auto")]
        return [*remarks.unchecked, *(f"{text[0].upper()}{text[1:]}." for text in doubts)]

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
        """A row for each step, phase and tensor. `drift`, `error`, `floor` and `limit` are relative to `norm`."""
        import pandas as pd

        rows = self._log.rows
        names = {}
        for column, position in (("phase", 0), ("tensor", 1)):
            codes, values = pd.factorize(np.array([key[position] for key in rows.keys], dtype=object))
            names[column] = pd.Categorical.from_codes(codes[rows.series], values)
        numbers, ruled = {column: rows[column] for column in _TABLE}, self._judged
        if self._verdict.applies:
            numbers |= zip(("needed_atol", "atol") if ruled.fixed else ("error", "limit"), (ruled.error, ruled.limit))
        return pd.DataFrame({"step": rows.step, **names, **numbers, "departed": ruled.departed, "margin": ruled.margin})

    @functools.cached_property
    def losses(self) -> "pd.DataFrame":
        """A row for each step: `reference`, `candidate`, their `gap`, and any numbers of the engines' own."""
        import pandas as pd

        frame = pd.DataFrame(self._log.losses or {"step": [], "reference": [], "candidate": []})
        frame.insert(3, "gap", frame["candidate"] - frame["reference"])
        return frame

    def sensitivity(self) -> "pd.DataFrame":
        """For each gradient, the smallest relative error that this comparison would have caught."""
        import pandas as pd

        found = gradient_sensitivity(self._log.rows, self._about.coarsest_format, self._about.anchored)
        columns = ["tensor", "any_error", "scale_error", "lasting_scale_error", "worst_step", "note"]
        return pd.DataFrame(found, columns=columns).set_index("tensor")

    def suggest_tolerance(self) -> SuggestedTolerance:
        """The tightest round rtol and atol that this healthy run passes with a margin of two."""
        measured = Outcome(self._log, self._about, "auto", self._unfinished)
        if not measured.ok:
            raise ParityError(f"Only a healthy run can justify a tolerance. {measured.summary}")
        if self._about.sketched:
            raise ParityError("Recordings hold sketches, not elements, and cannot justify a tolerance. Use compare.")
        if not self._about.drift or self._log.remarks.doubts_of("fixed"):
            raise ParityError(f"A tolerance is for the drift. {Outcome(self._log, self._about, 'fp32').summary}")
        return suggest(self._log, self._about.coarsest_format)
