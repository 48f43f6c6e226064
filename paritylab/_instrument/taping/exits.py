"""The points, short of its next forward pass, at which a job's last step must be taken to have ended.

A step includes what the script does to its weights after `optimizer.step()`, such as updating an average. So the tape
writer waits for the next forward pass. After the last step there may be none: the script saves its model and publishes
it, or a rank waits for another that has already stopped.
"""

import contextlib
import dis
import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from paritylab._core.torch_private import uncompiled
from paritylab._instrument.patches import Patch, Patches
from paritylab._sandbox.ranks import CONNECT, RUN

SAVE, WAIT = "save a file", "wait for another rank"
_UPLOAD = "paritylab.upload"
"""Raised by boot/paritylab_stores.py, which stops the job with an error unless it ends here."""
_EVENTS = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "http.client.send", _UPLOAD), CONNECT),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"), RUN),
    "open": SAVE,
}
_LOOKS, _LOOK_SECONDS = 10, 0.1
"""A thread that stands at one instruction for this many looks is taken to be waiting."""


class Exit(NamedTuple):
    action: str
    routine: bool = False
    """The job has done this from the same place before, as it does when it logs each step."""
    after_loop: bool = False
    """Every loop in which it took its steps has ended."""


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The job's own stack frames. Those above a forked process's entry point belong to its parent."""
    while frame is not None and (module := str(frame.f_globals.get("__name__"))) != "multiprocessing.process":
        if not module.startswith("paritylab._instrument"):
            yield frame
        frame = frame.f_back


@functools.cache
def _loops(code: CodeType) -> list[range]:
    """The offsets of each loop's instructions."""
    jumps = (each for each in dis.get_instructions(code) if "JUMP" in each.opname)
    return [range(jump.argval, jump.offset + 1) for jump in jumps if jump.argval <= jump.offset]


def _enclosing_loops(frame: FrameType | None) -> set[tuple[int, CodeType, range]]:
    """The loops that are running. Frames are given by id, since holding one would keep its tensors alive."""
    return {(id(f), f.f_code, loop) for f in _frames(frame) for loop in _loops(f.f_code) if f.f_lasti in loop}


class Exits:
    def __init__(self, patches: Patches, reached: Callable[[Exit], None], others_stopped: Callable[[], bool]) -> None:
        """`reached` is called before the action, and does not return if the job is to end there."""
        self._reached, self._others_stopped = reached, others_stopped
        self._places: set[tuple[Any, ...]] = set()
        self._loops: set[tuple[int, CodeType, range]] = set()
        self._trainer: tuple[int, int] | None = None
        """The process and the thread that take the steps."""
        self._older_threads: set[int] = set()
        self._watching = False
        sys.addaudithook(uncompiled(self._audit))
        patches.before(Patch.SAVE_FILE, self._saving)

    def _saving(self, target: Any = None, *_: Any, **__: Any) -> None:
        if not hasattr(target, "write"):  # some libraries save into a buffer in memory, to send objects between ranks
            self._about_to(SAVE)

    def stepping(self, has_other_ranks: bool) -> None:
        """Call it from within the job's loop, at each step."""
        self._trainer, self._loops = (os.getpid(), threading.get_ident()), _enclosing_loops(sys._getframe())
        self._older_threads = sys._current_frames().keys() - {threading.get_ident()}
        if has_other_ranks and not self._watching:
            self._watching = True
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            threading.Thread(target=self._watch, args=(device,), name="paritylab", daemon=True).start()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "open":
            path, mode, _ = arguments
            if isinstance(path, int) or not set(mode or "") & set("wx") or os.fsdecode(path).startswith("/dev/"):
                return
        if not (event.startswith("socket") and arguments[0].family == socket.AF_UNIX):
            self._about_to(_EVENTS[event], in_any_thread=event == _UPLOAD)

    def _about_to(self, action: str, in_any_thread: bool = False) -> None:
        # Threads that were there during training, such as a logger's, say nothing of where the training is.
        is_aside = threading.get_ident() in self._older_threads and not in_any_thread
        if not self._trainer or self._trainer[0] != os.getpid() or is_aside:
            return
        training = sys._current_frames().get(self._trainer[1])
        place = tuple((frame.f_code, frame.f_lineno) for frame in _frames(sys._getframe()))
        after_loop = bool(self._loops) and self._loops.isdisjoint(_enclosing_loops(training))
        del training
        self._reached(Exit(action, place in self._places, after_loop))
        self._places.add(place)

    def _position(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._trainer[1]) if self._trainer else None
        return frame and (id(frame), frame.f_lasti)

    def _watch(self, device: int | None) -> None:
        """A rank that waits in a collective runs no hook, so its last step has to be written from this thread."""
        position, looks, was_stopped = None, 0, False
        while True:
            time.sleep(_LOOK_SECONDS)
            before, position = position, self._position()
            looks = looks + 1 if position and position == before else 0
            if not looks or looks % _LOOKS:  # asking goes to the file server, so a rank that moves does not ask
                was_stopped &= bool(looks)
                continue
            is_stuck, was_stopped = was_stopped, self._others_stopped()
            if is_stuck:
                # On the job's own stream, reading would queue up behind the collective.
                with contextlib.nullcontext() if device is None else torch.cuda.stream(torch.cuda.Stream(device)):
                    self._reached(Exit(WAIT))
