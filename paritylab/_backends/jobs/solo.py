"""A recipe as a job: `python -m paritylab._backends.jobs.solo FILE` trains it on its ranks, with no other side."""

import multiprocessing
import multiprocessing.connection
import pickle
import sys
from collections.abc import Collection, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from paritylab._backends.in_process.feed import Batches, Feed
from paritylab._backends.in_process.recipe_side import RecipeSide
from paritylab._backends.in_process.trainer import group_size
from paritylab._core import World, coarsest
from paritylab._core.secrets import secrets_in
from paritylab._launch.commands import Command, Process
from paritylab._launch.job import Job
from paritylab._launch.revisions import Overlay
from paritylab._launch.worker import configured, join_group
from paritylab._sandbox.spec import Sandbox
from paritylab.recipe import Recipe
from paritylab.script import Script

SIDE = "job"


class RecipeCommand:
    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._job, self.folder = job, Path(job.directory)
        self.secrets: Collection[str] = secrets_in((), job.environment)
        self.declared = coarsest("fp32", recipe.precision, recipe.engine.reduce_format)

    def overlay(self, folder: Path) -> Overlay:
        return {}

    def start(self, variables: dict[str, str], output: int, sandbox: Sandbox) -> Process:
        file = Path(variables["PARITYLAB_RECORD_STATUS"], "job.pickle")
        file.write_bytes(pickle.dumps(self._job))
        script = Script([sys.executable, "-m", __name__, file], self._job.environment, self._job.directory)
        return Command(script).start(variables, output, sandbox)


def train_alone(job: Job, world: World, *_: object) -> None:
    side = RecipeSide(SIDE, job.recipes[SIDE], Batches(world))
    side.build()
    side.finish_building("")
    assert side.trainer is not None
    feed = Feed(pickle.loads(job.data[SIDE]), side.recipe.seed)
    with world.narrowed(group_size(side.engine)):
        for step in range(job.settings.steps):
            side.trainer.own_backward(step, feed.fetch(step), traced=False)
            side.trainer.own_update(step)


def train_rank(job: Job, rank: int, scratch: Path) -> None:

    with configured(job, rank):
        if job.placement.backend:
            join_group(job, rank, scratch)
        train_alone(job, World(rank, job.placement.ranks, job.placement.devices[rank], scratch))


def run_ranks(ranks: Sequence[BaseProcess]) -> int:
    """Run the processes until all have ended or one has failed. Returns the exit status."""
    for rank in ranks:
        rank.start()
    while (alive := [rank for rank in ranks if rank.exitcode is None]) and not any(rank.exitcode for rank in ranks):
        multiprocessing.connection.wait([rank.sentinel for rank in alive])
    for rank in alive:
        rank.kill()
    return int(any(rank.exitcode for rank in ranks))


def train(job: Job, scratch: Path) -> int:
    sys.path[:] = job.import_path
    fork = multiprocessing.get_context("fork")
    return run_ranks([fork.Process(target=train_rank, args=(job, n, scratch)) for n in range(job.placement.ranks)])


if __name__ == "__main__":
    sys.exit(train(pickle.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[1]).parent))
