"""Master weights, and gradients that are kept elsewhere than in `.grad`, as Megatron and offloading optimizers have.

No attribute is known by its name. A master is a tensor that an optimizer holds in place of a parameter, and that has
the parameter's values or lies in its memory. A gradient is a tensor that points the way that autograd's did.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paritylab._core.torch_private import uncompiled
from paritylab._state.shards import PLAIN, Region, Slot, sample_of, shard_of


class _Place(NamedTuple):
    master: Tensor
    offset: int | None = None
    """Where the parameter's elements begin in a flat master. None if the master has the parameter's shape."""
    start: int = 0
    size: int = 0
    """A flat master holds `size` of the parameter's elements, from `start` on."""


def _sample(tensor: Tensor) -> Tensor:
    return sample_of(shard_of(tensor).values)


def _holds(parameter: Tensor, place: _Place) -> bool:
    own = shard_of(parameter).values.reshape(-1)[place.start :][: place.size]
    copy = place.master.detach()[place.offset :][: place.size]
    return len(copy) == len(own) and torch.equal(sample_of(copy).to(own), sample_of(own))


def _end_to_end(flat: Tensor, parameters: list[Tensor]) -> dict[int, _Place]:
    """A vector that holds some whole parameters. Of equal ones, that nearest to the last in the model is taken."""
    found, offset, last, left = {}, 0, 0, dict(enumerate(parameters))
    while left:
        places = (
            (at, _Place(flat, offset, 0, left[at].numel())) for at in sorted(left, key=lambda at: abs(at - last - 0.1))
        )
        if (match := next(((at, place) for at, place in places if _holds(left[at], place)), None)) is None:
            break
        last, offset = match[0], offset + match[1].size
        found[id(left.pop(last))] = match[1]
    return {} if flat.detach()[offset:].any() else found  # only padding may be left


def _rank_share(flat: Tensor, parameters: list[Tensor]) -> dict[int, _Place]:
    """A vector that is this rank's share of all parameters put end to end, as in ZeRO."""
    found, position = {}, -len(flat) * (dist.get_rank() if dist.is_initialized() else 0)
    for parameter in parameters:
        low, high = max(position, 0), min(position + parameter.numel(), len(flat))
        if low < high:
            found[id(parameter)] = _Place(flat, low, low - position, high - low)
        position += parameter.numel()
    return found if all(_holds(each, found[id(each)]) for each in parameters if id(each) in found) else {}


def attached(parameter: Tensor) -> dict[str, Tensor]:
    """The tensors of its own shape that have been set as its attributes."""
    tensors = {name: each for name, each in vars(parameter).items() if isinstance(each, Tensor)}
    return {name: each for name, each in tensors.items() if each.shape == parameter.shape and each.is_floating_point()}


def _by_memory(flat: Tensor, parameters: list[Tensor]) -> dict[int, _Place]:
    """A part of one parameter. It, or its gradient, is a view into the parameter or into the parameter's gradient."""
    for parameter in parameters:
        for whole in (parameter, parameter.grad, *attached(parameter).values()):
            for part in (flat, flat.grad):
                if type(whole) in PLAIN and part is not None and whole is not None and whole.dtype == part.dtype:
                    place = _Place(flat, 0, (part.data_ptr() - whole.data_ptr()) // part.itemsize, len(flat))
                    if 0 <= place.start <= whole.numel() - len(flat) and _holds(parameter, place):
                        return {id(parameter): place}
    return {}


def _cosine(first: Tensor, second: Tensor) -> float:
    first, second = (each.float().cpu().nan_to_num(0, 0, 0) for each in (first, second))
    return float(torch.cosine_similarity(first, second, 0, 1e-30))


class Masters:
    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}
        """By the id of the parameter, as are the other dicts."""
        self._equal: list[list[Tensor]] = []
        """Parameters that start with equal values, such as zero biases. Only gradients tell their masters apart."""
        self._arrived: dict[int, Tensor] = {}
        """A sample of the gradient that autograd delivered in the first step."""
        self._nothing: dict[int, Tensor] = {}
        self._attributes: dict[int, str] = {}
        self.held: Collection[int] = ()
        """The ids of all tensors that optimizers hold."""
        self.clipped: Collection[int] = ()
        """While gradients are about to be clipped, their ids. A master may then still have those of the last step."""

    def __bool__(self) -> bool:
        return bool(self._places or self._attributes)

    def pair(self, parameters: list[Tensor], strangers: list[Tensor]) -> None:
        """Find masters for `parameters`, which no optimizer holds, among tensors that are in no model."""
        taken = {id(place.master) for place in self._places.values()}
        strangers = [each for each in strangers if id(each) not in taken]
        free = {id(each): each for each in strangers}
        # What the job itself has linked is surer than equal values: the same memory, or an attribute.
        by_address = {each.data_ptr(): each for each in strangers if type(each) in PLAIN}
        for parameter in (each for each in parameters if type(each) in PLAIN and id(each) not in self._places):
            for master in (by_address.get(parameter.data_ptr()), *attached(parameter).values()):
                if id(master) in free and master is not None and master.shape == parameter.shape:
                    self._places[id(parameter)] = _Place(free.pop(id(master)))
                    break
        strangers, alike = list(free.values()), defaultdict[object, list[Tensor]](list)
        for parameter in (each for each in parameters if strangers and id(each) not in self._places):
            alike[parameter.shape, parameter.dtype, tuple(_sample(parameter).tolist())].append(parameter)
        self._equal += [list(group) for group in alike.values() if len(group) > 1]
        dtypes, flats = {parameter.dtype for parameter in parameters}, []
        for master in strangers:
            keys = ((master.shape, dtype, tuple(_sample(master).to(dtype).tolist())) for dtype in dtypes)
            if group := next(filter(None, map(alike.get, keys)), None):
                self._places[id(group.pop(0))] = _Place(master)
            elif type(master) in PLAIN and master.dim() == 1 and len(master):
                flats.append(master)
        for flat in flats:
            left = [each for each in parameters if id(each) not in self._places and type(each) in PLAIN]
            self._places |= _by_memory(flat, left) or _rank_share(flat, left) or _end_to_end(flat, left)

    @contextlib.contextmanager
    def noting_gradients(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Surround the backward passes of the first step with this."""
        with contextlib.ExitStack() as hooks:
            for parameter in parameters:
                if type(parameter) in PLAIN and parameter.requires_grad and parameter.is_leaf:
                    hooks.callback(
                        parameter.register_hook(uncompiled(functools.partial(self._note, id(parameter)))).remove
                    )
            yield

    def _note(self, number: int, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided and type(gradient) is Tensor:
            self._arrived[number] = sample_of(gradient.detach()).float() + self._arrived.get(number, 0)

    def got_gradient(self, parameter: Tensor) -> bool:
        return id(parameter) in self._arrived

    def find_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Once the first step's backward passes are over."""
        for parameter in (each for each in parameters if each.grad is None and self.got_gradient(each)):
            arrived, weights = self._arrived[id(parameter)], _sample(parameter)
            samples = {name: _sample(each) for name, each in attached(parameter).items() if id(each) not in self.held}
            # A gradient may begin as zeros, as that of LoRA's first matrix does.
            unlike = [
                name for name, each in samples.items() if not (each.any() and torch.equal(each.to(weights), weights))
            ]
            if unlike:
                self._attributes[id(parameter)] = max(unlike, key=lambda name: _cosine(samples[name], arrived))
        for group in self._equal:
            self._tell_apart([each for each in group if self.got_gradient(each)])

    def _tell_apart(self, group: list[Tensor]) -> None:
        places = {id(each): self._places[id(each)] for each in group if id(each) in self._places}
        if any(place.offset is not None or place.master.grad is None for place in places.values()):
            return
        samples = {owner: _sample(place.master.grad) for owner, place in places.items()}  # type: ignore[arg-type]
        # The best pairs go first, and among equally good ones, those that are paired already.
        scores = [
            (round(_cosine(self._arrived[number], sample), 3), number == owner, number, owner)
            for number in map(id, group)
            for owner, sample in samples.items()
        ]
        self._places = {number: place for number, place in self._places.items() if number not in places}
        for *_, number, owner in sorted(scores, reverse=True):
            if number not in self._places and owner in places:
                self._places[number] = places.pop(owner)

    def confirm(self, held: Collection[int]) -> None:
        """As an optimizer first steps. If none of its copies gets a gradient, they are stale, and no masters."""
        own = {number: place for number, place in self._places.items() if id(place.master) in held}
        if all(place.master.grad is None for place in own.values()) and not own.keys() & self._attributes.keys():
            self._places = {number: place for number, place in self._places.items() if number not in own}

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        """The gradient that the model's own parameter has gathered."""
        if parameter.grad is None and id(parameter) in self._attributes:
            return vars(parameter).get(self._attributes[id(parameter)])
        return parameter.grad

    def applied_to(self, slots: list[Slot]) -> list[Slot]:
        # Ranks that share the masters out among them each lack those of some parameters.
        parts = [place for place in self._places.values() if place.offset is not None]
        shared_out = parts[0].master if parts and dist.is_initialized() and dist.get_world_size() > 1 else None
        return [self._slot(slot, shared_out) for slot in slots] if self else slots

    def _slot(self, slot: Slot, shared_out: Tensor | None) -> Slot:
        parameter, own = slot.holder, self.gradient_of(slot.holder)
        if (place := self._places.get(id(parameter))) is None:
            if shared_out is None or not parameter.requires_grad or id(parameter) in self.held:
                slot.gradient = slot.gradient or (None if own is None else shard_of(own))
                return slot
            place = _Place(self._nothing.setdefault(id(parameter), shared_out.new_empty(0)), 0)
        master = place.master
        of_master = None if own is not None and id(own) in self.clipped else master.grad
        if place.offset is None:
            gradient = own if of_master is None else of_master
            moved = Slot(slot.name, master, shard_of(master), None if gradient is None else shard_of(gradient))
        else:
            region = Region.span(parameter.shape, place.start, place.size)
            moved = Slot.flat(slot.name, master, of_master, place.offset, region)
            if of_master is None and own is not None and place.size:
                moved.gradient = Slot.flat("", own, None, place.start, region).value
        moved.parameter = parameter
        return moved
