"""Scripts that run one module, or one optimizer step, of two jobs. They hold copies of the code that this takes."""

import math
from collections.abc import Iterator
from typing import Any

from paritylab._codegen.layout import block, bracketed
from paritylab._codegen.program import Program
from paritylab._core import EPSILON, Key, Kind, Place, map_tensors, named_tensors
from paritylab._core.trees import accessors
from paritylab._instrument.taping.exporting import Exported
from paritylab._reproduce import plain
from paritylab._result import Finding, place_named

_USUAL_LIMIT = 16 * EPSILON["fp32"]
_MAIN = [
    "seen, expected = run(candidate), run(reference)",
    "sys.exit(max([differs(name, seen[name], expected[name]) for name in expected]))",
]


def _draft(sides: list[Exported], parameters: str, run: Any, limit: float, what: str) -> plain.Draft:
    """`run(program)` gives the lines of the function that takes a side's builder."""
    program, functions = Program(plain.RESERVED, standalone=True), []
    for label, side in zip(plain.SIDES, sides):
        program.take_imports_and_files(side.names)
        program.copied += [name for name in side.names.copied if name not in program.copied]
        functions.append(
            block(f"def {label}({parameters})", [*(f"{d}\n" for d in side.names.definitions), *side.lines])
        )
    functions.append(block("def run(build)", run(program)))
    is_on_gpu = any(each.is_cuda for each in named_tensors(sides[1].given).values())
    return plain.Draft(program, plain.comparing("cuda" * is_on_gpu, limit, functions, _MAIN), what, (limit, math.inf))


def _first_row(tree: Any, rows: int) -> Any:
    cut = lambda tensor: tensor.detach()[:1].clone().requires_grad_(tensor.requires_grad)
    return map_tensors(lambda tensor: cut(tensor) if tensor.shape[:1] == (rows,) else tensor, tree)


def of_module(sides: list[Exported], place: Place) -> Iterator[plain.Draft]:
    """On one row, and then on the whole batch. `sides` are the reference's and the candidate's."""
    own, name = sides[1], place.module
    rows = next((len(each) for each in named_tensors(own.given).values() if each.dim()), 1)
    whole = own.given, own.gradients
    for (given, gradients), count in [(_first_row(whole, rows), 1)] * (rows > 1) + [(whole, rows)]:

        def run(program: Program, given: Any = given, gradients: Any = gradients) -> list[str]:
            call = "output = module(*args, **kwargs)"
            lines = ["module = build()", f"args, kwargs = {program.stored(given, 'inputs')}", "torch.manual_seed(0)"]
            lines.append(block(f"with torch.autocast{own.autocast}", [call]) if own.autocast else call)
            compared = {f"The {path} of {name}": f"{path}.detach()" for path in gradients}
            if place.direction == "backward":
                stored = program.stored(list(gradients.values()), "output_gradients")
                lines.append(bracketed("torch.autograd.backward(", [bracketed("[", gradients, "]"), stored]))
                lines.append("parameters = [p.grad.flatten() for p in module.parameters() if p.grad is not None]")
                inputs = accessors(given[0], "args") | accessors(given[1], "kwargs")
                compared = {f"The gradient of {name}'s {p}": f"{p}.grad" for p in inputs if inputs[p].requires_grad}
                compared[f"The gradients of {name}'s parameters"] = "torch.cat(parameters) if parameters else None"
            return [*lines, bracketed("return {", (f"{title!r}: {code}" for title, code in compared.items()), "}")]

        what = f"one call of {name}{' and its backward pass' * (place.direction == 'backward')} on {count} row"
        limit = plain.limit_for(place.error, place.limit or _USUAL_LIMIT)
        yield _draft(sides, "", run, limit, what + "s" * (count > 1))


def of_optimizer(sides: list[Exported], finding: Finding, key: Key) -> plain.Draft:
    def run(program: Program) -> list[str]:
        compared = {place_named(Kind.PARAMETER.phase, key.name): "parameter.detach()"}
        if key.kind is Kind.OPTIMIZER:
            compared = {place_named(*key.shown): f"optimizer.state[parameter].get({key.entry!r})"}
        return [
            f"parameter, gradient = {program.stored(sides[1].given, 'parameter_and_gradient')}",
            "parameter.requires_grad_().grad = gradient",
            "optimizer = build(parameter)",
            "optimizer.step()",
            bracketed(
                "return {", (f"{title.replace('the', 'The', 1)!r}: {code}" for title, code in compared.items()), "}"
            ),
        ]

    limit = _USUAL_LIMIT if key.kind is Kind.SETTING else plain.limit_for(finding.error, finding.limit or _USUAL_LIMIT)
    return _draft(sides, "parameter", run, limit, f"one optimizer step on {key.name}")
