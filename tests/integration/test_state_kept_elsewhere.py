"""Gradients, master weights and averages that are found by how they are used."""

import pytest
from helpers import ROOT, forked_job, run, torchrun, where

import paritylab

pytestmark = pytest.mark.usefixtures("forked", "in_tmp_path")
FILE = "kept_elsewhere.py"


def compare(reference, candidate):
    return paritylab.compare(forked_job(FILE, reference), forked_job(FILE, candidate), 4)


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("clip", "masters halves clip"),
        ("masters clip", "halves clip"),
        ("masters bf16", "masters bf16 2"),
        ("", "flat halves"),
        ("flat 2", "halves"),
        ("flat bf16", "flat bf16 2"),
        ("no-momentum", "attribute halves"),
    ],
)
def test_a_small_fault_shows_wherever_the_gradients_are(reference, candidate):
    healthy = compare(reference, candidate)
    assert healthy.ok and "not looked for" not in healthy.summary, healthy
    faulty = compare(reference, f"{candidate} fault")
    assert (*where(faulty), faulty.first.signature) == (2, "gradient", "1.bias", "constant ratio"), faulty


def test_masters_that_are_never_copied_back_show_also_in_the_follower():
    paritylab.tape(forked_job(FILE, "masters"), "golden", 4)
    result = paritylab.compare("golden", forked_job(FILE, "masters never-copied"))
    assert (where(result)[0], result.first.signature) == (1, "stale") and "master weights" in result.first.cause


def test_the_buffers_of_a_loss_are_compared():
    assert compare("centre", "centre 2").verdict == "rounding"
    assert where(compare("centre", "centre local 2")) == (0, "buffer", "criterion.centre")


@pytest.mark.parametrize(("reference", "candidate"), [("no-momentum", "stash halves"), ("scrambled", "scrambled")])
def test_what_trains_and_cannot_be_read_is_named(reference, candidate):
    result = compare(reference, candidate)
    assert result.verdict == "inconclusive" and "unread" in result.reason_codes and "0.weight" in str(result), result


def test_an_average_in_a_dict_is_compared_although_the_script_replaces_it():
    healthy = compare("average", "average halves")
    assert healthy.verdict == "rounding" and "Not checked" not in str(healthy), healthy
    assert where(compare("average", "average faster")) == (2, "parameter", "average.0.weight")


@pytest.mark.parametrize("place", ["closure", "vector", "attributes"])
def test_a_dead_average_is_found_wherever_it_is_kept(place):
    live, dead = (forked_job("averages.py", f"{place} {word}") for word in ("live", "dead"))
    assert paritylab.compare(live, live, 3).verdict == "identical"
    assert where(paritylab.compare(live, dead, 3)) == (0, "parameter", "kept.0.weight")


def test_tensors_that_only_one_side_keeps_or_that_are_no_average_are_named():
    result = compare("velocity", "average")
    assert result.ok and "average.0.weight" in str(result) and "`velocity`" in str(result), result


def test_replicas_must_equal_one_another():
    result = compare("", "2 dither")
    assert (*where(result), result.first.signature) == (0, "parameter", "0.weight", "one rank"), result


def test_a_recording_has_the_masters_and_the_average():
    for name, words in {"right": [], "wrong": ["faster"]}.items():
        script = [*torchrun(2), ROOT / "tests/scripts" / FILE, "masters", "bf16", "average", *words]
        run(script[0], "-m", "paritylab", "record", name, "--", *script)
    assert paritylab.diff("right", "right").verdict == "identical"
    assert paritylab.diff("right", "wrong", tolerance="exact").first.tensor.startswith("average.")
