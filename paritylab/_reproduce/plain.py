"""What the scripts in plain PyTorch have in common: building a side, and comparing what the two return."""

import dataclasses
import math
import re
from typing import Any

from paritylab._codegen.layout import block
from paritylab._codegen.program import Program
from paritylab._core import DTYPES
from paritylab._reproduce.problem import Problem
from paritylab.recipe import Hooks, Recipe

SIDES = ("reference", "candidate")
RESERVED = {
    *("model", "wrapped", "module", "optimizer", "mesh", "units", "name", "rank", "part", "total", "p", "group"),
    *("args", "kwargs", "output", "gradients", "parameters", "seen", "expected", "found", "is_candidate"),
    *("run", "differs", "on_rank", "on_ranks", "LIMIT"),
}
"""The names in the script's own code."""
_DIFFERS = """def differs(name, seen, expected):
    error = 0 if seen is expected else float("inf")
    if seen is not None and expected is not None:
        gap = torch.where(seen == expected, 0, seen.double() - expected.double()).norm()
        error = (gap / expected.double().nan_to_num(0, 0, 0).norm().clamp(min=1e-30)).item()
    torch.set_printoptions(threshold=8, edgeitems=2, precision=7)
    print(f"{name}\\nreference: {expected}\\ncandidate: {seen}\\nrelative error {error:.3g}, limit {LIMIT}")
    return not error <= LIMIT"""
_NEEDS_PARITYLAB = ("resume", "scheduler", "track", "split", "sync_batchnorm", "second_device")


@dataclasses.dataclass
class Draft:
    program: Program
    body: list[str]
    what: str
    """What the script runs, once it has built the sides."""
    errors: tuple[float, float] | None = None
    """The range in which a plain script's error must lie, if it is the fault that it shows."""


def is_plain(recipe: Recipe) -> bool:
    simple = recipe.precision in ("fp32", "bf16") and isinstance(recipe.loss_weight, str) and recipe.hooks == Hooks()
    return simple and not any(getattr(recipe, name) for name in _NEEDS_PARITYLAB)


def called(program: Program, problem: Problem, side: int, field: str, *arguments: str) -> str:
    """A call of one of the recipe's functions."""
    functions = [getattr(recipe, field) for recipe in problem.sides]
    shared = f"compute_{field}" if field == "loss" else f"build_{field}"
    name = shared if functions[0] is functions[1] else f"{SIDES[side]}_{field}"
    return program.call(functions[side], name, *arguments)


def building(program: Program, problem: Problem, side: int) -> list[str]:
    made = f"model = {called(program, problem, side, 'model')}"
    return [f"torch.manual_seed({problem.sides[side].seed})", made, *["model.cuda()"] * (problem.device == "cuda")]


def loading(program: Program, problem: Problem, side: int, into: str, weights: Any) -> str:
    assert problem.weights is not None
    name = "weights" if problem.weights[0] is problem.weights[1] else f"{SIDES[side]}_weights"
    if name not in program.names:
        program.names[name] = program.stored(weights, name)
    return f"{into}.load_state_dict({program.names[name]}, strict=False)"


def under_autocast(recipe: Recipe, device: str, line: str) -> str:
    half = recipe.precision != "fp32"
    return block(f"with torch.autocast({device!r}, {DTYPES[recipe.precision]})", [line]) if half else line


def limit_for(error: float, limit: float) -> float:
    """The script's limit. It is above the comparison's if the fault leaves room, since machines round differently."""
    return float(f"{max(limit, min(10 * limit, math.sqrt(limit * error))):.1e}")


def comparing(device: str, limit: float, functions: list[str], main: list[str]) -> list[str]:
    exact = ["torch.backends.cudnn.allow_tf32 = False"] * (device == "cuda")
    entry = block('if __name__ == "__main__"', main)
    return [f"LIMIT = {limit:g}  # rounding stays below this", *exact, *functions, _DIFFERS, entry]


def printed_error(output: str) -> float | None:
    """The largest that the script printed. A NaN counts as infinite."""
    found = re.findall(r"^relative error (\S+), limit \S+$", output, re.MULTILINE)
    return max((math.inf if text == "nan" else float(text) for text in found), default=None)
