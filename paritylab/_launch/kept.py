"""Keeping the tapes of a check, so that a maintainer can judge them again without running either script."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from paritylab._core.errors import FormatError
from paritylab._instrument.taping.plan import Plan
from paritylab._launch.processes import RunRecord

VARIABLE, FILE = "PARITYLAB_KEEP_TAPES", "check.json"
FORMAT, VERSION = "paritylab-kept-check", 1
_JUDGED_MESSAGES = {"changed", "ended_before", "cannot_follow"}
"""The others are left out, since they may quote the job's output."""


def new_folder() -> Path | None:
    """A folder of its own for one comparison's tapes, if the environment asks to keep them."""
    if not os.environ.get(VARIABLE):
        return None
    (parent := Path(os.environ[VARIABLE]).expanduser().resolve()).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="check-", dir=parent))


def save(folder: Path, runs: list[RunRecord], request: dict[str, Any]) -> None:
    said = lambda run: [message for message in run.messages if message.keys() & _JUDGED_MESSAGES]
    listed = [[run.label, run.plan.encoded(), run.step, run.failure, said(run)] for run in runs]
    (folder / FILE).write_text(json.dumps({"format": FORMAT, "version": VERSION, "runs": listed, **request}))


def _purpose(plan: Plan) -> Plan:
    """What makes two runs interchangeable. How far a twin runs depends on timing, so the steps are left out."""
    return replace(
        plan, folder="", status="", declared="", steps=0, leader=tuple(Path(each).name for each in plan.leader)
    )


class KeptRuns:
    """Takes the place of a script: asking it to start a run gives the kept run that had the same plan."""

    def __init__(self, folder: Path) -> None:
        self._unused: list[RunRecord] = []
        try:
            self.request = json.loads((folder / FILE).read_text())
            if (self.request["format"], self.request["version"]) != (FORMAT, VERSION):
                raise ValueError("another format or version")
            for label, encoded, step, failure, messages in self.request["runs"]:
                plan = Plan.decoded(encoded)
                self._unused.append(run := RunRecord(label, replace(plan, folder=str(folder / Path(plan.folder).name))))
                run.step, run.failure, run.messages, run.ended = step, failure, messages, True
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{folder} holds no kept check ({error}). Give a folder that {VARIABLE} made.") from error

    def find(self, label: str, plan: Plan) -> RunRecord:
        for run in self._unused:
            if (run.label, _purpose(run.plan)) == (label, _purpose(plan)):
                self._unused.remove(run)
                return run
        run = RunRecord(label, plan)
        run.ended, run.failure = True, f"A run of the {label} is needed that the kept check did not make."
        return run
