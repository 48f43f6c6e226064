"""What each run of a script has printed, folded away."""

from paritylab._notebook.lab.controls import Folded, Html, dropdown, on_change, reveal
from paritylab._result.live import Live
from paritylab._views.report import render

_LATEST = "the latest"


class JobOutput:
    def __init__(self) -> None:
        self._live, self._text = Live(), Html()
        self._which = dropdown("Output of", [_LATEST])
        self._folded = Folded(self._which, self._text, label="Job output", toggled=self._draw)
        self.button, self.widget = self._folded.button, self._folded.widget
        on_change(self._draw, self._which)
        self.show(self._live)

    def show(self, live: Live) -> None:
        self._live = live
        reveal(self.button, live.runs)
        reveal(self.widget, live.runs and self._folded.opened)
        labels = (_LATEST, *(f"run {number}: {run.label}" for number, (run, _) in enumerate(live.runs, 1)))
        if labels != self._which.options:
            chosen = self._which.value
            self._which.options = labels
            self._which.value = chosen if chosen in labels else _LATEST
        self._draw()

    def _draw(self) -> None:
        if self._folded.opened:
            printed = self._live.printed.get((self._which.index or len(self._live.runs)) - 1)
            self._text.show(render("printed", printed) if printed else render("message", "It has printed nothing."))
