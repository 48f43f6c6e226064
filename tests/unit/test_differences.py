"""Which options of two recipes count as different."""

import functools

import pytest
import torch

from paritylab import Hooks, Recipe
from paritylab._diagnose.differences import differing_fields, same_option, shared_hooks, switches


def make_recipe(width=4, lr=0.1, scale=1.0, **options):
    def after_backward(run, scale=scale):
        run.grad("weight").mul_(scale)

    return Recipe(
        model=lambda: torch.nn.Linear(width, 1),
        data=lambda step: torch.ones(2, 4),
        loss=lambda model, batch: model(batch).mean(),
        optimizer=functools.partial(lambda model, lr: torch.optim.SGD(model.parameters(), lr), lr=lr),
        hooks=Hooks(after_backward=after_backward),
        **options,
    )


@pytest.mark.parametrize(
    ("changes", "field", "switch"),
    [
        ({"microbatches": 2}, "microbatches", "microbatches"),
        ({"width": 8}, "model", "model"),
        ({"lr": 0.2}, "optimizer", "optimizer"),
        ({"scale": 2.0}, "hooks", "hooks.after_backward"),
    ],
)
def test_recipes_from_one_function_differ_only_where_its_arguments_do(changes, field, switch):
    sides = make_recipe(), make_recipe(**changes)
    assert (differing_fields(*sides), list(switches(*sides))) == ([field], [switch])
    assert bool(shared_hooks(*sides)) == (field != "hooks")


def test_functions_differ_if_they_hold_objects_that_cannot_be_compared():
    def holding(value):
        return lambda: value

    tensor = torch.ones(2)
    assert same_option(holding(tensor), holding(tensor))
    assert not same_option(holding(tensor), holding(tensor.clone()))
    assert not same_option(holding(1), holding(1.0))


def test_functions_that_call_themselves_count_as_different():
    def recursive():
        def countdown(number):
            return number and countdown(number - 1)

        return countdown

    assert not same_option(recursive(), recursive())


def test_a_method_of_one_object_is_the_same_hook():
    first, second = [], []
    assert same_option(Hooks(after_step=first.append), Hooks(after_step=first.append))
    assert not same_option(Hooks(after_step=first.append), Hooks(after_step=second.append))
