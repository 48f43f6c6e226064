"""Upcasting the recipes' code in a worker, and none of paritylab's own measuring."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from paritylab._core.upcast import Upcast
from paritylab._instrument.patches import Patches
from paritylab._instrument.upcast.mode import UpcastMode
from paritylab._instrument.upcast.switches import WideSwitches
from paritylab._result.upcast import what_was_widened


class RecipeUpcast:
    """It is `World.upcast` for as long as `patches` are open."""

    def __init__(self, upcast: Upcast, patches: Patches) -> None:
        self._modes: dict[str, UpcastMode] = defaultdict(lambda: UpcastMode(upcast))
        self._running: UpcastMode | None = None
        self._switches = WideSwitches(patches, lambda: self._running)

    @contextlib.contextmanager
    def running(self, side: str) -> Iterator[UpcastMode]:
        if self._running:
            yield self._running
            return
        self._running = self._modes["candidate" if side.startswith("candidate") else "reference"]
        try:
            with self._running as mode:
                yield mode
        finally:
            self._running = None

    def about(self) -> dict[str, Any]:
        modes = self._modes["candidate"], self._modes["reference"]
        obstacles = [obstacle for mode in modes for obstacle in self._switches.obstacles(mode)]
        return what_was_widened(modes[0].half_casts, modes[1].half_casts, obstacles)
