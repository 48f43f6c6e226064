"""The fork server imports a recipe's installed libraries, so that later workers need not."""

import gc
import os
import pickle
import sys

import pytest
import tqdm

from paritylab._launch import server
from paritylab.examples import mlp


@pytest.fixture
def package(tmp_path, monkeypatch):
    """source -> the name of a module that has it"""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(gc, "freeze", lambda: None)

    def written(source):
        (tmp_path / "to_preload.py").write_text(source)
        return "to_preload"

    yield written
    sys.modules.pop("to_preload", None)


def test_installed_libraries_are_found_through_the_users_module_which_is_left_out(package):
    own = __import__(package("import tqdm\ndef model(): ..."))
    found = server.libraries([pickle.dumps((own.model, mlp))])
    assert tqdm.std.__name__ in found and {name.partition(".")[0] for name in found} == {"tqdm"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("source", "loaded"),
    [("", True), ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", False)],
)
def test_a_package_is_loaded_at_the_second_asking_unless_forking_would_be_unsafe(source, loaded, package):
    name, preloader = package(source), server.Preloader()
    preloader.load([name], dict(os.environ))
    assert name not in sys.modules
    preloader.load([name], dict(os.environ))
    assert (name in sys.modules) == loaded
