"""What users see of a job while it runs: a line of status, and points for the plots."""

import math
import time
from collections.abc import Iterator, Sequence

from paritylab._core import Key, Kind
from paritylab._core.files import change_times
from paritylab._core.formats import is_half
from paritylab._judge.policy import BEYOND_FP32
from paritylab._launch.job import Event, Said
from paritylab._launch.processes import JobRun, RunRecord
from paritylab._result.live import Printed, Read, Started, Suspect, Trained

_OUTPUT_SECONDS, _OUTPUT_LINES = 1.0, 200


class JobProgress:
    def __init__(self, run: JobRun, side: str, why: str, earlier: Sequence[RunRecord], most: int) -> None:
        """`most` is the limit on all runs, or 0 if that does not apply."""
        self._run, self._side, self._earlier, self._most = run, side, list(earlier), most
        self._why = why.partition("; ")[0]  # the rest says how the run is made, which only the log needs
        self._label = run.label + (f" upcast to {run.plan.upcast.to}" if run.plan.upcast else "")
        self._status, self._reported = "", 0
        self._steps: dict[int, list[dict]] = {}
        self._printed, self._looked, self._files = "", time.monotonic(), 0

    def _position(self) -> str:
        run, plan = self._run, self._run.plan
        if run.step >= 0:
            return f"{plan.skip + run.step + 1} of {plan.steps} steps"
        if run.skipped:
            return f"{run.skipped} of {plan.steps} steps, not compared yet"
        return "waiting in the queue" if run.is_queued else "starting"

    def news(self) -> Iterator[Event]:
        """What has happened since the last call."""
        run, plan, number = self._run, self._run.plan, len(self._earlier) + 1
        if not self._status:
            yield Started(self._label, self._side, range(plan.skip, plan.steps))
        which = f"run {number}" + f" of at most {self._most}" * (self._most >= number)
        if (status := f"{which}: {self._label}, {self._position()}; {self._why}") != self._status:
            self._status = status
            yield Said("activity", status)
        new, self._reported = run.reports[self._reported :], len(run.reports)
        for report in new:
            self._steps.setdefault(report["step"], []).append(report)
        for step in dict.fromkeys(report["step"] for report in new):
            yield self._trained(plan.skip + step, self._steps[step])
            yield from self._suspect(plan.skip + step, self._steps[step])

        if run.ended or time.monotonic() - self._looked > _OUTPUT_SECONDS:
            self._looked = time.monotonic()
            yield from self._output_and_files()

    def _output_and_files(self) -> Iterator[Event]:
        if (printed := "\n".join(self._run.printed.splitlines()[-_OUTPUT_LINES:])) != self._printed:
            self._printed = printed
            yield Printed(printed)
        if new := [message["code"] for message in self._run.said("code")[self._files :]]:
            self._files += len(new)
            yield Read(change_times(seen for seen, real in new if seen == real))

    def _trained(self, step: int, reports: list[dict]) -> Trained:
        with_loss = [report for report in reports if report["loss"] is not None]
        ranks = len({report["of"] for report in with_loss})
        loss = sum(report["loss"] for report in with_loss) / ranks if ranks else math.nan
        is_measured = self._run.plan.leader and not self._run.plan.twin
        return Trained(step, loss, max(report["error"] for report in reports) if is_measured else math.nan)

    def _suspect(self, step: int, reports: list[dict]) -> Iterator[Suspect]:
        """The judge may be waiting at an earlier step, so an error far beyond fp32's rounding is shown from here."""
        upcast, (error, name) = self._run.plan.upcast, max(report["worst"] for report in reports)
        runs = () if upcast else (*self._earlier, self._run)
        in_half = any(is_half(report.get("format", "fp32")) for run in runs for report in run.reports[:1])
        if error > BEYOND_FP32 and not in_half and not (upcast and upcast.to == "fp64"):
            yield Suspect(step, Key(Kind.GRADIENT, name), error, bool(upcast))
