"""What can be done with the result on the board."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from paritylab._api.result import Result, write_report
from paritylab._core import ParityError
from paritylab._core.interrupting import Interrupted, Interrupter
from paritylab._notebook.lab.controls import Html, button, entry, reveal, row
from paritylab._notebook.lab.wording import for_the_lab
from paritylab._result import Series
from paritylab._views.grid import key_of_first
from paritylab._views.report import render


def unused_path(typed: str, default: str) -> Path:
    """A path with this name, or with a number added if that is taken."""
    wanted = Path(typed.strip() or default).expanduser()
    numbered = (wanted.with_name(f"{wanted.stem}-{number}{wanted.suffix}") for number in range(2, 10**6))
    return next(free for free in numbered if not free.exists()) if wanted.exists() else wanted


def export(subject: Any, typed: str) -> str:
    write_report(subject, path := unused_path(typed, "parity-report.html"))
    return render("message", f"Wrote {path.resolve()}")


def problem(error: Exception) -> str:
    return render("message", for_the_lab(str(error)) if isinstance(error, ParityError) else repr(error), "inconclusive")


def _explanation(result: Result) -> str:
    return render("heading", repr(result.explain()))


def _site(result: Result) -> str:
    return result.locate()._repr_html_()


def _reproducer(result: Result) -> str:
    return result.write_reproducer(unused_path("", "parity-reproducer"))._repr_html_()


class Tools:
    def __init__(
        self,
        current: Callable[[], Result | None],
        in_focus: Callable[[Result], tuple[Series, int] | None],
        changed: Callable[[], None],
    ) -> None:
        """`changed` is called when a tool begins to rerun the comparison, and when it has ended."""
        self._current, self._in_focus, self._changed = current, in_focus, changed
        self._epoch, self._interrupter, self._idle = 0, Interrupter(), threading.Event()
        self._idle.set()
        self.notice = Html()
        self.path = entry(widgets.Text, "File", 20, value="parity-report.html", tooltip=".html, .md or .json")
        self._reruns = {
            "Explain": self._rerunning("Explain", "Which options cause it?", _explanation),
            "Inspect": self._rerunning("Inspect", "What does this tensor hold on each side?", self._inspection),
            "Locate": self._rerunning("Locate", "Which line is at fault?", _site),
            "Write reproducer": self._rerunning(
                "Write reproducer", "What is the smallest script that shows the fault?", _reproducer
            ),
        }
        plain = button("Show Python", self.show_code), button("Export report", self.export), self.path
        self._dismiss = button("Close", self.forget)
        self.notice.observe(lambda change: reveal(self._dismiss, change.new), "markup")
        reveal(self._dismiss, False)
        self.widget = widgets.VBox([row(*self._reruns.values(), *plain, self._dismiss), self.notice])

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def stop(self) -> None:
        """Returns once the rerun has ended, so that the next job finds its port free."""
        self._interrupter.interrupt()
        self._idle.wait()

    def offer(self, result: Result | None, running: bool) -> None:
        """Saved results and recordings cannot be rerun, and scripts have no options to switch back."""
        for name, control in self._reruns.items():
            able = result and result._investigator and (name != "Explain" or result._investigator.explains)
            reveal(control, result and able and (result.first or (name == "Inspect" and self._in_focus(result))))
            control.disabled = running or self.busy

    def _inspection(self, result: Result) -> str:
        focus = self._in_focus(result)
        if focus is None or (result.first and focus == (key_of_first(result), result.first.step)):
            return result.inspect()._repr_html_()
        return result.inspect(focus[1], *focus[0])._repr_html_()

    def forget(self) -> None:
        """Clear the tools' output, which belongs to another result."""
        self._epoch += 1
        self.notice.show("")

    def export(self) -> None:
        self.notice.show(self._outcome(lambda result: export(result, self.path.value)))

    def show_code(self) -> None:
        self.notice.show(self._outcome(lambda result: render("code", result._about.code)))

    def _outcome(self, action: Callable[[Result], str]) -> str:
        try:
            return action(result) if (result := self._current()) else ""
        except Interrupted:
            return render("message", "Stopped.")
        except Exception as error:  # raised in a callback, it would reach only the log
            return problem(error)

    def _rerunning(self, label: str, purpose: str, action: Callable[[Result], str]) -> Any:
        def work(epoch: int) -> None:
            with self._interrupter.watching():
                markup = self._outcome(action)
            if epoch == self._epoch:
                self.notice.show(markup)
            self._idle.set()
            self._changed()

        def begin() -> None:
            if self.busy:  # a double click
                return
            self._interrupter = Interrupter()
            self._idle.clear()
            self._changed()
            self.notice.show(render("message", f"{purpose} Rerunning to find out…"))
            threading.Thread(target=work, args=(self._epoch,), name="paritylab tool", daemon=True).start()

        return button(label, begin, tooltip=purpose)
