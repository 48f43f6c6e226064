"""Recording on the SIMULATED device, which says nothing of real kernels or streams, and under DeepSpeed."""

import json
import os
import sys

import pytest
import torch
from helpers import ROOT, run, torchrun

import paritylab

pytestmark = pytest.mark.xdist_group("recording on devices")  # or each worker repeats the fixtures

SCRIPTS = ROOT / "tests/scripts"


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    done = run(sys.executable, SCRIPTS / "record_simulated.py", folder, env=environment)
    assert "recorder failed" not in done.stderr, done.stderr
    return folder, json.loads(done.stdout.splitlines()[-1])


def test_a_step_waits_twice_and_once_more_for_numbers_logged_after_it(simulated):
    waits = {name: cost["waits"] for name, cost in simulated[1].items()}
    assert waits == {"plain": 3, "scaled": 3, "dropout": 3, "deep": 3, "wide": 3, "sketches": 0}


def test_kernels_grow_with_neither_depth_nor_width(simulated):
    kernels = {name: simulated[1][name]["kernels"] for name in ("dropout", "deep", "wide")}
    assert max(kernels["deep"], kernels["wide"]) <= 1.2 * kernels["dropout"]


@pytest.mark.parametrize("job", ["plain", "scaled"])
def test_the_device_records_what_the_host_does(simulated, job):
    host, device = (paritylab.load(simulated[0] / f"{kind}-{job}") for kind in ("cpu", "sim"))
    for step in range(3):
        (ours, [our_facts]), (theirs, [their_facts]) = device.read(step), host.read(step)
        torch.testing.assert_close(ours.values, theirs.values, equal_nan=True)
        torch.testing.assert_close(ours.in_full.values, theirs.in_full.values, equal_nan=True)
        for fact in ("inputs", "loss_scale", "skipped", "clipped_while_scaled", "groups"):
            assert our_facts[fact] == their_facts[fact]
        assert ours.facts.metrics == pytest.approx(theirs.facts.metrics, nan_ok=True)
        assert ours.facts.skipped == (job == "scaled" and step == 1)


def test_a_recording_names_its_device_and_the_generators_that_it_drew_from(simulated):
    for name, drawn in {"sim-dropout": ["sim"], "cpu-dropout": ["cpu"], "sim-plain": []}.items():
        recording = paritylab.load(simulated[0] / name)
        assert (recording.about["device"], recording.read(2)[1][0]["random"]) == (name[:3], drawn)


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    pytest.importorskip("deepspeed")
    folder = tmp_path_factory.mktemp("deepspeed")
    run(*torchrun(2), SCRIPTS / "record_deepspeed.py", folder)
    return folder


@pytest.mark.parametrize("name", ["fp32-accumulation", "stage0", "stage0-flat"])
def test_deepspeed_in_bf16_shows_the_same_state_at_every_stage(deepspeed, name):
    recording = paritylab.load(deepspeed / name)
    assert (recording.steps, recording.remarks) == (2, [])
    ours, theirs = recording.read(0)[0], paritylab.load(deepspeed / "stage2").read(0)[0]
    assert ours.layout.keys() == theirs.layout.keys() and ours.facts.settings == theirs.facts.settings
    for key in theirs.in_full.layout:
        if not key.is_counter:  # the flat optimizer steps once while it is built
            expected = theirs.in_full.tensor(key)
            gap = (ours.in_full.tensor(key).double() - expected).norm()
            assert gap <= 0.02 * expected.norm(), key


def test_offloaded_gradients_are_read_after_their_simulated_copy_has_landed(deepspeed):
    assert paritylab.diff(deepspeed / "offload", deepspeed / "late-offload").verdict == "identical"


WITHOUT_FP64 = """
import sys, torch, paritylab, simulated_device
simulated_device.install()
simulated_device.has_fp64 = False
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).bfloat16().to("sim")
model.register_buffer("count", torch.arange(3).to("sim"))
optimizer = torch.optim.Adam(model.parameters())
with paritylab.record(sys.argv[1]):
    for _ in range(2):
        model(torch.ones(2, 4).bfloat16().to("sim")).sum().backward()
        optimizer.step()
try:
    model.double()
except TypeError:
    print("refused")
"""


def test_a_device_without_fp64_is_recorded(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    done = run(sys.executable, "-c", WITHOUT_FP64, tmp_path / "run", env=environment)
    assert "refused" in done.stdout and paritylab.load(tmp_path / "run").steps == 2, done.stderr
