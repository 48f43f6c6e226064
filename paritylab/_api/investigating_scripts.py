"""Rerunning a comparison of scripts or tapes to answer a question about one step."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from paritylab._api.command_differences import command_differences
from paritylab._api.investigating import answer_of
from paritylab._api.result import NO_RECIPES, Result
from paritylab._api.run import Run
from paritylab._backends.jobs.comparing import ScriptComparison
from paritylab._backends.jobs.pairing import Given
from paritylab._core import EPSILON, GRADIENTS, Key, Kind, ParityError, Place, RunError
from paritylab._core.upcast import Upcast
from paritylab._diagnose.dropout import is_about_dropout
from paritylab._diagnose.explaining import Explanation
from paritylab._instrument.taping.plan import Probe
from paritylab._judge.rules.state import not_restored
from paritylab._launch.budget import Footprint
from paritylab._launch.commands import Command
from paritylab._launch.settings import FOR_SCRIPTS, Settings
from paritylab._locate.capture import Capture
from paritylab._locate.choosing import best_place, with_texts
from paritylab._locate.edits import Edits, Files
from paritylab._locate.in_jobs import Rerun
from paritylab._locate.naming import place_of_difference
from paritylab._reproduce import of_comparison, reproducing
from paritylab._reproduce.program import Program
from paritylab._reproduce.reproducing import Reproducer
from paritylab._result import About, Finding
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

    def _rerun(self, what: str, step: int, key: Key, answer: Callable[[Rerun], Any], **probe: Any) -> Any:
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
        return self._rerun(
            "inspect()", step, key, lambda rerun: rerun.capture(least_error), traces=key.kind is Kind.OUTPUT
        )

    def _has_other_flags(self) -> bool:
        scripts = [each for each in self.sides.values() if isinstance(each, Script)]
        return len(scripts) == 2 and bool({*command_differences(*scripts)["differing"]} - {"command", "revision"})

    def _is_mended(self, finding: Finding, files: Files) -> bool | None:
        candidate = self.given["candidate"]
        assert isinstance(candidate, Command)
        print("paritylab: comparing again, with some of the reference's lines put back.", file=sys.stderr)
        own: dict[str, Any] = {"steps": finding.detected_at + 1, "stop_at_first": True, "tolerance": "auto"}
        settings = dataclasses.replace(self.settings, drift=False, keep_files=None, **own)
        comparison = ScriptComparison(self.given | {"candidate": candidate.with_files(files)}, settings, quiet=True)
        try:
            return Run(comparison, About(steps=settings.steps, drift=False), "auto", kept=False).wait().ok
        except RunError:
            return None

    def locate(self, finding: Finding, key: Key, coarsest_format: str) -> Place:
        place = place_of_difference(finding, key)
        if place and any(isinstance(each, Tape) for each in self.given.values()):
            return place
        in_passes = key.kind in (Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT)
        self._check_runs("locate()", *(self.given if in_passes else ["candidate"]))
        unit, at_start = EPSILON[coarsest_format], key.kind is Kind.START or finding.rule == not_restored.__name__
        if is_about_dropout(finding):  # a rerun has dropout turned off, and would show nothing
            place = Place(step=finding.step, part="unknown", cause=finding.cause)
        elif in_passes:
            probe = {"traces": True, "replays": True, "writes": key.kind in GRADIENTS, "unit": unit}
            place = self._rerun("locate()", finding.step, key, lambda rerun: rerun.in_passes(finding), **probe)
        elif at_start:
            place = place or Place(step=finding.step, part="start", cause=finding.cause)
        probe = {"history": True, "at_start": at_start, "writes": place is None, "unit": unit}
        other_flags = self._has_other_flags()
        traced = self._rerun("locate()", finding.step, key, lambda run: run.in_history(finding, other_flags), **probe)
        place = best_place(place or traced.in_writes, traced)
        own, other = (traced.files.get(side, {}) for side in ("candidate", "reference"))
        if isinstance(self.given["candidate"], Command):
            place = Edits(own, other).confirmed(place, functools.partial(self._is_mended, finding))
        return with_texts(place, own, other)

    def _from_anywhere(self, side: str) -> Any:
        given = self.sides[side]
        if isinstance(given, Script):
            return Script(
                given.command,
                given.env,
                (self.directory / Path(given.cwd or "").expanduser()).resolve(),
                given.revision,
            )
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
