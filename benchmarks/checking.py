"""What `check` costs in time, memory and disk, beside its two scripts. Run it on an idle machine.

python benchmarks/checking.py [--parts small large scaling disk device] [--rounds 3]

The script is cases/transformer.py. Its healthy variant takes each batch in two halves.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

SCRIPT = Path(__file__).parent / "cases/transformer.py"
SMALL, LARGE = "--layers=50 --width=64 --rows=4", "--layers=24 --width=1024"


class Cost(NamedTuple):
    wall: float
    cpu: float
    memory: int
    """The peak of all its processes' resident memory."""
    disk: int
    output: str

    @property
    def parameters(self):
        return int(re.search(r"(\d+) parameters", self.output)[1])


def _size(folder):
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += Path(parent, name).lstat().st_size
    return size


def measured(command, folder=None):
    """With a `folder`, its peak size is measured too, which takes time."""
    spent = lambda: sum(psutil.Process().cpu_times()[2:4])
    began, before, memory, disk = time.perf_counter(), spent(), 0, 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = max(memory, sum(each.memory_info().rss for each in psutil.Process().children(recursive=True)))
            disk = max(disk, _size(folder)) if folder else 0
            time.sleep(0.01 if folder else 0.1)
        output.seek(0)
        cost = Cost(time.perf_counter() - began, spent() - before, memory, disk, output.read())
    if process.returncode:
        raise RuntimeError(cost.output)
    return cost


def script(flags, steps):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    words = [word for word in flags.split() if word != "on-2-ranks"]
    return [sys.executable, *launcher * ("on-2-ranks" in flags), str(SCRIPT), f"--steps={steps}", *words]


def checked(flags, other, steps, **settings):
    sides = ", ".join(f"paritylab.Script({script(each, steps + 1)!r})" for each in (flags, f"{flags} {other}"))
    code = "import logging, paritylab; logging.basicConfig(level=logging.INFO); "
    code += f"r = paritylab.compare({sides}, {steps}, **{settings!r}); "
    code += "assert r.ok, r; print(r.verdict, r.environment['runs'])"
    return measured([sys.executable, "-c", code], settings.get("workdir"))


def time_of(flags, steps, rounds, candidates):
    for name, other in candidates.items():
        ratios = []
        for _ in range(rounds):  # in turns, so that a change in the machine's speed meets both
            bare, cost = (
                [measured(script(f"{flags} {each}", steps)) for each in ("", other)],
                checked(flags, other, steps),
            )
            walls, cpus, memories, *_ = zip(*bare)
            ratios.append((cost.wall / sum(walls), cost.cpu / sum(cpus), cost.memory / max(memories)))
        wall, cpu, memory = map(statistics.median, zip(*ratios))
        alone = f"{bare[0].output.strip()}, {steps} steps, alone {sum(walls):.0f} s and {max(memories) / 1e9:.2f} GB"
        told = cost.output.splitlines()[-1]
        print(f"{name}: time {wall:.2f}, CPU time {cpu:.2f}, memory {memory:.2f} ({told}; {alone})", flush=True)


def small_part(options):
    time_of(SMALL, 50, options.rounds, {"small, the same script": "", "small, two microbatches": "--parts=2"})


def large_part(options):
    time_of(LARGE, 5, 1, {"large, two microbatches": "--parts=2"})


def scaling_part(options):
    for label, (less, fewer), (more, steps) in (
        ("steps", ("--layers=5 --width=64", 20), ("--layers=5 --width=64", 200)),
        ("tensors", ("--layers=16 --width=64", 10), ("--layers=165 --width=64", 10)),
        ("parameters", ("--layers=4 --width=320", 5), ("--layers=4 --width=1088", 5)),
    ):
        low, high = checked(less, "--parts=2", fewer), checked(more, "--parts=2", steps)
        print(f"ten times the {label}: {high.wall / low.wall:.1f}x the time, {high.cpu / low.cpu:.1f}x the CPU time")


def disk_part(options):
    flags, steps = "--layers=4 --width=384", 20
    copy = 4 * measured(script(flags, 0)).parameters
    for other in ("--parts=2", "on-2-ranks", "on-2-ranks --fsdp", "--parts=2 --bf16", "--parts=2 --fused"):
        with tempfile.TemporaryDirectory() as folder:
            cost = checked(flags, other, steps, workdir=folder)
        foreseen = ", ".join(dict.fromkeys(re.findall(r"will take about (.*) in ", cost.output)))
        told = f"{cost.disk / 1e6:.0f} MB, foreseen as {foreseen}; {cost.output.splitlines()[-1]}"
        print(f"{other}: {cost.disk / copy / steps:.2f} copies of the parameters a step ({told})", flush=True)


def simulated_counts(output):
    return [json.loads(line) for line in re.findall(r"^SIMULATED (.*)", output, re.MULTILINE)]


def device_part(options):
    flags, steps = "--simulated --layers=4 --width=384 --rows=2", 20
    bare = {other: measured(script(f"{flags} {other}", steps)) for other in ("", "--parts=2")}
    with tempfile.TemporaryDirectory() as folder:
        checked(flags, "--parts=2", steps, keep_files=folder)
        for log in sorted(Path(folder).glob("*/output.log")):
            alone = bare["--parts=2" * ("candidate" in log.parent.name)]
            last, unwatched = (simulated_counts(output)[-1] for output in (log.read_text(), alone.output))
            sent = last["downloaded"] / (4 * alone.parameters) / last["step"]
            told = f"peak memory {last['peak'] / unwatched['peak']:.3f}, {sent:.2f} copies a step to the host"
            print(f"{log.parent.name}, on the SIMULATED device: {told}", flush=True)


PARTS = {"small": small_part, "large": large_part, "scaling": scaling_part, "disk": disk_part, "device": device_part}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for part in given.parts:
        PARTS[part](given)
