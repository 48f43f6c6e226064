"""The code that repeats a run, as written in a notebook, must make the same recipes however often it is run."""

import pytest
from IPython.core.interactiveshell import InteractiveShell

import paritylab
from paritylab._api.code_generation import repeat_code
from paritylab._diagnose.differences import options_shown
from paritylab._launch.settings import Settings

CELL = """
import torch, paritylab, dataclasses
from paritylab import Hooks, Recipe, Resume, examples
from paritylab.engines import DDP, FSDP2, TensorParallel

def batch(step): return torch.ones(2, 2)
def bug(run): pass
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(2, 2)

@dataclasses.dataclass(frozen=True, kw_only=True)
class _Own(DDP):
    level: int = 0
Own = _Own
parts = dict(model=Net, data=batch, loss=lambda m, b: m(b).sum(), optimizer=lambda m: torch.optim.SGD(m.parameters()))
reference = Recipe(**parts)
result = reference.replace(seed=3)
"""


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    shell.run_cell(CELL).raise_error()
    yield shell
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "pair",
    [
        "reference.replace(engine=DDP(), microbatches=2), reference.replace(engine=FSDP2(offload=True))",
        "reference, reference.replace(hooks=Hooks(after_step=bug), checkpoint='a*', resume=Resume(at=1, engine=DDP()))",
        "reference, examples.plant(examples.plant(reference, 'zero-gradient', step=1), 'extra-decay', size=0.5)",
        "result, reference.replace(engine=Own(level=2))",
        "reference, reference.replace(engine=TensorParallel(plan={'a': 'colwise'}))",
        "reference.replace(loss=lambda m, b: m(b).mean()), reference.replace(loss=lambda m, b: m(b).max())",
        "(lambda r: (r, r.replace(precision='bf16')))(examples.gpt(layers=1, activation=torch.nn.ReLU))",
        "examples.investigation('optimizer state')[1:3]",
        "Recipe(**parts | dict(model=lambda: Net())), reference",
    ],
)
def test_pasted_code_makes_the_same_pair_twice(pair, shell, monkeypatch):
    shell.run_cell(f"_pair = {pair}").raise_error()
    given, before = shell.user_ns["_pair"], dict(shell.user_ns)
    code = repeat_code(*given, Settings(steps=3))
    assert "your_" not in code
    made = []
    monkeypatch.setattr(paritylab, "compare", lambda *sides, steps: made.append(sides))
    for _ in range(2):
        shell.run_cell(code).raise_error()

    def described(recipe):
        functions = (getattr(value, "__code__", None) for value in vars(recipe).values())
        options = {name: "lambda" if "lambda" in text else text for name, text in options_shown(recipe).items()}
        return options, [function and function.co_names for function in functions]

    assert [list(map(described, sides)) for sides in made] == [list(map(described, given))] * 2
    assert shell.user_ns["reference"] is before["reference"]
    assert shell.user_ns["result"] is before["result"] or not pair.startswith("result")


def test_data_is_never_spelled_out(shell):
    shell.run_cell("_other = reference.replace(data=lambda step: torch.full((2, 2), 123.456))").raise_error()
    code = repeat_code(shell.user_ns["reference"], shell.user_ns["_other"], Settings())
    assert "123" not in code and "# Define your_data first: it is lambda on line 1" in code


@pytest.mark.parametrize("settings", [{}, {"drift": True}, {"tolerance": "fp32"}, {"dropout": "off", "from_step": 1}])
def test_scripts_and_tapes_repeat_with_their_settings(settings, monkeypatch):
    monkeypatch.setattr("paritylab._api.comparison.launch", lambda *given: given)
    monkeypatch.setattr(paritylab, "compare", paritylab.start)
    script = paritylab.Script("python 'my train.py' --max-tokens 8", env={"A": 1}, cwd="there")
    given = paritylab.start("golden", script, 3, **settings)
    exec(repeat_code(*given, {}), pasted := {})
    assert pasted["result"] == given


@pytest.mark.parametrize("command", ["HF_TOKEN=abc123 python a.py", "python a.py --api-key abc123"])
def test_a_credential_is_not_spelled_out(command):
    code = repeat_code("golden", paritylab.Script(command), Settings(), {})
    assert "abc123" not in code and "# Define your_candidate first" in code
