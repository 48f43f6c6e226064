from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class About:
    """What was compared, and where. Plain data only."""

    title: str = ""
    steps: int = 0
    """How many steps were asked for."""
    reference: dict[str, str] = field(default_factory=dict)
    candidate: dict[str, str] = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)
    """The keys of `reference` and `candidate` whose values differ."""
    environment: dict[str, str] = field(default_factory=dict)
    stand_ins: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    anchored: bool = False
    sketched: bool = False
    drift: bool = True
    """Whether the reference also ran on its own."""
    coarsest_format: str = "fp32"
    upcast: str | None = None
    """The format of a further run without the rounding, if there was one."""
    is_upcast: bool = False
    """This describes the upcast run on its own, so charts say so."""
    not_upcast: str = ""
    """Why there was no upcast run, or why it broke off: a clause that can follow "because"."""
    obstacles: Sequence[Sequence[str]] = ()
    """What could not be widened in the upcast run, each as an `Obstacle`."""
    half_casts: Sequence[Sequence[Any]] = ()
    """The lines at which only the candidate asks for a half format, each as a `Line`."""
    owners: dict[str, list[str]] = field(default_factory=dict)
    """For each of the candidate's ranks, the parameters that it updates."""
    code: str = ""
    """Python, or a command, that repeats the comparison."""

    def updated(self, fields: dict[str, Any]) -> "About":
        """The dicts that describe the sides, and the lists of notes and of what differs, are added to."""
        joined: dict[str, Any] = {}
        for name in ("differing", "notes"):
            joined[name] = list(dict.fromkeys([*getattr(self, name), *fields.get(name, ())]))
        for name in ("environment", "reference", "candidate"):
            joined[name] = getattr(self, name) | fields.get(name, {})
        return replace(self, **fields | joined)
