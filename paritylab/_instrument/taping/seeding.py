"""Seeds for a script that sets none, so that its runs can be compared. One that seeds itself overrides them."""

import multiprocessing
import os
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from paritylab._instrument.action import Action
from paritylab._instrument.patches import Handler, Patch, Patches

SEED = 0x70A217
"""Rank 0's, and a single process's. It is unusual, so that a script's own seed can be told from it."""
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


def _likely_rank() -> int:
    """A script may build its model before it joins a process group."""
    given = next((os.environ[name] for name in _RANK_VARIABLES if os.environ.get(name, "").isdigit()), None)
    kind, _, number = multiprocessing.current_process().name.partition("-")
    if not given and kind == "SpawnProcess" and number.isdigit():
        return int(number) - 1
    return int(given or os.environ.get("SLURM_PROCID") or 0)  # last, since one task may start several ranks


class Seeds(Action):
    """Each rank gets its own seed, as in a real unseeded run. One seed for all would hide a missing broadcast."""

    def __init__(self, one_for_all: bool) -> None:
        self._one_for_all, self._process = one_for_all, os.getpid()
        self._seed = SEED + (0 if one_for_all else _likely_rank())
        self._came_late = False
        """The process drew numbers from another rank's seed, since it learned its rank only as it joined its group."""

    def begin(self, patches: Patches) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self._seed)
        self._unused = torch.get_rng_state()
        if not self._one_for_all and dist.is_available():
            patches.around(Patch.JOIN_GROUP, self._join)

    def _join(self, original: Handler, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        guess, right = self._seed, SEED + dist.get_rank()
        # A rank that was forked from this process shares its generator in a real run too, so it keeps the seed.
        if os.getpid() == self._process and torch.initial_seed() == guess != right:
            self._seed, self._came_late = right, not torch.equal(torch.get_rng_state(), self._unused)
            torch.manual_seed(right)
            if random.getstate() == random.Random(guess).getstate():  # otherwise the script has seeded or used it
                random.seed(right)
            if np.array_equal(np.random.get_state()[1], np.random.RandomState(guess).get_state()[1]):  # type: ignore[index]
                np.random.seed(right)

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        notes = {"one_seed": self._one_for_all, "seeded_late": self._came_late}
        return notes | {"seeds_itself": torch.initial_seed() != self._seed} if opening else {}
