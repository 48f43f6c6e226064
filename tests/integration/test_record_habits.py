"""Recording whole jobs: further networks, updates by hand, averages and resumes. The scripts run in this process."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, where
from torch import nn

import paritylab
from paritylab import diff
from paritylab._instrument.recorder import Recorder, RecordingOptions


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def record(words, **options):
        monkeypatch.setattr(sys, "argv", ["habits.py", *words.split()])
        with Recorder(Path(words), None, None, RecordingOptions(**options), whole_job=True):
            runpy.run_path(str(ROOT / "tests/scripts/habits.py"))
        return words

    return record


@pytest.mark.parametrize(
    ("loop", "phase", "tensor"),
    [
        ("by_hand", "parameter", "0.weight"),
        ("gan", "gradient", "4.weight"),
        ("averaged", "parameter", "ema.0.weight"),
        ("late_network", "optimizer", "0.weight.lr"),
    ],
)
def test_whatever_trains_is_recorded(loop, phase, tensor, recorded):
    reference = recorded(loop)
    healthy, faulty = diff(reference, recorded(f"{loop} halves")), diff(reference, recorded(f"{loop} bug"))
    assert (healthy.verdict, healthy.steps) == ("rounding", 8), healthy
    assert where(faulty)[:2] == (3, phase) and faulty.first.tensor.endswith(tensor)


def test_a_job_that_was_cut_short_says_so(recorded):
    for words in ("plain crash", "plain halves crash"):
        with pytest.raises(ValueError, match="unreadable"):
            recorded(words)
    assert "cut short after 3 steps, by ValueError" in " ".join(diff("plain crash", "plain halves crash").not_checked)


def test_a_resume_that_restores_only_some_weights_is_aligned(tmp_path):
    def job(folder, first):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if first:
            model[0].load_state_dict(torch.load(tmp_path / "saved"))
        with paritylab.record(tmp_path / folder, model, optimizer):
            for step in range(first, 6):
                if step == 3:
                    torch.save(model[0].state_dict(), tmp_path / "saved")
                model(torch.full((2, 8), step + 1.0)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return tmp_path / folder

    assert where(diff(job("straight", 0), job("resumed", 3))) == (3, "parameter", "2.weight")


def test_format_version_2_still_opens_with_both_networks(recorded):
    old = ROOT / "tests/fixtures/recording-v2"
    assert diff(old, recorded("gan", steps=2)).verdict == "rounding"
    assert len(paritylab.load(old).shapes) == 16
