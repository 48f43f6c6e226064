"""What recording costs on the 3.4M-parameter GPT: python benchmarks/recording.py [--device cuda]"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from speed import Loop, recipe_for

import paritylab

ROUNDS, STEPS = 30, 2


def step_seconds(loop):
    stamps = []
    for step in range(STEPS + 1):
        loop.step(step)
        stamps.append(time.perf_counter())
    return statistics.median(after - before for before, after in zip(stamps, stamps[1:]))  # noqa: RUF007


def main(device):
    loop, bare, recorded = Loop(recipe_for("gpt"), device), [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(ROUNDS):  # in turns, so that a change in the machine's speed meets both
            bare.append(step_seconds(loop))
            with paritylab.record(folder, overwrite=True):
                recorded.append(step_seconds(loop))
        size = sum(path.stat().st_size for path in Path(folder).iterdir()) / (STEPS + 1)  # with the start
    ratios = sorted(ours / theirs for ours, theirs in zip(recorded, bare))
    print(f"a bare step takes {statistics.median(bare) * 1e3:.0f} ms")
    print(
        f"recording: {statistics.median(ratios):.3f}x (quartiles {ratios[ROUNDS // 4]:.2f} and "
        f"{ratios[-ROUNDS // 4]:.2f}), {size / 1e6:.2f} MB a step"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    main(parser.parse_args().device)
