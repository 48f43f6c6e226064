import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from paritylab._api.comparison import launch
from paritylab._api.run import Run
from paritylab._launch.settings import Settings
from paritylab._result import Tolerance


@dataclass(frozen=True)
class Plan:
    """What a form said when Run was pressed. It starts the same run again, whatever the form says later."""

    start: Callable[[str | Tolerance], Run]
    named: dict[str, Any] = field(default_factory=dict)
    """The objects that the form's names stood for when Run was pressed."""
    heading: str = ""
    can_pause: bool = True


def starter(reference: Any, candidate: Any, settings: Settings) -> Callable[[str | Tolerance], Run]:
    def start(tolerance: str | Tolerance) -> Run:
        drift = settings.drift or tolerance != "auto"  # which is what a fixed tolerance judges
        return launch(reference, candidate, dataclasses.replace(settings, tolerance=tolerance, drift=drift))

    return start


class Form(Protocol):
    first_row: Any
    """Shares a line with the choice of form."""
    widget: Any
    warning: str

    def refresh(self) -> None:
        """Catch up with the notebook."""

    def plan(self) -> Plan:
        """Raises ParityError if the form cannot be run as it is."""
