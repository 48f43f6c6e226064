"""`paritylab record --tape`, and ending jobs on a signal."""

import argparse
import contextlib
import signal
from collections.abc import Iterator

from paritylab._api.flags import add_upcast_flag
from paritylab._api.script_flags import add_settings, flagged_settings
from paritylab._api.scripts import start_tape
from paritylab._core import RecipeError, options_of
from paritylab._instrument.recorder import RecordingOptions
from paritylab._launch.settings import Settings
from paritylab.script import Script

_FOR_TAPES = ("from_step", "dropout", "batches", "timeout", "keep_files", "workdir")


def add_tape_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tapes")
    purpose = "store weights and gradients whole, for `check`, and stop the job after --steps (default 20)"
    group.add_argument("--tape", action="store_true", help=purpose)
    add_settings(group, _FOR_TAPES)
    add_upcast_flag(group)


@contextlib.contextmanager
def ending_like_an_interrupt() -> Iterator[None]:
    """A scheduler's signal or a closed terminal must end the jobs too, and remove their tapes."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def asks_for_tape(given: argparse.Namespace) -> bool:
    sketching = (option for option in options_of(RecordingOptions) if option.name not in ("steps", "overwrite"))
    if given.tape and (wrong := [each.name for each in sketching if getattr(given, each.name) != each.default]):
        raise RecipeError(f"--{wrong[0].replace('_', '-')} is for recordings. Leave it out with --tape.")
    if not given.tape and (wrong := list(flagged_settings(given, _FOR_TAPES))):
        raise RecipeError(f"--{wrong[0].replace('_', '-')} is for tapes. Add --tape.")
    return bool(given.tape)


def write_tape(given: argparse.Namespace, command: list[str]) -> None:
    """Write the tape without opening it afterwards, since this node may hold only some of its ranks."""
    steps, settings = Settings.steps if given.steps is None else given.steps, flagged_settings(given, _FOR_TAPES)
    with ending_like_an_interrupt():
        run = start_tape(
            Script(command), given.folder, given.overwrite, Settings(steps=steps, upcast=given.upcast, **settings)
        )
        run.wait(progress=True)
