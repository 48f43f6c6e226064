"""Verdicts on unchanged scripts. The jobs are real processes, started by a fork to save importing torch."""

import shutil
import sys
import zipfile

import pytest
import torch
from cases.forked import forked_jobs
from helpers import ROOT, run, where

import paritylab
from paritylab import ParityError, Script, compare
from paritylab.examples import mlp, plant

SCRIPTS = ROOT / "tests/scripts"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with forked_jobs():
        yield


def job(words, ranks=1, file="habits.py"):
    return Script(
        [*(["torchrun", f"--nproc-per-node={ranks}"] if ranks > 1 else ["python"]), SCRIPTS / file, *words.split()]
    )


def train(words="", ranks=1):
    return job(words, ranks, "train.py")


def test_equal_scripts_run_once_each_and_say_so_first(capsys):
    result = compare(job("plain dropout"), job("plain dropout"), 6)
    assert (result.verdict, result.steps, result.anchored) == ("identical", 6, True)
    assert result.environment["runs"] == "candidate 1, reference 1"
    assert "Expect 2 or 3 runs" in capsys.readouterr().err
    assert not any("Dropout" in note for note in result.notes)


@pytest.mark.parametrize(("words", "scale"), [("", 1.001), ("bf16", 1.05)])
def test_a_small_scale_is_found_at_its_step_in_a_late_window(words, scale):
    result = compare(job(f"plain {words}"), job(f"plain halves {words} scale={scale} from=60"), 62, from_step=56)
    assert (*where(result), result.first.signature) == (60, "gradient", "4.weight", "constant ratio")
    assert "The steps before step 56" in result.not_checked[0]


@pytest.mark.parametrize("wrap", ["fsdp2", "zero"])
def test_a_sharded_candidate_is_clean_and_its_fault_is_found(wrap):
    result = compare(train(), train(f"--wrap={wrap} --bug=double", 2), 9)
    assert where(result) == (7, "gradient", "down.weight")
    assert len(result.findings) == 1, result


def test_a_sharded_reference_follows():
    assert compare(train("--wrap=fsdp1", 2), train("--accumulate=2"), 5).verdict == "rounding"


def test_a_mean_of_means_is_named_and_spoils_nothing_else():
    result = compare(train(), train("--accumulate=4 --bug=mean"), 3)
    assert [(found.step, found.signature) for found in result.findings] == [(0, "loss weight")]


def test_an_fp32_reference_follows_in_fp16_through_skipped_steps():
    result = compare(train(), train("--fp16"), 8)
    assert result.verdict == "rounding", result
    assert "under fp16 autocast" in result.notes[0] and "skipped" in result.not_checked[0]
    assert result.differences["precision"] == ("fp32", "fp16")


@pytest.mark.parametrize("words", ["bf16", "checkpoint"])
def test_a_reference_follows_on_half_weights_where_outliers_magnify_their_rounding(words):
    result = compare(job(f"outliers {words}"), job(f"outliers {words} scale=1.05 from=2", 2), 3)
    assert (*where(result), len(result.findings)) == (2, "gradient", "4.weight", 1), result
    assert "on weights cast to bf16" in result.notes[0]


def test_clipping_by_a_norm_that_the_script_took_itself():
    assert compare(job("plain bf16 own-norm"), job("plain bf16 own-norm halves"), 4).verdict == "rounding"
    result = compare(job("plain own-norm"), job("plain own-norm halves clip=0.101"), 2)
    assert where(result) == (0, "gradient", "6.bias.clipped")


def test_dropout_goes_off_only_if_the_masks_cannot_agree():
    reference, candidate = job("plain dropout"), job("plain dropout", 2)
    result = compare(reference, candidate, 4)
    assert (
        result.verdict == "rounding"
        and "The values after dropout, which was turned off. Its rates and its use of random numbers were checked."
        in result.not_checked
    )
    assert 'dropout="off"' in compare(reference, candidate, 4, dropout="keep").reason


def test_another_rate_of_dropout_is_found_although_it_is_off():
    first = compare(job("plain dropout"), job("plain dropout rate=0.3", 2), 2).first
    assert "at a rate of 0.3, and the reference of 0.2" in first.cause


def test_a_module_left_in_eval_mode_is_named():
    result = compare(job("plain batchnorm"), job("plain batchnorm eval"), 2)
    assert where(result) == (0, "forward", "1") and "eval mode in the candidate" in result.first.cause


@pytest.mark.parametrize(
    ("loop", "change"), [("closure", "halves"), ("plain lazy", "halves"), ("overflowing", "fused")]
)
def test_rarer_habits_raise_no_alarm(loop, change):
    result = compare(job(loop), job(f"{loop} {change}"), 8)
    assert result.verdict == "rounding" and result.steps == 8, result


def test_a_closure_s_other_rate_is_found():
    assert where(compare(job("closure"), job("closure halves lr=0.11"), 2))[:2] == (0, "optimizer")


def test_optimizers_that_step_in_another_order_are_judged_by_drift():
    result = compare(job("gan"), job("gan critic-first"), 3)
    assert (result.verdict, result.anchored) == ("diverged", False) and "step in another order" in " ".join(
        result.notes
    )


def test_scripts_without_a_seed_get_one():
    result = compare(job("plain unseeded"), job("plain unseeded"), 3)
    assert result.verdict == "identical" and "set no seed" in " ".join(result.notes)


def test_a_split_batch_norm_is_named():
    result = compare(job("plain batchnorm"), job("plain batchnorm", 2), 2)
    assert (*where(result), result.first.signature) == (0, "forward", "1", "batch split")


def test_other_batches_are_named_and_taped_ones_take_their_place():
    reference, candidate = job("shuffled"), job("shuffled halves order=1")
    result = compare(reference, candidate, 4)
    assert where(result)[:2] == (0, "input") and 'batches="taped"' in result.first.advice
    assert compare(reference, candidate, 4, batches="taped").verdict == "rounding"


@pytest.mark.parametrize(
    ("loop", "found"),
    [
        ("by_hand", (3, "parameter", "0.weight")),
        ("gan", (3, "gradient", "4.weight")),
        ("averaged", (3, "parameter", "ema.0.weight")),
        ("late_network", (3, "optimizer", "0.weight.lr")),
        ("unfrozen", (3, "optimizer", "0.weight.lr")),
        ("folds", (3, "optimizer", "0.weight.lr")),
    ],
)
def test_whatever_trains_is_compared(loop, found):
    step, phase, tensor = where(compare(job(loop), job(f"{loop} halves bug"), 5))
    assert (step, phase) == found[:2] and tensor.endswith(found[2])
    healthy = compare(job(loop), job(f"{loop} halves"), 5)
    assert (healthy.verdict, healthy.steps) == ("rounding", 5), healthy


@pytest.mark.parametrize(("words", "entry"), [("", "exp_avg"), ("sgd", "momentum_buffer")])
def test_a_resumed_job_is_aligned_and_what_it_loaded_is_judged(words, entry):
    straight = job(f"plain {words}")
    paritylab.tape(job(f"plain {words} save"), "first", steps=5, keep_files="kept")
    shutil.copy("kept/01-job/files/step4.pt", ".")
    healthy = compare(straight, job(f"plain {words} resume"), 5)
    assert (healthy.verdict, list(healthy.losses.step)) == ("identical", [4, 5, 6, 7, 8]), healthy
    assert where(compare(straight, job(f"plain {words} resume forgetful"), 5)) == (4, "optimizer", f"0.weight.{entry}")


def test_a_follower_leaves_the_checkpoints_as_they_were(tmp_path):
    paritylab.tape(job("plain halves"), "golden", steps=6)
    (checkpoint := tmp_path / "step4.pt").write_text("the user's own")
    result = compare("golden", job("plain save"), 6)
    assert result.verdict == "rounding" and checkpoint.read_text() == "the user's own"


def test_a_job_that_ends_early_is_not_clean():
    assert "the candidate ends after 3 steps" in compare(job("plain"), job("plain steps=3"), 6).reason
    assert "the reference ends after 3 steps" in compare(job("plain steps=3"), job("plain"), 6).reason
    assert compare(job("plain steps=3"), job("plain steps=3"), 6).verdict == "identical"


def test_a_tape_with_fewer_steps_than_were_asked_for_is_not_clean():
    golden = paritylab.tape(job("plain"), "golden", steps=2)
    for sides in ((golden, job("plain scale=2")), (job("plain scale=2"), golden)):
        assert "tape ends after 2 steps, and more were asked for" in compare(*sides, 20).reason
    assert paritylab.assert_parity(golden, job("plain scale=2")).steps == 2


def test_making_a_tape_says_if_the_job_has_fewer_steps(capsys):
    assert paritylab.tape(job("plain steps=3"), "golden", steps=5).steps == 3
    assert "the tape has only 3 steps" in capsys.readouterr().err
    paritylab.tape(job("plain steps=3"), "whole", steps=3, from_step=1)
    assert "the tape has only" not in capsys.readouterr().err


def test_a_job_that_trains_nothing_is_not_clean():
    for words in ("idle-optimizer", "lr=0"):
        assert "trains nothing" in compare(job(f"plain {words}"), job(f"plain {words} halves"), 3).reason
    assert compare(job("plain lr=0"), job("plain lr=0 halves"), 1).verdict == "rounding"  # as a warm-up begins


def test_a_step_without_gradients_is_not_clean():
    assert "no gradient could be compared at step 2" in compare(job("plain cleared"), job("plain cleared"), 4).reason


def test_gradients_that_are_all_zero_are_not_clean():
    for words in ("", "halves"):
        result = compare(job("plain wiped"), job(f"plain wiped {words}"), 3)
        assert result.verdict == "inconclusive" and "every gradient was zero" in result.reason, result


def test_a_secret_that_a_job_prints_is_in_nothing_that_is_passed_on(tmp_path):
    words = ["python", SCRIPTS / "habits.py", "plain", "crash", "--hub-token", "s3cr3t-1"]
    paritylab.tape(script := Script(words, {"DB": "x://a:s3cr3t-2@b"}), "golden", 2)
    with pytest.raises(paritylab.RunError, match="unreadable") as caught:
        compare(job("plain"), script, 5)
    (result := caught.value.result).save("saved")
    texts = [str(caught.value), result.to_html(), result.to_markdown(), result.to_json()]
    texts += [
        zipfile.ZipFile("saved").read("result.json").decode(),
        (tmp_path / "golden/rank00000.paritytape").read_text(),
    ]
    assert "[secret]" in texts[0] and "s3cr3t" not in "".join(texts)


def test_a_fixed_tolerance_judges_the_drift():
    result = compare(job("plain"), job("plain halves scale=1.5"), 5, tolerance="fp32")
    assert where(result) == (3, "gradient", "4.weight") and result.table.drift.notna().any()


def test_a_tape_stands_for_either_side_or_both(tmp_path):
    golden = paritylab.tape(job("plain"), "a földer/golden run", steps=5)
    assert (golden.steps, golden.ranks, paritylab.load("a földer/golden run").steps) == (5, 1, 5)
    assert paritylab.assert_parity(golden, job("plain", 2), 5).verdict == "rounding"
    with pytest.raises(AssertionError, match=r"step 3, in the gradient of 4\.weight"):
        paritylab.assert_parity("a földer/golden run", job("plain scale=1.001"), 5)
    faulty = paritylab.tape(job("plain scale=2"), tmp_path / "faulty", steps=5)
    assert where(compare(job("plain"), faulty, 5)) == (3, "gradient", "4.weight")
    both = compare(golden, faulty)
    assert where(both) == (3, "gradient", "4.weight") and not both.anchored


def test_a_tape_keeps_the_format_that_its_recipe_declares():
    paritylab.tape(mlp().replace(precision="tf32"), "golden", 2, device="cpu")
    assert "only by tf32 rounding" in compare(mlp(), "golden", 2, device="cpu").summary


def test_a_recipe_can_be_taped_and_follow():
    paritylab.tape(mlp(), "golden", steps=4, device="cpu")
    faulty = plant(mlp().replace(microbatches=2), "scaled-gradient", step=2, size=1.001)
    assert where(compare("golden", faulty, 4, device="cpu"))[:2] == (2, "gradient")


def test_a_tape_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    paritylab.tape(job("plain"), "golden", steps=2)
    with pytest.raises(ParityError, match="overwrite"):
        paritylab.tape(job("plain"), "golden", steps=3)
    with pytest.raises(paritylab.RunError, match="unreadable"):
        paritylab.tape(job("plain crash"), "golden", steps=5, overwrite=True)
    assert paritylab.load("golden").steps == 2
    assert paritylab.tape(job("plain"), "golden", steps=3, overwrite=True).steps == 3
    assert sorted(path.name for path in (tmp_path / "golden").iterdir()) == ["data", "rank00000.paritytape"]


def test_the_tape_of_version_1_is_still_followed():
    """It was written under torch 2.11."""
    tape = paritylab.load(ROOT / "tests/fixtures/tape-v1")
    assert tape.about["torch"].startswith("2.11")
    assert compare(tape, job("plain halves"), 2).verdict == "rounding"
    assert where(compare(tape, job("plain scale=1.001 from=1"), 2)) == (1, "gradient", "4.weight")


@pytest.mark.parametrize("version", [2, 3])
def test_the_tapes_of_later_versions_are_still_followed(version):
    tape = ROOT / f"tests/fixtures/tape-v{version}"
    assert compare(tape, job("shuffled dropout halves order=1"), batches="taped").verdict == "rounding"
    assert where(compare(tape, job("shuffled dropout rate=0.3")))[:2] == (0, "forward")


def test_a_changed_bit_in_a_tape_of_version_1_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/tape-v1", "golden")
    from safetensors.torch import load_file, save_file

    file = tmp_path / "golden/turns/000001-00000.safetensors"
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    tensors["0"].view(torch.int32).view(-1)[0] ^= 1 << 22
    save_file(tensors, file)
    with pytest.raises(paritylab.RunError, match="corrupt"):
        compare("golden", job("plain halves"), 2)


def test_a_resumed_side_with_a_parameter_of_its_own_is_not_clean(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters())
first = 0
if "resume" in sys.argv:
    weights, moments = torch.load("saved.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(moments)
    model.extra, first = torch.nn.LayerNorm(2), 2
for step in range(first, 9):
    if step == 2 and "save" in sys.argv:
        torch.save((model.state_dict(), optimizer.state_dict()), "saved.pt")
    model(torch.eye(8) + step).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
""")
    run(sys.executable, "train.py", "save")
    result = compare(Script("python train.py"), Script("python train.py resume"), 4)
    assert "one_sided_tensor" in result.reason_codes and any("resumes at step 2" in note for note in result.notes)
