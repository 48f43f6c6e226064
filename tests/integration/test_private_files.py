"""No run changes the user's files. These are real commands under the real `paritylab check`."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from cases.forked import forked_jobs
from helpers import NAMESPACES, PATIENCE, ROOT, run, snapshot, torchrun, wait_until, where

import paritylab
from paritylab import Script, compare

SAVING, TRAINER = (ROOT / "tests/scripts" / name for name in ("saving.py", "trainer_with_checkpoints.py"))
CHECK = [sys.executable, "-m", "paritylab", "check"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run(sys.executable, SAVING, out := tmp_path_factory.mktemp("finished") / "out")
    (out / "cache/kept.txt").write_text("mine")
    (out / "native.bin").write_text("mine")
    return out


@pytest.fixture
def work(tmp_path, monkeypatch, finished_run):
    """The job's folder, and a finished run both inside and outside it. Nothing in them may change."""
    top = tmp_path / "work"
    for out in (top / "job/out", top / "scratch run"):
        shutil.copytree(finished_run, out)
        os.link(out / "last.pt", out / "best.pt")
    monkeypatch.chdir(top / "job")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    before = snapshot(top)
    yield top
    assert snapshot(top) == before


def command(*words):
    return shlex.join([sys.executable, *map(str, words)])


def forked(*words):
    return Script(["python", SAVING, *words])


@NAMESPACES
def test_two_checks_at_once_with_shell_steps_and_resuming(work, confined):
    stepped = shlex.join(
        ["bash", "-c", f"mv out old && cp -r old out && {command(SAVING, 'out', 'halves')} | tee out/log"]
    )
    outside = command(SAVING, work / "scratch run")
    pairs = [command(SAVING, "out"), stepped], [outside, f"{outside} bug"]
    checks = [
        subprocess.Popen([*confined, *CHECK, *pair, "--steps=3"], stdout=subprocess.PIPE, text=True) for pair in pairs
    ]
    assert [check.communicate(timeout=PATIENCE)[0].split()[0] for check in checks] == ["Rounding:", "Diverged"]
    assert not list(Path(os.environ["TMPDIR"]).glob("paritylab-*"))


def test_taping_inspecting_and_locating_change_nothing(work):
    with forked_jobs():
        paritylab.tape(forked("out"), work.parent / "golden", 3)
        result = compare(forked("out"), forked("out", "bug"), 3)
        assert where(result) == (0, "gradient", "0.weight")
        assert result.inspect().tensor == "0.weight" and result.locate().operator == "mul_"


def test_files_and_logs_are_kept_if_asked_and_none_is_replaced(work):
    kept = work.parent / "trials"
    with forked_jobs():
        for _ in range(2):
            compare(forked("out", "fresh"), forked(work / "scratch run", "fresh"), 2, keep_files=kept)
    assert sorted(path.name for path in kept.iterdir()) == [
        "01-candidate",
        "02-reference",
        "03-candidate",
        "04-reference",
    ]
    written = sorted(str(path.relative_to(kept / "02-reference")) for path in kept.glob("02-*/files/**/*.*"))
    names = ["checkpoint-1/model.safetensors", "history.csv", "last.pt", "native.bin"]
    assert written == [f"files/out/{name}" for name in names] and (kept / "02-reference/output.log").is_file()
    history = kept / "01-candidate/elsewhere" / work.relative_to("/") / "scratch run/history.csv"
    assert history.read_text().split() == [*"0123", *"01"]


def test_plain_record_lets_the_job_write(tmp_path):
    run(*CHECK[:3], "record", tmp_path / "recording", "--", sys.executable, SAVING, tmp_path / "out")
    assert (tmp_path / "out/final.pt").is_file()


def check_while_writing(write):
    """Another program calls `write` while the candidate waits for the file data-seed."""
    with forked_jobs():
        check = paritylab.start(forked("out", "waits"), forked("out"), 2, keep_files="kept")
        wait_until(lambda: any("waiting" in log.read_text() for log in Path().glob("kept/*/output.log")))
        write()
        return check.wait(PATIENCE)


def test_another_writer_is_left_alone_and_causes_no_alarm(in_tmp_path):
    result = check_while_writing(lambda: (Path("draft").write_text("100"), Path("draft").rename("data-seed")))
    assert result.verdict == "inconclusive" and "another program changed" in result.reason, result
    assert Path("data-seed").read_text() == "100"


def test_bytecode_that_is_cached_outside_pycache_is_no_changed_file(in_tmp_path):
    bytecode = Path("helper.cpython-311.pyc")
    result = check_while_writing(lambda: (bytecode.write_text("100"), Path("data-seed").symlink_to(bytecode)))
    assert result.first.signature == "different input"


@pytest.fixture(scope="module")
def finished_trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run(sys.executable, TRAINER, "out", 2, cwd=folder)
    assert (folder / "out/checkpoint-2/optimizer.pt").is_file() and list(folder.glob("out/runs/*/events*"))
    return folder


@NAMESPACES
@pytest.mark.xdist_group("trainer")
def test_a_trainer_that_resumes_and_rotates_on_1_against_2_ranks_also_after_sigkill(
    finished_trainer, confined, tmp_path
):
    before, temporary = snapshot(finished_trainer), tmp_path / "tmp"
    temporary.mkdir()
    sides = command(TRAINER, "out", 40), shlex.join([*torchrun(2), str(TRAINER), "out", "40"])
    words = [*confined, *CHECK, *sides, "--steps=4"]
    options = {"cwd": finished_trainer, "env": os.environ | {"TMPDIR": str(temporary)}}
    # As the candidate starts, as it writes a checkpoint, and once the reference has rotated one away.
    for moment in ("0/plan.json", "0-files/**/checkpoint-3", "1-files/**/checkpoint-4")[:: 1 if not confined else 2]:
        earlier = set(temporary.glob("paritylab-*"))
        check = subprocess.Popen(words, **options)

        def has_come(moment=moment, earlier=earlier):
            try:
                return any(any(own.glob(moment)) for own in set(temporary.glob("paritylab-*")) - earlier)
            except FileNotFoundError:
                return False

        wait_until(has_come, check)
        family = psutil.Process(check.pid).children(recursive=True)
        check.kill(), check.wait(PATIENCE)
        alive = psutil.wait_procs(family, timeout=5)[1]
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
        assert snapshot(finished_trainer) == before and len(list(temporary.glob("paritylab-*"))) == 1
    assert run(*words, **options).stdout.startswith("Rounding: over 4 steps")
    assert snapshot(finished_trainer) == before and not list(temporary.glob("paritylab-*"))
