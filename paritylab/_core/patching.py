"""Changing something about the process for the length of a `with` block."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For the judge's repeats of a step, in which the user's code would print again what it has printed already."""
    with contextlib.redirect_stdout(io.StringIO()):
        yield
