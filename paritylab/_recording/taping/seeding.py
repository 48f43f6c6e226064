"""Seeds for a script that sets none, so that its runs can be compared. One that seeds itself overrides them."""

import functools
import multiprocessing
import os
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

SEED = 0x70A217
"""Rank 0's, and a single process's. It is unusual, so that a script's own seed can be told from it."""
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


def _likely_rank() -> int:
    """A script may build its model before it joins a process group."""
    given = next((os.environ[name] for name in _RANK_VARIABLES if os.environ.get(name, "").isdigit()), None)
    kind, _, number = multiprocessing.current_process().name.partition("-")
    return int(given) if given else int(number) - 1 if kind == "SpawnProcess" and number.isdigit() else 0


class Seeds:
    """Each rank gets its own, since unseeded ranks differ in a real run. One seed would hide a missing broadcast."""

    def __init__(self, one_for_all: bool) -> None:
        self.came_late = False
        """It drew numbers from another rank's seed, since its rank became known only as it joined its group."""
        self._seed = SEED + (0 if one_for_all else _likely_rank())
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self._seed)
        if not one_for_all and dist.is_available():
            self._correct_on_joining(os.getpid())

    def _correct_on_joining(self, process: int) -> None:
        original, unused, guess = dist.init_process_group, torch.get_rng_state(), self._seed

        @functools.wraps(original)
        def join(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            # A rank that was forked from this process shares its generator in a real run too.
            if os.getpid() == process and self.given is not None and self._seed != SEED + dist.get_rank():
                self.came_late = not torch.equal(torch.get_rng_state(), unused)
                self._seed = SEED + dist.get_rank()
                torch.manual_seed(self._seed)
                if random.getstate() == random.Random(guess).getstate():  # else the script has seeded or used it
                    random.seed(self._seed)
                if np.array_equal(np.random.get_state()[1], np.random.RandomState(guess).get_state()[1]):  # type: ignore[index]
                    np.random.seed(self._seed)

        dist.init_process_group = join

    @property
    def given(self) -> int | None:
        """None if the script has seeded torch itself."""
        return self._seed if torch.initial_seed() == self._seed else None
