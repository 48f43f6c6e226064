"""A reader's shards under typed keys."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from paritylab._core import Key, Kind
from paritylab._core.torch_private import uncompiled
from paritylab._state.reader import StateReader
from paritylab._state.shards import Shard

Shards = dict[Key, Shard]


def _dense(shard: Shard) -> Shard:
    return Shard(shard.values.to_dense(), shard.region) if shard.values.is_sparse else shard


def read_buffers(reader: StateReader) -> Shards:
    return {Key(Kind.BUFFER, name): _dense(shard) for name, shard in reader.buffers().items()}


def read_parameters(reader: StateReader) -> Shards:
    return {Key(Kind.PARAMETER, name): _dense(shard) for name, shard in reader.parameters().items()}


def read_state(reader: StateReader) -> Shards:
    """Views of the optimizer's state, the parameters and the buffers."""
    with reader.unchanged():
        entries = {Key(Kind.OPTIMIZER, *name): _dense(shard) for name, shard in reader.optimizer_state().items()}
        return entries | read_parameters(reader) | read_buffers(reader)


def read_gradients(reader: StateReader, kind: Kind = Kind.GRADIENT) -> Shards:
    """Views, which clipping and some optimizers change in place."""
    return {Key(kind, name): _dense(shard) for name, shard in reader.gradients().items()}


def cloned(shards: Shards) -> Shards:
    return {key: Shard(values.clone(), region) for key, (values, region) in shards.items()}


@dataclass
class GradientOrder:
    """The order in which autograd delivers gradients. Of several that depart at once, a finding names the first."""

    names: list[str] | None = None

    @contextlib.contextmanager
    def noting(self, reader: StateReader) -> Iterator[None]:
        """Surround a backward pass with this. Only the first pass is hooked."""
        slots = reader.slots() if self.names is None else ()
        self.names = names = self.names or []
        with contextlib.ExitStack() as hooks:
            for slot in (s for s in slots if s.offset is None and s.holder.requires_grad and s.holder.is_leaf):
                note = uncompiled(lambda _, name=slot.name: names.append(name))
                hooks.callback(slot.holder.register_post_accumulate_grad_hook(note).remove)
            yield

    def sorted(self, keys: Iterable[Key]) -> list[Key]:
        """Gradients that were not seen to arrive, as under FSDP, come last and keep their order."""
        places = {name: place for place, name in enumerate(self.names or ())}
        return sorted(keys, key=lambda key: places.get(key.name, len(self.names or ())))
