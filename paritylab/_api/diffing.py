"""`paritylab.diff`."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from paritylab._api.result import Result
from paritylab._api.run import Run, remember
from paritylab._backends.jobs.recordings import RecordingComparison
from paritylab._core import EPSILON, RecipeError
from paritylab._launch.job import Ready, Stepped
from paritylab._result import About, Log, checked_tolerance, smallest_atol, stored_rtols
from paritylab._store.recording import Folders
from paritylab._store.waiting import Waiter


def _plain(folders: Any) -> Any:
    return os.fspath(folders) if isinstance(folders, str | os.PathLike) else [os.fspath(folder) for folder in folders]


def _about(reference: Folders, candidate: Folders, options: dict[str, Any]) -> About:
    first, second = _plain(reference), _plain(candidate)
    given = "".join(f", {name}={_plain(v) if name == 'twin' else v!r}" for name, v in options.items() if v)
    code = f"import paritylab\n\nresult = paritylab.diff({first!r}, {second!r}{given})"
    return About(title=f"{second} against {first}", sketched=True, code=code)


def diff(
    reference: Folders,
    candidate: Folders,
    *,
    twin: Folders | None = None,
    names: Mapping[str, str] | None = None,
    steps: int | None = None,
    precision: str | None = None,
    tolerance: str = "auto",
) -> Result:
    """Judge two recordings. Each is a folder, or a list of folders with one for each node.

    >>> paritylab.diff("before", "after").summary
    'Identical: every compared tensor has the same bits over 3 steps.'

    Args:
        twin: The reference recorded again with `twin=True`. Its drift becomes the floor.
        names: The candidate's module names, each with the reference's name for it.
        steps: Judge only this many.
        precision: A coarser format that is in use where the recorder cannot see it, as in a DDP compression hook.
        tolerance: "auto" or "exact".
    """
    if (level := checked_tolerance(tolerance)) not in ("auto", "exact"):
        raise RecipeError(
            f"Recordings hold sketches, not elements: tolerance must be 'auto' or 'exact', but got {tolerance!r}."
        )
    if precision is not None and (precision := precision.lower()) not in EPSILON:
        raise RecipeError(f"precision must be one of {', '.join(EPSILON)}, but got {precision!r}.")
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise RecipeError(f"steps must be a whole number of at least 1, but got {steps!r}.")
    options: dict[str, Any] = {"twin": twin, "names": dict(names or {}), "steps": steps, "precision": precision}
    about = _about(reference, candidate, options | {"tolerance": level != "auto" and level})
    log = Log(stored_rtols(level), smallest_atol(level))
    for event in RecordingComparison(reference=reference, candidate=candidate, **options).events():
        if isinstance(event, Ready):
            about = about.updated(event.about)
        elif isinstance(event, Stepped):
            log.add(event.record, logged=True)
    result = Result(log, about, level)
    remember(lambda: result)
    return result


def parsed_names(entries: Iterable[str]) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in entries]
    if wrong := [old for old, sign, _ in pairs if not sign]:
        raise RecipeError(f"A renamed module is CANDIDATE=REFERENCE, such as backbone=encoder, but got {wrong[0]!r}.")
    return {old.strip(): new.strip() for old, _, new in pairs}


class FollowingRun(Run):
    def __init__(self, replay: RecordingComparison, about: About) -> None:
        self._waiter = Waiter()
        super().__init__(dataclasses.replace(replay, waiter=self._waiter), about, "auto")

    @property
    def waiting(self) -> str:
        return self._waiter.waiting

    @property
    def replaced(self) -> bool:
        return self._waiter.replaced is not None


def follow(reference: Folders, candidate: Folders, **options: Any) -> FollowingRun:
    """As `diff`, in the background, for recordings that are still growing."""
    replay = RecordingComparison(reference=reference, candidate=candidate, **options)
    return FollowingRun(replay, _about(reference, candidate, options))
