"""`paritylab.bisect`: the first commit, or the first of any sides in order, with which training changed."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paritylab._api.bisection import Bisection, Check, Version
from paritylab._api.code_generation import repeat_code
from paritylab._api.command_differences import command_differences
from paritylab._api.comparison import settings_of
from paritylab._api.investigating_scripts import ScriptInvestigator
from paritylab._api.result import Result
from paritylab._api.run import keeping_latest, remember
from paritylab._api.scripts import launch_scripts, opened, start_tape, title_of
from paritylab._core import ParityError, RecipeError, RunError
from paritylab._core.files import scratch_folder
from paritylab._core.secrets import redacted, secrets_in
from paritylab._launch.commands import Command
from paritylab._launch.revisions import Revision, git
from paritylab._launch.settings import Settings
from paritylab.recipe import Recipe
from paritylab.script import Script


def _commits(script: Script, good: str, bad: str) -> list[Version]:
    """The good commit, and then those that lead from it to the bad one, parents first."""
    if script.revision:
        raise RecipeError("Give `bisect` a script without a `revision`, since it chooses the revisions itself.")
    first, last = (Revision(Command(script).folder, name) for name in (good, bad))
    shape = "--no-commit-header", "--format=%H%x00%h%x00%P%x00%s"
    between = "--reverse", "--topo-order", "--ancestry-path", f"{first.commit}..{last.commit}"
    lines = git(first.top, "rev-list", *shape, "-1", first.commit) + git(first.top, "rev-list", *shape, *between)
    rows = [line.split("\0") for line in lines.decode(errors="replace").split("\n")[:-1]]
    if len(rows) < 2:
        raise RecipeError(f"{good!r} is not an earlier commit on the way to {bad!r}. Give the older one as `good`.")
    numbers = {row[0]: number for number, row in enumerate(rows)}
    return [
        Version(
            dataclasses.replace(script, revision=commit),
            f"{short} ({subject})",
            tuple(numbers[parent] for parent in parents.split() if parent in numbers),
        )
        for commit, short, parents, subject in rows
    ]


def _label(script: Script) -> str:
    if script.env or script.cwd or script.revision:
        return repr(script)
    return redacted(shlex.join(script.command), secrets_in(script.command))


def _in_order(sides: Sequence[Any]) -> list[Version]:
    sides = [Script(side) if isinstance(side, str) else side for side in sides]
    if len(sides) < 2 or not all(isinstance(side, Script | Recipe) for side in sides):
        raise RecipeError("`bisect` takes two or more commands, Scripts or Recipes, from the good one to the bad one.")
    labels = [_label(side) if isinstance(side, Script) else title_of(side) for side in sides]
    return [Version(side, labels[at], (at - 1,) if at else ()) for at, side in enumerate(sides)]


class _Search:
    """Sets of versions are bit masks."""

    def __init__(self, versions: list[Version], settings: Settings, tape: Path, progress: bool) -> None:
        self.versions, self._settings, self._tape, self._progress = versions, settings, tape, progress
        self.checks: dict[int, Check] = {}
        self._ancestors: list[int] = []
        """Of each version, with itself."""
        for number, version in enumerate(versions):
            self._ancestors.append(1 << number)
            for parent in version.parents:
                self._ancestors[number] |= self._ancestors[parent]
        self.bad, self._good = len(versions) - 1, 0

    def _tell(self, words: str) -> None:
        if self._progress:
            print(f"paritylab: {words}", file=sys.stderr)

    def _check(self, number: int) -> Check:
        version, result, failure = self.versions[number], None, ""
        try:
            run = launch_scripts(self._tape, version.side, self._settings, "", quiet=True)
            result = run.wait(progress=self._progress)
        except RunError as error:  # what it did before it crashed still counts against it
            result, failure = error.result if error.result and error.result.first else None, str(error)
        except ParityError as error:
            failure = str(error)
        self.checks[number] = check = Check(number, version.label, result, failure)
        self._tell(f"{version.label}: {check.outcome}. {check.reason}")
        if check.outcome == "good":
            self._good |= self._ancestors[number]
        self.bad = number if check.outcome == "bad" else self.bad
        return check

    def confirm_ends(self) -> None:
        first, last = self.versions[0], self.versions[-1]
        self._tell(f"taping the good side, {first.label}.")
        try:
            start_tape(first.side, self._tape, False, self._settings).wait(progress=self._progress)
        except RunError as error:
            raise RunError(f"The good side, {first.label}, does not run. {error}") from None
        if (check := self._check(0)).outcome != "good":
            raise ParityError(
                f"The good side, {first.label}, does not pass against its own tape, so no other could be judged. Seed "
                f"what it draws at random, or choose another. {check.failure or repr(check.result)}"
            )
        if (check := self._check(len(self.versions) - 1)).outcome == "skipped":
            raise ParityError(
                f"The bad side, {last.label}, could not be judged. Choose one that runs. "
                f"{check.failure or repr(check.result)}"
            )

    @property
    def suspects(self) -> list[int]:
        left = self._ancestors[self.bad] & ~self._good
        return [number for number in range(self.bad + 1) if left >> number & 1]

    def narrow(self) -> None:
        while untried := [number for number in self.suspects if number not in self.checks]:
            left = self._ancestors[self.bad] & ~self._good
            # What breaks one version tends to break its neighbours, so each crash moves the next try further off.
            crashed = [number for number in self.suspects if number in self.checks and number != self.bad]
            apart = [n for n in untried if all(abs(n - other) >= len(crashed) for other in crashed)] or untried
            self._check(min(apart, key=lambda n: abs(2 * (self._ancestors[n] & left).bit_count() - left.bit_count())))

    def result(self) -> Result:
        """The first bad version's check. The tape is about to go, so reruns take the last good version in its place."""
        result = self.checks[self.bad].result
        assert result is not None
        is_good = lambda number: self._ancestors[self.bad] >> number & 1 and self._good >> number & 1
        reference = self.versions[max(filter(is_good, range(self.bad)), default=0)].side
        sides = {"reference": reference, "candidate": self.versions[self.bad].side}
        taped = result._investigator
        assert isinstance(taped, ScriptInvestigator)
        settings = dataclasses.replace(taped.settings, dropout="keep" if taped.settings.dropout == "keep" else "off")
        given = {side: opened(each, side, settings) for side, each in sides.items()}
        investigator = dataclasses.replace(taped, sides=sides, given=given, settings=settings)
        title, code = (
            f"{self.versions[self.bad].label} against the good side",
            repeat_code(reference, sides["candidate"], settings),
        )
        about = result._about.updated(command_differences(*sides.values()) | {"title": title, "code": code})
        return Result(result._log, about, result.tolerance, result._unfinished, investigator)


def bisect(
    sides: str | Script | Sequence[str | Script | Recipe],
    good: str | None = None,
    bad: str | None = None,
    *,
    steps: int | None = None,
    locate: bool = True,
    progress: bool = False,
    **settings: Any,
) -> Bisection:
    """Find the first commit with which training changed by more than rounding. The checkout is never touched.

    >>> sides = [recipe, recipe.replace(microbatches=2), paritylab.examples.plant(recipe, "scaled-gradient")]
    >>> paritylab.bisect(sides, steps=2, locate=False).index
    2

    Args:
        sides: A command or a Script, to search its repository. Or a list of sides from the good one to the bad one,
            such as one script in environments with different library versions.
        good: A commit, branch or tag that trained as it should.
        bad: A later one that does not; by default "HEAD".
        steps: Optimizer steps in each check, by default 20.
        locate: Also find the line at fault, against the last good side.
        progress: Print each check's verdict.
        settings: As for `compare`, such as `dropout`, `from_step`, `ignore` or `workdir`.

    Raises:
        ParityError: If an end does not run, or the good side does not repeat itself.
    """
    if isinstance(sides, str | Script):
        if not good:
            raise RecipeError("Name a commit that trained as it should, as in good='v1.0' (--good v1.0).")
        versions = _commits(Script(sides) if isinstance(sides, str) else sides, good, bad or "HEAD")
    elif good or bad or isinstance(sides, os.PathLike):
        raise RecipeError("`good` and `bad` go with one command, as a string or a Script. A list has them at its ends.")
    else:
        versions = _in_order(sides)
    asked = settings_of("tape", versions[-1].side, steps, **{"stop_at_first": True} | settings).from_anywhere()
    Path(asked.workdir or "").mkdir(parents=True, exist_ok=True)
    with scratch_folder(asked.workdir) as folder, keeping_latest():
        search = _Search(versions, asked, folder / "good", progress)
        search.confirm_ends()
        search.narrow()
        found = Bisection(versions, list(search.checks.values()), search.suspects, search.result())
    if locate:
        found._locate()
    remember(lambda: found)
    return found
