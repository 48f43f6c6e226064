"""From a shrunk comparison to the plainest script that shows its fault in a fresh process."""

import contextlib
import functools
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from paritylab._codegen.layout import docstring
from paritylab._codegen.program import Program
from paritylab._core import EPSILON, Key, Kind, ParityError, RecipeError, counted, listed
from paritylab._core.trees import row_count
from paritylab._diagnose.differences import differing_fields, shown
from paritylab._judge import policy
from paritylab._measure import ROOT
from paritylab._reproduce import checking, of_comparison, of_module, of_step, plain
from paritylab._reproduce.capturing import CapturingCall
from paritylab._reproduce.problem import Problem
from paritylab._reproduce.shrinking import Compared
from paritylab._result import Finding, Outcome, choosing, place_named
from paritylab._views import located

_USUAL_UNITS = 16
"""A script's limit, in rounding units, if the comparison measured none."""
_NOT_ALONE = (
    "This fault is not within one module or the optimizer, so a reproducer needs your scripts. Leave out `standalone` "
    "(--standalone)."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Reproducer:
    """A script that has been run once in a fresh process, and showed the fault."""

    path: Path
    source: str
    output: str
    """What it printed."""
    imports: tuple[str, ...]
    """The packages and modules that it imports, besides Python's own."""
    facts: tuple[str, ...]

    @property
    def _headline(self) -> str:
        return f"Wrote {self.path} ({len(self.source.splitlines())} lines). It exits with 1 until the fault is mended."

    def __repr__(self) -> str:
        lines = (textwrap.fill(fact, 110, initial_indent="  ", subsequent_indent="    ") for fact in self.facts)
        return "\n".join([self._headline, *lines])

    def _repr_html_(self) -> str:
        return located.render("reproducer", self._headline, self.facts, self.source, self.output)


def _usual_limit(result: Outcome) -> float:
    """The limit for a tensor that has none of its own, because one side lacks it."""
    limits = result.table.limit[(result.table.phase == Kind.GRADIENT.phase) & (result.table.limit > 0)]
    return float(limits.median()) if len(limits) else _USUAL_UNITS * EPSILON[result._about.coarsest_format]


def _target(result: Outcome) -> of_step.Target:
    """The gradient that is furthest out stands in for a module's output, and for one whose right value is all noise."""
    finding, key = choosing.finding_of(result, None, "reproduce")
    table = result.table
    rows = table[(table.phase == Kind.GRADIENT.phase) & table.departed & (table.limit < policy.ALL_NOISE)]
    noisy = key.kind is Kind.GRADIENT and finding.limit >= policy.ALL_NOISE
    if (noisy or key.kind in (Kind.OUTPUT, Kind.LOSS)) and len(rows):
        row = rows.sort_values("margin").iloc[0]
        limit = float(row.limit) or _usual_limit(result)
        return of_step.Target(Key(Kind.GRADIENT, row.tensor), float(row.error), limit, 0)
    return of_step.Target(key, finding.error, finding.limit or _usual_limit(result), finding.rank or 0)


def _of_module(program: Program, problem: Problem, compared: Compared) -> plain.Draft | None:
    result = compared.outcome
    assert result.first is not None
    if not of_module.fits(problem) or result.first.phase not in ("forward", "loss", "gradient"):
        return None
    site = compared.locate()
    if site.part not in ("module", "compiler") or site.module is None or site.module == ROOT:
        return None
    call = compared.ask(CapturingCall(site.module, site.call))
    return call and of_module.draft(program, problem, result.first, site, call, _usual_limit(result))


def drafts(problem: Problem, result: Compared, standalone: bool) -> Iterator[plain.Draft]:
    """The scripts that might show the fault, the plainest first."""
    new = lambda: Program(plain.RESERVED, standalone)
    # Plain PyTorch would round away a fault that shows only upcast, so such a script has to call paritylab.
    first = result.outcome.first
    for write in (
        ()
        if first and first.upcast
        else (
            lambda: _of_module(new(), problem, result),
            lambda: of_step.draft(new(), problem, _target(result.outcome)),
        )
    ):
        found = None
        with contextlib.suppress(ParityError):  # the last one says what is wrong, if it fails too
            found = write()
        yield from [found] if found else []
    yield of_comparison.of_recipes(Program(of_comparison.RESERVED, standalone), problem)


def described(problem: Problem, reruns: int) -> Callable[[plain.Draft], list[str]]:
    rows = ""
    with contextlib.suppress(RecipeError):  # not every batch has rows
        rows = f" on {counted(row_count(problem.batches[-1]), 'row')}" if problem.batches else ""
    differing = [name for name in differing_fields(*problem.sides) if name != "data" or not problem.batches]
    options = [
        name if callable(value := getattr(problem.candidate, name)) else f"{name}={shown(value)}" for name in differing
    ]
    sides = f"The sides differ in {', '.join(options)}." if options else "The sides have the same options."
    weights = f"the weights of step {problem.first_step}" if problem.weights else "the starting weights"

    def facts(draft: plain.Draft) -> list[str]:
        does = f"runs {draft.what}{rows}, from {weights}" if draft.what else "only builds the two sides"
        return [f"It {does} (shrunk in {counted(reruns, 'rerun')}).", sides]

    return facts


def _shows(draft: plain.Draft, ran: checking.Ran, finding: Finding) -> bool:
    if ran.status != 1 or "Traceback (most recent call last)" in ran.errors:
        return False
    if draft.errors is None:
        return " ".join(place_named(finding.phase, finding.tensor).split()) in " ".join(ran.output.split())
    error = plain.printed_error(ran.output)
    return error is not None and draft.errors[0] <= error <= draft.errors[1]


def write_first_that_shows(
    drafts: Iterable[plain.Draft],
    finding: Finding,
    facts: Callable[[plain.Draft], list[str]],
    folder: Path,
    timeout: float | None,
) -> Reproducer:
    headline = f"The candidate departs from the reference in {place_named(finding.phase, finding.tensor)}."
    promise = f"{checking.PROMISE} Written under torch {torch.__version__}."
    ran = None
    for draft in drafts:
        program = draft.program
        variables = program.variables
        needs = [f"It holds no secret, and reads these from the environment: {', '.join(variables)}."] * bool(variables)
        about = docstring(f"{headline} {finding.cause}", promise, *needs)
        source_in = functools.partial(program.source, about, draft.body)
        ran = checking.run(source_in, program.files, timeout, variables)
        if "FileNotFoundError" in ran.errors or "OSError" in ran.errors:  # the user's code has relative paths
            source_in = functools.partial(source_in, directory=str(Path.cwd()))
            ran = checking.run(source_in, program.files, timeout, variables)
        if _shows(draft, ran, finding):
            checking.write(folder, source := source_in(folder), program.files)
            imports = tuple(sorted(program.packages - sys.stdlib_module_names))
            copies = [f"It holds copies of {listed(program.copied, 8)}: try a mend there."] * bool(program.copied)
            said = (*facts(draft), f"It imports {', '.join(imports)}.", *copies, *needs)
            path = folder / checking.SCRIPT
            return Reproducer(path=path, source=source, output=ran.output, imports=imports, facts=said)
    if ran is None:
        raise ParityError(_NOT_ALONE)
    printed = ran.errors if ran.status != 0 and ran.errors.strip() else ran.output
    ending = "\n".join(printed.strip().splitlines()[-12:])
    raise ParityError(
        "The fault does not show in a fresh process, so nothing was written. It may need something that was done "
        "outside the recipes, such as patching a class or setting a switch. Do that inside the recipe's `model`, and "
        f"compare again. The script ended with:\n{ending}"
    )
