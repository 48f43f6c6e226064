"""`%load_ext paritylab`."""

import argparse
import functools
import io
import shlex
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from paritylab._api import flags
from paritylab._api.bisection import Bisection
from paritylab._api.code_generation import user_names
from paritylab._api.comparison import launch
from paritylab._api.recording import add_recording_flags, record_flags
from paritylab._api.result import Result, write_report
from paritylab._api.run import latest_result
from paritylab._api.script_flags import add_bisect_flags, add_check_flags, run_bisect, start_check
from paritylab._api.sweeping import Sweep, run_sweep
from paritylab._core import ParityError, RecipeError, RunError, counted
from paritylab._notebook.entry import lab

_NAMED = "by its name in the notebook"


def _words(line: str) -> list[str]:
    """As a shell splits it: a # begins a comment only at the start of a word."""
    lexer, words = shlex.shlex(stream := io.StringIO(line), posix=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    while not line[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
        words.append(word)
    return words


def _magic(add_flags: Callable[[argparse.ArgumentParser], object]) -> Callable[[Any], Any]:
    """The method gets parsed flags. Mistakes show as one line; a worker's failure keeps its traceback."""

    def decorate(method: Any) -> Any:
        def parser() -> flags.Parser:  # built at each use, since a cell may have defined another engine
            name = f"{'%' * (method.__code__.co_argcount - 1)}{method.__name__}"
            built = flags.Parser(prog=name.replace("%", "%%"), description=method.__doc__)
            add_flags(built)
            built.prog = name
            return built

        @functools.wraps(method)
        def run(self: Any, line: str, *cell: str) -> Any:
            try:
                words = _words(line)
            except ValueError as error:
                raise UsageError(f"{error} in {line!r}.") from None
            try:
                if {"-h", "--help"} & set(words):
                    return print(parser().format_help())
                return method(self, parser().parse_args(words), *cell)
            except RunError:
                raise
            except ParityError as error:
                raise UsageError(str(error)) from None

        run.__doc__ = f"{method.__doc__}\n\nAdd --help for the flags."
        return run

    return decorate


def _lab_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", help="a recipe, script, result or sweep, a command, or a tape's folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tolerance", default="auto")
    parser.add_argument("--recordings", nargs=2, metavar=("REFERENCE", "CANDIDATE"), help="folders to follow")
    flags.add_pairing_flags(parser, _NAMED)


def _comparison_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_comparison_flags(parser, _NAMED)


def _check_flags(parser: argparse.ArgumentParser) -> None:
    add_check_flags(parser, f"a command in quotes, a tape's folder, or a Script or Recipe {_NAMED}")


def _sweep_flags(parser: argparse.ArgumentParser) -> None:
    _comparison_flags(parser)
    parser.add_argument(
        "--grid", nargs="+", action="extend", required=True, metavar="NAME=A,B", help="options to cross"
    )


def _result_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", nargs="?", help="a result or sweep in the notebook; by default, the latest")


def _inspect_flags(parser: argparse.ArgumentParser) -> None:
    _result_flag(parser)
    parser.add_argument("--step", type=int)
    parser.add_argument("--phase", help="such as gradient or parameter")
    parser.add_argument("--tensor", metavar="NAME", help="by default, the first divergence's")


def _reproducer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder")
    _result_flag(parser)
    parser.add_argument("--standalone", action="store_true", help="copy your code into it, for others to run")


def _report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="ending in .html, .md or .json")
    _result_flag(parser)
    parser.add_argument("--title")


def _result(name: str | None) -> Result | Sweep | Bisection:
    found = latest_result() if name is None else user_names().get(name)
    if not isinstance(found, Result | Sweep | Bisection):
        problem = "There is no result yet" if name is None else f"{name!r} is not a result in this notebook"
        raise RecipeError(f"{problem}. Run %parity_compare or the lab first.")
    return found


def _one_result(name: str | None) -> Result | Sweep:
    """The result that a magic works on. For a sweep it is that of the first cell that diverged."""
    if isinstance(found := _result(name), Bisection):
        return found.result
    for cell in found.cells if isinstance(found, Sweep) else ():
        if cell.result and cell.result.first:
            print(f"{found.summary}. The first that diverged is {cell.label}.")
            return cell.result
    return found


def _rerunnable(name: str | None) -> Result:
    if isinstance(found := _one_result(name), Sweep):
        raise RecipeError(f"No cell of the sweep diverged. {found.summary}. Name one cell's result.")
    return found


@magics_class
class ParityMagics(Magics):
    @line_magic
    @_magic(_lab_flags)
    def parity_lab(self, given: argparse.Namespace) -> Any:
        """Open the lab: choose options, run, and watch both runs train."""
        subject = user_names().get(given.recipe)
        subject = subject if isinstance(subject, Result | Sweep) else given.recipe
        names = flags.Names(user_names())
        plain = {
            name: getattr(given, name) for name in ("steps", "tolerance", "recordings", "drift", "same_start", "upcast")
        }
        return lab(subject, given.candidate, convert=names.convert(given.convert), **plain)

    @line_magic
    @_magic(_comparison_flags)
    def parity_compare(self, given: argparse.Namespace) -> Result:
        """Compare a recipe under an engine with its reference, and return the result."""
        asked = flags.request(given, flags.Names(user_names()))
        return launch(asked.reference, asked.candidate, asked.settings, asked.code).wait(progress=True)

    @line_magic
    @_magic(_check_flags)
    def parity_check(self, given: argparse.Namespace) -> Result:
        """Run two unchanged scripts, judge each step, and return the result."""
        return start_check(given, user_names()).wait(progress=True)

    @line_magic
    @_magic(add_bisect_flags)
    def parity_bisect(self, given: argparse.Namespace) -> Bisection:
        """Find the first commit, or the first of several commands, with which training changed."""
        return run_bisect(given, user_names())

    @line_magic
    @_magic(_sweep_flags)
    def parity_sweep(self, given: argparse.Namespace) -> Any:
        """Compare every combination of some options, and return the sweep."""
        asked, grid = flags.sweep_request(given, flags.Names(user_names()))

        def reference_for(candidate: Any, chosen: dict[str, Any]) -> Any:
            return asked.reference.replace(**flags.reference_changes(given.reference, candidate))

        return run_sweep(asked.candidate, grid, reference_for, asked.settings, progress=True)

    @line_magic
    @_magic(_result_flag)
    def parity_first(self, given: argparse.Namespace) -> Any:
        """Return the first divergence, or say that there is none."""
        found = _one_result(given.result)
        return (isinstance(found, Result) and found.first) or print(found.summary)

    @line_magic
    @_magic(_result_flag)
    def parity_explain(self, given: argparse.Namespace) -> Any:
        """Rerun, and return the smallest set of options that still diverges."""
        return _rerunnable(given.result).explain()

    @line_magic
    @_magic(_inspect_flags)
    def parity_inspect(self, given: argparse.Namespace) -> Any:
        """Rerun, and return a tensor of both sides, with the step's batch and state."""
        return _rerunnable(given.result).inspect(given.step, given.phase, given.tensor)

    @line_magic
    @_magic(_result_flag)
    def parity_locate(self, given: argparse.Namespace) -> Any:
        """Rerun, and return the module, operator and line at fault."""
        return _rerunnable(given.result).locate()

    @line_magic
    @_magic(_reproducer_flags)
    def parity_reproducer(self, given: argparse.Namespace) -> Any:
        """Shrink the fault, and write a script that exits with 1 until it is mended."""
        return _rerunnable(given.result).write_reproducer(given.folder, standalone=given.standalone)

    @line_magic
    @_magic(_report_flags)
    def parity_report(self, given: argparse.Namespace) -> None:
        """Write the report of a result or a sweep."""
        write_report(_result(given.result), given.file, given.title)
        print(f"Wrote {given.file}")

    @cell_magic
    @no_var_expand
    @_magic(add_recording_flags)
    def parity_record(self, given: argparse.Namespace, cell: str) -> None:
        """Run this cell's training loop, and record it for paritylab.diff."""
        with record_flags(given, list(user_names().values())) as recorder:
            outcome = self.shell.run_cell(cell)
        recorded = f"{counted(recorder.steps, 'step')} in {given.folder}"
        if not outcome.success:  # its traceback has been shown, but Run All has to stop too
            raise UsageError(f"The cell failed, after recording {recorded}.")
        if recorder.steps:
            print(f"Recorded {recorded}")
