"""Real JupyterLab in Chromium, for the browser tests and for benchmarks/live_view.py."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import urllib.request

import nbformat
from helpers import ROOT, free_port, wait_until

PATIENCE = 90_000
BROWSER_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
_PANEL = "window.jupyterapp.shell.currentWidget"


@contextlib.contextmanager
def jupyterlab(folder):
    """Yields a function from a path to its address."""
    port, token = free_port(), secrets.token_hex(8)
    settings = folder / "settings" / "@jupyterlab" / "notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text(json.dumps({"windowingMode": "none"}))
    (quiet := folder / "settings" / "@jupyterlab" / "apputils-extension").mkdir()
    (quiet / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    # If an autosave is written but not yet answered, a manual save opens a "File Changed" dialog and waits for ever.
    (documents := folder / "settings" / "@jupyterlab" / "docmanager-extension").mkdir()
    (documents / "plugin.jupyterlab-settings").write_text(json.dumps({"autosave": False}))
    places = {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "spaces", "JUPYTER_DATA_DIR": "data"}
    environment = os.environ | {name: str(folder / place) for name, place in places.items()}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    environment |= {"PATH": os.defpath, "GLOO_SOCKET_IFNAME": "lo"}  # as under `make lab`, no environment is activated
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    flags = ["--no-browser", f"--port={port}", f"--IdentityProvider.token={token}", *offline]
    server = subprocess.Popen(
        [sys.executable, "-m", "paritylab", "lab", folder, "--", "--LabApp.expose_app_in_browser=True", *flags],
        env=environment,
        stderr=subprocess.DEVNULL,
    )
    address = lambda path: f"http://127.0.0.1:{port}/{path}?token={token}"
    try:
        wait_until(lambda: _answers(address("api/status")), server)
        yield address
    finally:
        server.terminate()
        try:
            server.wait(PATIENCE / 1000)
        finally:
            server.kill()


def _answers(address):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(address, timeout=10).status == 200


class Notebook:
    """Empty code cells, which are filled and run as a user would."""

    def __init__(self, browser, address, folder, cells=4):
        self.folder, self.path = folder, folder / "trial.ipynb"
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        empty = [nbformat.v4.new_code_cell("") for _ in range(cells)]
        nbformat.write(nbformat.v4.new_notebook(cells=empty, metadata=metadata), self.path)
        self.page = browser.new_page(viewport={"width": 1440, "height": 900})
        self.page.set_default_timeout(PATIENCE)
        self.page.goto(address("lab/tree/trial.ipynb"))
        self.wait_for_kernel()

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def settle(self, promise):
        """Playwright's `evaluate` has no time limit. A dialog is the usual cause of a wait, so the error quotes it."""
        limit = f"new Promise(resolve => setTimeout(resolve, {PATIENCE}, false))"
        settled = self.page.evaluate(f"Promise.race([{promise}.then(() => true), {limit}])")
        assert settled, (promise, self.page.locator(".jp-Dialog").all_inner_texts())

    def command(self, name, **arguments):
        self.settle(f"window.jupyterapp.commands.execute({json.dumps(name)}, {json.dumps(arguments)})")

    def cell(self, index):
        return self.page.locator(".jp-Cell").nth(index)

    def run(self, index, source=None):
        """Returns the cell's outputs once it has finished."""
        self.page.evaluate(
            f"""([index, source]) => {{
                const notebook = {_PANEL}.content;
                notebook.activeCellIndex = index;
                if (source !== null) notebook.activeCell.model.sharedModel.setSource(source);
            }}""",
            [index, source],
        )
        self.command("notebook:run-cell")
        return self.cell(index).locator(".jp-OutputArea").first

    def reload(self):
        self.page.reload()
        self.wait_for_kernel()

    def save(self):
        """Returns the notebook as it is on the disk."""
        self.command("docmanager:save")
        return nbformat.read(self.path, 4)

    def restart(self):
        self.settle(f"{_PANEL}.sessionContext.restartKernel()")
        self.wait_for_kernel()


class Lab:
    def __init__(self, outputs):
        self.root = outputs.locator(".paritylab-live")
        self.verdict, self.detail = self.part("verdict"), self.part("tensor")
        self.chart = self.root.get_by_role("application")

    def part(self, role):
        return self.root.locator(f"[data-role={role}]")

    def field(self, label):
        return self.root.get_by_label(label, exact=True).locator("visible=true")

    def button(self, name):
        return self.root.get_by_role("button").filter(has_text=re.compile(f"^{re.escape(name)}$"))

    def press(self, name):
        self.button(name).click()

    def choose(self, label, option):
        self.field(label).select_option(label=option)

    def type(self, label, text):
        self.field(label).fill(str(text))
        self.field(label).blur()
