"""Rerunning a comparison of scripts or tapes to answer a question about one step."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from paritylab._api.investigating import answer_of
from paritylab._api.result import NO_RECIPES, Result
from paritylab._backends.jobs.pairing import Given
from paritylab._core import EPSILON, GRADIENTS, Key, Kind, ParityError, Place
from paritylab._core.upcast import Upcast
from paritylab._diagnose.dropout import is_about_dropout
from paritylab._diagnose.explaining import Explanation
from paritylab._instrument.taping.plan import Probe
from paritylab._launch.budget import Footprint
from paritylab._launch.settings import FOR_SCRIPTS, Settings
from paritylab._locate.capture import Capture
from paritylab._locate.in_jobs import Rerun
from paritylab._locate.naming import place_of_difference
from paritylab._reproduce import of_comparison, reproducing
from paritylab._reproduce.program import Program
from paritylab._reproduce.reproducing import Reproducer
from paritylab._result import Finding
from paritylab._store.tape import Tape
from paritylab.script import Script

_UNSHRUNK = (
    "A script's rows, ranks and options cannot be changed from outside, so it runs both sides as they are, as far as "
    "the faulty step. For a smaller one, compare two recipes."
)


@dataclasses.dataclass
class ScriptInvestigator:
    explains: ClassVar[bool] = False
    sides: dict[str, Any]
    """The two sides as the user gave them."""
    given: dict[str, Given]
    settings: Settings
    footprint: Footprint
    directory: Path = dataclasses.field(default_factory=Path.cwd)
    widened: Upcast | None = None

    def upcast(self, upcast: Upcast, anchored: bool) -> "ScriptInvestigator":
        return dataclasses.replace(self, widened=upcast)

    def _rerun(self, step: int, key: Key, answer: Callable[[Rerun], Any], **probe: Any) -> Any:
        what = "inspect()" if "writes" not in probe else "locate()"
        self.footprint.check_fits(what, probe.get("traces", False), bool(self.widened))
        if jobs := [side for side, each in self.given.items() if not isinstance(each, Tape)]:
            twice = "; the reference twice" * probe.get("replays", False)
            print(f"paritylab: running the {' and the '.join(jobs)} again, up to step {step}{twice}.", file=sys.stderr)
        asked = Probe(key=(key.kind.value, key.name, key.entry), **probe)
        return answer_of(Rerun(self.given, self.settings, step, asked, answer, self.widened))

    def _check_runs(self, what: str, *sides: str) -> None:
        if taped := [side for side in sides if isinstance(self.given[side], Tape)]:
            raise ParityError(
                f"{what} takes a run of the {taped[0]}'s code, and a tape holds only its weights and gradients. "
                "Compare again with the script that made the tape."
            )

    def explain(self, result: Result) -> Explanation:
        raise ParityError(NO_RECIPES)

    def inspect(self, step: int, key: Key, least_error: float) -> Capture:
        if key.kind is Kind.OPTIMIZER:
            raise ParityError(
                "Of a script's optimizer state only sketches are kept. Inspect the parameter that it moves: "
                f"inspect(phase='parameter', tensor={key.name!r})."
            )
        if key.kind in (Kind.OUTPUT, Kind.INPUT):
            self._check_runs(f"Inspecting an {key.kind.value}", *self.given)
        step = max(step, self.settings.from_step)
        return self._rerun(step, key, lambda rerun: rerun.capture(least_error), traces=key.kind is Kind.OUTPUT)

    def locate(self, finding: Finding, key: Key, coarsest_format: str) -> Place:
        if place := place_of_difference(finding, key):
            return place
        if is_about_dropout(finding):  # a rerun has dropout turned off, and would show nothing
            return Place(step=finding.step, part="unknown", cause=finding.cause)
        if key.kind not in (Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT):
            self._check_runs("locate()", "candidate")
            return self._rerun(finding.step, key, lambda rerun: rerun.in_update(finding), writes=True)
        self._check_runs("locate()", *self.given)
        probe = {"traces": True, "replays": True, "writes": key.kind in GRADIENTS, "unit": EPSILON[coarsest_format]}
        return self._rerun(finding.step, key, lambda rerun: rerun.in_passes(finding), **probe)

    def _from_anywhere(self, side: str) -> Any:
        given = self.sides[side]
        if isinstance(given, Script):
            return Script(given.command, given.env, (self.directory / Path(given.cwd or "").expanduser()).resolve())
        return [str(folder) for folder in tape.folders] if isinstance(tape := self.given[side], Tape) else given

    def reproduce(self, finding: Finding, key: Key, folder: Path, standalone: bool) -> Reproducer:
        if standalone:
            raise ParityError("A reproducer of scripts runs them where they are, and cannot stand alone. Use recipes.")
        names = [name for name in (*FOR_SCRIPTS, "names", "same_start", "timeout", "upcast") if name != "keep_files"]
        settings = {name: own for name in names if (own := getattr(self.settings, name)) != getattr(Settings, name)}
        sides = {side: self._from_anywhere(side) for side in self.sides}
        settings = {"steps": finding.detected_at + 1} | settings
        draft = of_comparison.of_jobs(Program(of_comparison.RESERVED), sides, settings)
        return reproducing.write_first_that_shows([draft], finding, lambda _: [_UNSHRUNK], folder, timeout=None)
