"""Giving a follower the batches that the leader's DataLoaders drew, dealt out again to its own ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paritylab._core import map_tensors, named_tensors
from paritylab._core.torch_private import dataset_of
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler, Patch, Patches
from paritylab._instrument.taping.follower import Follower
from paritylab._instrument.taping.writer import TapeWriter
from paritylab._store import tensor_files


def _with_rows(batch: Any) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in named_tensors(batch).items() if tensor.dim()}


def _patch_loaders(job: Observer, patches: Patches, exchange: Callable[[str, Any], Any]) -> None:
    """`exchange(stream, batch)` returns the batch that the script gets.

    Streams are named by their dataset's length, not by their order, since only one job may have a validation loader.
    """
    names, sizes = dict[int, tuple[Any, str]](), Counter[int]()

    def next_batch(original: Handler, iterator: Any) -> Any:
        batches, dataset = [original(iterator)], dataset_of(iterator)
        if id(dataset) not in names:
            size = len(dataset) if hasattr(dataset, "__len__") else 0
            names[id(dataset)] = dataset, f"{size}.{sizes[size]}"
            sizes[size] += 1
        job.guarded(lambda: batches.append(exchange(names[id(dataset)][1], batches[0])))
        return batches[-1]

    patches.around(Patch.NEXT_BATCH, next_batch)


class StoreBatches(Action):
    def __init__(self, job: Observer, writer: TapeWriter) -> None:
        self._job, self._writer, self._counts = job, writer, Counter[str]()

    def begin(self, patches: Patches) -> None:
        _patch_loaders(self._job, patches, self._store)

    def _store(self, stream: str, batch: Any) -> Any:
        self._writer.open()
        self._writer.files.batch(stream, self._counts[stream], {k: v.cpu() for k, v in _with_rows(batch).items()})
        self._counts[stream] += 1
        return batch


class TakeBatches(Action):
    """The leader's batches make one stream of rows, rank after rank, which this job's ranks cut up again."""

    def __init__(self, job: Observer, follower: Follower) -> None:
        self._job, self._follower, self._counts = job, follower, Counter[str]()
        self._rows: dict[str, list[dict[str, Tensor]]] = defaultdict(list)
        self.has_replaced = False

    def begin(self, patches: Patches) -> None:
        _patch_loaders(self._job, patches, self._replace)

    def _take(self, stream: str, count: int) -> list[dict[str, Tensor]]:
        rows = self._rows[stream]
        while len(rows) < count and (paths := self._follower.leader.batches(stream, self._counts[stream])):
            self._counts[stream] += 1
            for path in {path.read_bytes(): path for path in paths}.values():  # tensor-parallel ranks share a batch
                tensors = tensor_files.load(path)
                rows += [dict(zip(tensors, row)) for row in zip(*tensors.values())]
        self._rows[stream] = rows[count:]
        return rows[:count]

    def _replace(self, stream: str, batch: Any) -> Any:
        own, (rank, ranks) = _with_rows(batch), rank_and_size()
        count = len(next(iter(own.values()), ()))
        rows = self._take(stream, count * ranks)
        if not count or len(rows) < count * ranks:  # it has fetched ahead, beyond the tape's end
            return batch
        rows = rows[rank * count : (rank + 1) * count]
        if any(row.keys() != own.keys() or any(row[name].shape != rows[0][name].shape for name in own) for row in rows):
            return batch  # calls.py may still replay it, and otherwise says why not
        self.has_replaced = True
        taped = {id(tensor): torch.stack([row[name] for row in rows]).to(tensor) for name, tensor in own.items()}
        return map_tensors(lambda tensor: taped.get(id(tensor), tensor), batch)
