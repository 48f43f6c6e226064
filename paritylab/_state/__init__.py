"""Reading one rank's share of the training state under the original names, with no collective call."""

from paritylab._state.names import original_name, unwrapped
from paritylab._state.reader import StateReader
from paritylab._state.shards import Region, Shard

__all__ = ["Region", "Shard", "StateReader", "original_name", "unwrapped"]
