"""Commands and their options, before anything runs."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import paritylab
from paritylab import FormatError, RecipeError, Script, compare
from paritylab._cli.main import main
from paritylab._core.gaps import Gaps
from paritylab._core.keys import Key, Kind
from paritylab._judge.floors import without_changed_choices
from paritylab._judge.policy import POLICIES
from paritylab._store.tape_index import Index
from paritylab.examples import mlp


def test_a_command_is_split_as_a_shell_would_and_nothing_is_expanded():
    script = Script("A=1 B='x y' python \"my train.py\" \\\n --note '$HOME; ls' *.txt", env={"C": 2})
    assert script.command == ("python", "my train.py", "--note", "$HOME; ls", "*.txt")
    assert script.env == {"A": "1", "B": "x y", "C": "2"}
    assert eval(repr(script)) == script


@pytest.mark.parametrize(
    ("command", "told"),
    [("", "empty"), ("python 'a", "quotes"), ("cd runs && python a.py", "no shell"), ("python a.py > log", "no shell")],
)
def test_a_command_that_cannot_run_is_refused(command, told):
    with pytest.raises(RecipeError, match=told):
        Script(command)


def test_mistaken_sides_and_options_name_the_remedy(tmp_path):
    script = Script("python train.py")
    for sides, options, told in [
        (("python train.py", script), {}, r"a command, as Script\("),
        ((script, script), {"dropout": "no"}, "one of 'auto', 'off', 'keep'"),
        ((script, script), {"from_step": 500}, "ends before from_step"),
        ((script, script), {"convert": dict}, "needs two recipes"),
        ((mlp(), mlp()), {"dropout": "off"}, "for scripts"),
        ((Script("python train.py", cwd=tmp_path / "nowhere"), script), {}, "not a folder"),
    ]:
        with pytest.raises(RecipeError, match=told):
            compare(*sides, **options)
    with pytest.raises(FormatError, match="no tape in"):
        compare(tmp_path, script)


@pytest.mark.parametrize(
    ("text", "told"),
    [("[1]\n", "corrupt"), ('{"format": "paritylab-tape", "version": 99}\n', "Upgrade"), ("\x80\x04K.\n", "corrupt")],
)
def test_a_file_that_is_no_tape_of_ours_is_refused(text, told, tmp_path):
    (tmp_path / "rank00000.paritytape").write_text(text)
    with pytest.raises(FormatError, match=told):
        paritylab.load(tmp_path)


def test_any_damage_to_a_tape_is_a_format_error(tmp_path):
    golden = Path(shutil.copytree(ROOT / "tests/fixtures/tape-v2", tmp_path / "golden"))
    assert paritylab.load(golden).steps == 2
    for path in sorted(golden.rglob("*.*")):
        whole = path.read_bytes()
        places = {*range(60), *range(0, len(whole), len(whole) // 40), *range(len(whole) - 40, len(whole))}
        flipped = (whole[:at] + bytes([whole[at] ^ (3 if at % 2 else 1)]) + whole[at + 1 :] for at in places)
        cut = (whole[: at + 1] for at in range(len(whole) - 1) if whole[at] == 10 and path.suffix == ".paritytape")
        for damaged in (*flipped, *cut, whole.replace(b'"version":2', b'"version":1'), whole + b" ", b"", None):
            if damaged != whole:
                path.unlink() if damaged is None else path.write_bytes(damaged)
                with pytest.raises(FormatError):
                    compare(golden, Script("python train.py"))
        path.write_bytes(whole)


def test_flags_of_tapes_and_of_recordings_do_not_mix(capsys):
    assert main(["record", "--dropout=off", "folder", "--", "python", "a.py"]) == 2
    assert main(["record", "--tape", "--twin", "folder", "--", "python", "a.py"]) == 2
    assert capsys.readouterr().err.count("is for") == 2


def test_a_flip_that_moves_several_gradients_is_no_floor_for_one_alone():
    def gaps(*distances):
        return Gaps.of([Key(Kind.GRADIENT, name) for name in "abc"], distance=np.array(distances), count=100)

    lone, spread, rules = gaps(1e-7, 1e-3, 1e-7), gaps(1e-2, 1e-2, 1e-7), POLICIES["fp32"]
    assert without_changed_choices(spread, lone, rules).distance[1] * rules.margin < 1e-3
    assert without_changed_choices(lone, lone, rules).distance[1] == 1e-3
    assert without_changed_choices(spread, spread, rules).distance[1] == 1e-2


def test_a_line_of_a_tape_that_is_finished_while_it_is_read_waits_for_the_next_look(monkeypatch):
    path = ROOT / "tests/fixtures/tape-v1/rank00000.paritytape"
    whole, finished = path.read_bytes(), Index(path)
    cuts = [whole.index(b"\n") + 100]

    class Growing(io.BytesIO):
        def __next__(self):
            return self.readline(cuts.pop() - self.tell()) if cuts and self.tell() else super().__next__()

    monkeypatch.setattr(Path, "open", lambda *_: Growing(whole))
    index = Index(path)
    assert index.header and not index.steps
    index.refresh()
    assert (index.steps, index.end) == (finished.steps, finished.end)
    assert index.substep(1) == finished.substep(1)
