"""Running one recipe on its own under the recorder, as if it were somebody's script."""

import os
import tempfile
import warnings
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

import paritylab
from cases.forked import SERVER, use_server
from paritylab._backends.in_process.feed import Batches, Feed
from paritylab._backends.in_process.recipe_side import RecipeSide
from paritylab._backends.in_process.trainer import group_size
from paritylab._core.world import World

use_server("cases.faults", "pandas")


def _train(pickled, steps, rank, size, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    recipe = cloudpickle.loads(pickled)
    if any(map(group_size, recipe.engines)):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}.store", size), rank=rank, world_size=size)
    world = World(rank, size, ("cpu", "cpu"), Path(folder).parent)
    side = RecipeSide("run", pickled, Batches(world))
    side.build()
    side.finish_building("")
    feed, resumed = Feed(recipe.data, recipe.seed), recipe.resume.at if recipe.resume else 0

    def train(steps):
        for step in steps:
            side.trainer.own_backward(step, feed.fetch(step), traced=False)
            side.trainer.own_update(step)

    if resumed:  # as after a restart, the recording begins with the resumed job
        train(range(resumed))
        side.save_and_load(resumed)
    if side.trainer:
        wrapped = side.trainer.wrapped
        # OffloadModel renames parameters, and the recorder is then given the model that it was made from.
        model = wrapped.reader.model if side.engine.places_model else wrapped.module
        with world.narrowed(group_size(side.engine)), paritylab.record(folder, model):
            train(range(resumed, steps))
    world.gather(None)


def diff_of(reference, candidate, steps):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, side) for side in ("reference", "candidate")]
        for recipe, folder in zip((reference, candidate), folders):
            size = max(engine.ranks for engine in recipe.engines)
            ranks = [
                SERVER.Process(target=_train, args=(cloudpickle.dumps(recipe), steps, rank, size, folder))
                for rank in range(size)
            ]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(120)
                rank.kill()
        return paritylab.diff(*folders)
