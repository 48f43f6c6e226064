"""Reading tensor subclasses, optimizers that hold others, and weights that are not in memory."""

import pytest
import torch
from torch import nn

from paritylab import ParityError
from paritylab._state import StateReader, read_state, shard_of


class Touchy(nn.Parameter):
    def cpu(self):
        raise AssertionError("its own method was called")

    detach = numpy = cpu


class Wrapper(torch.Tensor):
    def __new__(cls, shape, **parts):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        vars(wrapper).update(parts)
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("an operator was run on it")


def test_a_subclass_is_read_as_a_plain_tensor_on_the_same_memory():
    weight = Touchy(torch.arange(4.0))
    values = shard_of(weight).values
    assert type(values) is torch.Tensor and values.cpu().tolist() == [0, 1, 2, 3]
    assert values.data_ptr() == weight.data_ptr()


def test_a_wrapper_is_read_as_the_tensor_within():
    inner = torch.ones(2, 3)
    assert shard_of(Wrapper((2, 3), scale=torch.ones(()), inner=inner)).values is inner


def test_quantized_moments_are_read_as_their_parts():
    model = nn.Linear(4, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["mean"] = Wrapper(
        (2, 4), codes=torch.ones(2, 4, dtype=torch.uint8), scale=torch.ones(1)
    )
    reader = StateReader(model, optimizer)
    assert {key.label for key in read_state(reader)} == {"weight", "weight.mean:codes", "weight.mean:scale"}
    assert reader.quantized_state() == ["weight"]


def test_the_members_of_a_container_are_found_under_any_name():
    model = nn.Linear(4, 2)
    container = torch.optim.Optimizer(model.parameters(), {"lr": 9.0})
    container.by_name = {name: torch.optim.Adam([weight], 0.5) for name, weight in model.named_parameters()}
    model(torch.ones(4)).sum().backward()
    for member in container.by_name.values():
        member.step()
    reader = StateReader(model, container)
    assert {("weight", "exp_avg"), ("bias", "exp_avg")} <= reader.optimizer_state().keys()
    assert [settings["lr"] for settings in reader.settings().values()] == [0.5, 0.5]


def test_a_partition_that_deepspeed_has_swapped_to_disk_is_refused():
    """An imitation: real NVMe offload needs an operator that takes minutes to compile."""
    model = nn.Linear(4, 2, bias=False)
    model.weight.ds_id, model.weight.ds_tensor = 0, torch.empty(0)
    model.weight.ds_tensor.ds_numel = 8
    with pytest.raises(ParityError, match=r'on NVMe.*"device": "cpu"'):
        read_state(StateReader(model, torch.optim.SGD(model.parameters())))
