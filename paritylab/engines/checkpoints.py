"""The checkpoint that engines exchange on resume: a full state dict, with optimizer state keyed by parameter name."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from paritylab._core.torch_private import own_parameters
from paritylab._state import StateReader, is_a, shard_of
from paritylab._state.names import OUTSIDE

_FILE = "checkpoint.pt"


def _names_by_position(reader: StateReader, optimizer: Optimizer) -> list[str]:
    names = {id(slot.holder): slot.name for slot in reader.slots()}
    return [names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]


def _rekeyed(state: dict[str, Any], keys: dict[Any, Any]) -> dict[str, Any]:
    return {
        "state": {keys[key]: entry for key, entry in state["state"].items() if key in keys and entry},
        "param_groups": [group | {"params": [keys[key] for key in group["params"]]} for group in state["param_groups"]],
    }


@contextlib.contextmanager
def with_outside_parameters(model: nn.Module, reader: StateReader) -> Iterator[None]:
    """Lend the model the parameters that only the optimizer holds, so that state dicts have them under their names."""
    if not (outside := reader.outside()):
        yield
        return
    holder = nn.Module()
    own_parameters(holder).update({str(index): p for index, p in enumerate(outside)})
    model.add_module(OUTSIDE, holder)
    try:
        yield
    finally:
        delattr(model, OUTSIDE)


def write_plain(folder: Path, reader: StateReader, optimizer: Optimizer) -> None:
    names = dict(enumerate(_names_by_position(reader, optimizer)))
    with with_outside_parameters(reader.model, reader):
        model_state = reader.model.state_dict()
    torch.save({"model": model_state, "optimizer": _rekeyed(optimizer.state_dict(), names)}, folder / _FILE)


def read_plain(folder: Path, reader: StateReader, optimizer: Optimizer) -> None:
    saved = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    positions = {name: position for position, name in enumerate(_names_by_position(reader, optimizer))}
    with with_outside_parameters(reader.model, reader):
        reader.model.load_state_dict(saved["model"])
    optimizer.load_state_dict(_rekeyed(saved["optimizer"], positions))


def write_distributed(folder: Path, module: nn.Module, optimizer: Optimizer) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    options = StateDictOptions(full_state_dict=True)
    model_state, optimizer_state = get_state_dict(module, optimizer, options=options)
    if dist.get_rank() == 0:
        torch.save({"model": model_state, "optimizer": optimizer_state}, folder / _FILE)


def read_flat(folder: Path, module: nn.Module, optimizer: Optimizer) -> None:
    """Load a checkpoint into FSDP1, which cuts its own shards from whole tensors."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

    saved = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    set_state_dict(
        module,
        optimizer,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=StateDictOptions(full_state_dict=True, strict=False),  # unused parameters have no state
    )


def read_distributed(folder: Path, module: nn.Module, optimizer: Optimizer) -> None:
    """For DTensors. The shards are cut here, since torch's `full_state_dict` fails on tensors that lie on two devices,
    on strided shards of uneven size and on an optimizer without state."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    saved = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    model_layout, optimizer_layout = get_state_dict(module, optimizer)
    set_state_dict(
        module,
        optimizer,
        model_state_dict=_sharded_like(model_layout, saved["model"]),
        optim_state_dict=_sharded_like(optimizer_layout, saved["optimizer"]),
        options=StateDictOptions(strict=False),
    )


def _sharded_like(layout: Any, whole: Any) -> Any:
    if isinstance(whole, dict) and isinstance(layout, dict):
        return {key: _sharded_like(layout.get(key), entry) for key, entry in whole.items()}
    if not is_a(layout, "DTensor"):
        return whole
    values, region = shard_of(sharded := torch.empty_like(layout))
    values.copy_(region.of(whole))
    return sharded
