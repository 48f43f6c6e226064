"""A compiled candidate is really compiled, whoever wrote its model's `forward`."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from paritylab import Hooks, compare
from paritylab._backends.in_process.building import _compile
from paritylab._measure.trace import Tracer
from paritylab.engines import FSDP2
from paritylab.examples import mlp
from paritylab.recipe import stand_ins


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, inputs):
        return self.layer(inputs).relu()


def sequence():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), Own()))


@pytest.fixture
def counter():
    yield CompileCounter()
    torch.compiler.reset()


@pytest.mark.parametrize(("build", "operators"), [(sequence, 4), (Own, 2), (lambda: nn.Linear(4, 4), 1)])
def test_it_is_one_graph_with_the_same_names_and_values(build, operators, counter):
    model, inputs = build(), torch.randn(2, 4)
    names, expected = list(model.state_dict()), model(inputs)
    _compile(model, counter)
    assert torch.equal(model(inputs), expected)
    assert (counter.frame_count, counter.op_count) == (1, operators)
    assert list(model.state_dict()) == names and not Tracer(dict(model.named_modules())).usable

    average = copy.deepcopy(model)
    for parameter in average.parameters():
        nn.init.zeros_(parameter)
    assert not average(inputs).any()


def test_layers_are_compiled_although_an_engine_breaks_the_graph(tmp_path):
    def note_graphs(run):
        from torch._dynamo.utils import counters

        Path(tmp_path, str(run.rank)).write_text(str(counters["stats"]["unique_graphs"]))

    reference = mlp(width=8)
    candidate = reference.replace(engine=FSDP2(), compile="eager", hooks=Hooks(after_step=note_graphs))
    assert compare(reference, candidate, 2, device="cpu").verdict == "rounding"
    assert int((tmp_path / "1").read_text()) > 0


def test_inductors_random_numbers_are_labelled():
    assert "fallback_random" in stand_ins(mlp().replace(compile=True), "cuda")[0]
    assert not stand_ins(mlp().replace(compile="aot_eager"), "cuda")
