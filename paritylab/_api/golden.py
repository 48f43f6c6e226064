"""What the pytest fixture `parity` does: keeping a job's tape, and holding later runs against it."""

import dataclasses
from pathlib import Path
from typing import Any

from paritylab._api.comparison import launch, settings_of
from paritylab._api.result import Result
from paritylab._api.scripts import start_tape
from paritylab._core import ParityError
from paritylab._launch.settings import Settings
from paritylab._store.tape import index_files
from paritylab.script import Script

_UPDATE = "pytest --parity-update"
_LOCATE = "To find the line, run `paritylab check --against GOOD_COMMIT COMMAND --locate`.\n"


@dataclasses.dataclass
class GoldenRun:
    """Its methods return why the test fails, or "" if it passes, and the result."""

    tape: Path
    report: Path
    side: Any
    steps: int | None
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        self.side = Script(self.side) if isinstance(self.side, str) else self.side

    def _settings(self, steps: int | None) -> Settings:
        return settings_of(self.tape, self.side, steps, **{"stop_at_first": True} | self.settings)

    def update(self) -> tuple[str, Result | None]:
        """The job is then checked against its new tape, since one that does not repeat itself could never pass."""
        try:
            start_tape(self.side, self.tape, True, self._settings(self.steps or Settings.steps)).wait()
        except ParityError as error:
            return str(error), None
        return self.check("The job does not repeat the tape that it has just written. Seed what it draws at random.")

    def check(self, advice: str = f"If the change is intended, run `{_UPDATE}`.") -> tuple[str, Result | None]:
        if not index_files(self.tape):
            return f"There is no golden tape in {self.tape}. Write it with `{_UPDATE}`, and commit it.", None
        try:
            result = launch(self.tape, self.side, self._settings(self.steps)).wait()
        except ParityError as error:
            return f"{error}\n\n{advice}", None
        if result.ok:
            self.report.unlink(missing_ok=True)
            return "", result
        result.to_html(self.report)
        locate = _LOCATE if isinstance(self.side, Script) and result.first else ""
        return f"{result!r}\n\nThe report is in {self.report}\n{locate}{advice}", result
