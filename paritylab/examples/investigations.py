"""One pair from each of the five notebooks that investigate a real parity failure."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from paritylab._core import RecipeError
from paritylab.engines import DDP, FSDP2, FairScaleOffload, Plain, ZeRO
from paritylab.examples.origins import noting_origin
from paritylab.recipe import Hooks, Recipe, Resume


class Investigation(NamedTuple):
    question: str
    reference: Recipe
    candidate: Recipe
    steps: int


def _regression(model: Callable[[], nn.Module], inputs: int, outputs: int) -> Recipe:
    return Recipe(
        model=model,
        data=lambda step: (torch.randn(12, inputs), torch.randn(12, outputs)),
        loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=1e-2),
    )


def _offload() -> Investigation:
    def model() -> nn.Module:
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2)) for _ in range(3)))

    reference = _regression(model, 8, 8)
    candidate = reference.replace(engine=FairScaleOffload(num_slices=3, checkpoint_activation=True))
    return Investigation("Does OffloadModel keep dropout's masks when it recomputes?", reference, candidate, 10)


def _tf32() -> Investigation:
    reference = _regression(lambda: nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5)), 10, 5)
    reference = reference.replace(engine=DDP(world_size=2))
    candidate = reference.replace(engine=ZeRO(world_size=2), precision="tf32")
    return Investigation("ZeRO's loss is off in the fifth digit under TF32. Is that a bug?", reference, candidate, 10)


def load_by_position(run: Any) -> None:
    """The state was saved in shard order, and two ranks own the layers in turn."""
    if run.step:
        parameters = list(run.model.parameters())
        saved = [run.optimizer.state[parameter] for parameter in parameters[0::2] + parameters[1::2]]
        run.optimizer.state.update(zip(parameters, saved))


def _optimizer_state() -> Investigation:
    reference = _regression(lambda: nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))), 8, 8)
    candidate = reference.replace(
        engine=ZeRO(world_size=2), resume=Resume(at=3, engine=Plain()), hooks=Hooks(after_wrap=load_by_position)
    )
    question = "Would you notice a resume that loads Adam's state by position? That old fault is planted here."
    return Investigation(question, reference, candidate, 10)


def _empty_shards() -> Investigation:
    reference = _regression(lambda: nn.Linear(4, 2), 4, 2)
    candidate = reference.replace(engine=ZeRO(world_size=4))
    return Investigation("Two tensors on four ranks: what happens when a rank owns nothing?", reference, candidate, 10)


def _several_forwards() -> Investigation:
    def block(inputs: int) -> nn.Module:
        return nn.Sequential(OrderedDict(conv=nn.Conv2d(inputs, 4, 3), norm=nn.BatchNorm2d(4), act=nn.ReLU()))

    def model() -> nn.Module:
        head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
        return nn.Sequential(OrderedDict(stem=block(3), body=block(4), head=head))

    reference = Recipe(
        model=model,
        data=lambda step: [torch.randn(4, 3, size, size) for size in (16, 12, 9)],
        loss=lambda model, crops: torch.stack([model(crop).square().mean() for crop in crops]).sum(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        engine=DDP(world_size=2),
    )
    candidate = reference.replace(engine=FSDP2(world_size=2), checkpoint="body")
    return Investigation("Do several forward passes survive checkpointing under FSDP?", reference, candidate, 6)


INVESTIGATIONS = {"offload": _offload, "TF32": _tf32, "optimizer state": _optimizer_state}
INVESTIGATIONS |= {"empty shards": _empty_shards, "several forwards": _several_forwards}


@noting_origin
def investigation(name: str) -> Investigation:
    """A `question`, and the `reference`, `candidate` and `steps` that answer it."""
    for known, make in INVESTIGATIONS.items():
        if known.lower() == str(name).lower().replace("-", " ").replace("_", " "):
            return make()
    raise RecipeError(f"There is no investigation {name!r}. Choose one of {', '.join(INVESTIGATIONS)}.")
