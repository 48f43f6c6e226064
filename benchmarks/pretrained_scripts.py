"""Pretrained SmolLM2-135M as a script, in bf16 under FSDP2: healthy, and with 0.5% in one gradient.

python benchmarks/pretrained_scripts.py
"""

import sys
import time
from pathlib import Path

import paritylab

SCRIPT, STEPS = Path(__file__).parent / "cases/finetune.py", 3
EXPECTED = {"healthy": None, "faulty": (1, "model.layers.15.mlp.down_proj.weight")}
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def is_right(run):
    began, sides = time.perf_counter(), ([sys.executable, SCRIPT], [*TORCHRUN, SCRIPT, run])
    result = paritylab.compare(*map(paritylab.Script, sides), STEPS, timeout=1800)
    found = result.first and (result.first.step, result.first.tensor)
    print(f"{run}, in {time.perf_counter() - began:.0f} s with runs of the {result.environment['runs']}:\n{result}")
    return found == EXPECTED[run] and result.upcast == "fp32" and result.verdict != "inconclusive"


if __name__ == "__main__":
    sys.exit(not all([is_right(run) for run in sys.argv[1:] or EXPECTED]))
