"""Running a recipe as if it were somebody's script: a job of its own, seen only through torch's global hooks."""

import multiprocessing
import os
import pickle
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from cases.forked import Forked, use_server
from paritylab._api.scripts import launch_jobs, recipe_job
from paritylab._backends.in_process.feed import Batches, Feed
from paritylab._backends.in_process.recipe_side import RecipeSide
from paritylab._backends.in_process.trainer import group_size
from paritylab._backends.jobs.solo import SIDE, RecipeCommand, run_ranks
from paritylab._core.world import World
from paritylab._instrument.starting import start_taping
from paritylab._launch.settings import Settings
from paritylab._launch.worker import configured, join_group
from paritylab._result import About
from paritylab._sandbox.supervisor import enter

use_server("cases.faults")
_SPARE_STEPS = 20
"""A script does not know when it will be stopped."""


def _rank(job, rank, scratch):
    with configured(job, rank):
        if job.placement.backend:
            join_group(job, rank, scratch)
        world = World(rank, job.placement.ranks, job.placement.devices[rank], scratch)
        side = RecipeSide(SIDE, job.recipes[SIDE], Batches(world))
        feed, resumed = Feed(pickle.loads(job.data[SIDE]), side.recipe.seed), side.recipe.resume

        def train(steps):
            with world.narrowed(group_size(side.engine)):
                for step in steps if side.trainer else ():
                    side.trainer.own_backward(step, feed.fetch(step), traced=False)
                    side.trainer.own_update(step)

        watcher = None if resumed else start_taping()
        side.build()
        side.finish_building("")
        if resumed:  # as after a restart, only the resumed job is watched
            train(range(resumed.at))
            watcher = start_taping()
            side.save_and_load(resumed.at)
        train(range(resumed.at if resumed else 0, job.settings.steps + _SPARE_STEPS))
        watcher.close()


def _job(job, variables, output, sandbox):
    os.setsid()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    enter(sandbox)
    os.environ.update(variables)
    scratch, fork = Path(variables["PARITYLAB_RECORD_STATUS"]), multiprocessing.get_context("fork")
    sys.exit(run_ranks([fork.Process(target=_rank, args=(job, rank, scratch)) for rank in range(job.placement.ranks)]))


class _Launcher(RecipeCommand):
    def __init__(self, recipe, settings):
        super().__init__(recipe_job(recipe, "recipe", settings), recipe)

    def start(self, variables, output, sandbox):
        with Connection(os.dup(output)) as end:
            return Forked(target=_job, args=(self._job, variables, end, sandbox)).started()


def check_of(reference, candidate, steps):
    settings = Settings(steps=steps, device="cpu", drift=False, timeout=60)
    given = {"reference": _Launcher(reference, settings), "candidate": _Launcher(candidate, settings)}
    about = About(steps=steps)
    return launch_jobs({}, given, about, settings).wait()
