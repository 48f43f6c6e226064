"""Starting a supervisor."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from .spec import Sandbox

# As a top-level package, since importing `paritylab` would import torch.
_MAIN = "import sys; sys.path.append(sys.argv[1]); from _sandbox.supervisor import main; main()"


def start(
    sandbox: Sandbox, command: Sequence[str], environment: Mapping[str, str], folder: os.PathLike[str], output: int
) -> subprocess.Popen[bytes]:
    """Run the command in a private view. SIGTERM to the returned process ends all of it, as does this thread's end."""
    python = [sys.executable, "-I", "-S", *["-B"] * sys.dont_write_bytecode]
    supervisor = subprocess.Popen(
        [*python, "-c", _MAIN, os.path.dirname(os.path.dirname(__file__))],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    assert supervisor.stdin is not None
    with contextlib.suppress(BrokenPipeError), supervisor.stdin:  # its exit status and output then say why
        supervisor.stdin.write(json.dumps([sandbox, command, dict(environment)]).encode())
    return supervisor
