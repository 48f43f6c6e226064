"""The Python that repeats a comparison. It assigns to none of the names that it reads, so it can be run twice."""

import re
from collections.abc import Mapping
from typing import Any

from paritylab._api.code_generation import CodeGenerator, user_names
from paritylab._api.settings import Settings, usual_drift
from paritylab._core.words import listed
from paritylab._result.tolerance import Tolerance

_REJUDGED = re.compile(r"\.with_tolerance\([^\n]*\)\Z")


def _as_code(tolerance: str | Tolerance) -> str:
    if isinstance(tolerance, str):
        return repr(tolerance)
    return f"paritylab.Tolerance(rtol={tolerance.rtol!r}, atol={tolerance.atol!r})"


def repeat_code(reference: Any, candidate: Any, settings: Settings, names: Mapping[str, Any] | None = None) -> str:
    """`names` are those by which the user knows recipes and functions: by default, the notebook's or script's."""
    generator = CodeGenerator(user_names() if names is None else names)
    usual = vars(Settings()) | {"steps": None, "drift": usual_drift(reference, candidate, settings.tolerance)}
    given = {name: value for name, value in vars(settings).items() if value != usual[name]}
    given |= {"device": str(settings.device)} if "device" in given else {}
    tolerance = [f"tolerance={_as_code(given.pop('tolerance'))}"] if "tolerance" in given else []
    sides = [generator.expression(reference, "reference"), generator.expression(candidate, "candidate")]
    arguments = [*sides, ", ".join([*generator.arguments(given), *tolerance])]
    lines = [f"import {module}" for module in sorted({"paritylab", *generator.modules})]
    lines += [f"from paritylab.engines import {', '.join(sorted(generator.engines))}"] if generator.engines else []
    lines += ["", *([f"# Run this where you have defined {listed(generator.used, 8)}."] if generator.used else [])]
    lines += [
        f"# Define {name} first: it is {what}, which has no name here." for name, what in generator.unnamed.items()
    ]
    lines += [f"{name} = {call}" for name, call in generator.prelude.items()]
    target = "parity_result" if "result" in generator.used else "result"
    return "\n".join([*lines, f"{target} = paritylab.compare(", *(f"    {each}," for each in arguments), ")"])


def judged_again(code: str, tolerance: str | Tolerance) -> str:
    """The run stays as it was made, since what it stores and where it stops depend on its own tolerance."""
    return f"{_REJUDGED.sub('', code)}.with_tolerance({_as_code(tolerance)})" if code.endswith(")") else code
