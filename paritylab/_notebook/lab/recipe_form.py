"""Choosing two recipes: one to trust, and one with the options to try."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets as widgets

from paritylab._api.comparison import check_recipes
from paritylab._core import ParityError, RecipeError, counted, listed, options_of
from paritylab._diagnose.differences import like_for_like
from paritylab._launch.placement import gpu_count, place
from paritylab._launch.settings import Settings
from paritylab._notebook.lab.controls import Folded, checkbox, dropdown, entry, group, on_change, reveal, row
from paritylab._notebook.lab.fields import Fields
from paritylab._notebook.lab.plan import Plan, starter
from paritylab._notebook.lab.shelf import Shelf, built_in, investigated
from paritylab._notebook.lab.staleness import outdated_parts
from paritylab.engines import Plain
from paritylab.engines.catalog import engine_classes
from paritylab.examples import plant
from paritylab.examples.faults import FAULTS, check_faults_are_reached
from paritylab.recipe import Recipe, check_runnable

_CANDIDATE_FIELDS = ("precision", "microbatches", "checkpoint", "checkpoint_kind", "compile", "sync_batchnorm")
_LABELS = {"world_size": "Ranks", "offload": "Offload", "offload_optimizer": "Offload optimizer"}
_LABELS |= {"offload_param": "Offload parameters", "stage": "Stage", "precision": "Precision"}
_REFERENCES = {"split like the candidate": "alike", "in one process": "plain", "as written": "written"}
_SAME, _NO_FAULT = "the same recipe", "none"
_FIRST_ENGINE, _FIRST_RECIPE, _FIRST_STEPS = "FSDP2", built_in("gpt"), 30


def _engines() -> dict[str, str]:
    """Each name, with its label."""
    missing = [n for n, kind in engine_classes().items() if kind.library and not importlib.util.find_spec(kind.library)]
    return {name: name + " (not installed)" * (name in missing) for name in engine_classes()}


def _offer(control: Any, labels: dict[str, str]) -> None:
    """Keeps the choice, also where it is no longer on offer: running it then says so."""
    chosen = control.value
    options = tuple((label, value) for value, label in (labels | {chosen: labels.get(chosen, chosen)}).items())
    if options != control.options:
        with control.hold_sync():
            control.options, control.value = options, chosen


class RecipeForm:
    def __init__(
        self, shelf: Shelf, pair: tuple[str | None, str | None], settings: Settings, changed: Callable[[], None]
    ) -> None:
        """`pair` names the recipe and the candidate that the lab was given, to which `settings.convert` belongs."""
        self._shelf, self._changed, self._quiet = shelf, changed, False
        self._convert = pair[0], settings.convert and shelf.name_of(settings.convert, "converter")
        self._offered: Any = None
        self._engine_chosen, self._question, self.warning = False, ("", ""), ""
        first, gpus = pair[0] or next(iter(shelf.users(Recipe)), _FIRST_RECIPE), gpu_count()
        self.recipe = dropdown("Recipe", [first])
        self.steps = entry(widgets.IntText, "Steps", value=settings.steps)
        devices = [(counted(gpus, "GPU"), "auto"), ("CPU", "cpu")] if gpus else [("CPU (no GPU found)", "auto")]
        self.device = dropdown("Device", devices)
        self.reference, self._reference_chosen = dropdown("Reference", list(_REFERENCES.items())), False
        self.candidate = dropdown("Start from", [pair[1] or _SAME])
        self.engine = dropdown("Candidate", [_FIRST_ENGINE])
        self.engine_fields, self.recipe_fields = Fields(self._engine_set, _LABELS), Fields(self._check, _LABELS)
        self.fault = dropdown("Fault", [_NO_FAULT, *FAULTS])
        self.fault_step = entry(
            widgets.BoundedIntText, "from step", 6, min=0, max=10**9, value=min(5, settings.steps // 2)
        )
        self.stop_at_first = checkbox("Stop at the first divergence")
        self.same_start = checkbox(
            "Same start: the reference takes the candidate's starting weights", settings.same_start
        )
        self.upcast = checkbox("Upcast: run a half-precision pair again in fp32, to find small faults", settings.upcast)
        self.drift = checkbox("Measure drift even if no fixed tolerance needs it", settings.drift)
        self._lay_out()
        self.refresh()
        on_change(self._engine_set, self.engine)
        on_change(self._candidate_chosen, self.candidate)
        on_change(self.refresh, self.recipe)
        on_change(self._reference_set, self.reference)
        on_change(self._check, self.steps, self.device, self.fault, self.fault_step)
        on_change(self._check, self.stop_at_first, self.same_start, self.drift, self.upcast)

    def _lay_out(self) -> None:
        groups = {
            "Engine": [self.engine_fields.rare],
            "Training": [self.recipe_fields.rare],
            "Comparison": [self.stop_at_first, self.same_start, self.drift, self.upcast],
        }
        rare = [part for title, parts in groups.items() for part in (group(title), *parts)]
        self._more = Folded(*rare, toggled=self._check)
        self.first_row = row(self.recipe, self.reference, self.steps, self.device)
        common = self.engine, self.engine_fields.common, self.recipe_fields.common
        self.widget = widgets.VBox([
            row(*common, self.fault, self.fault_step, self._more.button, self.candidate),
            self._more.widget,
        ])  # fmt: skip

    @contextlib.contextmanager
    def _setting(self) -> Iterator[None]:
        """Widgets that are set here were not set by the user."""
        before, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = before

    def _template(self) -> Recipe:
        """The candidate before the widgets have their say."""
        return self._shelf.recipe(self.recipe.value if self.candidate.value == _SAME else self.candidate.value)

    def _offer_choices(self) -> None:
        recipes = {name: name for name in self._shelf.recipes}
        _offer(self.recipe, recipes)
        _offer(self.candidate, {_SAME: _SAME} | recipes)
        _offer(self.engine, _engines())

    def refresh(self) -> None:
        if self._quiet:
            return
        with self._setting(), contextlib.suppress(ParityError):  # `plan` raises it again
            self._offer_choices()
            template = self._template()
            if not self._engine_chosen:
                bare = self.candidate.value == _SAME and isinstance(template.engine, Plain)
                self.engine.value = _FIRST_ENGINE if bare else type(template.engine).__name__
            kind = engine_classes()[self.engine.value]
            if self._offered is None or self._offered[0] is not template or self._offered[1] is not kind:
                self._offered = template, kind
                self.recipe_fields.offer([o for o in options_of(Recipe) if o.name in _CANDIDATE_FIELDS], vars(template))
                values = {"world_size": gpu_count()} if gpu_count() > 1 else {}
                own = type(template.engine).__name__ == kind.__name__
                self.engine_fields.offer(options_of(kind), vars(template.engine) if own else values)
        self._check()

    def _engine_set(self) -> None:
        if not self._quiet:
            self._engine_chosen = True
            self.refresh()

    def _reference_set(self) -> None:
        if not self._quiet:
            self._reference_chosen = True
            self._check()

    def _usual_reference(self) -> str:
        """One that splits the batch unlike the candidate would accuse a healthy recipe with dropout or BatchNorm."""
        if self.candidate.value == _SAME:  # the first example has neither, and shows rounding at work
            return "plain" if self.recipe.value == _FIRST_RECIPE else "alike"
        split = lambda recipe: (recipe.engine.data_ranks, recipe.microbatches)
        return "written" if split(self._candidate({}, {})) == split(self._template()) else "alike"

    def _candidate_chosen(self) -> None:
        """The user has picked another candidate, so its options replace those in the widgets."""
        if not self._quiet:
            self._engine_chosen, self._offered = False, None
            self.engine_fields.touched.clear()
            self.recipe_fields.touched.clear()
            self.refresh()

    def load(self, investigation: str | None) -> None:
        """Load one of the five investigations, or with None the first example."""
        with self._setting():
            recipe, candidate, steps = _FIRST_RECIPE, _SAME, _FIRST_STEPS
            if investigation:
                self._shelf.add_investigation(investigation)
                recipe, candidate = (investigated(investigation, side) for side in ("reference", "candidate"))
                found = self._shelf.investigation(investigation)
                steps, self._question = found.steps, (candidate, found.question)
            self._offer_choices()
            self.recipe.value, self.candidate.value, self._reference_chosen = recipe, candidate, False
            self.steps.value, self.fault.value = steps, _NO_FAULT
            self.stop_at_first.value, self.same_start.value, self.drift.value = False, False, True
            self.upcast.value = True
        self._candidate_chosen()

    def plant_a_fault(self) -> None:
        self.fault_step.value, self.fault.value = self.steps.value * 2 // 5, next(iter(FAULTS))

    def _candidate(self, engine_options: dict[str, Any], recipe_options: dict[str, Any]) -> Recipe:
        template = self._template()
        engine = engine_classes()[self.engine.value](**self.engine_fields.values | engine_options)
        candidate = template.replace(engine=engine, **self.recipe_fields.values | recipe_options)
        with warnings.catch_warnings(action="ignore"):  # falling back on the CPU is announced when the run starts
            check_runnable(candidate, place((candidate,), self.device.value, gpu_count()).kind)
        return candidate

    def _check(self) -> None:
        if self._quiet:
            return
        if not self._reference_chosen:
            with self._setting(), contextlib.suppress(ParityError):
                self.reference.value = self._usual_reference()
        reveal(self.fault_step, self.fault.value != _NO_FAULT)
        reveal(self.candidate, self.candidate.value != _SAME or self._more.opened)
        hidden = self.engine_fields.hidden_settings + self.recipe_fields.hidden_settings
        hidden += self.stop_at_first.value + self.same_start.value + (not self.drift.value) + (not self.upcast.value)
        self._more.button.description = "More options" + f" ({hidden} set)" * bool(hidden)
        try:
            named = self.plan().named
        except ParityError:
            named = {}
        self.engine_fields.disable_impossible((lambda options: self._candidate(options, {})) if named else None)
        self.recipe_fields.disable_impossible((lambda options: self._candidate({}, options)) if named else None)
        outdated = {name: outdated_parts(value) for name, value in named.items() if isinstance(value, Recipe)}
        self.warning = " ".join(
            f"{name} still holds an earlier {listed(parts)}. Run the cell that makes {name} again."
            for name, parts in outdated.items()
            if parts
        )
        self._changed()

    def plan(self) -> Plan:
        base, candidate = self._shelf.recipe(self.recipe.value), self._candidate({}, {})
        changes = {"alike": like_for_like(candidate), "plain": {"engine": Plain()}, "written": {}}[self.reference.value]
        reference = base.replace(**changes)
        converter = self._convert[1] if self.recipe.value == self._convert[0] else None
        named = {name: self._shelf.get(name) for name in (self.recipe.value, self.candidate.value, converter) if name}
        if converter and named[converter] is None:
            raise RecipeError(f"{converter} is no longer defined in this notebook. Run its cell again.")
        chosen = {
            n: getattr(self, n).value for n in ("steps", "device", "stop_at_first", "drift", "same_start", "upcast")
        }
        settings = Settings(**chosen, convert=named.get(converter or ""))
        if self.fault.value != _NO_FAULT:
            candidate = plant(candidate, self.fault.value, step=self.fault_step.value)
        check_recipes({"reference": reference, "candidate": candidate}, settings.steps)
        check_faults_are_reached(candidate, settings.steps)
        question = self._question[1] if self.candidate.value == self._question[0] else ""
        return Plan(starter(reference, candidate, settings), named, question)
