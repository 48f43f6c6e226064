"""Starting a comparison: `compare`, `start` and `assert_parity`."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch

from paritylab._api.code_generation import repeat_code
from paritylab._api.investigating import RecipeInvestigator
from paritylab._api.result import Result
from paritylab._api.run import Run
from paritylab._api.scripts import Comparable, launch_scripts
from paritylab._backends.in_process.both_runs import BothRuns
from paritylab._backends.in_process.lockstep import compare_recipes
from paritylab._core import RecipeError
from paritylab._core.environment import versions
from paritylab._diagnose.differences import differing_fields, options_shown, shared_hooks, shared_split, title_of
from paritylab._launch import torchrun
from paritylab._launch.job import SIDES, new_job
from paritylab._launch.placement import Placement, gpu_count, place
from paritylab._launch.serialization import serialized, with_repeatable_data
from paritylab._launch.settings import FOR_SCRIPTS, Convert, Settings, is_job, usual_drift, usual_steps
from paritylab._result import About, Tolerance
from paritylab.examples.faults import check_faults_are_reached
from paritylab.recipe import Recipe, check_runnable, stand_ins


def _about(reference: Recipe, candidate: Recipe, settings: Settings, placement: Placement, code: str) -> About:
    libraries = [engine.library for recipe in (reference, candidate) for engine in recipe.engines if engine.library]
    labels = [*stand_ins(reference, placement.kind), *stand_ins(candidate, placement.kind)]
    return About(
        title=title_of(reference, candidate),
        steps=settings.steps,
        reference=options_shown(reference),
        candidate=options_shown(candidate),
        differing=differing_fields(reference, candidate),
        environment={
            "device": placement.kind,
            "ranks": ", ".join(" + ".join(dict.fromkeys(devices)) for devices in placement.devices),
            "backend": placement.backend or "none",
            "threads per rank": str(placement.threads),
            "deterministic": str(settings.deterministic),
            **versions(libraries),
        },
        stand_ins=list(dict.fromkeys(labels)),
        notes=[*placement.notes, *shared_hooks(reference, candidate), *shared_split(reference, candidate)],
        code=code,
        drift=settings.drift,
    )


def check_recipes(recipes: dict[str, Any], steps: int) -> None:
    for side, recipe in recipes.items():
        if not isinstance(recipe, Recipe):
            raise RecipeError(f"The {side} must be a paritylab.Recipe or Script, but is a {type(recipe).__name__}.")
        if recipe.resume and recipe.resume.at >= steps:
            raise RecipeError(f"The {side} resumes at step {recipe.resume.at}, which steps={steps} never reaches.")


def launch(
    reference: Any, candidate: Any, settings: Settings, code: str = "", reference_steps: list[bytes] | None = None
) -> Run:
    """`code` repeats the run, where the caller knows more about the recipes than their fields tell."""
    code = code or repeat_code(reference, candidate, settings)
    if is_job(reference) or is_job(candidate):
        return launch_scripts(reference, candidate, settings, code)
    check_recipes(dict(zip(SIDES, (reference, candidate))), settings.steps)
    if given := [name for name in (*FOR_SCRIPTS, "names") if getattr(settings, name) != getattr(Settings, name)]:
        raise RecipeError(f"`{given[0]}` is for scripts and tapes. With two recipes, set what you need in the recipes.")
    reference, candidate = both = with_repeatable_data((reference, candidate), settings.steps)
    placement = place(both, settings.device, gpu_count())
    if torchrun.inside_torchrun():
        resumes = any(recipe.resume for recipe in both)
        placement = torchrun.job_placement(placement.ranks, str(settings.device).lower(), gpu_count(), resumes)
    for recipe in both:
        check_runnable(recipe, placement.kind)
    job = dataclasses.replace(
        new_job(compare_recipes, dict(zip(SIDES, both)), settings, placement),
        same_code=candidate.model is reference.model and candidate.loss is reference.loss,
        convert=settings.convert and serialized(settings.convert, "comparison", {"convert": settings.convert}),
        reference_steps=reference_steps,
    )
    about = _about(reference, candidate, settings, placement, code)
    investigator = RecipeInvestigator(job, reference, candidate, settings, launch)
    return Run(BothRuns(job), about, settings.tolerance, investigator)


def settings_of(reference: Any, candidate: Any, steps: int | None, drift: bool | None = None, **given: Any) -> Settings:
    """The settings, with the usual ones for these sides in place of None."""
    if unknown := given.keys() - {field.name for field in dataclasses.fields(Settings)}:
        raise RecipeError(f"There is no setting {min(unknown)!r}. See help(paritylab.compare).")
    drift = usual_drift(reference, candidate, given.get("tolerance", "auto")) if drift is None else drift
    return Settings(steps=usual_steps(reference, candidate) if steps is None else steps, drift=drift, **given)


def start(
    reference: Comparable,
    candidate: Comparable,
    steps: int | None = None,
    *,
    tolerance: str | Tolerance = "auto",
    device: str | torch.device = "auto",
    stop_at_first: bool = False,
    deterministic: bool = True,
    timeout: float = 300.0,
    drift: bool | None = None,
    same_start: bool = False,
    convert: Convert | None = None,
    upcast: bool = True,
    from_step: int = 0,
    dropout: Literal["auto", "off", "keep"] = "auto",
    batches: Literal["own", "taped"] = "own",
    precision: Literal["tf32", "bf16", "fp16", "fp8"] | None = None,
    ignore: str | Iterable[str] = (),
    names: Mapping[str, str] | None = None,
    keep_files: str | os.PathLike[str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    max_runs: int = Settings.max_runs,
) -> Run:
    """As `compare`, but returns at once with a handle to watch, pause, stop, wait for or await.

    >>> run = paritylab.start(recipe, recipe, steps=3)
    >>> run.wait().verdict, run.state
    ('identical', 'finished')
    """
    settings = settings_of(**locals())
    check_faults_are_reached(candidate, settings.steps)
    return launch(reference, candidate, settings)


def compare(
    reference: Comparable, candidate: Comparable, steps: int | None = None, *, progress: bool = False, **settings: Any
) -> Result:
    """Train both sides, and judge the difference. Each is a Recipe, a Script or a tape's folder.

    >>> recipe = paritylab.examples.mlp()
    >>> paritylab.compare(recipe, paritylab.examples.plant(recipe, "scaled-gradient", step=2), steps=4).summary
    'Diverged at step 2, in the gradient of fc3.weight: constant ratio.'

    Args:
        steps: Optimizer steps. By default 20, or as many as a shorter tape has.
        progress: Show a progress bar.
        tolerance: "auto" (measured noise floors), "exact", "fp32", "tf32", "fp16", "bf16" or a Tolerance.
        device: "auto", "cpu" or "cuda".
        stop_at_first: End at the first divergence, not at the last step.
        deterministic: Ask torch for deterministic kernels.
        timeout: Seconds without progress after which a rank counts as hung.
        drift: Also let the reference run on its own. Without it, steps are judged in less time and memory.
            By default it does for two recipes, and under a fixed tolerance.
        same_start: The reference takes the candidate's starting weights.
        convert: For a port: maps a dict of the candidate's tensors to the reference's names and layouts.
        upcast: Judge a pair in bf16, fp16 or TF32 once more in fp32, where far smaller faults show. For scripts, also
            settle an fp32 suspect in fp64.
        from_step: For scripts: the first step to judge. Those before it run unwatched, and need no room on the disk.
        dropout: For scripts: "off", "keep", or "auto" to turn it off if the sides cannot draw the same masks.
        batches: For scripts: "taped" gives the side that follows the other side's batches.
        precision: For scripts: a coarser format that is in use where it cannot be seen, as in a compression hook.
        ignore: For scripts: name patterns of tensors and modules that are not judged, such as "*.inv_freq".
        names: For scripts: the candidate's names of modules or tensors, each with the reference's name for it.
        keep_files: For scripts: a folder for each run's whole log and the files that it wrote, which are otherwise
            thrown away.
        workdir: For scripts: where tapes go, by default the temporary folder. All nodes of a job must share it.
        max_runs: For scripts: the most job starts, both sides together. Past it, the verdict is "inconclusive".

    Raises:
        RecipeError: Before anything starts, if the sides cannot run as given.
        RunError: If a worker or job fails. Its `result` holds the steps that finished.
    """
    return start(reference, candidate, steps, **settings).wait(progress=progress)


def assert_parity(reference: Comparable, candidate: Comparable, steps: int | None = None, **settings: Any) -> Result:
    """As `compare`, but raises AssertionError with the finding on "diverged" and on "inconclusive".

    >>> paritylab.assert_parity(recipe, recipe.replace(microbatches=2), steps=3).verdict
    'rounding'
    """
    __tracebackhide__ = True
    result = compare(reference, candidate, steps, **{"stop_at_first": True, **settings})
    if not result.ok:
        raise AssertionError(repr(result))
    return result
