"""Rerunning a comparison of recipes to answer a question about one step."""

import dataclasses
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from paritylab._api.result import Result
from paritylab._api.run import Run, Source, explained, keeping_latest, remember
from paritylab._backends.in_process.both_runs import ranks_for, upcast_job
from paritylab._backends.in_process.inquiry import Inquiry
from paritylab._core import CARRIED, Key, Kind, ParityError, Place, RunError
from paritylab._core.interrupting import interruptible
from paritylab._core.upcast import Upcast
from paritylab._diagnose.differences import same_option
from paritylab._diagnose.explaining import Explanation, explain
from paritylab._instrument.tracing.stack import definition
from paritylab._launch import torchrun
from paritylab._launch.job import Answered, Failed, Job
from paritylab._launch.settings import Settings
from paritylab._locate.capture import Capture
from paritylab._locate.in_recipes import InPasses, InUpdate
from paritylab._locate.inspecting import Inspecting
from paritylab._locate.naming import place_of_difference
from paritylab._reproduce import reproducing
from paritylab._reproduce.capturing import CapturingHistory
from paritylab._reproduce.problem import Problem
from paritylab._reproduce.reproducing import Reproducer
from paritylab._reproduce.shrinking import Compared, Shrinker
from paritylab._result import Finding
from paritylab.recipe import Recipe


def answer_of(rerun: Source) -> Any:
    try:
        with interruptible(rerun.stop):
            events = [event for event in rerun.events() if isinstance(event, Answered | Failed)]
    finally:
        rerun.stop()
    event = events[0] if events else Failed("The processes of the rerun ended without a word.")
    if isinstance(event, Failed):
        raise RunError(explained(event))
    return pickle.loads(event.pickled)


@dataclasses.dataclass
class RecipeInvestigator:
    """It reruns the job as it was sent, so later edits to a cell do not change what is looked at."""

    explains: ClassVar[bool] = True
    job: Job
    reference: Recipe
    candidate: Recipe
    settings: Settings
    launch: Callable[[Recipe, Recipe, Settings], Run]

    def upcast(self, upcast: Upcast, anchored: bool) -> "RecipeInvestigator":
        return dataclasses.replace(self, job=upcast_job(self.job, upcast, anchored))

    def ask(self, inquiry: Inquiry) -> Any:
        """What the run prints and warns of has been shown once, and is not shown again."""
        job = dataclasses.replace(self.job, inquiry=pickle.dumps(inquiry), reference_steps=None)
        return answer_of(ranks_for(job))

    def inspect(self, step: int, key: Key, least_error: float) -> Capture:
        return self.ask(Inspecting(step, key, least_error))

    def _with_line(self, place: Place, key: Key) -> Place:
        """The place, with the first line of the recipe's function that weighs the loss, or that differs by side."""
        if place.part == "loss":
            lines = definition(self.candidate.loss_weight) or definition(self.candidate.loss)
            return dataclasses.replace(place, stack=lines)
        fields = {
            Kind.START: ("model", "hooks.after_wrap"),
            Kind.INPUT: ("data", "split"),
            Kind.SETTING: ("optimizer", "scheduler", "hooks.after_step", "hooks.after_wrap"),
        }[key.kind]

        def function(recipe: Recipe, name: str) -> Any:
            return getattr(recipe.hooks, name[6:]) if name.startswith("hooks.") else getattr(recipe, name)

        own = [function(self.candidate, name) for name in fields]
        differing = [each for each, name in zip(own, fields) if not same_option(each, function(self.reference, name))]
        lines = tuple(line for each in differing for line in definition(each))
        return dataclasses.replace(place, stack=lines[:1], suspects=lines[1:])

    def locate(self, finding: Finding, key: Key, coarsest_format: str = "") -> Place:
        """`coarsest_format` is not needed here, since the workers read the formats from the recipes."""
        if place := place_of_difference(finding, key):
            return self._with_line(place, key)
        if key.kind in (Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT):
            return self.ask(InPasses(finding, key))
        place = self.ask(InUpdate(finding, key))
        if key.kind in CARRIED and place.direction == "forward":
            # What wrote the buffer may have been handed a wrong value that it cancels, as BatchNorm cancels a scale.
            earlier = self.ask(InPasses(finding, key))
            return earlier if earlier.direction == "forward" else place
        return place

    def explain(self, result: Result) -> Explanation:
        first = result.first
        assert first is not None
        steps = 1 + max([first.detected_at, *(r.resume.at for r in (self.reference, self.candidate) if r.resume)])
        drift = self.settings.drift or result.tolerance != "auto"
        settings = dataclasses.replace(
            self.settings, steps=steps, tolerance=result.tolerance, stop_at_first=True, drift=drift
        )

        def compare(recipe: Recipe, ported: bool) -> Result:
            return self.launch(
                self.reference, recipe, settings if ported else dataclasses.replace(settings, convert=None)
            ).wait()

        explanation = explain(self.reference, self.candidate, first, compare)
        remember(lambda: result)
        return explanation

    def _compare(self, problem: Problem) -> Compared:
        own = {name: getattr(problem, name) for name in ("steps", "convert", "same_start", "device")}
        settings = dataclasses.replace(self.settings, tolerance="auto", stop_at_first=True, **own)
        result = self.launch(*problem.recipes(), settings).wait()
        investigator = result._rerunner("write_reproducer", result.first)
        assert isinstance(investigator, RecipeInvestigator)
        return Compared(result, result.locate, investigator.ask)

    def reproduce(self, finding: Finding, key: Key, folder: Path, standalone: bool, coarsest_format: str) -> Reproducer:
        """From the recipes as they are now, since that is the source which the script will import or copy."""
        if torchrun.inside_torchrun():
            raise ParityError("write_reproducer() starts its own ranks. Run the comparison without torchrun.")
        steps = max(finding.detected_at, finding.step) + 1
        own: dict[str, Any] = {"convert": self.settings.convert, "same_start": self.settings.same_start}
        own |= {"steps": steps, "device": self.job.placement.kind}
        whole = Problem(reference=self.reference, candidate=self.candidate, **own).window(0, steps)
        history = self.ask(CapturingHistory(steps - 1, {max(finding.step - 1, 0), finding.step}))
        shrinker = Shrinker(self._compare, finding, lambda: self.locate(finding, key))
        with keeping_latest():
            if not shrinker.shrink(whole, history):
                raise ParityError(
                    f"A rerun does not find the fault at {finding.where} again. If you have changed the code since, "
                    "compare again. Otherwise the fault comes and goes, and no script could promise to show it."
                )
        problem, result = shrinker.problem, shrinker.result
        assert result.outcome.first is not None
        drafts, facts = reproducing.drafts(problem, result, standalone), reproducing.described(problem, shrinker.reruns)
        return reproducing.write_first_that_shows(drafts, result.outcome.first, facts, folder, self.settings.timeout)
