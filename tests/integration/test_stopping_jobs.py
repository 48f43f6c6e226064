"""A job ends with its last judged step, publishes nothing, and does not train unwatched."""

import shlex
import socket
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, listening, torchrun, where

import paritylab
from paritylab import RunError, Script, compare

SCRIPTS = ROOT / "tests/scripts"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    with listening() as found:
        yield found


def job(words, ranks=1, file="saving.py"):
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks > 1 else ["python"]
    return Script([*launcher, SCRIPTS / file, *["out"] * (file == "saving.py"), *words.split()])


@pytest.mark.parametrize(("words", "ranks"), [("", 1), ("", 2), ("in-loop", 1), ("in-loop barrier", 2)])
def test_nothing_is_saved_or_published_after_the_last_step(forked, server, words, ranks):
    url, heard = server
    result = compare(job(f"{url} {words}"), job(f"{url} {words}", ranks), 4, keep_files="kept", timeout=60)
    assert result.verdict == ("identical" if ranks == 1 else "rounding"), result
    assert result.steps == 4 and not heard, result
    assert list(Path("kept").glob("*/files/out/last.pt")) and not list(Path("kept").glob("*/files/out/final.pt"))


def test_a_job_with_fewer_steps_than_asked_for_does_not_publish_either(forked, server):
    url, heard = server
    result = compare(job(url), job(url, 2), 6, timeout=60)
    assert not heard and "about to use the network. Pass steps=4" in result.reason


def test_the_last_step_includes_what_follows_its_routine_saving_and_logging(forked, server):
    words = f"{server[0]} logs average"
    assert where(compare(job(words), job(f"{words} late-bug"), 4))[:2] == (3, "parameter")
    assert compare(job(words), job(words, 2), 4).verdict == "rounding"
    assert "GET /published" not in server[1]


def test_the_last_step_includes_what_follows_its_first_save(forked):
    assert where(compare(job("once average"), job("once average late-bug"), 4))[:2] == (3, "parameter")
    assert compare(job("once average"), job("once average", 2), 4).verdict == "rounding"


def test_a_last_step_that_is_cut_short_raises_no_alarm_and_is_not_called_whole(forked, server):
    words = f"{server[0]} in-loop average"
    result = compare(job(words), job(words, 2), 4)
    assert result.verdict == "inconclusive" and "about to use the network" in result.reason, result
    assert "in step 3 after it was about to use the network" in str(compare(job(words), job(words), 4))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_shell_step_after_the_training_publishes_nothing(server, ranks):
    url, heard = server
    train = shlex.join(map(str, [*(torchrun(2) if ranks > 1 else [sys.executable]), SCRIPTS / "saving.py", "out"]))
    upload = shlex.join([sys.executable, "-c", f"import urllib.request; urllib.request.urlopen('{url}')"])
    assert paritylab.tape(Script(["bash", "-c", f"{train} && {upload}"]), "golden", 6).steps == 4 and not heard


def test_a_launcher_publishes_nothing_on_a_connection_that_it_has_kept_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        train = [sys.executable, str(SCRIPTS / "saving.py"), "out"]
        launcher = f"""if True:
            import socket, subprocess
            (kept := socket.create_connection({listener.getsockname()})).send(b"started")
            subprocess.run({train}), kept.send(b", published")"""
        assert paritylab.tape(Script([sys.executable, "-c", launcher]), "golden", 6).steps == 4
        with listener.accept()[0] as connection, connection.makefile() as heard:
            assert heard.read() == "started"


def test_a_second_stage_that_never_ran_is_not_called_clean():
    train = shlex.join([sys.executable, str(SCRIPTS / "saving.py"), "out"])
    result = compare(*(Script(["bash", "-c", f"{train} && {train} {last}"]) for last in ("", "bug")), 6)
    assert "about to run a program. Pass steps=4" in result.reason and "by themselves" not in str(result)


def test_torchrun_is_not_taken_for_a_second_stage():
    script = Script([*torchrun(2), SCRIPTS / "saving.py", "out"])
    result = compare(script, script, 6)
    assert result.verdict == "identical" and "end by themselves after 4 steps" in str(result), result


@pytest.mark.parametrize("steps", [4, 6])
def test_weights_that_rank_0_loads_after_the_loop_raise_no_alarm(forked, steps):
    words = "average loads-average"
    result = compare(job(words), job(words, 2), steps)
    assert result.verdict == "inconclusive" and "Pass steps=3" in result.reason, result


def test_a_wrapper_may_show_the_log_of_a_job_that_failed():
    train = shlex.join([sys.executable, str(SCRIPTS / "saving.py"), "out", "logs", "http://127.0.0.1:not-a-port"])
    with pytest.raises(RunError, match="nonnumeric port"):
        paritylab.tape(Script(["bash", "-c", f"{train} > log 2>&1 || tail log"]), "golden")


def test_what_the_first_run_downloads_is_not_taken_for_another_programs_change(server, tmp_path):
    download = shlex.join(
        [sys.executable, "-c", "import huggingface_hub as hub; open(hub.hf_hub_download('a/b', 'c'))"]
    )
    train = shlex.join([sys.executable, str(SCRIPTS / "saving.py"), "out"])
    variables = {"HF_ENDPOINT": server[0], "HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_TELEMETRY": 1}
    sides = (Script(["bash", "-c", f"{download} && {train} {last}"], variables) for last in ("", "bug"))
    assert where(compare(*sides, 2)) == (0, "gradient", "0.weight")


def test_a_failure_shows_its_traceback_whatever_is_printed_after_it():
    command = Script(["bash", "-c", f"{sys.executable} -c 'raise KeyError(\"the cause\")'; seq 100; exit 1"])
    with pytest.raises(RunError, match="KeyError: 'the cause'"):
        paritylab.tape(command, "golden")


@pytest.mark.parametrize("steps", [1, 3])
def test_a_pipeline_that_would_go_on_is_stopped_on_every_stage(forked, steps):
    result = compare(job("", file="train_pipeline.py"), job("", 2, "train_pipeline.py"), steps, timeout=60)
    assert result.steps == steps and "failed" not in result.summary


def test_the_hub_gets_no_upload_and_still_serves_downloads(server, tmp_path):
    url, heard = server
    download = "import huggingface_hub as hub; hub.hf_hub_download('me/base', 'config.json')"
    train = shlex.join([sys.executable, str(SCRIPTS / "trainer_with_checkpoints.py"), "out", "3", "me/model"])
    variables = {"HF_ENDPOINT": url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": "made-up", "HF_HUB_DISABLE_TELEMETRY": 1}
    script = Script(["bash", "-c", f"{shlex.join([sys.executable, '-c', download])} && {train}"], variables)
    assert paritylab.tape(script, "golden", 5).steps == 3
    assert "GET /me/base/resolve/main/config.json" in heard and not [line for line in heard if line[0] == "P"]
    assert list(tmp_path.glob("hf/hub/models--me--base/snapshots/*/config.json"))


def test_a_job_that_cannot_be_watched_is_stopped_before_it_trains(server):
    python = f"PYTHONPATH={Path(torch.__file__).parents[1]} {sys.executable} -S"
    with pytest.raises(RunError, match="It cannot be watched: it runs Python with -S"):
        paritylab.tape(Script(["bash", "-c", f"{python} {SCRIPTS / 'saving.py'} out logs {server[0]}"]), "golden")
    assert not server[1]


def using_a_store(*words):
    return Script([sys.executable, SCRIPTS / "object_stores.py", *words])


@pytest.mark.parametrize("words", ["botocore each-step", "aiobotocore", "google", "gcsfs", "azure"])
def test_an_object_store_is_read_and_never_changed(server, words):
    url, heard = server
    with pytest.raises(RunError, match="about to write to or delete from"):
        paritylab.tape(using_a_store(url, *words.split()), "golden", 2)
    assert heard and all(request.startswith(("GET", "HEAD")) for request in heard)


@pytest.mark.parametrize("library", ["botocore", "gcsfs"])
def test_an_upload_after_the_last_step_ends_the_run_without_an_error(server, library):
    url, heard = server
    assert paritylab.tape(using_a_store(url, library, "at-the-end"), "golden", 2).steps == 2
    assert all(request.startswith(("GET", "HEAD")) for request in heard)
