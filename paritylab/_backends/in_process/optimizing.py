"""From what a recipe's `optimizer` and `scheduler` return to one object of each kind."""

from typing import Any

from torch.optim import Optimizer

from paritylab._core import RecipeError, counted
from paritylab._state import held_by, members_of
from paritylab._state.optimizers import OptimizerList
from paritylab.recipe import Recipe


class SchedulerList(tuple[Any, ...]):
    """Schedulers that step, save and load together. None stands for an optimizer without one."""

    def step(self) -> None:
        for scheduler in self:
            if scheduler is not None:
                scheduler.step()

    def state_dict(self) -> dict[int, Any]:
        return {index: scheduler.state_dict() for index, scheduler in enumerate(self) if scheduler is not None}

    def load_state_dict(self, states: dict[int, Any]) -> None:
        for index, state in states.items():
            self[index].load_state_dict(state)


def build_optimizer(recipe: Recipe, model: Any) -> Optimizer:
    built: Any = recipe.optimizer(model)
    members = built if isinstance(built, list | tuple) else [built]
    if not members or not all(hasattr(member, "param_groups") for member in members):
        raise RecipeError(f"The recipe's `optimizer` must return an optimizer or a list of them, but gave {built!r}.")
    owners: dict[int, int] = {}
    for index, member in enumerate(members):
        for parameter in held_by(member):
            if (first := owners.setdefault(id(parameter), index)) != index:
                name = next((name for name, p in model.named_parameters() if p is parameter), "the same parameter")
                raise RecipeError(
                    f"The recipe's optimizers {first} and {index} both hold {name}, so their states could not be "
                    "told apart. Give each parameter to one optimizer."
                )
    return OptimizerList(members) if isinstance(built, list | tuple) else built


def build_scheduler(recipe: Recipe, optimizer: Optimizer) -> Any:
    if recipe.scheduler is None:
        return None
    if callable(recipe.scheduler):
        built = recipe.scheduler(optimizer)
    elif len(recipe.scheduler) == len(members := members_of(optimizer)):
        built = [None if make is None else make(member) for make, member in zip(recipe.scheduler, members)]
    else:
        raise RecipeError(
            f"The recipe has {counted(len(members), 'optimizer')}, but its `scheduler` lists "
            f"{len(recipe.scheduler)}. Give one function for each optimizer, or None for one without a schedule."
        )
    several = isinstance(built, list | tuple)
    if not all(scheduler is None or hasattr(scheduler, "step") for scheduler in (built if several else [built])):
        raise RecipeError(f"The recipe's `scheduler` must return a scheduler or a list of them, but gave {built!r}.")
    return SchedulerList(built) if several else built
