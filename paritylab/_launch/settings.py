import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from paritylab._core import ParityError, RecipeError, option, validate_options
from paritylab._instrument.taping.plan import Plan
from paritylab._result import Tolerance, checked_tolerance
from paritylab._store.tape import STOPPED, Tape
from paritylab.script import Script

Convert = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]
FOR_SCRIPTS = ("from_step", "dropout", "batches", "precision", "ignore", "keep_files", "workdir", "max_runs")

_FOLDERS = ("keep_files", "workdir")


def is_job(given: Any) -> bool:
    """Whether it is a script, or the folder of a tape or of each of its nodes."""
    return isinstance(given, Script | str | os.PathLike | list)


def usual_drift(reference: Any, candidate: Any, tolerance: str | Tolerance) -> bool:
    """Whether drift is measured by default. For scripts it is not, since it takes one more run."""
    return tolerance != "auto" or not (is_job(reference) or is_job(candidate))


def usual_steps(*sides: Any) -> int:
    """Where the user names no number: 20, or as far as a tape goes that was stopped earlier."""
    steps = Settings.steps
    for side in sides:
        if is_job(side) and not isinstance(side, Script):
            with contextlib.suppress(ParityError, OSError):  # opening it for the comparison says what is wrong
                tape = Tape(side if isinstance(side, list) else os.fspath(side).strip(), checked=False)
                steps = min(steps, tape.header["skip"] + tape.steps) if tape.end == STOPPED and tape.steps else steps
    return steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """How a comparison is run, as opposed to what it trains."""

    steps: int = option(20, "Optimizer steps", minimum=1)
    tolerance: str | Tolerance = "auto"
    device: str | torch.device = "auto"
    stop_at_first: bool = option(False, "End the comparison as soon as the runs diverge")
    deterministic: bool = option(True, "Ask torch for deterministic kernels")
    timeout: float = option(300.0, "Seconds without progress after which a rank counts as hung", minimum=0.1)
    drift: bool = option(True, "Also train the reference on its own, to plot how far the runs drift apart")
    same_start: bool = option(False, "The reference takes the candidate's starting weights")
    convert: Convert | None = None
    upcast: bool = option(
        True, "Run a half-precision pair again in fp32 to find small faults, and confirm fp32 faults in fp64"
    )
    from_step: int = option(0, "The first step to judge; those before it run unwatched")
    dropout: Literal["auto", "off", "keep"] = option(
        "auto", "auto turns dropout off if the sides cannot draw equal masks"
    )
    batches: Literal["own", "taped"] = option("own", "taped gives the reference the candidate's batches")
    precision: Literal["tf32", "bf16", "fp16", "fp8"] | None = option(
        None, "A format that a script uses where paritylab cannot see it, as in a DDP compression hook"
    )
    ignore: tuple[str, ...] = option((), "Name patterns of tensors and modules that are not judged, such as *.inv_freq")
    names: Mapping[str, str] | None = None
    keep_files: str | None = option(None, "A folder in which to keep each run's whole log and the files that it wrote")
    workdir: str | None = option(
        None, "The folder for temporary files, by default $TMPDIR; on a cluster, one that all nodes share"
    )
    max_runs: int = option(
        16, "How often the two scripts may be started in all; past that the verdict is inconclusive", minimum=1
    )

    def plan(self, steps: int, skip: int, without_dropout: bool) -> Plan:
        return Plan(steps=steps, skip=skip, without_dropout=without_dropout, batches=self.batches == "taped")

    def from_anywhere(self) -> "Settings":
        """With absolute folders, which still hold once the current one has changed."""
        given = {name: (getattr(self, name) or "").strip() for name in _FOLDERS}
        folders: Any = {name: str(Path(own).expanduser().resolve()) if own else None for name, own in given.items()}
        return dataclasses.replace(self, **folders)

    def __post_init__(self) -> None:
        for name in _FOLDERS:
            if isinstance(given := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(given))
        validate_options(self)
        object.__setattr__(self, "tolerance", checked_tolerance(self.tolerance))
        if self.convert is not None and not callable(self.convert):
            raise RecipeError(f"convert must be a function from a dict of tensors to another, not {self.convert!r}.")
        if self.names is not None:
            if not isinstance(self.names, Mapping) or not all(
                isinstance(n, str) for pair in self.names.items() for n in pair
            ):
                raise RecipeError(f"names must map the candidate's names to the reference's, but got {self.names!r}.")
            object.__setattr__(self, "names", dict(self.names) or None)
        if self.from_step >= self.steps:
            raise RecipeError(f"steps={self.steps} ends before from_step={self.from_step}. It counts from step 0.")
        if not self.drift and self.tolerance != "auto":
            raise RecipeError("A fixed tolerance judges the drift, which drift=False leaves out. Use tolerance='auto'.")
