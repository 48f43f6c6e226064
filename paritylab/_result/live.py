"""What the jobs of a comparison have shown so far, before it is judged. None of it is part of a result."""

import dataclasses
from dataclasses import dataclass, field

from paritylab._core import Key


@dataclass(frozen=True)
class Started:
    label: str
    """The side, and how it is run."""
    side: str
    steps: range


@dataclass(frozen=True)
class Trained:
    """A step of the job that was started last. A later one for the same step, with more ranks in it, replaces it."""

    step: int
    loss: float
    error: float
    """That of all its gradients together, against the tape that it follows. NaN if it follows none."""


@dataclass(frozen=True)
class Suspect:
    step: int
    key: Key
    error: float
    upcast: bool

    @property
    def sentence(self) -> str:
        where = f"step {self.step}{', upcast to fp32' * self.upcast}"
        what = "the loss" if self.key.kind.phase == "loss" else f"the {self.key.kind.phase} of {self.key.label}"
        return f"Possible fault at {where}, being confirmed: {what} is off by {self.error:.2g}."


@dataclass(frozen=True)
class Printed:
    """The end of what the job that was started last has printed so far, without its secrets."""

    text: str


@dataclass(frozen=True)
class Read:
    """The user's code and configuration files that a job has opened, each with the time of its last change."""

    files: dict[str, int]


News = Started | Trained | Suspect | Printed | Read


@dataclass(frozen=True)
class Live:
    """It never changes, so a view can draw it while news comes in."""

    runs: tuple[tuple[Started, dict[int, Trained]], ...] = ()
    suspects: dict[tuple[bool, int], Suspect] = field(default_factory=dict)
    printed: dict[int, str] = field(default_factory=dict)
    """By the run's position in `runs`."""
    files: dict[str, int] = field(default_factory=dict)

    @property
    def suspect(self) -> Suspect | None:
        """The first that has not been judged yet."""
        return self.suspects[min(self.suspects)] if self.suspects else None

    def with_news(self, news: News) -> "Live":
        if isinstance(news, Suspect):
            return dataclasses.replace(self, suspects={(news.upcast, news.step): news} | self.suspects)
        if isinstance(news, Printed):
            return dataclasses.replace(self, printed=self.printed | {len(self.runs) - 1: news.text})
        if isinstance(news, Read):
            return dataclasses.replace(self, files=news.files | self.files)
        if isinstance(news, Started):
            return dataclasses.replace(self, runs=(*self.runs, (news, {})))
        started, steps = self.runs[-1]
        return dataclasses.replace(self, runs=(*self.runs[:-1], (started, steps | {news.step: news})))

    def judged(self, step: float, upcast: bool) -> "Live":
        left = {at: each for at, each in self.suspects.items() if each.upcast != upcast or each.step > step}
        return dataclasses.replace(self, suspects=left)
