"""The flags of `paritylab check` and `%parity_check`."""

import argparse
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paritylab._api import flags
from paritylab._api.comparison import start
from paritylab._api.diffing import parsed_names
from paritylab._api.run import Run
from paritylab._core import options_of
from paritylab._launch.settings import FOR_SCRIPTS, Settings
from paritylab.recipe import Recipe
from paritylab.script import Script


def add_settings(group: Any, names: tuple[str, ...]) -> None:
    for option in options_of(Settings):
        if option.name in names:
            flags.add_option(group, option, option.help)


def flagged_settings(given: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    flagged = (option for option in options_of(Settings) if option.name in names and option.name in given)
    return {option.name: option.parsed(getattr(given, option.name)) for option in flagged}


def add_check_flags(parser: argparse.ArgumentParser, sides: str = "a command in quotes, or a tape's folder") -> None:
    for side in ("reference", "candidate"):
        parser.add_argument(side, help=sides)
    parser.add_argument("--steps", type=int, help="stop the jobs after this many; by default 20, or a shorter tape's")
    ignoring = "tensors or modules that are not judged, such as '*.inv_freq'; may be repeated"
    parser.add_argument("--ignore", action="append", default=[], metavar="PATTERN", help=ignoring)
    parser.add_argument("--name", action="append", default=[], metavar="CANDIDATE=REFERENCE", help="a renamed module")
    add_settings(parser, (*FOR_SCRIPTS, "timeout"))
    flags.add_tolerance_flags(parser)
    parser.add_argument("--drift", action="store_true", default=None, help="also run the reference on its own")
    flags.add_upcast_flag(parser)
    parser.add_argument("--same-start", action="store_true", help="do not judge the starting weights")
    parser.add_argument("--stop-at-first", action="store_true", help="stop at the first divergence")


def side_named(text: str, names: Mapping[str, Any] | None = None) -> Any:
    """What `names` has under that name, or a script, or a tape's folder.

    One word that names no program is taken for a folder, whose absence is then the error.
    """
    if isinstance(named := (names or {}).get(text.strip()), Recipe | Script | os.PathLike):
        return named
    folders = [Path(part).expanduser() for part in (text.strip(), *text.split(os.pathsep)[:1]) if part]
    if any(os.path.isdir(folder) for folder in folders):  # noqa: PTH112
        return text
    script = Script(text)
    is_word = len(script.command) == 1 and not script.env
    return text if is_word and not shutil.which(script.command[0]) and not Path(text).is_file() else script


def start_check(given: argparse.Namespace, names: Mapping[str, Any] | None = None) -> Run:
    plain = {name: getattr(given, name) for name in ("steps", "drift", "same_start", "stop_at_first", "upcast")}
    plain["names"], given.ignore = parsed_names(given.name), ",".join(given.ignore)
    settings: Any = flagged_settings(given, (*FOR_SCRIPTS, "timeout")) | {"tolerance": flags.tolerance(given)}
    return start(side_named(given.reference, names), side_named(given.candidate, names), **plain, **settings)
