"""Each failure gives a clear message, keeps the finished steps, leaves nothing behind, and spoils no later run."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from helpers import PATIENCE, hooked, wait_until
from torch import nn

import paritylab
from paritylab import RecipeError, RunError, compare
from paritylab.engines import DDP
from paritylab.examples import mlp

REFERENCE = mlp(width=8)
CANDIDATE = REFERENCE.replace(engine=DDP())


def running_in(folder):
    """Workers take on the caller's directory; the fork server keeps the one in which it began."""
    found = []
    for process in psutil.process_iter(["cwd", "status", "ppid"]):
        if process.info["cwd"] == str(folder) and process.info["status"] != "zombie" and process.pid != os.getpid():
            found.append(process)
    return found


def assert_nothing_is_left(folder):
    deadline = time.monotonic() + 10
    while (left := [*running_in(folder), *folder.glob("paritylab-*")]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left


@pytest.fixture(autouse=True)
def leaves_nothing_and_the_next_run_works(tmp_path, monkeypatch):
    paritylab._launch.client.server.ensure_started()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield
    assert_nothing_is_left(tmp_path)
    assert compare(REFERENCE, REFERENCE, 1, device="cpu").verdict == "identical"


def failure(candidate, reference=REFERENCE, **settings):
    with pytest.raises(RunError) as caught:
        compare(reference, candidate, 5, device="cpu", **settings)
    return str(caught.value), caught.value.result


def on_rank_1_at_step_2(action):
    return hooked(CANDIDATE, after_backward=lambda run: action() if (run.rank, run.step) == (1, 2) else None)


def test_a_rank_raises():
    def my_own_function():
        raise KeyError("the user's own words")

    message, result = failure(on_rank_1_at_step_2(my_own_function))
    assert "The candidate failed on rank 1 at step 2" in message
    assert "in my_own_function" in message and 'raise KeyError("the user\'s own words")' in message
    assert (result.steps, result.verdict) == (2, "inconclusive")


def test_a_rank_is_killed():
    message, result = failure(on_rank_1_at_step_2(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert "rank 1" in message and "step 2" in message and "SIGKILL" in message
    assert result.steps == 2


def test_a_rank_runs_out_of_memory():
    message, result = failure(on_rank_1_at_step_2(lambda: torch.empty(2**55)))
    assert "rank 1 at step 2" in message and "ran out of memory" in message
    assert result.steps == 2


def test_a_rank_hangs_in_a_collective():
    message, result = failure(on_rank_1_at_step_2(lambda: torch.distributed.all_reduce(torch.ones(1))), timeout=8)
    assert "Stuck: rank 1 in the candidate's after_backward hook phase at step 2." in message
    assert result.steps == 2


def test_a_model_that_will_not_fit_is_refused_with_the_figure():
    def huge():
        model = nn.Module()
        model.weight = nn.Parameter(
            torch.empty(psutil.virtual_memory().total // 32)
        )  # never touched, so it costs nothing
        return model

    message, _ = failure(REFERENCE.replace(model=huge), REFERENCE.replace(model=huge))
    assert "needs about" in message and "paritylab record" in message


def test_a_recipe_that_cannot_be_pickled_names_the_field():
    lock = threading.Lock()
    with pytest.raises(RecipeError, match="candidate's `loss` cannot be sent"):
        compare(REFERENCE, REFERENCE.replace(loss=lambda model, batch: lock))


@pytest.mark.parametrize(
    ("changes", "words", "finished"),
    [
        (
            {"loss": lambda model, batch: model(batch[0])},
            "must return a scalar tensor, but returned a tensor of shape [16, 8]",
            0,
        ),
        ({"data": [REFERENCE.data(step) for step in range(3)]}, "The data ran out after 3 batches", 3),
        (
            {"data": lambda step: [t[: 1 if step == 2 else None] for t in REFERENCE.data(step)]},
            "has 1 rows, fewer than its 2 parts",
            2,
        ),
        ({"model": mlp(width=9).model}, "fc1.weight is [8, 16] in the reference and [9, 16] in the candidate", 0),
        ({"checkpoint": "blocks.*"}, "matches no module", 0),
    ],
)
def test_mistakes_in_the_recipe(changes, words, finished):
    message, result = failure(CANDIDATE.replace(**changes))
    assert words in message and "Traceback" not in message
    assert result.steps == finished


@pytest.mark.parametrize("microbatches", [1, 2])
def test_both_runs_turn_nan(microbatches):
    def data(step):
        inputs, labels = REFERENCE.data(step)
        return inputs * (torch.nan if step == 2 else 1), labels

    reference = REFERENCE.replace(data=data)
    result = compare(reference, reference.replace(microbatches=microbatches), 4)
    assert result.verdict == "inconclusive", result
    assert "both runs turn NaN or infinite at step 2" in result.reason


def test_two_comparisons_at_once():
    faulty = paritylab.examples.plant(CANDIDATE, "zero-gradient")
    runs = [paritylab.start(REFERENCE, candidate, 5, device="cpu") for candidate in (CANDIDATE, faulty)]
    assert [run.wait().verdict for run in runs] == ["rounding", "diverged"]


@pytest.mark.parametrize("how", ["interrupt", "restart", "kill"])
def test_the_kernel_is_interrupted_restarted_or_killed(how, tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(stderr=subprocess.DEVNULL)
    code = """
import paritylab
recipe = paritylab.examples.mlp().replace(engine=paritylab.engines.DDP())
noting = recipe.replace(hooks=paritylab.Hooks(after_step=lambda run: open(f"step{run.step}", "w")))
try:
    paritylab.compare(recipe, noting, 10**6, device="cpu")
except KeyboardInterrupt as interrupt:
    verdict = paritylab.compare(recipe, recipe, 1, device="cpu").verdict
    open("kept", "w").write(f"{interrupt.result.steps >= 2} {verdict}")
"""
    try:
        request = client.execute(code)
        wait_until((tmp_path / "step4").exists)
        if how == "interrupt":
            manager.interrupt_kernel()
            while client.get_shell_msg(timeout=60)["parent_header"]["msg_id"] != request:
                pass
            assert (tmp_path / "kept").read_text() == "True identical"
        elif how == "restart":
            manager.restart_kernel(now=True)
        else:
            os.kill(manager.provisioner.pid, signal.SIGKILL)
            manager.provisioner.process.wait(PATIENCE)
            assert_nothing_is_left(tmp_path)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_fork_server_is_started_again_if_it_dies(monkeypatch):
    server = paritylab._launch.client.server
    monkeypatch.chdir(sys.prefix)
    server._process.kill()
    server._process.wait(PATIENCE)
    assert compare(REFERENCE, REFERENCE, 1).verdict == "identical"


def test_a_loss_without_return_is_told_so_and_a_traceback_opens_with_the_users_frame():
    with pytest.raises(paritylab.RunError, match=r"returned None\. Add a `return`"):
        paritylab.compare(mlp(), mlp().replace(loss=lambda model, batch: None), 1)
    with pytest.raises(paritylab.RunError, match=r'last\):\n  File "[^"]*test_failures.py"'):
        paritylab.compare(mlp(), mlp().replace(loss=lambda model, batch: 1 / 0), 1)
