"""Runs a command in a private view, with no training: `in_sandbox.py SCRATCH COMMAND...`. Reports go to stderr."""

import json
import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "paritylab"))  # without importing torch
from _sandbox import launching, reports
from _sandbox.caches import shared_caches
from _sandbox.spec import Sandbox

scratch = Path(sys.argv[1])
(scratch / "root").mkdir(parents=True)
for name in reports.FOLDERS:
    (scratch / name).mkdir()
caches = shared_caches(os.environ, str(Path.cwd()))
sandbox = Sandbox(str(scratch), str(scratch / "root"), "", [str(scratch)], caches, [], time.time_ns(), os.getpid())
status = launching.start(sandbox, sys.argv[2:], os.environ, Path.cwd(), sys.stdout.fileno()).wait()
print(*map(json.dumps, reports.collect(str(scratch))), sep="\n", end="", file=sys.stderr)
sys.exit(status)
