"""`paritylab record` and `check` put this folder on PYTHONPATH, so that every Python of the job starts here.

It imports nothing heavy, and starts the recorder only once the script has itself imported torch. The files in this
folder use only the standard library, since a job may also run Pythons in which paritylab is not installed.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_IS_TRIAL = "PARITYLAB_TAPE" in os.environ
"""Whether paritylab has started the job in order to tape it. Under plain `record` it is the user's own run."""
_AWAITED = ("torch", "paritylab")


def _start() -> None:
    try:
        starting = importlib.import_module("paritylab._instrument.starting")
        starting.start_taping() if _IS_TRIAL else starting.start_recording()
    except Exception as error:
        remedy = "Install it there." if isinstance(error, ImportError) else "Check that environment's packages."
        reason = f"the job's Python ({sys.executable}) cannot import paritylab: {str(error).rstrip('.')}. {remedy}"
        if _IS_TRIAL:
            trial.stop(f"It cannot be watched: {reason}")
        Path(os.environ["PARITYLAB_RECORD_STATUS"], f"0-{os.getpid()}").write_text(reason)


class _ImportHooks:
    def __init__(self, after_import: dict[str, Callable[[Any], None]]) -> None:
        self._after_import = after_import
        self._awaiting = True
        self._open: set[str] = set()
        """paritylab imports torch, so a script may be halfway through importing either."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (name in self._after_import or (self._awaiting and name in _AWAITED)):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            hook = self._execute_then_start if name in _AWAITED else self._execute_then_patch
            spec.loader.exec_module = functools.partial(hook, name, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute_then_patch(self, name: str, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        try:
            self._after_import[name](module)
        except AttributeError as error:
            trial.stop(
                f"It imports a version of {name} whose uploads paritylab cannot turn off ({error}). Pin another."
            )

    def _execute_then_start(self, name: str, execute: Callable[[Any], None], module: Any) -> None:
        if _IS_TRIAL and name == "torch":
            trial.report(watches=os.getpid())
        self._open.add(name)
        try:
            execute(module)
        finally:
            self._open.discard(name)
        if not self._open and self._awaiting:
            self._awaiting = False
            _start()


def _run_the_shadowed_one() -> None:
    here = Path(__file__).parent
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [p for p in sys.path if Path(p) != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if _IS_TRIAL:
    import paritylab_trackers as trackers
    import paritylab_trial as trial

    trial.check_private()
    trial.give_rank_its_hash_seed()
    trackers.turn_off()
    sys.meta_path.insert(0, _ImportHooks(trackers.PATCHES))
elif "PARITYLAB_RECORD" in os.environ:
    sys.meta_path.insert(0, _ImportHooks({}))
_run_the_shadowed_one()
