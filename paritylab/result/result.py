import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from paritylab.errors import ParityError
from paritylab.judge.finding import Finding
from paritylab.judge.log import Log
from paritylab.judge.sensitivity import SuggestedTolerance, gradient_sensitivity, suggest
from paritylab.judge.tolerance import Tolerance, checked_tolerance
from paritylab.judge.verdict import Verdict, decide
from paritylab.result.about import About

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from paritylab.explaining import Explanation

Path = str | os.PathLike[str]
_TABLE = ("drift", "error", "floor", "limit", "slope", "max_abs", "norm", "rank")


class Result:
    """A comparison's verdict, and every measurement behind it."""

    def __init__(
        self,
        log: Log,
        about: About,
        tolerance: str | Tolerance,
        unfinished: str = "",
        explainer: Callable[["Result"], "Explanation"] | None = None,
    ) -> None:
        self._log, self._about, self._unfinished, self._explainer = log, about, unfinished, explainer
        self.tolerance = tolerance

    @functools.cached_property
    def _verdict(self) -> Verdict:
        return decide(self._log, self.tolerance, self._unfinished, self._about.sketched)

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
        return self._verdict.reason

    @property
    def steps(self) -> int:
        """The number of steps that finished."""
        return len(self._log.losses)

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
        return {
            "identical": f"Identical: every compared tensor has the same bits over {steps}.",
            "rounding": f"Rounding: over {steps} the runs differ only by {self._about.coarsest_format} rounding.",
            "within_tolerance": f"Within tolerance: over {steps} every element passes {self._tolerance_text}.",
        }.get(self.verdict, f"Inconclusive, because {self.reason}.")

    @property
    def _tolerance_text(self) -> str:
        limits = self.tolerance
        return (
            f"rtol={limits.rtol:g}, atol={limits.atol:g}" if isinstance(limits, Tolerance) else f'the "{limits}" level'
        )

    @property
    def notes(self) -> list[str]:
        """Anything else that bears on the verdict."""
        notes = [*self._about.notes, *self._log.remarks.notes]
        if self.verdict == "within_tolerance" and self._log.findings:
            missed = self._log.findings[0]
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
        remarks = self._log.remarks
        return [*remarks.unchecked, *(f"{text[0].upper()}{text[1:]}." for text in remarks.doubts + remarks.blind)]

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
        numbers = {column: rows[column] for column in _TABLE}
        return pd.DataFrame({"step": rows.step, **names, **numbers, "departed": rows["departed"] > 0})

    @functools.cached_property
    def losses(self) -> "pd.DataFrame":
        """A row for each step: `reference`, `candidate`, their `gap`, and any numbers of the engines' own."""
        import pandas as pd

        frame = pd.DataFrame(self._log.losses or {"step": [], "reference": [], "candidate": []})
        frame.insert(3, "gap", frame["candidate"] - frame["reference"])
        return frame

    def with_tolerance(self, tolerance: str | Tolerance) -> "Result":
        """The same measurements judged again. Where they cannot decide, the verdict is "inconclusive"."""
        return Result(self._log, self._about, checked_tolerance(tolerance), self._unfinished, self._explainer)

    def sensitivity(self) -> "pd.DataFrame":
        """For each gradient, the smallest relative error that this comparison would have caught."""
        import pandas as pd

        found = gradient_sensitivity(self._log.rows, self._about.coarsest_format, self._about.anchored)
        columns = ["tensor", "any_error", "scale_error", "lasting_scale_error", "worst_step", "note"]
        return pd.DataFrame(found, columns=columns).set_index("tensor")

    def suggest_tolerance(self) -> SuggestedTolerance:
        """The tightest round rtol and atol that this healthy run passes with a margin of two."""
        measured = self.with_tolerance("auto")
        if not measured.ok:
            raise ParityError(f"Only a healthy run can justify a tolerance. {measured.summary}")
        if self._about.sketched:
            raise ParityError(
                "Recordings hold sketches, not elements, so they cannot justify a tolerance. Use compare."
            )
        return suggest(self._log, self._about.coarsest_format)

    def explain(self) -> "Explanation":
        """Rerun with the differing options switched back, and return the smallest set that still diverges."""
        if self.first is None:
            raise ParityError(f"There is no divergence to explain. {self.summary}")
        if self._explainer is None:
            raise ParityError("explain() reruns the recipes, which loaded results and recordings lack. Use compare.")
        return self._explainer(self)

    def save(self, path: Path) -> None:
        """Write everything but the recipes to a file that `paritylab.load` reads."""
        from paritylab.result.storage import save

        save(self, path)

    def to_json(self, path: Path | None = None) -> str:
        """The verdict, findings, options, losses and environment. `save` keeps the table too."""
        from paritylab.views import text

        return text.written(text.as_json(self), path)

    def to_markdown(self, path: Path | None = None) -> str:
        """The verdict and its evidence, for a bug report."""
        from paritylab.views import text

        return text.written(text.as_markdown(self), path)

    def to_html(self, path: Path | None = None, *, title: str | None = None) -> str | None:
        """Write a report that needs no network and no JavaScript. Without a path, return it."""
        from paritylab.views import report, text

        page = text.written(report.page(self, title), path)
        return page if path is None else None

    def plot_losses(self) -> "Figure":
        """Both loss curves, and their gap."""
        from paritylab.views import figures

        return figures.losses(self)

    def plot_heatmap(
        self, phase: str = "parameter", value: str = "drift", *, filter: str = "", depth: int | None = None
    ) -> "Figure":
        """Layers by steps. `value` is "drift" or "floor"; `depth` folds names to that many components."""
        from paritylab.views import figures

        return figures.heatmap(self, phase, value, filter, depth)

    def plot_tensor(self, tensor: str | None = None, phase: str | None = None) -> "Figure":
        """One tensor's error against its floor and limit. By default, the first divergence's."""
        from paritylab.views import figures

        return figures.history(self, tensor, phase)

    def plot_error_map(self) -> "Figure":
        """Where in the first diverging tensor the error lies."""
        from paritylab.views import figures

        return figures.error_map(self.first)

    def __repr__(self) -> str:
        from paritylab.views import text

        return text.as_text(self)

    def _repr_html_(self) -> Any:
        from paritylab.views import report

        return report.fragment(self)
