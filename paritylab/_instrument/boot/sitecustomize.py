"""`paritylab record` and `check` put this folder on PYTHONPATH, so that every Python of the job starts here."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import paritylab_boot  # noqa: F401

_others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
_shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if _shadowed and _shadowed.loader:
    _shadowed.loader.exec_module(importlib.util.module_from_spec(_shadowed))
