"""Runs a command in a private view, with no training: `in_sandbox.py SCRATCH COMMAND...`. Reports go to stderr."""

import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "paritylab"))  # without importing torch
from _sandbox import launching
from _sandbox.caches import shared_caches
from _sandbox.supervisor import Sandbox

scratch = Path(sys.argv[1])
(scratch / "root").mkdir(parents=True)
os.mkfifo(scratch / "pipe")
pipe = os.open(scratch / "pipe", os.O_RDWR | os.O_NONBLOCK)
caches = shared_caches(os.environ, str(Path.cwd()))
sandbox = Sandbox({"/": str(scratch / "root")}, [str(scratch)], caches, [], str(scratch / "pipe"), time.time_ns())
status = launching.start(sandbox, sys.argv[2:], os.environ, Path.cwd(), sys.stdout.fileno()).wait()
sys.stderr.write(os.read(pipe, 2**16).decode())
sys.exit(status)
