"""`paritylab.record`, and its flags."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from paritylab._core import RecipeError, options_of
from paritylab._instrument.recorder import Recorder, RecordingOptions


def record(
    folder: str | os.PathLike[str], model: nn.Module | None = None, optimizer: Any = None, **options: Any
) -> Recorder:
    """Record the training inside a `with` block, on every rank, for `paritylab.diff`.

    >>> with paritylab.record("run") as recorder:
    ...     train(steps=3)
    >>> recorder.steps
    3

    Args:
        model: As it is called, with its wrappers. Found through torch's hooks if it is left out.
        optimizer: Likewise.
        steps: Stop recording after this many optimizer steps.
        full_steps: Steps at which tensors are stored in full, not only as sketches.
        full_names: Name patterns of the tensors to store in full.
        inputs: Store the inputs' values, not only digests of their rows.
        twin: Perturb the starting parameters by one rounding unit of `twin_precision`. This changes the run.
        overwrite: Replace a recording that is already in the folder.
    """
    if model is not None and not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise RecipeError(f"record takes a folder, a model and an optimizer, but the model is a {kind}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        kind = type(optimizer).__name__
        raise RecipeError(f"record takes a folder, a model and an optimizer, but the optimizer is a {kind}.")
    return Recorder(Path(folder), model, optimizer, RecordingOptions(**options))


def add_recording_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="where each rank writes its file")
    for option in options_of(RecordingOptions):
        kind: dict[str, Any] = {"action": "store_true"} if option.kind == "bool" else {"type": option.parsed}
        parser.add_argument(f"--{option.name.replace('_', '-')}", default=option.default, help=option.help, **kind)


def flagged_options(flags: argparse.Namespace) -> RecordingOptions:
    return RecordingOptions(**{option.name: getattr(flags, option.name) for option in options_of(RecordingOptions)})


def record_flags(flags: argparse.Namespace, known: Iterable[Any]) -> Recorder:
    """`known` may hold models that were built before the recorder could see it."""
    return Recorder(Path(flags.folder), None, None, flagged_options(flags), known)
