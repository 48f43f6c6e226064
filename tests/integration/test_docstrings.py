"""The examples in the public functions' docstrings give the output that they show."""

import doctest
import inspect

import pytest
import torch

import paritylab
from paritylab import Result, examples

FUNCTIONS = [each for name in paritylab.__all__ if inspect.isfunction(each := getattr(paritylab, name))]


def train(steps):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).square().mean().backward()
        optimizer.step()


@pytest.fixture(scope="module")
def names():
    recipe = examples.mlp()
    result = paritylab.compare(recipe, examples.plant(recipe, "scaled-gradient", step=2), 4, device="cpu")
    return {"paritylab": paritylab, "recipe": recipe, "result": result, "train": train}


@pytest.mark.fast
@pytest.mark.parametrize(
    "function", [*FUNCTIONS, examples.plant, Result.locate, Result.inspect, Result.explain], ids=lambda f: f.__name__
)
def test_the_example_gives_its_output(function, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins._", None, raising=False)  # doctest leaves it set, and IPython then drops its own `_`
    for folder in ("before", "after"):
        with paritylab.record(folder):
            train(3)
    test = doctest.DocTestParser().get_doctest(function.__doc__, dict(names), function.__name__, None, 0)
    assert any(example.want for example in test.examples)
    assert doctest.DocTestRunner().run(test).failed == 0
