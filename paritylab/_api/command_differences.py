"""The flags and variables in which two commands differ. Results are passed around, so secrets are hidden."""

import re
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from paritylab._core.secrets import redacted, secrets_in
from paritylab.script import Script


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def shortened(revision: str) -> str:
    return re.sub(r"^([0-9a-f]{10})[0-9a-f]{30,}$", r"\1", revision)


def _options(script: Script) -> dict[str, str]:
    """Each flag with its value, each variable, and the other words as the "command"."""
    found: dict[str, list[str]] = defaultdict(list)
    flag = ""
    for word in (Path(script.command[0]).name, *script.command[1:]):
        name, sign, value = re.sub(r"^(-[A-Za-z])(\d+)$", r"\1=\2", word).partition("=")  # as in `srun -N2`
        if sign and (_is_flag(name) or (not flag and name.lstrip("+").replace(".", "_").isidentifier())):
            flag = ""
            found[name].append(value)
        elif _is_flag(word):
            found.setdefault(flag := word, [])
        else:
            is_program = word.endswith((".py", ".sh"))  # it follows a launcher's last flag, and is not its value
            found[flag if flag and not is_program else "command"].append(Path(word).name if is_program else word)
            flag = ""
    variables = {f"${name}": value or "''" for name, value in script.env.items()}
    variables["revision"] = shortened(script.revision or "the working tree")
    return {name: shlex.join(values) or "given" for name, values in found.items()} | variables


def command_differences(reference: Any, candidate: Any) -> dict[str, Any]:
    """Fields of `About`."""
    if not (isinstance(reference, Script) and isinstance(candidate, Script)):
        return {}
    secrets = {secret for script in (reference, candidate) for secret in secrets_in(script.command, script.env)}
    first, second = _options(reference), _options(candidate)
    differing = [name for name in first | second if first.get(name) != second.get(name)]
    hidden = lambda options: {redacted(n, secrets): redacted(options[n], secrets) for n in differing if n in options}
    return {"reference": hidden(first), "candidate": hidden(second), "differing": [*hidden(first | second)]}
