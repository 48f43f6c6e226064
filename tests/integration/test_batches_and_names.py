"""Scripts that sample, pack or name things in their own ways."""

import pytest
from helpers import forked_job, where

import paritylab
from paritylab._cli.main import main

pytestmark = pytest.mark.usefixtures("forked", "in_tmp_path")
FILE = "sampled_batches.py"
FAULT = 0, "gradient", "mix.weight"


def compare(reference, candidate, **settings):
    return paritylab.compare(forked_job(FILE, reference), forked_job(FILE, candidate), 3, **settings)


@pytest.mark.parametrize(
    ("reference", "candidate"), [("", "2 halves"), ("2", "other-seed"), ("by-hand halves", "by-hand 2")]
)
def test_batches_are_replayed_without_a_loader(reference, candidate):
    healthy = compare(reference, candidate, batches="taped")
    assert healthy.ok and "was given the batches" in str(healthy), healthy
    assert where(compare(reference, f"{candidate} fault", batches="taped")) == FAULT


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [("", "more-rows"), ("counted", "counted other-seed"), ("counted int", "counted int other-seed")],
)
def test_a_replay_that_falls_short_says_so(reference, candidate):
    result = compare(reference, candidate, batches="taped")
    assert result.reason_codes == ("not_replayed",) and "was given the batches" not in str(result), result


@pytest.mark.parametrize("batches", ["own", "taped"])
@pytest.mark.parametrize("sides", [("", "reset"), ("reset", "")])
def test_state_that_a_model_carries_over_is_no_data(sides, batches):
    result = paritylab.compare(*(forked_job("recurrent.py", words) for words in sides), 3, batches=batches)
    assert where(result)[:2] == (1, "forward"), result


def test_packed_rows_are_no_other_input():
    assert compare("", "packed").ok
    assert where(compare("", "packed leaky"))[:2] != (0, "input")
    assert where(compare("", "packed other-seed"))[:2] == (0, "input")


def test_random_numbers_that_are_drawn_and_not_used_hide_nothing():
    assert where(compare("idle-draw", "idle-draw halves fault")) == FAULT
    assert compare("layer-drop", "layer-drop halves").reason_codes == ("other_random_numbers",)


def test_microbatches_that_draw_the_numbers_of_the_whole_batch_hide_nothing():
    assert where(compare("noise", "noise halves fault")) == FAULT


def test_float8_is_seen_and_its_maths_is_judged_in_fp32():
    healthy = compare("", "fp8")
    assert healthy.ok and healthy.differences["precision"] == ("fp32", "fp8"), healthy
    assert where(compare("", "fp8 fault")) == FAULT
    blind = compare("", "fp8", upcast=False)
    assert blind.reason_codes[0] == "float8" and "float8" in blind.summary, blind


def test_a_buffer_of_one_side_blocks_a_verdict_only_if_it_changes():
    constant = compare("", "spare")
    assert constant.ok and "The buffers extra" in str(constant), constant
    assert compare("", "counter").reason_codes == ("one_sided_tensor",)


def test_ignore_leaves_out_what_it_names_and_says_so():
    assert where(compare("", "other-table")) == (0, "init", "table")
    result = compare("", "other-table", ignore=["tab*", "nothing"])
    assert result.ok and "`ignore` names: table" in str(result) and "named like nothing" in str(result), result
    assert where(compare("", "other-table fault", ignore="table")) == FAULT


def test_names_match_renamed_modules_also_against_a_tape():
    assert compare("", "renamed").verdict != "identical"
    assert compare("", "renamed", names={"output": "head"}).verdict == "identical"
    paritylab.tape(forked_job(FILE, "renamed"), "golden", 3)
    assert paritylab.compare(forked_job(FILE, ""), "golden", names={"output": "head"}).verdict == "identical"


def test_the_command_line_takes_both_and_lists_what_differs(capsys):
    script = forked_job(FILE, "").command[1]
    sides = (
        f"python {script} --lr 1 --same=3",
        f"A=2 python {script} renamed other-table --lr=2 --same 3 --hf-token xyz12345",
    )
    assert main(["check", *sides, "--steps=2", "--name", "output=head", "--ignore=table", "--ignore", "b"]) == 0
    printed = capsys.readouterr().out
    for name, theirs, ours in (("--lr", 2, 1), ("$A", 2, "not set"), ("--hf-token", "[secret]", "not set")):
        assert f"Differs in {name}: {theirs} in the candidate, {ours} in the reference" in printed
    assert "--same" not in printed and "xyz12345" not in printed
