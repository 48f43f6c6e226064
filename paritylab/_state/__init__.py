"""Reading one rank's share of the training state under the original names, with no collective call."""

from paritylab._state.keyed import Shards, cloned, read_buffers, read_gradients, read_parameters, read_state
from paritylab._state.names import is_a, original_name, renamed, unwrapped, wrapper_prefix
from paritylab._state.optimizers import held_by, members_of
from paritylab._state.reader import StateReader
from paritylab._state.shards import Region, Shard, shard_of
