import os
import shutil
from pathlib import Path

import pytest
import torch

# Two tests run at a time on small models, where more threads only contend.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_configure():
    if os.environ.get("PARITYLAB_REQUIRE_GPU") and not torch.cuda.device_count():
        raise pytest.UsageError("torch sees no GPU. `pytest tests/gpu` runs what can be run on the CPU.")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must not import the other tests, whose libraries a GPU machine often lacks."""
    tests = Path(__file__).parent
    if config.option.markexpr == "gpu" and collection_path.parent == tests and collection_path.name != "gpu":
        return True
    return None


def pytest_itemcollected(item):
    if item.path.parent.name == "unit":
        item.add_marker("fast")


@pytest.fixture(scope="session")
def chromium():
    names = [os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, (shutil.which(name) for name in names if name)), None)
    if path is None:
        (pytest.fail if os.environ.get("PARITYLAB_REQUIRE_BROWSER") else pytest.skip)("Chromium is not on PATH")
    return path
