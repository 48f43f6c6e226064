import contextlib
import http.server
import importlib.util
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from paritylab import Hooks, Recipe, Script, compare
from paritylab.examples import plant

ROOT = Path(__file__).parents[1]
PATIENCE = 500
"""Seconds that a test waits for a process. It is below pytest's own limit, so that the error names the process."""


def where(result):
    assert result.verdict == "diverged", result
    return result.first.step, result.first.phase, result.first.tensor


def hooked(recipe, **hooks):
    return recipe.replace(hooks=Hooks(**hooks))


def installed(library):
    """None stands for no library, as in `Engine.library`. Nothing is imported."""
    return library is None or importlib.util.find_spec(library) is not None


def needs(library):
    if not installed(library):
        pytest.skip(f"{library} is not installed")


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def torchrun(ranks):
    local = ["--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *local]


def forked_job(file, words):
    """A script in tests/scripts, for the `forked` fixture. The word 2 starts it on two ranks."""
    launcher = ["torchrun", "--nproc-per-node=2"] if "2" in words.split() else ["python"]
    return Script([*launcher, ROOT / "tests/scripts" / file, *words.split()])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*command, expect=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"timeout": PATIENCE} | options)
    assert done.returncode == expect, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def run_from_checkout(*command, **options):
    """For a Python in which paritylab is not installed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return run(*command, env=os.environ | {"PYTHONPATH": path}, **options)


HOSTILE_NAME = r"<img src=x onerror=alert(1)> $\frac{$ 層|é"


def hostile_recipe():
    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 8))
        layers.add_module(HOSTILE_NAME, torch.nn.Linear(8, 4))
        return layers

    return Recipe(
        model=model,
        data=lambda step: torch.randn(4, 4).index_fill(1, torch.tensor([0]), 123.456),
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
    )


def hostile_result():
    recipe = hostile_recipe()
    return compare(recipe, plant(recipe, "scaled-gradient", tensor=f"{HOSTILE_NAME}.weight", step=1), 3)


def snapshot(folder):
    """Every byte below the folder, with each entry's permissions and the times at which it was last changed."""
    return {
        path: (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
        for status in [path.lstat()]
    }


NAMESPACES = pytest.mark.parametrize(
    "confined",
    [[], [sys.executable, str(ROOT / "tests/scripts/without_namespaces.py")]],
    ids=["as the machine is", "without namespaces or privileges"],
)
"""Words to put before a command."""


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.02)


@contextlib.contextmanager
def listening():
    """A server on this machine. Gives its URL, and the list of requests that it has had, such as "GET /a"."""
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            heard.append(f"{self.command} {self.path}")
            self.send_response(200)
            for name, value in {"Content-Length": "2", "ETag": '"abc"', "X-Repo-Commit": "0" * 40}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"{}" * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()
