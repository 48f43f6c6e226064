"""A reader's shards under typed keys."""

from paritylab._core import Key, Kind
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
