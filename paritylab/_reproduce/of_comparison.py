"""A script that compares the two sides with paritylab, where plain PyTorch would not do."""

import dataclasses
import shlex
from typing import Any

from paritylab._codegen.layout import block, bracketed
from paritylab._codegen.program import Program, constructor_arguments
from paritylab._core import counted
from paritylab._core.secrets import secrets_in
from paritylab._reproduce.plain import Draft
from paritylab._reproduce.problem import Problem
from paritylab.script import Script

RESERVED = {"reference", "candidate", "found"}


def _comparing(program: Program, settings: dict[str, Any]) -> str:
    call = f"found = {program.imported('paritylab')}.compare("
    lines = [bracketed(call, ["reference", "candidate", *program.arguments(settings)]), "print(found)"]
    return block('if __name__ == "__main__"', [*lines, "sys.exit(0 if found.ok else 1 if found.first else 3)"])


def _script(program: Program, script: Script) -> str:
    """A command with a secret is a list of words, since what replaces the secret may need quoting."""
    words = [program.expression(word, "word") for word in script.command]
    is_plain = words == list(map(repr, script.command))
    given = [repr(shlex.join(script.command)) if is_plain else bracketed("[", words, "]")]
    variables = [f"{name!r}: {program.expression(value, name)}" for name, value in script.env.items()]
    given += [bracketed("env={", variables, "}")] * bool(variables)
    given += program.arguments({name: own for name in ("cwd", "revision") if (own := getattr(script, name))})
    return bracketed(f"{program.imported('paritylab')}.Script(", given)


def of_jobs(program: Program, sides: dict[str, Any], settings: dict[str, Any]) -> Draft:
    def spelled(side: str, given: Any) -> str:
        return _script(program, given) if isinstance(given, Script) else program.expression(given, side)

    for script in (given for given in sides.values() if isinstance(given, Script)):
        program.hide(secrets_in(script.command, script.env))
    body = [f"{side} = {spelled(side, given)}" for side, given in sides.items()]
    return Draft(program, [*body, _comparing(program, settings)], counted(settings["steps"], "step"))


def of_recipes(program: Program, problem: Problem) -> Draft:
    reference, candidate = problem.recipes()
    package = program.imported("paritylab")

    def arguments(values: dict[str, object], side: str) -> list[str]:
        return [f"{name}={program.expression(value, f'{side}_{name}')}" for name, value in values.items()]

    fields = {
        field.name: (getattr(reference, field.name), getattr(candidate, field.name))
        for field in dataclasses.fields(reference)
    }
    same = lambda first, second: first is second or (not callable(first) and repr(first) == repr(second))
    changes = {
        name: pair[1] for name, pair in fields.items() if (name == "data" and pair[0] is not pair[1]) or not same(*pair)
    }
    if problem.weights:  # named once, though both sides use them
        for weights in problem.weights:
            program.name(weights, "weights")
    settings = {"steps": problem.steps, "device": problem.device}
    settings |= {name: value for name in ("convert", "same_start") if (value := getattr(problem, name))}
    body = [
        bracketed(f"reference = {package}.Recipe(", arguments(constructor_arguments(reference) or {}, "reference")),
        bracketed("candidate = reference.replace(", arguments(changes, "candidate")),
    ]
    body.append(_comparing(program, settings))
    return Draft(program, body, counted(problem.steps, "step"))
