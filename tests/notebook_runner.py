"""Run notebooks and keep their outputs: python tests/notebook_runner.py [00 05 ...]"""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(notebook, folder):
    """On the CPU, whose results the notebooks' text describes."""
    options = {"store_widget_state": False, "record_timing": False, "coalesce_streams": True}
    client = nbclient.NotebookClient(notebook, timeout=500, resources={"metadata": {"path": folder}}, **options)
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])  # as `paritylab lab` sets it
    client.execute(env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": path})


def lasts(output):
    """Progress bars and widgets mean nothing without their kernel. A plain output follows each widget."""
    data = output.get("data", {})
    return output.get("name") != "stderr" and WIDGET not in data and data != {"text/plain": ""}


def without_library_warnings(output):
    """Workers' warnings arrive on stdout. They are about the packages of one machine, and name its paths."""
    if "text" in output:
        output.text = re.sub(rf"(?m)^.*({re.escape(sys.prefix)}|W\d{{4}} [\d:.]+ \d+ torch/).*\n", "", output.text)
    return output


if __name__ == "__main__":
    for path in (path for path in NOTEBOOKS if path.name.startswith(tuple(sys.argv[1:]) or "")):
        notebook = nbformat.read(path, 4)
        with tempfile.TemporaryDirectory() as folder:
            execute(notebook, folder)
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs = [without_library_warnings(output) for output in cell.outputs if lasts(output)]
        nbformat.write(notebook, path)
        print(f"{path.name}: {path.stat().st_size // 1000} KB")
