"""Ends many forking jobs, each at a random moment: `ending_at_random.py SCRATCH COUNT`. Prints how many ended."""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "paritylab"))  # without importing torch
from _sandbox import reports
from _sandbox.spec import Sandbox
from _sandbox.supervisor import enter

scratch, fork = Path(sys.argv[1]), multiprocessing.get_context("fork")
(scratch / "root").mkdir(parents=True)
for name in reports.FOLDERS:
    (scratch / name).mkdir()
sandbox = Sandbox(str(scratch), str(scratch / "root"), "", [str(scratch)], [], [], time.time_ns(), os.getpid())
reading, writing = os.pipe()


def job():
    enter(sandbox)
    os.write(writing, b"!")
    for _ in range(3):
        os.fork()
    time.sleep(600)


ended = 0
while ended < int(sys.argv[2]):
    (supervisor := fork.Process(target=job)).start()
    os.read(reading, 1)
    time.sleep(random.uniform(0, 0.002))
    supervisor.terminate()
    supervisor.join(60)
    if supervisor.is_alive():
        supervisor.kill()
        break
    ended += 1
print(ended)
