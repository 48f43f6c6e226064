"""`inspect()`, `locate()` and `write_reproducer()` on unchanged scripts."""

import linecache

import pytest
import torch
from helpers import ROOT

import paritylab
from paritylab import ParityError, Script, compare

FILE = ROOT / "tests" / "scripts" / "with_mistakes.py"
REFERENCE, RANKS = Script(["python", FILE]), "torchrun --nproc-per-node=2"


def diverged(launcher, words, reference=REFERENCE):
    return compare(reference, Script([*launcher.split(), FILE, *words.split()]), 3, stop_at_first=True)


@pytest.mark.parametrize(
    ("launcher", "words", "expected"),
    [
        ("python", "forward", ("module", "2", "forward", "clamp")),
        (RANKS, "--in-turn --accumulate backward", ("module", "2", "backward", "detach")),
        (RANKS, "--by-hand backward", ("module", "2", "backward", "detach")),
        (RANKS, "--in-turn gradient", ("loop", None, "backward", "mul_")),
        ("python", "update", ("loop", None, "update", "clamp_")),
    ],
)
def test_locate_finds_the_scripts_line(forked, launcher, words, expected):
    site = diverged(launcher, words).locate()
    assert (site.part, site.module, site.direction, site.operator) == expected, site
    assert linecache.getline(site.file, site.line).endswith(f"# {words.split()[-1]}\n")


def test_a_gradient_that_is_not_cleared_blames_the_loop(forked):
    site = diverged("python", "stale").locate()
    assert (site.part, site.module, site.line) == ("loop", None, None) and "leaves out" in site.summary
    assert linecache.getline(*site.counterpart[:2]).strip() == "optimizer.zero_grad()"


def test_inspect_gives_the_tensors_the_batch_and_the_state(forked):
    result = diverged(RANKS, "gradient")
    case = result.inspect()
    assert (case.step, case.tensor, [call["0"].shape for call in case.batch]) == (2, "1.up.weight", [(4, 4)] * 2)
    torch.testing.assert_close(case.candidate, 1.01 * case.reference)
    output = result.inspect(step=2, phase="forward", tensor="0")
    rows = torch.cat([call["0"] for call in case.batch])
    torch.testing.assert_close(output.candidate, rows @ case.state["0.weight"].T + case.state["0.bias"])
    with pytest.raises(ParityError, match="only sketches"):
        result.inspect(tensor="1.up.weight.exp_avg")


def test_against_a_tape_it_says_what_is_missing(forked, tmp_path):
    paritylab.tape(REFERENCE, tmp_path / "golden", 3)
    result = diverged("python", "gradient", tmp_path / "golden")
    case = result.inspect()
    torch.testing.assert_close(case.candidate, 1.01 * case.reference)
    with pytest.raises(ParityError, match="a tape holds only"):
        result.locate()


def test_the_reproducer_compares_again_from_any_folder(forked, tmp_path, monkeypatch):
    """Of two tapes, since starting real scripts takes long."""
    monkeypatch.chdir(tmp_path)
    paritylab.tape(REFERENCE, "golden", 3)
    paritylab.tape(Script(["python", FILE, "forward"]), "faulty", 3)
    written = compare("golden", "faulty", 3).write_reproducer("out")
    assert "Diverged at step 0" in written.output and "steps=1" in written.source
