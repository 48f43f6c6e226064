"""The one current result. The verdict, plots, code, exports, magics and saved output are all drawn from it."""

import threading
from collections.abc import Callable

import ipywidgets as widgets

from paritylab._api.result import Result
from paritylab._api.run import remember
from paritylab._core import ParityError, counted
from paritylab._notebook.lab.controls import Html, button, dropdown, entry, on_change, reveal, row
from paritylab._notebook.lab.plots import Plots
from paritylab._notebook.lab.tools import Tools, problem
from paritylab._result import Tolerance
from paritylab._result.live import Live
from paritylab._result.tolerance import CHOICES
from paritylab._views import report
from paritylab._views.charts import Room
from paritylab._views.live import runs_chart

_MOST_OVERLAYS = 3


class Board:
    def __init__(
        self, tolerance: str | Tolerance, keep: Callable[[str, str], None], rerun: Callable[[], object] | None = None
    ) -> None:
        """`keep` gets the HTML and the text that a saved notebook is to show."""
        self._keep, self._can_rerun = keep, rerun is not None
        self._measured: Callable[[], Result] | None = None
        self._judged: tuple[Result, Result] | None = None
        self._title, self._running, self._runs = "", False, 0
        self._kept: object = None
        self._live: Callable[[], Live] = Live
        self._earlier: dict[str, Result] = {}
        self._lock = threading.RLock()

        custom = tolerance if isinstance(tolerance, Tolerance) else Tolerance(rtol=1e-3, atol=1e-5)
        self.level = dropdown("Tolerance", [*CHOICES, "custom"], value="custom" if tolerance is custom else tolerance)
        self.rtol, self.atol = (entry(widgets.FloatText, n, 11, value=getattr(custom, n)) for n in ("rtol", "atol"))
        self.rerun = button("Rerun with this tolerance", rerun or (lambda: None), button_style="warning")
        self.tolerance_row = row(self.level, self.rtol, self.atol, self.rerun)
        self.verdict, self.plots = Html(), Plots(self._lock)
        self.tools = Tools(lambda: self.result, self.plots.in_focus, self._resume)
        self.jobs = Html()
        self.widget = widgets.VBox([self.verdict, self.jobs, self.tools.widget, self.plots.widget])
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
        running: bool = False,
        live: Callable[[], Live] = Live,
    ) -> None:
        """Put another comparison on the board. The one before is kept for overlays."""
        with self._lock:
            if self._measured and (earlier := self._measured()).steps:
                self._runs += 1
                self._earlier[self._title or f"run {self._runs}"] = earlier
                self._earlier = dict(list(self._earlier.items())[-_MOST_OVERLAYS:])
            self._measured, self._title, self._running, self._live = measured, title, running, live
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
            undecided = result and (result._verdict.needs_rerun or not (result._verdict.applies or result._about.drift))
            reveal(self.rerun, undecided and self._can_rerun and not self._running)
            self.tools.offer(result, self._running)
            self.plots.show(result, self._earlier)
            live = self._live() if self._running else Live()
            live = Live(live.runs) if result and result.first else live  # later suspects are mostly its effects
            self.jobs.show(report.render("chart", runs_chart(live, Room(self.plots.width))) if live.runs else "")
            if result is None:
                self.verdict.show(refusal)
                self._keep(refusal, "")
                return
            heading = report.render("heading", self._title) if self._title else ""
            self.verdict.show(heading + report.render("verdict", result, self._progress(result, live), True))
            # The saved copy is a second drawing, so a run that is under way renews it only when there is news.
            if (news := (self._running or result, result.first is None)) != self._kept:
                self._kept = news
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
