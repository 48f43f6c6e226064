"""Rank 0 runs the comparison as ordinary code. A call that needs every rank is sent to the others as an *order*."""

import functools
import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from paritylab._core.world import World

_Method = TypeVar("_Method", bound=Callable[..., Any])


class _Orders:
    """One rank's register of the objects that orders may name. They are numbered in order of creation."""

    def __init__(self) -> None:
        self.count = 0
        self.objects: dict[int, Any] = {}
        self.dropped: list[int] = []
        self.under_way = False


_registers: weakref.WeakKeyDictionary[World, _Orders] = weakref.WeakKeyDictionary()


class Shared:
    """An object that has a counterpart on every rank. Create it within an order, or before the first."""

    def __init__(self, world: World) -> None:
        self.world = world
        if world.size > 1:
            self._orders = orders = _registers.setdefault(world, _Orders())
            self.serial = orders.count = orders.count + 1
            if world.is_rank_0:
                weakref.finalize(self, orders.dropped.append, self.serial)
            else:
                orders.objects[self.serial] = self


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (_counterpart, (value.serial,)) if isinstance(value, Shared) else NotImplemented


def _counterpart(serial: int) -> Any:
    """Stands in a pickled order for a look-up in the reader's register."""


class _Reader(pickle.Unpickler):
    objects: dict[int, Any]

    def find_class(self, module: str, name: str) -> Any:
        looked_up = (module, name) == (__name__, _counterpart.__name__)
        return self.objects.__getitem__ if looked_up else super().find_class(module, name)


def on_every_rank(method: _Method) -> _Method:
    """For methods and functions whose first argument is `Shared`. Rank 0 gets its own call's value."""

    @functools.wraps(method)
    def ordered(self: Shared, *args: Any, **kwargs: Any) -> Any:
        world = self.world
        if world.size == 1 or not world.is_rank_0 or self._orders.under_way:
            return method(self, *args, **kwargs)
        orders, message = self._orders, io.BytesIO()
        _Writer(message).dump((ordered, (self, *args), kwargs))
        world.share((message.getvalue(), [orders.dropped.pop() for _ in range(len(orders.dropped))]))
        orders.under_way = True
        outcome = method(self, *args, **kwargs)  # after an error the ranks are out of step for good
        orders.under_way = False
        return outcome

    return cast(_Method, ordered)


def _carry_out(message: bytes, orders: _Orders) -> None:
    reader = _Reader(io.BytesIO(message))
    reader.objects = orders.objects
    function, args, kwargs = reader.load()
    function(*args, **kwargs)


def follow(world: World) -> None:
    """What the other ranks do until they are dismissed."""
    orders = _registers[world]
    while order := world.share(None):
        message, dropped = order
        for serial in dropped:
            del orders.objects[serial]
        _carry_out(message, orders)
        world.report(*world.position[:2], "waiting")
    orders.objects.clear()


def dismiss(world: World) -> None:
    if world.size > 1 and not _registers[world].under_way:
        world.share(None)
