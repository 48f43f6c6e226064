"""The flags of `paritylab check` and `%parity_check`."""

import argparse
import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paritylab._api import flags
from paritylab._api.bisecting import bisect
from paritylab._api.bisection import Bisection
from paritylab._api.comparison import start
from paritylab._api.diffing import parsed_names
from paritylab._api.run import Run
from paritylab._core import RecipeError, options_of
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
    parser.add_argument("reference", help=sides)
    parser.add_argument("candidate", nargs="?", help="likewise; with --against, leave it out to run one command twice")
    parser.add_argument("--against", metavar="REVISION", help="run the reference on this git commit, branch or tag")
    _add_job_flags(parser)
    parser.add_argument("--drift", action="store_true", default=None, help="also run the reference on its own")
    parser.add_argument("--stop-at-first", action="store_true", help="stop at the first divergence")


def add_bisect_flags(parser: argparse.ArgumentParser) -> None:
    sides = "one command in quotes, with --good; or several, from the good one to the bad one"
    parser.add_argument("sides", nargs="+", metavar="COMMAND", help=sides)
    parser.add_argument("--good", metavar="REVISION", help="a git commit, branch or tag that trained as it should")
    parser.add_argument("--bad", metavar="REVISION", help="a later one that does not; by default HEAD")
    parser.add_argument("--no-locate", dest="locate", action="store_false", help="do not look for the line at fault")
    _add_job_flags(parser)


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, help="stop the jobs after this many; by default 20, or a shorter tape's")
    ignoring = "tensors or modules that are not judged, such as '*.inv_freq'; may be repeated"
    parser.add_argument("--ignore", action="append", default=[], metavar="PATTERN", help=ignoring)
    parser.add_argument("--name", action="append", default=[], metavar="CANDIDATE=REFERENCE", help="a renamed module")
    add_settings(parser, (*FOR_SCRIPTS, "timeout"))
    flags.add_tolerance_flags(parser)
    flags.add_upcast_flag(parser)
    parser.add_argument("--same-start", action="store_true", help="give the reference the candidate's starting weights")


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


def _job_settings(given: argparse.Namespace) -> dict[str, Any]:
    plain = {name: getattr(given, name) for name in ("steps", "same_start", "upcast")}
    plain["names"], given.ignore = parsed_names(given.name), ",".join(given.ignore)
    return plain | flagged_settings(given, (*FOR_SCRIPTS, "timeout")) | {"tolerance": flags.tolerance(given)}


def at_revision(side: Any, revision: str) -> Script:
    if not isinstance(side, Script):
        raise RecipeError("Only a command can run on a git revision. Give one in quotes, such as 'python train.py'.")
    return dataclasses.replace(side, revision=revision)


def start_check(given: argparse.Namespace, names: Mapping[str, Any] | None = None) -> Run:
    if given.candidate is None and given.against is None:
        raise RecipeError("Give two commands, the reference first; or one, with a git revision as --against.")
    reference, candidate = (side_named(each, names) for each in (given.reference, given.candidate or given.reference))
    reference = reference if given.against is None else at_revision(reference, given.against)
    return start(reference, candidate, drift=given.drift, stop_at_first=given.stop_at_first, **_job_settings(given))


def run_bisect(given: argparse.Namespace, names: Mapping[str, Any] | None = None) -> Bisection:
    sides = [side_named(each, names) for each in given.sides]
    asked: Any = sides[0] if len(sides) == 1 else sides
    return bisect(asked, given.good, given.bad, locate=given.locate, progress=True, **_job_settings(given))
