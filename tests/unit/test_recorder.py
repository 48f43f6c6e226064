"""Recording in this process, and reading the files back."""

import resource
import shutil
import struct
import time

import pytest
import torch
from helpers import ROOT, where
from torch import nn

import paritylab
from paritylab import FormatError, ParityError, diff, record
from paritylab._api.diffing import follow
from paritylab._cli.main import main
from paritylab._store.recording import Recording
from paritylab._store.waiting import announced

FILE = "rank00000.parityrec"


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 3))


def train(model, optimizer, steps, bug=lambda step, model: None, log=None):
    for step in steps:
        optimizer.zero_grad()
        loss = model(torch.randn(8, 40, generator=torch.Generator().manual_seed(step))).square().mean()
        loss.backward()
        bug(step, model)
        optimizer.step()
        if log:
            log(loss=loss, accuracy=step / 10)


def recorded(folder, steps=4, model=None, bug=lambda step, model: None, lr=1e-3, **options):
    model = model or make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    with record(folder, model, optimizer, **options) as run:
        train(model, optimizer, range(steps), bug, run.log)
    return folder


@pytest.fixture
def base(tmp_path):
    return recorded(tmp_path / "référence one")


def test_equal_runs_are_identical_with_logged_numbers_and_torch_is_left_as_it_was(base, tmp_path):
    before = nn.Module.__call__, torch.autograd.backward
    result = diff(base, recorded(tmp_path / "again"))
    assert result.verdict == "identical"
    assert list(result.losses.candidate_accuracy) == [0, 0.1, 0.2, 0.3]
    assert {"init", "loss", "gradient", "optimizer", "parameter", "buffer"} == set(result.table.phase)
    assert before == (nn.Module.__call__, torch.autograd.backward)
    assert main(["diff", str(base), str(tmp_path / "again")]) == 0


def test_one_changed_bit_is_not_identical(base, tmp_path):
    def last_bit(step, model):
        if step == 3:
            model[0].weight.grad.view(torch.int32)[0, 0] ^= 1

    assert diff(base, recorded(tmp_path / "bit", bug=last_bit)).verdict == "rounding"


def test_full_tensors_locate_the_element_and_inputs_are_kept_only_on_request(base, tmp_path):
    def spike(step, model):
        model[0].weight.grad[5, 7] += step == 2

    options = {"full_steps": [2], "full_names": "0.weight", "inputs": True}
    result = diff(recorded(tmp_path / "a", **options), recorded(tmp_path / "b", bug=spike, **options))
    assert (*where(result), result.first.index) == (2, "gradient", "0.weight", (5, 7))
    inputs = paritylab.load(tmp_path / "a").tensor(1, "input", "rank0.0.0")
    assert torch.equal(inputs, torch.randn(8, 40, generator=torch.Generator().manual_seed(1)))
    assert inputs.numpy().tobytes()[:16] not in (base / FILE).read_bytes()
    with pytest.raises(FormatError, match="full_steps"):
        paritylab.load(base).tensor(2, "gradient", "0.weight")


def test_renamed_modules_need_a_name_map(base, tmp_path):
    renamed = nn.Sequential()
    for name, module in zip(("stem", "1", "2", "head"), make_model()):
        renamed.add_module(name, module)
    folder = recorded(tmp_path / "renamed", model=renamed)
    assert main(["diff", str(base), str(folder)]) == 3
    assert diff(base, folder, names={"stem": "0", "head": "3"}).verdict == "identical"


@pytest.mark.parametrize(("precision", "unit"), [("fp32", 2**-23), ("bf16", 2**-7)])
def test_a_twin_starts_about_one_rounding_away(precision, unit, tmp_path):
    recorded(tmp_path, 1, nudged := make_model(), lr=0.0, twin=True, twin_precision=precision)
    weight = make_model()[0].weight.detach()
    assert unit / 8 < (nudged[0].weight.detach() - weight).norm() / weight.norm() < 2 * unit


def test_a_twins_drift_passes_another_rounding_but_no_fault(base, tmp_path):
    def round_again(step, model):
        for parameter in model.parameters():
            parameter.grad.mul_(3).div_(3)

    twin = recorded(tmp_path / "twin", twin=True)
    assert diff(base, recorded(tmp_path / "healthy", bug=round_again), twin=twin).verdict == "rounding"
    faulty = recorded(tmp_path / "faulty", bug=with_noise(0.005, 2))
    assert where(diff(base, faulty, twin=twin)) == (2, "gradient", "3.weight")
    with pytest.raises(FormatError, match="no twin"):
        diff(base, base, twin=base)


def test_a_twin_shows_when_drift_blinds(tmp_path):
    def round_to_bf16(step, model):
        for parameter in model.parameters():
            parameter.grad.copy_(parameter.grad.bfloat16())

    reference, candidate, twin = (
        recorded(tmp_path / str(number), 40, lr=0.5, **options)
        for number, options in enumerate([{}, {"bug": round_to_bf16}, {"twin": True, "twin_precision": "bf16"}])
    )
    result = diff(reference, candidate, twin=twin, precision="bf16")
    assert result.verdict == "inconclusive", result
    assert "later steps cannot be judged" in result.reason and "checkpoint of step" in result.reason


def with_noise(size, onset):
    def bug(step, model):
        gradient = model[3].weight.grad
        noise = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(step))
        gradient += noise * (size * (step >= onset) * gradient.norm() / noise.norm())

    return bug


@pytest.mark.parametrize("onset", [0, 2])
def test_a_model_in_which_nothing_can_flip_is_judged_from_its_precision(onset, base, tmp_path):
    result = diff(base, recorded(tmp_path / "noisy", bug=with_noise(0.005, onset)))
    assert where(result) == (onset, "gradient", "3.weight")
    assert "full_steps" in result.first.advice


def test_a_relu_keeps_the_wide_limit_and_sensitivity_says_so(tmp_path):
    def with_relu():
        model = make_model()
        model[2] = nn.ReLU()
        return model

    noisy = recorded(tmp_path / "noisy", 2, with_relu(), with_noise(0.005, 0))
    result = diff(recorded(tmp_path / "clean", 2, with_relu()), noisy)
    assert (result.verdict, result.anchored) == ("within_tolerance", False)
    assert "a limit of 10%" in result.summary
    assert result.sensitivity().any_error["3.weight"] >= 0.1


def test_an_existing_recording_is_kept_unless_asked(base):
    with pytest.raises(ParityError, match="already holds"):
        recorded(base)
    with pytest.warns(UserWarning, match="no nn.Module was called"), record(base, overwrite=True):
        pass
    assert paritylab.load(base).steps == 4
    assert paritylab.load(recorded(base, 2, overwrite=True)).steps == 2


def test_a_full_disk_keeps_the_finished_steps_and_the_training(base, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model, unrecorded = make_model(), make_model()
    resource.setrlimit(resource.RLIMIT_FSIZE, ((base / FILE).stat().st_size * 3 // 4, limits[1]))
    try:
        recorded(tmp_path / "full", model=model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(unrecorded, torch.optim.AdamW(unrecorded.parameters()), range(4))
    assert all(map(torch.equal, model.parameters(), unrecorded.parameters()))
    cut = diff(base, tmp_path / "full")
    assert cut.steps == 2 and "truncated" in cut.reason
    assert diff(base, tmp_path / "full", steps=2).verdict == "identical"


def test_a_recorder_failure_does_not_stop_training(base, tmp_path, monkeypatch, capsys):
    def break_the_recorder(step, model):
        if step == 2:
            monkeypatch.setattr("paritylab._store.packing.as_real", None)

    result = diff(base, recorded(tmp_path / "broken", bug=break_the_recorder))
    assert "Training goes on" in capsys.readouterr().err
    assert result.steps == 2 and "The recorder failed after 2 steps" in result.not_checked[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:40], "truncated before its first step"),
        (lambda data: b"PK" + data[2:], "not a paritylab recording"),
        (lambda data: data[:10] + struct.pack("<H", 99) + data[12:], "format version 99"),
        (lambda data: data[:-3000] + bytes(8) + data[-2992:], "first 3 steps are intact"),
        (lambda data: data[:14] + b"\xff" + data[15:], "is corrupt"),
    ],
)
def test_damaged_files(damage, message, base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    (copy / FILE).write_bytes(damage((base / FILE).read_bytes()))
    with pytest.raises(FormatError, match=message):
        diff(base, copy)
    assert main(["diff", str(base), str(copy)]) == 2


def test_size_limit(base):
    with pytest.raises(FormatError, match="over the limit of 1,000"):
        Recording(base, frame_limit=1000)


def test_recordings_are_followed_as_they_grow(base, tmp_path):
    run, model = follow(base, tmp_path / "growing"), make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    with record(tmp_path / "growing"):
        train(model, optimizer, range(3))
        while run.steps_done < 3:
            assert not run.done, run.error
            time.sleep(0.02)
        train(model, optimizer, [3])
    assert (run.wait(60).verdict, run.steps_done) == ("identical", 4)


def test_a_recording_that_is_about_to_be_replaced_is_waited_for(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "again")
    finished = follow(base, folder)
    assert finished.wait(60).verdict == "identical" and not finished.replaced
    with announced(folder):
        run = follow(base, folder)
        while "being recorded again" not in run.waiting:
            assert not run.done
            time.sleep(0.02)
        assert finished.replaced
        model = make_model()
        with record(folder, overwrite=True):
            train(model, torch.optim.AdamW(model.parameters(), lr=0.5), range(4))
        assert run.wait(60).verdict == "diverged"
    assert finished.replaced and [path.name for path in folder.iterdir()] == [FILE]


def test_format_version_1_still_opens_and_its_sketches_still_match(tmp_path):
    old = ROOT / "tests/fixtures/recording-v1"
    assert paritylab.load(old).tensor(1, "buffer", "1.num_batches_tracked") == 2
    assert diff(old, recorded(tmp_path / "today", 2)).verdict == "rounding"


@pytest.mark.parametrize("kind", ["torch's", "a subclass"])
def test_a_scaler_is_seen_when_the_model_is_first_called_within_its_arguments(kind, tmp_path):
    with record(tmp_path):

        class Own(torch.amp.GradScaler):
            def scale(self, loss):
                return torch.amp.GradScaler.scale.__wrapped__(self, loss)

        optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 1)).parameters(), lr=0.1)
        scaler = (Own if kind == "a subclass" else torch.amp.GradScaler)("cpu")
        scaler.scale(loss := model(torch.ones(2, 4)).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert diff(tmp_path, tmp_path).losses.candidate[0] == pytest.approx(loss.item())
