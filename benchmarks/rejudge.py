"""Judge the kept tapes of a check again, with today's rules and without running either script.

PARITYLAB_KEEP_TAPES=kept paritylab check "python a.py" "python b.py"
python benchmarks/rejudge.py kept/check-*
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from paritylab import Script, Tolerance
from paritylab._api.run import Run
from paritylab._backends.jobs.comparing import ScriptComparison
from paritylab._instrument.taping.plan import Plan
from paritylab._launch.commands import Command
from paritylab._launch.job import SIDES
from paritylab._launch.processes import RunRecord
from paritylab._launch.settings import Settings
from paritylab._result import About
from paritylab._store.tape import Tape


def purpose(plan):
    """What makes two runs interchangeable. How far a rerun goes depends on the rules, so the steps are left out."""
    leader = tuple(Path(folder).name for folder in plan.leader)
    return replace(plan, folder="", status="", declared="", is_candidate=False, steps=0, leader=leader)


class KeptComparison(ScriptComparison):
    """Where the comparison would start a run, it gets the kept run that had the same plan."""

    def __init__(self, folder):
        kept = json.loads((folder / "check.json").read_text())
        tapes, settings = {side: sorted(folder.glob(f"{side}/*/*")) for side in SIDES}, kept["settings"]
        if isinstance(settings["tolerance"], dict):
            settings["tolerance"] = Tolerance(**settings["tolerance"])
        given = {side: Tape(tapes[side]) if tapes[side] else Command(Script("false")) for side in SIDES}
        super().__init__(given, Settings(**settings))
        self.unused = []
        for label, encoded, step, failure, messages in kept["runs"]:
            plan = Plan.decoded(encoded)
            self.unused.append(run := RunRecord(label, replace(plan, folder=str(folder / Path(plan.folder).name))))
            run.step, run.failure, run.messages, run.ended = step, failure, messages, True

    def work(self):
        self._compare()

    def _launch(self, label, launcher, plan):
        for run in self.unused:
            if (run.label, purpose(run.plan)) == (label, purpose(plan)):
                self.unused.remove(run)
                return run
        run = RunRecord(label, plan)
        run.ended, run.failure = True, f"Today's rules need a run of the {label} that the kept check did not make."
        return run


def rejudge(folder):
    comparison = KeptComparison(Path(folder).expanduser().resolve())
    return Run(comparison, About(), comparison.settings.tolerance).wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for folder in parser.parse_args().folders:
        if not (folder / "check.json").is_file():
            parser.error(f"{folder} has no check.json. Give one of the folders within PARITYLAB_KEEP_TAPES.")
        print(repr(rejudge(folder)))
