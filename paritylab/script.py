"""An unchanged training job, given by its command."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paritylab._core import RecipeError
from paritylab._core.secrets import redacted, secrets_in

_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>"}


@dataclass(frozen=True, init=False)
class Script:
    """A command that trains, such as `Script("torchrun --nproc-per-node 2 train.py")`.

    Args:
        command: A string is split as a shell would split it, and may begin with `NAME=value` words. No shell runs it.
        env: Added to the environment.
        cwd: Where it runs; by default, the current folder.
        revision: A git commit, branch or tag. The job sees that commit's tracked files in place of the checkout's.
    """

    command: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str | None
    revision: str | None

    def __init__(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        env: Mapping[str, object] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        if revision is not None and not (isinstance(revision, str) and revision.strip()):
            raise RecipeError(f"`revision` must name a commit, such as 'main' or 'HEAD~1', but got {revision!r}.")
        if not isinstance(command, str | list | tuple) or not isinstance(env, Mapping | None):
            given = redacted(repr(command))
            raise RecipeError(f"Script takes a command, as a string or a list, and `env` as a dict: got {given}.")
        words = _split(command) if isinstance(command, str) else [str(word) for word in command]
        variables = {}
        while words and "=" in words[0] and words[0].partition("=")[0].isidentifier():
            name, _, variables[name] = words.pop(0).partition("=")
        if not words:
            raise RecipeError("The script's command is empty. Give one such as 'python train.py'.")
        object.__setattr__(self, "command", tuple(words))
        object.__setattr__(self, "env", variables | {name: str(value) for name, value in (env or {}).items()})
        object.__setattr__(self, "cwd", None if cwd is None else os.fspath(cwd))
        object.__setattr__(self, "revision", revision and revision.strip())

    def __repr__(self) -> str:
        """Without its secrets, since it shows in notebooks and in the output of failed tests."""
        more = f", env={dict(self.env)!r}" * bool(self.env) + f", cwd={self.cwd!r}" * bool(self.cwd)
        more += f", revision={self.revision!r}" * bool(self.revision)
        secrets = secrets_in(self.command, self.env)
        command = shlex.join(redacted(word, secrets) for word in self.command)
        return redacted(f"Script({command!r}{more})", secrets)

    def __hash__(self) -> int:
        return hash((self.command, self.cwd, self.revision))


def _split(command: str) -> list[str]:
    try:
        command = command.replace("\\\n", "")
        words, as_typed = shlex.split(command), command.split()
    except ValueError as error:
        raise RecipeError(f"Cannot split the command {redacted(command)!r}: {error}. Check its quotes.") from None
    if found := [word for word in words if word in _SHELL_WORDS and word in as_typed]:
        raise RecipeError(
            f"The command has {found[0]!r}, but no shell runs it. Leave that out, pass `cwd=` in place of `cd`, or "
            "put the lines in a file and give 'bash FILE'."
        )
    return [os.path.expanduser(word) if word in as_typed else word for word in words]  # noqa: PTH111
