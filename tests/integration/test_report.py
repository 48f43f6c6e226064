import html
import io
import json
import warnings
import zipfile

import pytest
import torch
from helpers import HOSTILE_NAME, hostile_result
from torch import nn

from paritylab import ParityError, Recipe, compare
from paritylab.examples import plant


@pytest.fixture(scope="module")
def result():
    return hostile_result()


def test_names_stay_text_in_markdown_json_and_figures(result):
    assert r"\<img src=x onerror=alert(1)\> \$\\frac{\$ 層\|é" in result.to_markdown()
    assert json.loads(result.to_json())["first"]["tensor"] == f"{HOSTILE_NAME}.weight"
    figures = [
        result.plot_heatmap("gradient", "floor"),
        result.plot_tensor(),
        result.plot_error_map(),
        result.plot_losses(),
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # on a machine without a CJK font
        for figure in figures:
            figure.savefig(io.BytesIO())  # fails if the name is taken for mathematics
    assert f"{HOSTILE_NAME}.weight" in [label.get_text() for label in figures[0].axes[0].get_yticklabels()]
    with pytest.raises(ParityError, match="No tensor is named"):
        result.plot_tensor("nothing")


def test_the_report_has_every_section(result):
    page = result.to_html(title="<b>title</b>")
    for words in (
        "Diverged at step 1",
        "Options that differ",
        "Worst tensors",
        "Not checked",
        "Versions and hardware",
        "To repeat it",
    ):
        assert words in page
    assert "<script" not in page and "<img src=x" not in page and "<b>title" not in page


class DropsLastColumn(nn.Module):
    def forward(self, x):
        return x[:, :-1].contiguous()


@pytest.mark.parametrize(
    ("fault", "phase"),
    [
        (lambda recipe: plant(recipe, "noisy-gradient"), "gradient"),
        (lambda recipe: recipe.replace(data=recipe.data[::-1]), "input"),
    ],
    ids=["gradient", "input"],
)
def test_nothing_that_is_exported_depends_on_a_batch_value_that_training_ignores(fault, phase, tmp_path):
    """So the value is in there in no spelling or encoding."""

    def exported(secret):
        recipe = Recipe(
            model=lambda: nn.Sequential(nn.Identity(), DropsLastColumn(), nn.Linear(3, 8)),
            data=[torch.tensor([[step, row, 1, secret] for row in range(4)]) for step in range(2)],
            loss=lambda model, batch: model(batch).square().mean(),
            optimizer=lambda model: torch.optim.Adam(model.parameters()),
        )
        result = compare(recipe, fault(recipe), 1, device="cpu")
        assert result.first.phase == phase
        result.save(tmp_path / "saved")
        saved = [member.read_bytes() for member in zipfile.Path(tmp_path / "saved").iterdir()]
        return repr(result), result.to_markdown(), result.to_json(), result.to_html(), *saved

    assert exported(123.456) == exported(-0.0789)


def test_a_plot_that_stands_in_for_an_input_says_where_the_first_divergence_is():
    recipe = Recipe(
        model=lambda: nn.Linear(3, 8),
        data=[torch.ones(2, 3)],
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=lambda model: torch.optim.SGD(model.parameters()),
    )
    result = compare(recipe, recipe.replace(data=[torch.zeros(2, 3)]), 1, device="cpu")
    assert result.first.phase == "input"
    page = html.unescape(result.to_html())
    assert "The first divergence is at step 0, in the model's input batch, which has no plot of its own." in page
