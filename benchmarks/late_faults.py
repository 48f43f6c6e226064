"""Small faults that begin at step 500, and a test of sensitivity() by planting faults of the size that it gives.

python benchmarks/late_faults.py
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import torch
from cases.families import FAMILIES

import paritylab
from paritylab.examples import plant

ONSET = 500
LATE = [("fp32", 1.001), ("bf16", 1.05), ("bf16", 1.01)]
FAULT_FOR = {"any_error": "noisy-gradient", "scale_error": "scaled-gradient"}
ABOVE = 1.25


def late(family, precision, ratio, seed):
    reference = family.recipe(seed, "adamw")
    candidate = reference.replace(precision=precision, microbatches=2)
    faulty = plant(candidate, "scaled-gradient", tensor=family.weight, step=ONSET, size=ratio)
    first = paritylab.compare(reference, faulty, ONSET + 20, device="cpu", stop_at_first=True).first
    found = first and f"onset {first.step}, detected at {first.detected_at}, {first.tensor}"
    return f"{family.name}, {precision}, times {ratio}: {found or 'not found'}"


def confirmed(family, precision, other_kernel, seed):
    """Whether a fault a quarter above each figure is caught at the step at which it is planted."""
    reference = family.recipe(seed, "adamw")
    model = family.recipe(seed, "adamw", other_kernel=other_kernel).model
    candidate = reference.replace(precision=precision, microbatches=2, model=model)
    figures = paritylab.compare(reference, candidate, 10, device="cpu").sensitivity()
    caught = []
    for tensor in (family.weight, "stem.weight", "mix1.bias"):
        for column, fault in FAULT_FOR.items():
            size = ABOVE * figures.loc[tensor, column] + (column == "scale_error")
            faulty = plant(candidate, fault, tensor=tensor, step=6, size=size)
            first = paritylab.compare(reference, faulty, 7, device="cpu").first
            caught.append(first is not None and first.tensor == tensor)
    return caught


def main(seed):
    torch.set_num_threads(1)
    families = [family for family in FAMILIES if family.held_out]
    with ThreadPoolExecutor(2) as pool:
        for line in pool.map(
            lambda trial: late(*trial, seed), [(family, *case) for family in families for case in LATE]
        ):
            print(line, flush=True)
        trials = [
            (family, precision, other)
            for family in families
            for precision in ("fp32", "bf16")
            for other in (False, True)
        ]
        caught = [each for results in pool.map(lambda trial: confirmed(*trial, seed), trials) for each in results]
    print(f"faults at {ABOVE} times the stated sensitivity: {sum(caught)} of {len(caught)} caught at once")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=300)
    main(parser.parse_args().seed)
