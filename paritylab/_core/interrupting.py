"""Stopping, from another thread, the reruns that a call such as `result.locate()` makes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar


class Interrupted(Exception):
    """It is no ParityError, so that nothing takes it for a rerun that failed and goes on to the next."""


class Interrupter:
    def __init__(self) -> None:
        self._stops: list[Callable[[], object]] = []
        self._interrupted = threading.Event()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """`interrupt` ends what this thread waits for within the block."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def interrupt(self) -> None:
        self._interrupted.set()
        for stop in list(self._stops):
            stop()


_current: ContextVar[Interrupter | None] = ContextVar("interrupter", default=None)


@contextlib.contextmanager
def interruptible(stop: Callable[[], object]) -> Iterator[None]:
    """Around a wait that `stop` ends. If it was ended in that way, `Interrupted` is raised."""
    if (interrupter := _current.get()) is None:
        yield
        return
    interrupter._stops.append(stop)
    try:
        if interrupter._interrupted.is_set():
            stop()
        else:
            yield
    finally:
        interrupter._stops.remove(stop)
        if interrupter._interrupted.is_set():
            raise Interrupted
