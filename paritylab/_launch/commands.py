"""Ways to start a job."""

import copy
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from paritylab._core import RecipeError
from paritylab._core.memory import HUGE_PAGES
from paritylab._core.secrets import redacted, secrets_in
from paritylab._launch.recording import boot_variables, write_startup_file
from paritylab._launch.revisions import Overlay, Revision, mark_as_new
from paritylab._sandbox import launching
from paritylab._sandbox.caches import shared_caches
from paritylab._sandbox.spec import Sandbox
from paritylab.script import Script

_BY_SRUN_OR_SSH = dict.fromkeys(("OMPI_MCA_plm", "PRTE_MCA_plm"), "^tm,lsf,alps,pals")
"""Open MPI's other ways to reach a node are library calls, which the sandbox cannot follow."""


class Process(Protocol):
    """A sandbox's supervisor."""

    def poll(self) -> int | None: ...

    def terminate(self) -> None:
        """It kills the job's processes, and exits once they are gone."""

    def kill(self) -> None:
        """The kernel kills the job's processes too, but they may take a moment longer to go."""


class Launcher(Protocol):
    declared: str
    """The coarsest format that is meant although hooks may not see it."""
    folder: Path
    """Where the job runs."""
    secrets: Collection[str]
    """The secrets in the job's command and environment, which must be hidden if it prints them."""

    def overlay(self, folder: Path) -> Overlay:
        """The files that the job sees in place of the user's. They are written into `folder`."""

    def start(self, variables: dict[str, str], output: int, sandbox: Sandbox) -> Process:
        """In the sandbox, with `variables` added to its environment and all its output sent to `output`."""


class Command:
    declared = "fp32"

    def __init__(self, script: Script) -> None:
        self._script = script
        self._environment = {"PYTHONUNBUFFERED": "1", **HUGE_PAGES, **_BY_SRUN_OR_SSH, **os.environ, **script.env}
        if "PYTHONHASHSEED" not in self._environment:  # the second tells ranks that they may choose their own
            self._environment |= {"PYTHONHASHSEED": "0", "PARITYLAB_HASH_SEED": "0"}
        self.secrets: Collection[str] = secrets_in(script.command, self._environment)
        self.folder = Path(script.cwd or "").expanduser().resolve()
        if not self.folder.is_dir():
            raise RecipeError(redacted(f"The script's cwd, {script.cwd}, is not a folder.", self.secrets))
        self.revision = Revision(self.folder, script.revision) if script.revision else None
        self._edited: Mapping[str, str] = {}

    def with_files(self, texts: Mapping[str, str]) -> "Command":
        """The same job, which sees these texts at these paths."""
        other = copy.copy(self)
        other._edited = texts
        return other

    def overlay(self, folder: Path) -> Overlay:
        found = self.revision.export(folder / "revision") if self.revision else {}
        for number, (path, text) in enumerate(self._edited.items()):
            folder.mkdir(exist_ok=True)
            (edited := folder / str(number)).write_text(text, encoding="utf-8", errors="surrogateescape")
            edited.chmod(0o700)
            mark_as_new(edited, Path(path))
            found[path] = str(edited)
        return found

    def start(self, variables: dict[str, str], output: int, sandbox: Sandbox) -> Process:
        variables = variables | boot_variables(self._environment)
        environment, startup = self._environment | variables, write_startup_file(Path(sandbox.folder), variables)
        sandbox = sandbox._replace(caches=shared_caches(environment, str(self.folder)), startup=str(startup))
        return launching.start(sandbox, self._script.command, environment, self.folder, output)
