"""Progress in a terminal, a notebook or a log."""

import sys
from typing import Any

_LOGGED_SECONDS = 30


class _Display:
    """A file for tqdm that shows the last line written to it."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text.strip("\r"):
            self._handle.update({"text/plain": text.strip()}, raw=True)


class _LogLines:
    """A file for tqdm that writes whole lines, since a log cannot redraw one."""

    encoding = "ascii"

    def write(self, text: str) -> None:
        if line := text.strip():
            print(f"paritylab: {line}", file=sys.stderr)


def progress_bar(shown: bool, **options: Any) -> Any:
    from tqdm import tqdm

    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    if shown and hasattr(shell, "kernel"):
        options["file"] = _Display()
    elif not sys.stderr.isatty():
        options |= {
            "file": _LogLines(),
            "mininterval": _LOGGED_SECONDS,
            "delay": _LOGGED_SECONDS,
            "maxinterval": float("inf"),
        }
    return tqdm(leave=False, disable=not shown, **options)
