"""Comparisons in which a side is a script or a tape, and `paritylab.tape`."""

import os
import shlex
from pathlib import Path
from typing import Any

from paritylab._api.command_differences import command_differences
from paritylab._api.investigating_scripts import ScriptInvestigator
from paritylab._api.run import Run
from paritylab._backends.jobs import solo
from paritylab._backends.jobs.comparing import ScriptComparison
from paritylab._backends.jobs.pairing import Given
from paritylab._backends.jobs.taping import Taping
from paritylab._core import RecipeError
from paritylab._core.secrets import redacted, secrets_in
from paritylab._launch.commands import Command, Launcher
from paritylab._launch.job import SIDES, Job, new_job
from paritylab._launch.placement import gpu_count, place
from paritylab._launch.serialization import with_repeatable_data
from paritylab._launch.settings import Settings
from paritylab._result import About
from paritylab._store.tape import Tape
from paritylab.recipe import Recipe, check_runnable, stand_ins
from paritylab.script import Script

Comparable = Recipe | Script | str | os.PathLike[str]
"""A path is a tape's folder."""
_SAME_COMMAND = (
    "Both sides are the same command, so this only tests whether it repeats itself. To test a change, put it in the "
    "candidate's command, or compare with a commit (--against)."
)


def recipe_job(recipe: Recipe, side: str, settings: Settings) -> Job:
    (recipe,) = with_repeatable_data((recipe,), settings.steps)
    placement = place((recipe,), settings.device, gpu_count())
    check_runnable(recipe, placement.kind)
    return new_job(solo.train_alone, {solo.SIDE: recipe}, settings, placement, side)


def _launcher(given: Any, side: str, settings: Settings) -> Launcher:
    if isinstance(given, Recipe):
        for field in filter(lambda field: getattr(given, field), ("resume", "track")):
            raise RecipeError(f"The {side} has a `{field}`, which a tape cannot hold. Compare it with another recipe.")
        return solo.RecipeCommand(recipe_job(given, side, settings), given)
    if not isinstance(given, Script):
        kinds = "a paritylab.Recipe or a paritylab.Script" + ", or a tape's folder" * (side in SIDES)
        raise RecipeError(f"The {side} must be {kinds}, but is a {type(given).__name__}.")
    return Command(given)


def opened(given: Any, side: str, settings: Settings) -> Given:
    if not isinstance(given, str | os.PathLike | list):
        return _launcher(given, side, settings)
    if isinstance(given, str) and not Path(given.strip().split(os.pathsep)[0]).expanduser().exists():
        given = redacted(given)
        raise RecipeError(
            f"There is no folder {given!r}. The {side} must be a paritylab.Recipe, the folder of a tape, which "
            f"`paritylab record --tape` makes, or a command, as Script({given!r})."
        )
    tape = Tape(os.fspath(given).strip() if not isinstance(given, list) else given)
    if not tape.steps:
        raise RecipeError(f"The tape in {tape.name} has no finished step. Make it again.")
    if settings.batches == "taped" and not tape.header["batches"]:
        raise RecipeError(f'The tape in {tape.name} holds no batches. Make it again with batches="taped".')
    if settings.from_step not in (0, tape.header["skip"]) or settings.steps <= tape.header["skip"]:
        raise RecipeError(f"The tape in {tape.name} begins at step {tape.header['skip']}. Ask for steps beyond that.")
    if settings.dropout != "auto" and (settings.dropout == "off") != tape.header["without_dropout"]:
        raise RecipeError(f"The tape in {tape.name} was not made with dropout={settings.dropout!r}. Leave that out.")
    return tape


def title_of(given: Any) -> str:
    """A side's title. A command's arguments are left out: they may hold tokens, and results are passed around."""
    if isinstance(given, Script):
        names = [Path(word).name for word in given.command]
        shown = dict.fromkeys([names[0], *(name for name in names if name.endswith((".py", ".sh")))])
        at = f" at {given.revision}" * bool(given.revision)
        return redacted(shlex.join(shown), secrets_in(given.command, given.env)) + at
    if isinstance(given, Recipe):
        return repr(given.engine)
    return f"the tape {given if isinstance(given, list) else os.fspath(given)}"


def launch_jobs(
    sides: dict[str, Any], given: dict[str, Given], about: About, settings: Settings, quiet: bool = False
) -> Run:
    comparison = ScriptComparison(given, settings, quiet)
    investigator = ScriptInvestigator(sides, given, comparison.settings, comparison.footprint, comparison.alignment)
    return Run(comparison, about, settings.tolerance, investigator)


def launch_scripts(reference: Any, candidate: Any, settings: Settings, code: str, quiet: bool = False) -> Run:
    sides = dict(zip(SIDES, (reference, candidate)))
    given = {side: opened(each, side, settings) for side, each in sides.items()}
    if settings.convert:
        raise RecipeError("`convert` needs two recipes. For scripts whose modules have other names, pass `names`.")
    if settings.names and all(isinstance(side, Tape) for side in given.values()):
        raise RecipeError("`names` renames a job's tensors as it runs, and both sides are tapes. Give one as a script.")
    recipes = [each for each in sides.values() if isinstance(each, Recipe)]
    first, second = title_of(reference), title_of(candidate)
    otherwise = ", started in different ways" * (isinstance(reference, Script) and reference != candidate)
    title = f"{second} against {first}" if first != second else f"Two runs of {first}{otherwise}"
    labels = [label for r in recipes for label in stand_ins(r, place((r,), settings.device, gpu_count()).kind)]
    about = About(title=title, steps=settings.steps - settings.from_step, stand_ins=labels, code=code, drift=False)
    if isinstance(reference, Script) and reference == candidate:
        about = about.updated({"notes": [_SAME_COMMAND]})
    return launch_jobs(sides, given, about.updated(command_differences(reference, candidate)), settings, quiet)


def start_tape(source: Any, folder: str | os.PathLike[str], overwrite: bool, settings: Settings) -> Run:
    taping = Taping(_launcher(source, "source", settings), Path(folder).expanduser().resolve(), overwrite, settings)
    return Run(taping, About(), "auto", kept=False)


def tape(
    source: Recipe | Script,
    folder: str | os.PathLike[str],
    steps: int = 20,
    *,
    dropout: str = "auto",
    batches: str = "own",
    from_step: int = 0,
    upcast: bool = True,
    overwrite: bool = False,
    device: str = "auto",
    timeout: float = 300.0,
    progress: bool = False,
    keep_files: str | os.PathLike[str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> Tape:
    """Run a script or recipe for some steps, and save its weights and gradients. The folder then stands for a side.

    >>> paritylab.tape(recipe, "golden", steps=2)
    <Tape golden: 2 steps on 1 rank>

    Args:
        dropout: It is turned off unless this is "keep", since the side to come may not draw the same masks.
        batches: "taped" also stores the batches, for the side that will follow.
        from_step: The first step on the tape.
        upcast: If the job uses half precision, also tape it upcast to fp32, so that small faults show against it.
        overwrite: Replace a tape that is in the folder, once the new one is whole.
        device: For a recipe.
        keep_files: A folder for the run's whole log and the files that it wrote, which are otherwise thrown away.
        workdir: Where the job's private files go, by default the temporary folder. All its nodes must share it.

    Raises:
        RunError: If the job fails. The steps that it finished stay on the tape.
    """
    given: dict[str, Any] = {"dropout": dropout, "batches": batches, "from_step": from_step, "device": device}
    given |= {"keep_files": keep_files, "workdir": workdir, "upcast": upcast}
    start_tape(source, folder, overwrite, Settings(steps=steps, timeout=timeout, **given)).wait(progress=progress)
    return Tape(folder)
