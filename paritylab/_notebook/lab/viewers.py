"""Widgets for results that are already there."""

from typing import Any

import ipywidgets as widgets

from paritylab._api.result import Result
from paritylab._api.run import remember
from paritylab._api.sweeping import Sweep
from paritylab._core import ParityError
from paritylab._notebook.lab.board import Board
from paritylab._notebook.lab.controls import Html, button, entry, row
from paritylab._notebook.lab.standby import Standby
from paritylab._notebook.lab.tools import export, problem
from paritylab._views.report import render


class ResultViewer:
    def __init__(self, result: Result) -> None:
        self._standby = Standby()
        self._board = Board(result.tolerance, self._standby.keep)
        self._board.open(lambda: result)

    @property
    def result(self) -> Result | None:
        """Under the tolerance that is chosen."""
        return self._board.result

    def _ipython_display_(self, **_: Any) -> None:
        self._standby.display_after(self._board.tolerance_row, self._board.widget)


class SweepViewer:
    """The verdict matrix. A cell opens its result, and closes it again."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._standby = sweep, Standby()
        self._chosen: int | None = None
        self._matrix, self._notice = Html(self._clicked), Html()
        self._path = entry(widgets.Text, "File", 20, value="parity-sweep.html")
        self._board = Board(sweep.tolerance, self._keep)
        self._matrix.show(render("matrix", sweep, "button"))
        self._notice.show(render("message", "Click a cell to open its result."))

    def _keep(self, markup: str, words: str) -> None:
        self._standby.keep(f"{self._sweep._repr_html_()}{markup}", f"{self._sweep!r}\n{words}".strip())

    def _clicked(self, click: dict[str, Any]) -> None:
        cell = self._sweep.cells[int(click["index"])]
        self._chosen = None if cell.number == self._chosen else cell.number
        self._matrix.show(render("matrix", self._sweep, "button", self._chosen))
        failed = self._chosen is not None and cell.result is None
        self._notice.show(render("message", f"{cell.label}: {cell.reason}", "inconclusive") if failed else "")
        if self._chosen is not None and (result := cell.result):
            self._board.open(lambda: result, cell.label)
        else:
            self._board.open(None)
            remember(lambda: self._sweep)

    def _export(self) -> None:
        try:
            self._notice.show(export(self._sweep, self._path.value.strip() or "parity-sweep.html"))
        except ParityError as error:
            self._notice.show(problem(error))

    def _ipython_display_(self, **_: Any) -> None:
        actions = row(button("Export the sweep", self._export), self._path)
        self._standby.display_after(self._matrix, actions, self._notice, self._board.widget)
