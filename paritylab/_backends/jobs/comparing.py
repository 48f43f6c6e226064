"""Comparing two scripts or tapes: starting their runs within the limit, and keeping their tapes if asked."""

import dataclasses
import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

from paritylab._backends.jobs.pair import Pair
from paritylab._backends.jobs.pairing import Alignment, Given, Pairing
from paritylab._backends.jobs.wider_runs import WiderRuns
from paritylab._core import ParityError
from paritylab._instrument.taping.plan import Plan
from paritylab._judge.reasons import Reason
from paritylab._launch.budget import Footprint
from paritylab._launch.commands import Launcher
from paritylab._launch.job import SIDES, Ready, Restarted, Said, Stepped
from paritylab._launch.job_runner import JobRunner
from paritylab._launch.processes import RunRecord
from paritylab._launch.settings import Settings
from paritylab._result.log import StepRows
from paritylab._store.tape import Tape


class _OutOfRuns(Exception):
    """A job would be one more than `max_runs` allows. The message says why it was needed."""


class ScriptComparison(JobRunner):
    limits_runs = may_upcast = True

    def __init__(self, given: dict[str, Given], settings: Settings, quiet: bool = False) -> None:
        """A `quiet` one is one of many, and does not announce its runs."""
        super().__init__(settings)
        self._quiet = quiet
        self._given, self.footprint, self.alignment = given, Footprint(), Alignment()

    def _announcement(self) -> str:
        jobs = [side for side in SIDES if not isinstance(self._given[side], Tape)]
        if not jobs or self._quiet:
            return ""
        least = len(jobs) + self.settings.drift
        upcast = f"{len(jobs)} more in half precision, " * self.settings.upcast
        fate = f"goes to {kept}" if (kept := self.settings.keep_files) else "is thrown away"
        return (
            f"Expect {least} or {least + 1} runs, {upcast}and up to {self.settings.max_runs} if they differ. "
            f"Your files stay as they are: what a run writes {fate}."
        )

    def work(self) -> None:
        if told := self._announcement():
            self.emit(Said("announcement", told))
        if not (parent := os.environ.get("PARITYLAB_KEEP_TAPES")):
            return self._compare()
        try:
            (folder := Path(parent).expanduser().resolve()).mkdir(parents=True, exist_ok=True)
            self._workspace.tapes = kept = Path(tempfile.mkdtemp(prefix="check-", dir=folder))
        except OSError as error:
            raise ParityError(
                f"Cannot keep tapes in {parent}: {error.strerror}. Change PARITYLAB_KEEP_TAPES."
            ) from error
        self.emit(Said("announcement", f"The tapes are kept in {kept}"))
        try:
            self._compare()
        finally:
            self.end_job()
            self._describe_runs(kept)

    def _describe_runs(self, kept: Path) -> None:
        """For benchmarks/rejudge.py. Messages that the judging does not need are left out, as they may quote output."""
        needed = lambda run: [each for word in ("changed", "ended_before") for each in run.said(word)]
        runs = [[run.label, run.plan.encoded(), run.step, run.failure, needed(run)] for run in self.runs]
        for side, given in self._given.items():
            for node, folder in enumerate(given.folders if isinstance(given, Tape) else ()):
                shutil.copytree(folder, kept / side / str(node) / folder.name)
        settings = dataclasses.asdict(dataclasses.replace(self.settings, device="auto", keep_files=None, workdir=None))
        (kept / "check.json").write_text(json.dumps({"runs": runs, "settings": settings}))

    def start(self, side: str, launcher: Launcher, plan: Plan, why: str) -> RunRecord:
        if len(self.runs) >= self.settings.max_runs:
            raise _OutOfRuns(why)
        return super().start(side, launcher, plan, why)

    def _judge(self, pairing: Pairing, pair: Pair) -> str:
        """Returns the message of a job that failed before its last step."""
        vars(self.alignment).update(vars(pairing.alignment))
        runs = WiderRuns(self, pairing, pair)
        if not (failure := runs.as_it_is.judge()):
            runs.upcast_if_needed()
        return failure

    def _unread_revisions(self) -> list[str]:
        """A package that was installed without --editable runs the same code on every revision."""
        first = {run.label: run for run in reversed(self.runs) if run.overlay and not run.said("read_overlay")}
        return [
            f"The {side} opened none of the files in which its revision differs from the checkout. If it should have, "
            "check that it imports your code from the checkout, as after `pip install -e .`."
            for side, run in first.items()
            if side in SIDES and any(run.overlay.values())
        ]

    def _compare(self) -> None:
        closing, failure = StepRows().record(0, {}, True, []), ""
        try:
            pairing, settings = Pairing(self, self._given), self.settings
            # A follower's tensors are not its own, so a candidate that follows a tape would show no drift.
            anchored = not (settings.drift and isinstance(self._given["reference"], Tape))
            judge = functools.partial(self._judge, pairing)
            restart = functools.partial(self.emit, Restarted(upcast=False))
            failure = pairing.until_followed(functools.partial(pairing.pair, anchored), judge, restart)
        except _OutOfRuns as needed:
            closing.remarks.doubts.append(Reason.OUT_OF_RUNS(most=self.settings.max_runs, why=needed))
        finally:
            for run in self.runs:
                self.footprint.add([] if run.plan.upcast else run.reports)
        self.end_job()
        closing.remarks.notes += self._unread_revisions()
        counts = ", ".join(f"{side} {count}" for side, count in self.counts.items())
        self.emit(Ready({"environment": {"runs": counts or "none"}}))
        if failure:
            raise ParityError(failure)
        self.emit(Stepped(closing, last=True))
