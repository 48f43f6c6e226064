import numpy as np
import pytest
from helpers import ROOT

from paritylab import load
from paritylab._api.result import Result
from paritylab._core.keys import Key, Kind
from paritylab._result.log import Log, StepRows
from paritylab._views.charts import _shortened
from paritylab._views.grid import View, layer_grid, tensor_at


def synthetic(tensors, steps):
    """Random measurements, which compress worst."""
    log, generator = Log((1e-4, 1e-2, 5e-2, 1e-3)), np.random.default_rng(0)
    names = [f"layers.{index // 10}.part{index % 10}.weight" for index in range(tensors)]
    keys = [Key(kind, name) for kind in (Kind.GRADIENT, Kind.PARAMETER) for name in names]
    keys += [Key(Kind.OPTIMIZER, name, "exp_avg") for name in names]
    rows = StepRows()
    rows.put(keys, floor=1e-7, limit=1e-6, elements=9, norm=1)
    record = rows.record(0, {"reference": 1.0, "candidate": 1.5}, False, [])
    for record.step in range(steps):
        record.values[:, :2] = 10 ** generator.uniform(-9, -6, (len(keys), 2))
        log.add(record)
    return Result(log, load(ROOT / "tests/fixtures/result-v1.parity")._about.updated({"steps": steps}), "auto")


def test_a_thousand_tensors_by_two_thousand_steps_stay_small_and_readable():
    large = synthetic(1000, 2000)
    assert len(large.to_html().encode()) < 5_000_000
    assert layer_grid(large, View()).values.shape == (100, 500)
    assert layer_grid(large, View(filter="layers.7.")).labels == [f"layers.7.part{part}.weight" for part in range(10)]


def test_two_thousand_tensors_unfold_by_their_module_tree_and_steps_zoom():
    large, opened = synthetic(2000, 8), ()
    for expected in ("layers.0 to layers.12", "layers.0", "layers.0.part0.weight"):
        grid = layer_grid(large, View(opened=opened, steps=(2, 99)), comfortable_rows=16)
        assert (grid.labels[0], grid.values.shape[1], grid.first_step) == (expected, 6, 2) and len(grid.labels) <= 16
        opened += (expected,)
    assert not grid.folds(0) and tensor_at(large, grid, 3, 4) == (("parameter", "layers.0.part3.weight"), 4)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("head.weight", "head.weight"),
        ("blocks.12.norm1.weight", "…12.norm1.weight"),
        ("blocks.0.attention.query.weight", "…0…query.weight"),
        ("model.layers.3.input_layernorm.weight", "…3…yernorm.weight"),
    ],
)
def test_a_narrow_chart_shortens_names_at_their_dots_and_keeps_the_layer(name, label):
    assert _shortened(name, 17) == label
