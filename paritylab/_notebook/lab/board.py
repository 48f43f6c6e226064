"""The one current result. The verdict, plots, code, exports, magics and saved output are all drawn from it."""

import threading
import time
from collections.abc import Callable

import ipywidgets as widgets

from paritylab._api.result import Result
from paritylab._api.run import Run, remember
from paritylab._core import ParityError, counted
from paritylab._notebook.lab.controls import Html, button, dropdown, entry, on_change, reveal, row
from paritylab._notebook.lab.job_output import JobOutput
from paritylab._notebook.lab.plots import Plots
from paritylab._notebook.lab.tools import Tools, problem
from paritylab._notebook.lab.wording import for_the_lab
from paritylab._result import Tolerance
from paritylab._result.live import Live
from paritylab._result.tolerance import CHOICES
from paritylab._views import report
from paritylab._views.charts import Room
from paritylab._views.live import runs_chart

_MOST_OVERLAYS, _SAVED_SECONDS = 3, 20


class Board:
    def __init__(
        self,
        tolerance: str | Tolerance,
        keep: Callable[[str, str], None],
        rerun: Callable[[], object] | None = None,
        tool_changed: Callable[[], None] = lambda: None,
    ) -> None:
        """`keep` gets the HTML and the text that a saved notebook is to show."""
        self._keep, self._can_rerun, self._tool_changed = keep, rerun is not None, tool_changed
        self._measured: Callable[[], Result] | None = None
        self._judged: tuple[Result, Result] | None = None
        self._title, self._running, self._runs = "", False, 0
        self._kept: object = None
        self._run: Run | None = None
        self._earlier: dict[str, Result] = {}
        self._lock = threading.RLock()

        custom = tolerance if isinstance(tolerance, Tolerance) else Tolerance(rtol=1e-3, atol=1e-5)
        self.level = dropdown("Tolerance", [*CHOICES, "custom"], value="custom" if tolerance is custom else tolerance)
        self.rtol, self.atol = (entry(widgets.FloatText, n, 11, value=getattr(custom, n)) for n in ("rtol", "atol"))
        self.rerun = button("Rerun with this tolerance", rerun or (lambda: None), button_style="warning")
        self.tolerance_row = row(self.level, self.rtol, self.atol, self.rerun)
        self.verdict, self.plots = Html(), Plots(self._lock)
        self.tools = Tools(lambda: self.result, self.plots.in_focus, self._tool_began_or_ended)
        self.jobs, self.output = Html(), JobOutput()
        parts = (
            self.verdict,
            self.jobs,
            self.tools.widget,
            self.plots.widget,
            row(self.output.button),
            self.output.widget,
        )
        self.widget = widgets.VBox(parts)
        on_change(self._tolerance_changed, self.level, self.rtol, self.atol)
        self.draw()

    @property
    def tolerance(self) -> str | Tolerance:
        custom = self.level.value == "custom"
        return Tolerance(rtol=self.rtol.value, atol=self.atol.value) if custom else self.level.value

    @property
    def result(self) -> Result | None:
        """Raises ParityError while the chosen tolerance is not a valid one."""
        with self._lock:
            if self._measured is None:
                return None
            measured, tolerance = self._measured(), self.tolerance
            if not self._judged or self._judged[0] is not measured or self._judged[1].tolerance != tolerance:
                self._judged = measured, measured.with_tolerance(tolerance)
            return self._judged[1]

    def open(
        self,
        measured: Callable[[], Result] | None,
        title: str = "",
        run: Run | None = None,
    ) -> None:
        """Put another comparison on the board, with its `run` if it is under way.

        The one before is kept for overlays.
        """
        with self._lock:
            if self._measured and (earlier := self._measured()).steps:
                self._runs += 1
                self._earlier[self._title or f"run {self._runs}"] = earlier
                self._earlier = dict(list(self._earlier.items())[-_MOST_OVERLAYS:])
            self._measured, self._title, self._running, self._run = measured, title, bool(run), run
            self.plots.reset()
            self._tolerance_changed()

    def finish(self, measured: Result) -> None:
        with self._lock:
            self._measured, self._running = lambda: measured, False
            self.tools.forget()
            self.draw()

    def _tolerance_changed(self) -> None:
        self.tools.forget()
        self._resume()

    def _tool_began_or_ended(self) -> None:
        self._resume()
        self._tool_changed()

    def _resume(self) -> None:
        """What the user last touched is what the magics mean by the latest result."""
        self._kept = None
        if self._measured:
            remember(lambda: self.result)
        self.draw()

    def draw(self) -> None:
        with self._lock:
            for limit in (self.rtol, self.atol):
                reveal(limit, self.level.value == "custom")
            reveal(self.widget, self._measured)
            try:
                result, refusal = self.result, ""
            except ParityError as error:
                result, refusal = None, problem(error)
            reveal(self.rerun, result and self._can_rerun and not self._running and self._needs_rerun(result))
            self.tools.offer(result, self._running)
            self.plots.show(result, self._earlier)
            self.output.show(live := self._run._live if self._run else Live())
            live = live if self._running else Live()
            live = Live(live.runs) if result and result.first else live  # later suspects are mostly its effects
            self.jobs.show(report.render("chart", runs_chart(live, Room(self.plots.width))) if live.runs else "")
            if result is None:
                self.verdict.show(refusal)
                self._keep(refusal, "")
                return
            heading = report.render("heading", self._title) if self._title else ""
            self.verdict.show(
                heading + report.render("verdict", result, self._progress(result, live), True, for_the_lab)
            )
            self._renew_saved(result)

    def _needs_rerun(self, result: Result) -> bool:
        """Whether a run with the chosen tolerance could decide what the stored one cannot."""
        assert self._measured
        ended_early = not result.first and result._unfinished != self._measured()._unfinished
        return ended_early or result._verdict.needs_rerun or not (result._verdict.applies or result._about.drift)

    def _renew_saved(self, result: Result) -> None:
        """The saved copy is a second drawing, so a run that is under way renews it only now and then."""
        run = self._run if self._running else None
        moment = run and (
            result.steps if run.state == "paused" else (bool(result.steps), time.monotonic() // _SAVED_SECONDS)
        )
        if (news := (moment if run else result, result.first is None)) != self._kept:
            self._kept = news
            result = run._as_left().with_tolerance(self.tolerance) if run else result
            self._keep(report.fragment(result, self._title), repr(result))

    def _progress(self, result: Result, live: Live) -> str:
        """What is shown in place of a verdict while a run is under way and has no finding."""
        if not self._running or result.first:
            return ""
        if live.suspect:
            return live.suspect.sentence
        if upcast := result._upcast:
            return f"No divergence in {counted(result.steps, 'step')}, nor in {upcast.steps} upcast to fp32 so far."
        if result.steps:
            return f"No divergence in {counted(result.steps, 'step')} so far."
        return "Training. No step has been judged yet." if any(steps for _, steps in live.runs) else "Starting…"
