"""`check` of unchanged scripts that train on a GPU, in real processes."""

import sys

import pytest
from helpers import ROOT, needs, torchrun, where

from paritylab import Script, compare

STEPS = 4
GRADIENT = 2, "gradient", "blocks.1.up.weight"


@pytest.fixture(autouse=True)
def in_an_empty_folder_that_stays_empty(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    yield
    assert not list(folder.iterdir())


def job(words, device="cuda", file="on_device.py"):
    """The word 1 or 2 starts that many ranks under torchrun."""
    ranks = next((int(word) for word in words.split() if word.isdigit()), 0)
    return Script(
        [*(torchrun(ranks) if ranks else [sys.executable]), ROOT / "tests/scripts" / file, device, *words.split()]
    )


def located_code(result):
    site = result.locate()
    assert site.line, site
    return site.code.strip()


def test_a_bf16_gradient_that_is_half_a_percent_off_is_found(device):
    result = compare(job("bf16", device), job("bf16 halves gradient", device), STEPS)
    assert where(result) == GRADIENT
    assert result.first.ratio == pytest.approx(1.005, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("", "halves workers"),
        ("", "tf32"),
        ("", "bf16"),
        ("bf16", "bf16"),
        ("bf16", "bf16 halves fused"),
        ("fp16", "fp16 halves fused"),
        ("bf16 dropout", "bf16 dropout checkpoint"),
        ("bf16 dropout", "bf16 dropout halves"),
        ("bf16", "bf16 compile"),
        ("bf16", "bf16 2"),
        ("bf16", "bf16 1 fsdp offload"),
    ],
)
def test_a_healthy_change_is_clean(reference, candidate):
    result = compare(job(reference), job(candidate), STEPS)
    assert result.ok, result


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["fp16", "tf32", "bf16 1 fsdp"])
def test_the_same_gradient_is_found_in_other_formats(words):
    assert where(compare(job(words.split()[0]), job(f"{words} halves gradient"), STEPS)) == GRADIENT


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "code"),
    [("activation", "hidden = hidden * 1.01"), ("gradient", "decoder.blocks[1].up.weight.grad *= 1.005")],
)
def test_the_line_is_located_in_bf16(fault, code):
    result = compare(job("bf16"), job(f"bf16 {fault}"), STEPS, stop_at_first=True)
    assert where(result)[0] == 2
    assert located_code(result) == code


@pytest.mark.gpu
@pytest.mark.parametrize(("framework", "library"), [("trainer", "accelerate"), ("lightning", "lightning")])
@pytest.mark.parametrize("fault", ["", "decay"])
def test_a_framework_in_bf16(framework, library, fault):
    needs("transformers"), needs(library)
    pair = (job(words, file="frameworks_on_gpu.py") for words in (framework, f"{framework} halves {fault}"))
    result = compare(*pair, STEPS, stop_at_first=True)
    assert where(result)[0] == 0 if fault else result.ok, result
