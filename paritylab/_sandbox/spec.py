"""What a supervisor is told."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import reports

SHARED_MEMORY = "/dev/shm"
"""Its private copy must be in memory too: DataLoader workers and NCCL pass their data through it."""


class Sandbox(NamedTuple):
    folder: str
    """The run's own folder, for reports and marks. Every host of the job must see it."""
    root: str
    """The private root for the file systems that hosts share. Each host's own files go to a `host_root`."""
    memory: str
    """The private root for this host's shared memory, or "" if it has none."""
    shared: list[str]
    caches: list[str]
    hidden: list[str]
    since: int
    """A time in nanoseconds. It reports each file that the job reads, if another program has changed it since then."""
    caller: int
    """The id of the process that waits for the job, or 0 if that may be on another host."""
    startup: str = ""
    """A `.pth` file that shows in every site-packages folder, so that each Python runs it as it starts."""
    overlay: Sequence[tuple[str, str | None]] = ()
    """Paths, each with the file or folder that the job sees there, or with None for nothing."""

    def host_root(self, host: str = reports.HOST) -> str:
        return f"{self.root}-on-{host}"

    def report(self, **message: Any) -> None:
        try:
            reports.report(self.folder, **message)
        except OSError as error:  # the disk may be what has failed, and the job's output still gets through
            print(f"paritylab: {message} could not be reported: {error.strerror}.", file=sys.stderr)
