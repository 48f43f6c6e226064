"""Turning dropout off and seeding a script hide no fault, and change nothing else."""

import sys
from pathlib import Path

import pytest
from helpers import ROOT, run, torchrun, where

import paritylab
from paritylab import Script, compare

FILE = ROOT / "tests/scripts/random_masks.py"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(words="", ranks=1):
    return Script([*(["torchrun", f"--nproc-per-node={ranks}"] if ranks > 1 else ["python"]), FILE, *words.split()])


@pytest.mark.parametrize(
    ("words", "ranks", "signature"),
    [
        ("checkpoint forgetful", 1, "recomputed differently"),
        ("checkpoint forgetful reentrant halves", 1, "recomputed differently"),
        ("checkpoint forgetful", 2, "recomputed differently"),
        ("swapped", 1, "different setting"),
        ("alpha", 1, "different setting"),
        ("reseeds", 1, "random stream"),
        ("whole-batch seed-by-rank", 2, "one rank"),
    ],
)
def test_a_fault_of_dropout_is_found_against_a_tape_that_has_it_off(forked, words, ranks, signature):
    result = compare(paritylab.tape(job(), "golden", 3), job(words, ranks))
    assert result.verdict == "diverged" and [found.signature for found in result.findings] == [signature], result
    assert result.locate().cause == result.first.cause


@pytest.mark.parametrize(
    ("words", "ranks"), [("checkpoint", 1), ("checkpoint reentrant halves", 1), ("seed-by-rank", 2), ("whole-batch", 2)]
)
def test_healthy_uses_of_dropout_are_clean(forked, words, ranks):
    result = compare(job(), job(words, ranks), 3, dropout="off")
    assert result.verdict == ("identical" if words in ("checkpoint", "whole-batch") else "rounding"), result
    assert not any("same dropout masks" in note for note in result.notes), result


def test_a_wrong_recomputation_is_found_although_it_turns_dropout_off(forked):
    assert compare(job("halves"), job("halves checkpoint forgetful"), 2).first.signature == "recomputed differently"


def test_the_first_microbatch_is_judged_with_dropout_on(forked):
    assert where(compare(job("halves"), job("halves draws early"), 2)) == (0, "forward", "blocks.0.down")
    assert compare(job("halves"), job("halves draws"), 2).verdict == "identical"


def test_a_missing_dropout_layer_is_not_clean(forked):
    result = compare(job(), job("missing halves"), 2)
    assert "blocks.0 applies dropout 1 time in the candidate and 2" in result.reason


def test_dropout_in_another_place_is_not_clean(forked):
    assert "blocks.0 applies dropout to other values" in compare(job(), job("early", 2), 2).reason


@pytest.mark.parametrize(
    ("words", "ranks"), [("unused", 1), ("inplace halves", 1), ("late-skip", 2), ("unused checkpoint reentrant", 1)]
)
def test_another_use_of_the_result_of_dropout_is_not_clean(forked, words, ranks):
    result = compare(paritylab.tape(job("skip"), "golden", 2), job(f"skip {words}", ranks))
    assert result.verdict == "inconclusive" and "blocks.0 uses the result of dropout in another way" in result.reason


@pytest.mark.parametrize(("words", "ranks"), [("halves checkpoint reentrant", 1), ("checkpoint fsdp", 2)])
def test_a_skip_connection_around_dropout_is_clean(forked, words, ranks):
    assert compare(job("skip"), job(f"skip {words}", ranks), 2).verdict == "rounding"


def test_the_result_of_dropout_may_be_changed_in_place(forked):
    assert compare(job("added-in-place"), job("added-in-place halves"), 2).verdict == "rounding"


def test_a_teacher_that_is_left_in_training_mode_is_not_clean(forked):
    result = compare(job("teacher"), job("teacher teacher-trains halves"), 2)
    assert (
        result.verdict == "inconclusive" and "only the candidate applies dropout in teacher.blocks.0" in result.reason
    )
    assert compare(job("teacher teacher-trains"), job("teacher teacher-trains halves"), 2).verdict == "rounding"


def test_masks_that_repeat_within_a_step_count_only_against_several_microbatches(forked):
    assert compare(job("halves"), job("halves microseeds"), 2, dropout="off").first.signature == "random stream"
    assert compare(job("microseeds"), job("halves microseeds"), 2).verdict == "rounding"


def test_a_wrong_recomputation_of_a_module_that_drops_by_itself(forked):
    result = compare(job("drop-path"), job("drop-path checkpoint forgetful"), 2, dropout="off")
    assert result.first.signature == "recomputed differently"


@pytest.mark.parametrize(("words", "rates"), [("rate-set-to-0", "0.1, and"), ("rate-set-higher", "0.1 and 0.5, and")])
def test_a_rate_that_is_set_after_the_module_was_built_is_the_one_that_is_judged(forked, words, rates):
    result = compare(job("drop-path"), job(f"drop-path halves {words}"), 2)
    assert [found.signature for found in result.findings] == ["different setting"] and rates in result.first.cause


def test_a_compiled_models_rates_are_judged(forked):
    golden = paritylab.tape(job(), "golden", 2)
    result = compare(golden, job("compiled"))
    assert result.verdict == "identical" and "Where a compiled model applies dropout" in " ".join(result.not_checked)
    assert "at a rate of 0, and the reference of 0.1 and 0.3" in compare(golden, job("compiled rate-0")).first.cause


@pytest.mark.parametrize("reference", ["", "compiled"])
def test_a_compiled_block_that_is_left_in_eval_mode_is_not_called_clean(forked, reference):
    result = compare(job(f"one-rate {reference}"), job("one-rate compiled block-in-eval"), 2, dropout="off")
    assert result.verdict == "inconclusive" and "blocks.1 is in eval mode only in the candidate" in result.reason


def test_equal_masks_on_all_ranks_are_a_fault_only_if_the_references_differ(forked):
    assert compare(job("seed-by-rank", 2), job("", 2), 2).first.signature == "equal across ranks"
    result = compare(job(), job("", 2), 2)
    assert result.verdict == "rounding" and "the same dropout masks" in " ".join(result.notes)


def test_with_dropout_off_a_job_has_the_bits_and_random_numbers_of_one_whose_rates_are_0(forked):
    paritylab.tape(job("noise checkpoint"), "golden", 5, keep_files="kept")
    plain = run(sys.executable, FILE, "noise", "checkpoint", "rate-0").stdout
    assert plain.startswith("ends with") and plain in Path("kept/01-job/output.log").read_text()


def test_unseeded_ranks_that_do_not_broadcast_diverge(forked):
    first = compare(job("unseeded rate-0"), job("unseeded rate-0 by-hand", 2), 2).first
    assert (first.phase, first.rank) == ("init", 1)


@pytest.mark.parametrize("words", ["", "fsdp"])
def test_unseeded_ranks_that_broadcast_or_shard_are_clean(forked, words):
    result = compare(job("unseeded"), job(f"unseeded {words}", 2), 2)
    assert result.verdict == "rounding", result


def test_unseeded_shards_are_not_blamed_for_ranks_that_each_shuffle_the_data(forked):
    result = compare(job("unseeded rate-0 shuffles"), job("unseeded rate-0 shuffles fsdp", 2), 2)
    assert [found.signature for found in result.findings] == ["different input"], result


def test_tapes_of_unseeded_ranks(forked):
    unlike, sharded = (paritylab.tape(job(f"unseeded {way}", 2), way, 2) for way in ("by-hand", "fsdp"))
    assert where(compare(job("unseeded"), unlike))[1] == "init"
    result = compare(job("unseeded"), sharded)
    assert result.verdict == "rounding" and "The starting weights" in " ".join(result.not_checked), result


def test_ranks_order_sets_of_strings_each_in_their_own_way(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    Path("job.py").write_text(f"import runpy; print(f'hash {{hash(\"a\")}};'); runpy.run_path({str(FILE)!r})")
    paritylab.tape(Script([*torchrun(2), "job.py"]), "golden", 1, keep_files="kept")
    hashes = {part.partition(";")[0] for part in Path("kept/01-job/output.log").read_text().split("hash ")[1:]}
    assert len(hashes) == 2


def test_the_compilers_cache_never_gives_a_later_run_a_graph_without_dropout(tmp_path, monkeypatch):
    Path("job.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.5))\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "(output := torch.compile(model)(torch.ones(4, 4))).sum().backward()\n"
        "print('drops', bool((output == 0).any()))\n"
        "optimizer.step()\n"
    )
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor-cache"))
    paritylab.tape(Script([sys.executable, "job.py"]), "golden", 1, keep_files="kept")
    assert "drops False" in Path("kept/01-job/output.log").read_text() and list(tmp_path.glob("inductor-cache/*"))
    assert "drops True" in run(sys.executable, "job.py").stdout
