import copy

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW
from torch.optim.lr_scheduler import StepLR

from paritylab import RecipeError
from paritylab._backends.in_process.optimizing import build_optimizer, build_scheduler
from paritylab._state import StateReader
from paritylab._state.names import wrapper_prefix
from paritylab._state.optimizers import OptimizerList, needs_closure
from paritylab.examples import mlp


def layer():
    torch.manual_seed(0)
    return nn.Linear(3, 2)


def two(model):
    return [SGD([model.weight], lr=0.1, momentum=0.9), AdamW([model.bias], lr=0.01)]


def backward(model):
    model.zero_grad()
    (loss := model(torch.ones(1, 3)).square().sum()).backward()
    return loss


def train(model, *optimizers):
    backward(model)
    for optimizer in optimizers:
        optimizer.step()


def test_a_list_trains_saves_and_loads_as_its_members_would():
    by_hand, model, resumed = layer(), layer(), layer()
    members, joint, fresh = two(by_hand), OptimizerList(two(model)), OptimizerList(two(resumed))
    train(model, joint)
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(copy.deepcopy(joint.state_dict()))
    train(resumed, fresh)
    for _ in range(2):
        train(by_hand, *members)
    assert all(map(torch.equal, resumed.parameters(), by_hand.parameters()))


def test_the_reader_gives_the_members_own_state_and_groups_and_adds_none():
    model = layer()
    reader = StateReader(model, joint := OptimizerList(two(model)))
    assert not reader.optimizer_state() and not any(member.state for member in joint)
    reader.local_optimizer.state[model.bias]["mark"] = torch.ones(2)
    assert "mark" in joint[1].state[model.bias]
    joint.load_state_dict(OptimizerList(two(model)).state_dict())  # replaces the members' groups
    reader.optimizer.param_groups[1]["lr"] = 5.0
    assert joint[1].param_groups[0]["lr"] == reader.settings()["bias"]["lr"] == 5.0
    assert reader.optimizer_kind == "torch.optim.adamw.AdamW + torch.optim.sgd.SGD"


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (lambda optimizer: StepLR(optimizer, 1, 0.5), [0.05, 0.005]),
        (lambda optimizers: [StepLR(o, 1, gamma) for o, gamma in zip(optimizers, (0.5, 0.1))], [0.05, 0.001]),
        ([None, lambda optimizer: StepLR(optimizer, 1, 0.5)], [0.1, 0.005]),
    ],
)
def test_each_way_to_give_schedules(scheduler, rates):
    recipe, model = mlp().replace(optimizer=two, scheduler=scheduler), layer()
    schedule = build_scheduler(recipe, optimizer := build_optimizer(recipe, model))
    train(model, optimizer, schedule)
    assert [member.param_groups[0]["lr"] for member in optimizer] == pytest.approx(rates)
    fresh = build_scheduler(recipe, build_optimizer(recipe, model))
    fresh.load_state_dict(schedule.state_dict())
    assert fresh.state_dict() == schedule.state_dict()


def test_an_overflow_in_one_member_skips_them_all():
    model, scaler = layer(), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(1, 3)).sum()).backward()
    model.bias.grad[0] = torch.inf
    scaler.step(OptimizerList(two(model)))
    assert torch.equal(model.weight, layer().weight)


def test_a_closure_goes_to_the_members_that_need_it():
    by_hand, model = layer(), layer()
    joint = OptimizerList([SGD([model.bias], lr=0.1), LBFGS([model.weight], max_iter=3)])
    assert needs_closure(joint) and not needs_closure(joint[0])
    assert joint.step(lambda: backward(model)) == backward(by_hand)
    SGD([by_hand.bias], lr=0.1).step()
    LBFGS([by_hand.weight], max_iter=3).step(lambda: backward(by_hand))
    assert all(map(torch.equal, model.parameters(), by_hand.parameters()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": lambda model: []}, "an optimizer or a list"),
        ({"optimizer": lambda model: [SGD(model.parameters()), SGD([model.bias])]}, "0 and 1 both hold bias"),
        ({"scheduler": [None]}, "2 optimizer.*lists 1"),
        ({"scheduler": lambda optimizers: [0.1]}, "a scheduler or a list"),
        ({"scheduler": [None, 0.1]}, "scheduler must be a function"),
        ({"track": lambda model: {}}, "track must be a function"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(RecipeError, match=message):
        recipe = mlp().replace(optimizer=two).replace(**change)
        build_scheduler(recipe, build_optimizer(recipe, layer()))


@pytest.mark.parametrize(
    ("held", "outside"),
    [
        (lambda model: [*model.parameters(), nn.Parameter(torch.ones(2))], 1),
        (lambda model: [nn.Parameter(torch.ones(1))], 1),
        (lambda model: nn.Linear(4, 2).parameters(), 2),
        (lambda model: layer().parameters(), 0),
        (lambda model: [*layer().parameters(), nn.Parameter(torch.ones(()))], 1),
        (lambda model: [nn.Parameter(torch.ones(8))], 0),
    ],
    ids=["beside", "alone", "a head", "master copies", "beside master copies", "a flat master"],
)
def test_parameters_outside_the_model_are_read_but_copies_of_its_own_are_not(held, outside):
    model = layer()
    names = list(StateReader(model, SGD(held(model))).parameters())
    assert names == ["weight", "bias", *(f"outside_model.{index}" for index in range(outside))]


def test_outside_parameters_do_not_hide_a_wrappers_prefix():
    names = ["outside_model.0", "encoder.layer.0.weight"]
    assert wrapper_prefix([names[0], f"inner.{names[1]}"], names) == "inner."
