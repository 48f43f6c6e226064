"""The `paritylab` command."""

import argparse
import itertools
import os
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from paritylab._api import flags
from paritylab._api.comparison import launch
from paritylab._api.diffing import diff, parsed_names
from paritylab._api.recording import add_recording_flags, flagged_options
from paritylab._api.result import Result
from paritylab._api.run import Run
from paritylab._api.script_flags import add_bisect_flags, add_check_flags, run_bisect, start_check
from paritylab._cli import scripts
from paritylab._cli.selfcheck.checks import all_checks
from paritylab._cli.selfcheck.command import selfcheck
from paritylab._core import ParityError, RecipeError, RunError
from paritylab._core.errors import check_installed
from paritylab._core.version import __version__
from paritylab._launch.recording import record_command
from paritylab._views.text import as_text

CLEAN, DIVERGED, ERROR, INCONCLUSIVE = range(4)
_EXIT_CODES = "Exit status: 0 for a clean verdict, 1 for diverged, 2 for an error, 3 for inconclusive."


def add_follow_up_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("after a divergence (each reruns the comparison)")
    group.add_argument("--locate", action="store_true", help="find the module and line, and put them in the reports")
    group.add_argument("--inspect", metavar="FILE", help="save both tensors, the batch and the state as safetensors")
    group.add_argument("--reproducer", metavar="FOLDER", help="write a script that shows the fault")
    group.add_argument("--standalone", action="store_true", help="the reproducer copies your code, not imports it")


def follow_ups(result: Result, given: argparse.Namespace) -> Iterator[object]:
    """What there is to show. One that cannot be done yields its error, and leaves the verdict and the others be."""

    def inspected() -> str:
        (case := result.inspect()).save(given.inspect)
        return f"{case!r}\nWrote {given.inspect}"

    asked: dict[str, Callable[[], object]] = {
        "locate": result.locate,
        "inspect": inspected,
        "reproducer": lambda: result.write_reproducer(given.reproducer, standalone=given.standalone),
    }
    for flag, do in asked.items():
        if result.first and getattr(given, flag, None):
            try:
                yield do()
            except ParityError as error:
                yield ParityError(f"--{flag}: {error}")


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="write the report")
    parser.add_argument("--markdown", metavar="FILE", help="write a summary for a bug report")
    parser.add_argument("--json", metavar="FILE", help="write a summary for a program")


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    _add_report_flags(parser)
    parser.add_argument("--save", metavar="FILE", help="save the result for paritylab.load")


def _parser() -> argparse.ArgumentParser:
    parser = flags.Parser(prog="paritylab", description="Is it rounding, or a bug?")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, **more: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", **more)  # type: ignore[arg-type]

    compare = command("compare", "train a recipe under an engine beside its reference", epilog=_EXIT_CODES)
    flags.add_comparison_flags(compare, "FILE.py:NAME or MODULE:NAME")
    _add_output_flags(compare)
    add_follow_up_flags(compare)

    checker = command("check", "run two unchanged scripts, and judge each step", epilog=_EXIT_CODES)
    add_check_flags(checker)
    _add_output_flags(checker)
    add_follow_up_flags(checker)

    statuses = (
        "Exit status: 0 if the last version trains as the first does, 1 if the first bad version was found, 2 for an "
        "error, 3 if several suspects are left because some versions could not be checked."
    )
    bisecting = command("bisect", "find the first commit with which training changed", epilog=statuses)
    add_bisect_flags(bisecting)
    _add_report_flags(bisecting)

    recorder = command("record", "record an unchanged script", usage="paritylab record [flags] FOLDER -- COMMAND...")
    add_recording_flags(recorder)
    scripts.add_tape_flags(recorder)

    differ = command("diff", "judge two recordings", epilog=_EXIT_CODES)
    for side in ("reference", "candidate"):
        differ.add_argument(side, help=f"a folder; for several nodes, their parent or a list joined by '{os.pathsep}'")
    differ.add_argument("--twin", metavar="FOLDER", help="the reference, recorded with --twin")
    differ.add_argument("--name", action="append", default=[], metavar="CANDIDATE=REFERENCE", help="a renamed module")
    differ.add_argument("--steps", type=int, help="judge only this many")
    differ.add_argument("--precision", help="a coarser format that the recorder could not see")
    differ.add_argument("--tolerance", default="auto", metavar="auto|exact")
    _add_output_flags(differ)

    check = command(
        "selfcheck",
        "check that verdicts can be trusted on this machine",
        epilog="Exit status: 0 if every check that ran held, 1 if any failed, 2 for an error.",
    )
    check.add_argument(
        "--device", default="auto", type=str.lower, choices=["auto", "cpu", "cuda"], help="by default a GPU, if any"
    )
    check.add_argument("--json", metavar="FILE", help="write the rows for a program")

    lab = command(
        "lab", "copy the notebooks to a folder and open JupyterLab", epilog="Flags after -- go to JupyterLab."
    )
    lab.add_argument("folder", nargs="?", default="paritylab-notebooks", help="notebooks already there are kept")
    return parser


def _write(*files: tuple[str | None, Callable[[str], object]]) -> None:
    for path, write in files:
        if path:
            write(path)
            print(f"Wrote {path}")


def _deliver(result: Result, given: argparse.Namespace, finished: bool = True) -> int:
    speaks = os.environ.get("RANK", "0") == "0"  # under torchrun, every rank has the same result
    verdict = as_text(result, is_located=getattr(given, "locate", False))
    for shown in itertools.chain([verdict], follow_ups(result, given) if finished else ()):
        if speaks:
            print(shown, file=sys.stderr if isinstance(shown, ParityError) else sys.stdout, flush=True)
    if speaks:
        _write((given.html, result.to_html), (given.markdown, result.to_markdown), (given.json, result.to_json))
        _write((given.save, result.save))
    return CLEAN if result.ok else DIVERGED if result.first else INCONCLUSIVE


def _compare(given: argparse.Namespace, rest: list[str]) -> int:
    asked = flags.request(given, flags.Names(None))
    return _awaited(launch(asked.reference, asked.candidate, asked.settings, asked.code), given)


def _check(given: argparse.Namespace, rest: list[str]) -> int:
    if rest:
        raise RecipeError('Put each command in quotes, as in `paritylab check "python a.py" "python b.py"`.')
    with scripts.ending_like_an_interrupt():
        return _awaited(start_check(given), given)


def _bisect(given: argparse.Namespace, rest: list[str]) -> int:
    if rest:
        raise RecipeError('Put the command in quotes, as in `paritylab bisect --good v1.0 "python train.py"`.')
    with scripts.ending_like_an_interrupt():
        found = run_bisect(given)
    print(repr(found))
    _write((given.html, found.to_html), (given.markdown, found.to_markdown), (given.json, found.to_json))
    return CLEAN if not found.suspects else INCONCLUSIVE if found.index is None else DIVERGED


def _awaited(run: Run, given: argparse.Namespace) -> int:
    try:
        return _deliver(run.wait(progress=True), given)
    except (RunError, KeyboardInterrupt) as early_end:
        if (partial := getattr(early_end, "result", None)) and partial.steps:
            _deliver(partial, given, finished=False)
        raise


def _record(given: argparse.Namespace, rest: list[str]) -> int:
    if not rest:
        raise RecipeError("Give the command after `--`, as in `paritylab record runs/a -- python train.py`.")
    if scripts.asks_for_tape(given):
        scripts.write_tape(given, rest)
        print(f"paritylab: taped in {given.folder}", file=sys.stderr)
        return 0
    code, why_nothing = record_command(Path(given.folder), rest, flagged_options(given))
    if why_nothing:
        status = f" The command exited with status {code}." * bool(code)
        raise ParityError(f"Nothing was recorded: {why_nothing}{status}")
    print(f"paritylab: recorded in {given.folder}", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _diff(given: argparse.Namespace, rest: list[str]) -> int:
    options = {name: getattr(given, name) for name in ("twin", "steps", "precision", "tolerance")}
    names = parsed_names(given.name)
    return _deliver(diff(given.reference, given.candidate, names=names, **options), given)


def _selfcheck(given: argparse.Namespace, rest: list[str]) -> int:
    return 0 if selfcheck(all_checks(), given.device, given.json) else 1


def _lab(given: argparse.Namespace, rest: list[str]) -> int:
    for library in ("jupyterlab", "anywidget"):
        check_installed(library, "lab")
    package, folder = Path(__file__).parents[1], Path(given.folder).expanduser()
    source = next(place for place in (package / "notebooks", package.parent / "notebooks") if place.is_dir())
    folder.mkdir(parents=True, exist_ok=True)
    for example in (*source.glob("*.ipynb"), source / "train.py"):
        if not (folder / example.name).exists():
            shutil.copyfile(example, folder / example.name)
    # As if the environment had been activated, so that `python` and `torchrun` in a command are the lab's own.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    as_root = ["--allow-root"] if os.geteuid() == 0 else []
    os.execv(
        sys.executable,
        [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--notebook-dir={folder}", *as_root, *rest],
    )


def main(arguments: list[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    split = words.index("--") if "--" in words else len(words)
    try:
        given = _parser().parse_args(words[:split])
        commands = dict(compare=_compare, check=_check, record=_record, diff=_diff, selfcheck=_selfcheck, lab=_lab)
        commands["bisect"] = _bisect
        return commands[given.command](given, words[split + 1 :])
    except (ParityError, OSError) as error:
        print(f"paritylab: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own status for this is 1, which here means "diverged"
        traceback.print_exc()
    return ERROR
