"""What every Python of a job imports first, through sitecustomize.py or the sandbox's `.pth` file.

It imports nothing heavy, and starts the observer only once the script has itself imported torch. The files in this
folder use only the standard library, since a job may also run Pythons that lack torch.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import json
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
        missing = isinstance(error, ModuleNotFoundError) and error.name
        remedy = f"Install {missing} there." if missing else "It needs Python 3.10 and torch 2.11, or newer."
        reason = f"the job's Python ({sys.executable}) cannot load paritylab: {str(error).rstrip('.')}. {remedy}"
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
            trial.mark_as_watched()
        self._open.add(name)
        try:
            execute(module)
        finally:
            self._open.discard(name)
        if not self._open and self._awaiting:
            self._awaiting = False
            _start()


class _Lender:
    """Finds one of the caller's packages, and nothing else that lies beside it."""

    def __init__(self, name: str, folder: str) -> None:
        self._name, self._folder = name, folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.machinery.PathFinder.find_spec(name, [self._folder]) if name == self._name else None


def _lend_packages() -> None:
    """The job gets the caller's paritylab even if it has one, so that both are of one version. Its numpy is its own."""
    lent = json.loads(os.environ.get("PARITYLAB_LENT", "{}"))
    sys.meta_path.insert(0, _Lender("paritylab", str(Path(__file__).parents[3])))
    if lent.get("python") == sys.implementation.cache_tag:
        sys.meta_path.append(_Lender("numpy", lent["numpy"]))


if _IS_TRIAL:
    import paritylab_stores as stores
    import paritylab_trackers as trackers
    import paritylab_trial as trial

    trial.check_private()
    trial.give_rank_its_hash_seed()
    trackers.turn_off()
    _lend_packages()
    sys.meta_path.insert(0, _ImportHooks({**trackers.PATCHES, **stores.PATCHES}))
elif "PARITYLAB_RECORD" in os.environ:
    _lend_packages()
    sys.meta_path.insert(0, _ImportHooks({}))
