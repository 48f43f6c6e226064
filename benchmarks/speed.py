"""What a whole comparison costs, as a ratio to the check that people write by hand. Run it on an idle machine.

python benchmarks/speed.py [--device cuda] [--parts runs start scaling] [--cases fp32 relu] [--rounds 3]
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from by_hand import Loop, check_by_hand

import paritylab
from paritylab import examples
from paritylab.engines import DDP, FSDP2

STEPS = 20


@dataclass(frozen=True)
class Case:
    activation: type = torch.nn.GELU
    precision: str = "fp32"
    microbatches: int = 2
    ranks: int = 1
    upcast: bool = True
    size: tuple = (4, 256, 8, 64)
    """Layers, width, rows and context."""

    @property
    def reference(self):
        layers, width, rows, context = self.size
        recipe = examples.gpt(layers=layers, width=width, rows=rows, context=context, activation=self.activation)
        return recipe.replace(precision=self.precision)

    def pair(self):
        reference = self.reference
        split = {"engine": FSDP2(world_size=self.ranks)} if self.ranks > 1 else {"microbatches": self.microbatches}
        return reference, reference.replace(**split)


CASES = {
    "identical": Case(microbatches=1),
    "fp32": Case(),
    "relu": Case(activation=torch.nn.ReLU),
    "bf16": Case(precision="bf16", size=(2, 128, 4, 32)),  # CPUs without bf16 units are very slow at it
    "bf16-no-upcast": Case(precision="bf16", size=(2, 128, 4, 32), upcast=False),
    "fsdp2": Case(ranks=2, microbatches=1),
}


def rank_by_hand(case, device, rank, store, threads):
    torch.set_num_threads(threads)
    if case.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.FileStore(store, case.ranks), rank=rank, world_size=case.ranks)
    own = f"cuda:{rank}" if device == "cuda" else device
    reference = Loop(case.reference, own) if rank == 0 else None
    check_by_hand(reference, Loop(case.reference, own, case.microbatches, sharded=case.ranks > 1), STEPS)


def seconds_by_hand(case, device, processes):
    """Like paritylab's workers, its processes are forked from a warm server and build their own models."""
    began, threads = time.perf_counter(), max(1, torch.get_num_threads() // case.ranks)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            processes.Process(target=rank_by_hand, args=(case, device, rank, f"{folder}/store", threads))
            for rank in range(case.ranks)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            if rank.exitcode:
                raise RuntimeError("The check by hand failed.")
    return time.perf_counter() - began


def seconds_compared(case, device, drift):
    began = time.perf_counter()
    result = paritylab.compare(*case.pair(), STEPS, device=device, drift=drift, upcast=case.upcast)
    if not result.ok:
        raise RuntimeError(result.summary)
    return time.perf_counter() - began


def runs_part(options):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["__main__", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
    )
    warm_up = Case(size=(1, 16, 2, 8))
    seconds_by_hand(warm_up, options.device, processes), seconds_compared(warm_up, options.device, True)
    for name in options.cases:
        case, rounds = CASES[name], []
        if options.device == "cuda" and case.ranks > torch.cuda.device_count():
            print(f"{name}: skipped, since the check by hand needs a GPU for each rank")
            continue
        for _ in range(options.rounds):  # in turns, so that a change in the machine's speed meets all three
            ours = [seconds_compared(case, options.device, drift) for drift in (True, False)]
            by_hand = seconds_by_hand(case, options.device, processes)
            rounds.append([by_hand, *(seconds / by_hand for seconds in ours)])
        by_hand, anchored, without_drift = (statistics.median(column) for column in zip(*rounds))
        print(
            f"{name}: {anchored:.2f}x, and {without_drift:.2f}x with drift=False, of {by_hand:.1f} s by hand",
            flush=True,
        )


def first_step_seconds(reference, candidate, device):
    began, arrived = time.perf_counter(), []
    run = paritylab.start(reference, candidate, 2, device=device)
    run.watch(lambda run: run.steps_done and arrived.append(time.perf_counter()))
    run.wait()
    return arrived[0] - began


def start_part(options):
    candidate = examples.gpt().replace(engine=FSDP2())
    for label, reference in (("DDP", examples.gpt().replace(engine=DDP())), ("Plain", examples.gpt())):
        waits = [first_step_seconds(reference, candidate, options.device) for _ in range(4)][1:]
        print(f"first step of the small GPT, FSDP2 against {label}, once warm: {statistics.median(waits):.2f} s")
    code = (
        "import time, torch, IPython; shell = IPython.InteractiveShell.instance(); began = time.perf_counter(); "
        "shell.run_line_magic('load_ext', 'paritylab'); print(time.perf_counter() - began)"
    )
    loads = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"%load_ext paritylab after importing torch: {statistics.median(loads):.2f} s")


def scaling_part(options):
    def seconds(layers=10, width=64, steps=20):
        recipe = paritylab.Recipe(
            model=lambda: torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))),
            data=lambda step: torch.randn(8, width),
            loss=lambda model, batch: (model(batch) - batch).square().mean(),
            optimizer=lambda model: torch.optim.AdamW(model.parameters()),
        )
        began = time.perf_counter()
        paritylab.compare(recipe, recipe.replace(microbatches=2), steps, device=options.device)
        return time.perf_counter() - began

    seconds(steps=3)
    for label, small, large in (
        ("steps", {"steps": 30}, {"steps": 300}),
        ("tensors", {"layers": 10}, {"layers": 100}),
        ("parameters", {"width": 300}, {"width": 949}),
    ):
        print(f"ten times the {label}: {seconds(**large) / seconds(**small):.1f}x the time")


PARTS = {"runs": runs_part, "start": start_part, "scaling": scaling_part}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for part in given.parts:
        PARTS[part](given)
