"""The lab: a form, the run's buttons, and the board."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from paritylab._api.diffing import Folders, FollowingRun
from paritylab._api.result import Result
from paritylab._api.run import Run
from paritylab._core import ParityError, listed
from paritylab._launch.client import server
from paritylab._launch.settings import Settings
from paritylab._notebook.lab.board import Board
from paritylab._notebook.lab.controls import Html, button, dropdown, group, on_change, reveal, row
from paritylab._notebook.lab.plan import Form, Plan
from paritylab._notebook.lab.progress import Progress
from paritylab._notebook.lab.recipe_form import RecipeForm
from paritylab._notebook.lab.recordings_form import RecordingsForm
from paritylab._notebook.lab.scripts_form import ScriptsForm
from paritylab._notebook.lab.shelf import Shelf
from paritylab._notebook.lab.staleness import Sources
from paritylab._notebook.lab.standby import Standby
from paritylab._notebook.lab.tools import problem
from paritylab._notebook.lab.wording import for_the_lab
from paritylab._result import Tolerance
from paritylab._views.report import render
from paritylab.examples.investigations import INVESTIGATIONS


class Lab:
    """Returned by `paritylab.lab`. Display it, then use its buttons or call `start`."""

    def __init__(
        self,
        shelf: Shelf,
        recipes: tuple[str | None, str | None],
        scripts: tuple[str, str] | None,
        settings: Settings,
        tolerance: str | Tolerance,
        recordings: tuple[Folders, Folders] | None,
    ) -> None:
        server.ensure_started()  # it imports torch while the user chooses
        self._shelf, self._standby, self._lock = shelf, Standby(self._notebook_changed, self._close), threading.RLock()
        self._plan: Plan | None = None
        self._progress: Progress | None = None
        self._sources = Sources({})
        self._finished, self._problem, self._forms = False, "", dict[str, Form]()
        self._board = Board(tolerance, self._keep, lambda: self._pressed(self._plan), self._tick)
        self._recipes = RecipeForm(shelf, recipes, settings, self._form_changed)
        self._recordings = RecordingsForm(recordings, self._form_changed)
        self._scripts = ScriptsForm(shelf, scripts, settings, self._form_changed)
        self._lay_out({"recipes": self._recipes, "scripts": self._scripts, "recordings": self._recordings})
        self._mode.value = "recordings" if recordings else "scripts" if scripts else "recipes"
        self._form_changed()
        if recordings:
            self.start()

    def _lay_out(self, forms: dict[str, Form]) -> None:
        self._mode = dropdown("Compare", list(forms))
        self._buttons = {
            "Run": button("Run", self._pressed, button_style="primary"),
            "Pause": button("Pause", self._pause_or_resume),
            "Step": button("Step", self._step),
            "Stop": button("Stop", self._stop),
        }
        self._bar, self._status = widgets.IntProgress(layout={"width": "100px"}), Html()
        self._form_notice, self._stale_notice, self._run_notice, self._printed = Html(), Html(), Html(), Html()
        examples: dict[str, Callable[[], None]] = {
            "Rounding": functools.partial(self._recipes.load, None),
            "Plant a fault": self._recipes.plant_a_fault,
        }
        examples |= {name[0].upper() + name[1:]: functools.partial(self._recipes.load, name) for name in INVESTIGATIONS}
        self._examples = row(
            group("Try"), *(button(n, functools.partial(self._try, act)) for n, act in examples.items())
        )
        self._parts = [
            self._examples,
            row(self._mode, *(form.first_row for form in forms.values())),
            *(form.widget for form in forms.values()),
            row(*self._buttons.values(), self._board.tolerance_row, self._bar, self._status),
            self._form_notice,
            self._stale_notice,
            self._run_notice,
            self._board.widget,
            self._printed,
        ]
        self._forms = forms
        on_change(self._form_changed, self._mode)

    @property
    def run(self) -> Run | None:
        return self._progress.run if self._progress else None

    @property
    def result(self) -> Result | None:
        """The one on screen: the latest run's, under the tolerance that is chosen."""
        return self._board.result

    def start(self) -> Run:
        """What the Run button does. `await lab.start()` waits without freezing the buttons."""
        if self._busy or self._board.tools.busy:
            raise ParityError("A run is under way. Stop it first.")
        form = self._forms[self._mode.value]
        form.refresh()
        return self._start(form.plan())

    @property
    def _busy(self) -> bool:
        return self.run is not None and not self.run.done

    def _start(self, plan: Plan) -> Run:
        with self._lock:
            tolerance = self._board.tolerance
            self._close()
            try:
                run = plan.start(tolerance)
            except Exception:
                self._progress = self._plan = None
                self._board.open(None)  # its verdict would be taken for this run's
                raise
            self._plan, self._finished, self._sources = plan, False, Sources(plan.named)
            self._progress = Progress(run, self._board.draw, self._tick)
            self._board.open(lambda: run.result, plan.heading, run)
            self._progress.begin()
            self._form_changed()
            return run

    def _stop(self) -> None:
        self._board.tools.stop()
        if self.run:
            self.run.stop()

    def _close(self) -> None:
        self._board.tools.stop()
        if self._progress:
            self._progress.drop()
            self._tick()

    def _pressed(self, plan: Plan | None = None) -> Run | None:
        if self._busy:  # a double click
            return None
        try:
            return self._start(plan) if plan else self.start()
        except Exception as error:  # raised in a callback, it would reach only the log
            self._tick()
            self._form_notice.show(problem(error))
            return None

    def _try(self, prepare: Callable[[], None]) -> None:
        self._close()
        prepare()
        self._pressed()

    def _pause_or_resume(self) -> None:
        if self.run:
            (self.run.resume if self.run.state == "paused" else self.run.pause)()

    def _step(self) -> None:
        if run := self.run if self._busy else self._pressed():
            run.step()

    def _notebook_changed(self) -> None:
        for form in self._forms.values():
            form.refresh()
        self._form_changed()

    def _form_changed(self) -> None:
        if not self._forms:  # forms report while they are being built
            return
        form = self._forms[self._mode.value]
        for other in self._forms.values():
            reveal(other.first_row, other is form)
            reveal(other.widget, other is form)
        reveal(self._examples, form is self._recipes)
        try:
            self._can_step, self._problem = form.plan().can_pause, ""
        except ParityError as error:
            self._can_step, self._problem = False, for_the_lab(str(error))
        notices = filter(None, (self._problem, form.warning))
        self._form_notice.show("".join(render("message", words, "inconclusive") for words in notices))
        self._tick()

    def _tick(self) -> None:
        """Bring the buttons and the status up to date, and the board if the run has ended."""
        with self._lock:
            run, busy = self.run, self._busy
            if self._progress and self._progress.outdated:
                self._pressed(self._plan)
                return
            if run and not busy and not self._finished:
                self._finished = True
                self._board.finish(run.result)
            pausable = busy and self._plan is not None and self._plan.can_pause
            working = busy or self._board.tools.busy
            enabled = {"Run": not working and not self._problem, "Pause": pausable, "Stop": working}
            for name, control in self._buttons.items():
                control.disabled = not enabled.get(name, pausable if working else self._can_step)
            self._buttons["Pause"].description = "Resume" if run and run.state == "paused" else "Pause"
            self._buttons["Step"].description = "Step from the start" if run and not busy else "Step"
            reveal(self._bar, busy and not (run and run._live.runs))  # scripts have a bar for each of their runs
            if run:
                self._bar.max, self._bar.value = max(run._about.steps, run.steps_done, 1), run.steps_done
            self._status.show(render("message", self._progress.words) if self._progress else "")
            waiting = f"Waiting. {run.waiting}" if busy and isinstance(run, FollowingRun) and run.waiting else ""
            notice = waiting or (for_the_lab(run.error) if run else "")
            told = render("message", run._announced) if run and busy and run._announced else ""
            self._run_notice.show(render("message", notice, "inconclusive") if notice else told)
            self._printed.show(render("printed", run._printed) if run and run._printed else "")
            edited = listed(self._sources.changed(self._shelf.get, run._live.files)) if run else ""
            stale = f"The result below is from before {edited} changed. Press Run for the new one."
            self._stale_notice.show(render("message", stale, "inconclusive") if edited else "")

    def _keep(self, markup: str, words: str) -> None:
        if markup or self._forms:
            error = self.run.error if self.run else ""
            self._standby.keep(f"{render('message', error, 'inconclusive') if error else ''}{markup}", words or error)

    def _ipython_display_(self, **_: Any) -> None:
        self._standby.display_after(*self._parts)
