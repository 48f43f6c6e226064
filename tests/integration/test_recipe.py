import collections
import sys

import pytest
import torch
from helpers import run

import paritylab
from paritylab import Hooks, RecipeError, Resume, Tolerance, compare
from paritylab._core.trees import split_rows
from paritylab.engines import DDP, FSDP2, FairScaleOffload, FairScaleOSS
from paritylab.examples import mlp


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mlp().replace(model=torch.nn.Linear(1, 1)), r"lambda: MyNet\(\)"),
        (lambda: mlp().replace(loss=lambda model: 0), "lambda model, batch"),
        (lambda: mlp().replace(engine=DDP), "instance"),
        (lambda: mlp().replace(precision="fp4"), "'fp32', 'tf32', 'bf16', 'fp16'"),
        (lambda: mlp().replace(microbatches=0), "at least 1, but got 0"),
        (lambda: mlp().replace(loss_weight="mean"), "'rows', 'sum' or a function"),
        (lambda: mlp().replace(world_size=2), "no field 'world_size'"),
        (lambda: Hooks(after_step=lambda: None), "lambda run"),
        (lambda: DDP(world_size=True), "whole number"),
        (lambda: FSDP2(world_size=3, replicas=2), "replicas=2 must divide world_size=3"),
        (lambda: FairScaleOffload(num_microbatches=2), "needs checkpoint_activation"),
        (lambda: Tolerance(rtol=-1, atol=0), "rtol must be"),
        (lambda: compare(mlp(), mlp(), tolerance="loose"), "'auto', 'exact'"),
        (lambda: compare(mlp(), mlp(), device="tpu"), "'auto', 'cpu' or 'cuda'"),
        (lambda: compare(mlp(), "fsdp2"), "candidate must be a paritylab.Recipe"),
        (lambda: compare(mlp(), mlp().replace(resume=Resume(at=5)), 5), "never reaches"),
    ],
)
def test_bad_input_names_its_cause(attempt, message):
    with pytest.raises(RecipeError, match=message):
        attempt()


def test_option_values_take_any_letter_case_and_torch_dtypes():
    assert FSDP2(param_dtype=torch.bfloat16, reduce_dtype="FP32") == FSDP2(param_dtype="bf16", reduce_dtype="fp32")
    recipe = mlp().replace(precision="BF16", loss_weight="Sum", checkpoint="fc1")
    assert (recipe.precision, recipe.loss_weight, recipe.checkpoint) == ("bf16", "sum", ("fc1",))


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    with pytest.raises(ImportError, match="pip install fairscale"):
        compare(mlp(), mlp().replace(engine=FairScaleOSS()))


def test_nested_batches_split_by_rows_and_keep_their_types():
    pair = collections.namedtuple("pair", "ids scale")
    batch = collections.UserDict(x=[pair(torch.arange(5), torch.tensor(2.0))], text=list("abcde"), task="t")
    part = split_rows(batch, 1, 2)
    assert type(part) is collections.UserDict
    assert (part["x"][0].ids.tolist(), float(part["x"][0].scale), part["text"], part["task"]) == (
        [3, 4],
        2,
        ["d", "e"],
        "t",
    )
    with pytest.raises(RecipeError, match="split="):
        split_rows((torch.ones(4), torch.ones(3)), 0, 2)


def test_a_script_needs_no_main_guard_no_ipython_and_sees_edited_modules(tmp_path):
    (tmp_path / "sizes.py").write_text("def rows():\n    return 4\n")
    script = """
import pathlib, sys
sys.modules.update(IPython=None, ipywidgets=None, anywidget=None)
import paritylab, sizes
recipe = paritylab.examples.mlp().replace(hooks=paritylab.Hooks(after_step=lambda run: print("rows", sizes.rows())))
print(paritylab.compare(paritylab.examples.mlp(), recipe, 1).verdict)
pathlib.Path("sizes.py").write_text("def rows():\\n    return 400\\n")
paritylab.compare(paritylab.examples.mlp(), recipe, 1)
"""
    (tmp_path / "script.py").write_text(script)
    assert run(sys.executable, "script.py", cwd=tmp_path).stdout.split() == ["rows", "4", "identical", "rows", "400"]


@pytest.mark.parametrize("drift", [True, False])
def test_a_loss_prints_once_for_each_side_and_never_in_a_twin(drift, capsys):
    base = paritylab.examples.mlp()
    loud = base.replace(loss=lambda model, batch: print("here") or base.loss(model, batch))
    faulty = paritylab.examples.plant(loud, "noisy-gradient")
    assert paritylab.compare(loud, faulty, 2, drift=drift).verdict == "diverged"
    assert capsys.readouterr().out.split() == ["here"] * 4
