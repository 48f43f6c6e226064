"""A script that calls one module of both models on the same inputs."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from paritylab._codegen.layout import block, bracketed, merged
from paritylab._codegen.program import Program
from paritylab._core import Place
from paritylab._core.trees import accessors
from paritylab._reproduce import plain
from paritylab._reproduce.problem import Problem
from paritylab._result import Finding
from paritylab.engines import Plain

_MOST_MAGNIFIED = 10
"""A module that is off by this much more than any error that was measured differs in something else."""


class ModuleCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    gradients: dict[str, Tensor | None]
    """For each floating-point tensor in its output, by the Python that takes it from `output`."""
    parameters: list[str]
    """The parameters that get a gradient, under their names within the module."""


def fits(problem: Problem) -> bool:
    return problem.steps == 1 and all(
        plain.is_plain(recipe) and recipe.engine == Plain() and not recipe.checkpoint and recipe.microbatches == 1
        for recipe in problem.sides
    )


def _compared(problem: Problem, place: Place, call: ModuleCall) -> dict[str, str]:
    if place.direction == "forward":
        return {f"The {path} of {place.module}": f"{path}.detach()" for path in call.gradients}
    given = accessors(call.args, "args") | accessors(call.kwargs, "kwargs")
    found = {f"The gradient of {place.module}'s {path}": f"{path}.grad" for path in given if given[path].requires_grad}
    if call.parameters and not problem.convert:
        # Together, since the gradient of one, such as a key's bias, may be nothing but noise.
        joined = "torch.cat([(0 * p.detach() if p.grad is None else p.grad).flatten() for p in parameters])"
        found[f"The gradients of {place.module}'s parameters"] = joined
    return found


def draft(
    program: Program, problem: Problem, finding: Finding, place: Place, call: ModuleCall, usual_limit: float
) -> plain.Draft | None:
    if not (compared := _compared(problem, place, call)):
        return None
    inputs, backward = program.stored((call.args, call.kwargs), "inputs"), []
    if place.direction == "backward":
        given = {path: gradient for path, gradient in call.gradients.items() if gradient is not None}
        gradients = program.stored(list(given.values()), "output_gradients")
        backward = [bracketed("torch.autograd.backward(", [bracketed("[", given, "]"), gradients])]
        named = "parameters = [parameter for _, parameter in sorted(module.named_parameters())]"
        backward += [named] * any("parameters" in each for each in compared.values())
    sides, prefix = [], f"{place.module}."
    for side, recipe in enumerate(problem.sides):
        lines = [*plain.building(program, problem, side), f"module = model.get_submodule({place.module!r})"]
        weights = problem.weights[side] if problem.weights else {}
        if own := {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}:
            lines.append(plain.loading(program, problem, side, "module", own))
        lines += [f"module = torch.compile(module, backend={recipe.compile!r})"] if recipe.compile else []
        lines += [f"args, kwargs = {inputs}", "torch.manual_seed(0)"]
        lines += [plain.under_autocast(recipe, problem.device, "output = module(*args, **kwargs)"), *backward]
        lines.append(bracketed("return {", (f"{name!r}: {code}" for name, code in compared.items()), "}"))
        sides.append(lines)
    limit = plain.limit_for(place.error, place.limit or usual_limit)
    main = [
        "seen, expected = run(is_candidate=True), run(is_candidate=False)",
        "sys.exit(max([differs(name, seen[name], expected[name]) for name in expected]))",
    ]
    body = plain.comparing(problem.device, limit, [block("def run(is_candidate)", merged(*sides))], main)
    what = f"one call of {place.module}" + " and its backward pass" * bool(backward)
    # Under the compiler, only the error of the loss or of a gradient was measured.
    most = math.inf if place.part == "compiler" else _MOST_MAGNIFIED * max(place.error, finding.error)
    return plain.Draft(program, body, what, (limit, most))
