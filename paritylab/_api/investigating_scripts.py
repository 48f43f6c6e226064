"""Rerunning a comparison of scripts or tapes to answer a question about one step."""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from paritylab._api.command_differences import shortened
from paritylab._api.investigating import answer_of
from paritylab._api.result import NO_RECIPES, Result
from paritylab._api.run import Run
from paritylab._backends.jobs.comparing import ScriptComparison
from paritylab._backends.jobs.pairing import Alignment, Given
from paritylab._codegen.program import Program
from paritylab._core import EPSILON, GRADIENTS, Key, Kind, ParityError, Place, RunError, counted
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
from paritylab._measure import ROOT
from paritylab._reproduce import of_comparison, of_script, reproducing
from paritylab._reproduce.plain import Draft
from paritylab._reproduce.reproducing import Reproducer
from paritylab._result import About, Finding
from paritylab._result.upcast import to_fp32
from paritylab._store.tape import Tape
from paritylab.script import Script

_UNSHRUNK = (
    "The fault does not show in one module or optimizer step alone, so it runs both scripts up to the faulty step."
)
_IN_PASSES = (Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT)


@dataclasses.dataclass
class ScriptInvestigator:
    explains: ClassVar[bool] = False
    sides: dict[str, Any]
    """The two sides as the user gave them."""
    given: dict[str, Given]
    settings: Settings
    footprint: Footprint
    alignment: Alignment
    directory: Path = dataclasses.field(default_factory=Path.cwd)
    widened: Upcast | None = None
    in_passes: dict[Finding, Place] = dataclasses.field(default_factory=dict)
    """What tracing the passes has shown, which `locate` and `reproduce` both need."""

    def upcast(self, upcast: Upcast, anchored: bool) -> "ScriptInvestigator":
        return dataclasses.replace(self, widened=upcast)

    def _rerun(self, what: str, step: int, key: Key, answer: Callable[[Rerun], Any], **probe: Any) -> Any:
        self.footprint.check_fits(what, probe.get("traces", False), bool(self.widened))
        if jobs := [side for side, each in self.given.items() if not isinstance(each, Tape)]:
            runs = counted(len(jobs) + probe.get("replays", False), "more run")
            doing = "tracing the model" if probe.get("replays") else "fetching tensors"
            doing = "tracing the scripts' own lines" if probe.get("history") else doing
            print(f"paritylab: {doing} takes {runs}, up to step {step}.", file=sys.stderr)
        asked = Probe(key=(key.kind.value, key.name, key.entry), **probe)
        return answer_of(Rerun(self.given, self.settings, step, asked, answer, self.widened, self.alignment))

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
        """Whether the scripts are given other arguments or variables. Their own names do not count."""
        given = lambda script: ([word for word in script.command[1:] if not word.endswith((".py", ".sh"))], script.env)
        scripts = [given(each) for each in self.sides.values() if isinstance(each, Script)]
        return len(scripts) == 2 and scripts[0] != scripts[1]

    def _is_mended(self, finding: Finding, files: Files) -> bool | None:
        candidate = self.given["candidate"]
        assert isinstance(candidate, Command)
        print("paritylab: comparing again, with some of the reference's lines put back.", file=sys.stderr)
        own: dict[str, Any] = {"steps": finding.detected_at + 1, "stop_at_first": True, "tolerance": "auto"}
        settings = dataclasses.replace(self.settings, drift=False, keep_files=None, **own)
        comparison = ScriptComparison(self.given | {"candidate": candidate.with_files(files)}, settings, quiet=True)
        try:
            result = Run(comparison, About(steps=settings.steps, drift=False), "auto", kept=False).wait()
        except RunError:
            return None
        return result.ok or bool(result.first and result.first.step > finding.detected_at)

    def _in_passes(self, finding: Finding, key: Key, coarsest_format: str) -> Place:
        if finding not in self.in_passes:
            probe = {"traces": True, "replays": True, "writes": key.kind in GRADIENTS, "unit": EPSILON[coarsest_format]}
            self.in_passes[finding] = self._rerun(
                "locate()", finding.step, key, lambda r: r.in_passes(finding), **probe
            )
        return self.in_passes[finding]

    def locate(self, finding: Finding, key: Key, coarsest_format: str) -> Place:
        place = place_of_difference(finding, key)
        if is_about_dropout(finding):  # a rerun has dropout turned off, so tracing its passes would show nothing
            place = Place(step=finding.step, part="unknown", cause=finding.cause)
        if place and any(isinstance(each, Tape) for each in self.given.values()):
            return place
        in_passes = key.kind in _IN_PASSES
        self._check_runs("locate()", *(self.given if in_passes else ["candidate"]))
        unit, at_start = EPSILON[coarsest_format], key.kind is Kind.START or finding.rule == not_restored.__name__
        if in_passes and place is None:
            place = self._in_passes(finding, key, coarsest_format)
        elif at_start:
            place = place or Place(step=finding.step, part="start", cause=finding.cause)
        probe = {"history": True, "at_start": at_start, "writes": place is None, "unit": unit}
        other_flags = self._has_other_flags()
        traced = self._rerun("locate()", finding.step, key, lambda run: run.in_history(finding, other_flags), **probe)
        place = best_place(place or traced.in_writes, traced)
        own, other = (traced.files.get(side, {}) for side in ("candidate", "reference"))
        if isinstance(self.given["candidate"], Command):
            place = Edits(own, other).confirmed(place, functools.partial(self._is_mended, finding))
        revisions = {side: getattr(each, "revision", None) for side, each in self.sides.items()}
        return with_texts(place, own, other, {side: shortened(each) for side, each in revisions.items() if each})

    def _from_anywhere(self, side: str) -> Any:
        given = self.sides[side]
        if isinstance(given, Script):
            return dataclasses.replace(given, cwd=str((self.directory / Path(given.cwd or "").expanduser()).resolve()))
        return [str(folder) for folder in tape.folders] if isinstance(tape := self.given[side], Tape) else given

    def _small_drafts(self, finding: Finding, key: Key, coarsest_format: str) -> Iterator[Draft]:
        if any(isinstance(each, Tape) for each in self.given.values()) or finding.rule == not_restored.__name__:
            return
        export = functools.partial(self._rerun, "write_reproducer()", finding.step, key, Rerun.exported, exports=True)
        with contextlib.suppress(ParityError):  # not every module can be saved, and then the whole scripts must do
            if key.kind in _IN_PASSES and not (is_about_dropout(finding) or place_of_difference(finding, key)):
                place = self._in_passes(finding, key, coarsest_format)
                if place.part == "module" and place.module:
                    sides = export(module="" if place.module == ROOT else place.module, call=place.call)
                    yield from of_script.of_module(sides, place) if sides else ()
            # A setting that differs later is the schedule's fault, and the schedule is the script's.
            elif key.kind in (Kind.OPTIMIZER, Kind.PARAMETER) or (key.kind is Kind.SETTING and not finding.step):
                yield from [of_script.of_optimizer(sides, finding, key)] if (sides := export()) else ()

    def _whole_draft(self, finding: Finding) -> Draft:
        names = [name for name in (*FOR_SCRIPTS, "names", "same_start", "timeout", "upcast") if name != "keep_files"]
        settings = {name: own for name in names if (own := getattr(self.settings, name)) != getattr(Settings, name)}
        sides = {side: self._from_anywhere(side) for side in self.sides}
        return of_comparison.of_jobs(
            Program(of_comparison.RESERVED), sides, {"steps": finding.detected_at + 1} | settings
        )

    def reproduce(self, finding: Finding, key: Key, folder: Path, standalone: bool, coarsest_format: str) -> Reproducer:
        own = self.upcast(to_fp32(coarsest_format), True) if finding.upcast else self
        small = own._small_drafts(finding, key, "fp32" if finding.upcast else coarsest_format)
        drafts = itertools.chain(small, () if standalone else [self._whole_draft(finding)])
        facts = lambda draft: [
            f"It runs {draft.what}, with the weights of step {finding.step}." if draft.errors else _UNSHRUNK
        ]
        return reproducing.write_first_that_shows(drafts, finding, facts, folder, timeout=None)
