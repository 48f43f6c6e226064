"""Giving a follower what the leader's models were called with, and the targets that reached its loss.

This serves where batches come from no DataLoader. A *target* is a tensor of data that meets a result of the model in
one of torch's functions, as the labels do in `cross_entropy(logits, labels)`. Each argument and each target is a
*stream* of rows, which the follower's ranks cut up again.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from paritylab._core import map_tensors, named_tensors
from paritylab._core.torch_private import remove_function_mode, without_torch_functions
from paritylab._core.trees import row_digests
from paritylab._instrument.about import rank_and_size
from paritylab._instrument.action import Action
from paritylab._instrument.observer import Observer
from paritylab._instrument.patches import Handler
from paritylab._instrument.taping.batches import TakeBatches
from paritylab._instrument.taping.follower import Follower
from paritylab._instrument.taping.writer import TapeWriter
from paritylab._store import tensor_files
from paritylab._store.tape import Tape

_FIRST_STREAM = "call0.0"
_SCALING = re.compile("mul|div")


def _is_data(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.grad_fn is None and tensor.layout == torch.strided and not tensor.is_meta


class _Functions(TorchFunctionMode):
    def __init__(self, call: Handler) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(function, args, kwargs or {})


class _Calls(Action):
    """Finds the streams, in the same way for the leader and the follower. A subclass stores or replaces each tensor."""

    def __init__(self, job: Observer) -> None:
        self._job, self._mode = job, _Functions(self._function_called)
        self._modules: dict[nn.Module, int] = {}
        self._given = WeakIdKeyDictionary()
        """The tensors of this pass that are in a stream, each with what replaces it, if anything does."""
        self._derived = WeakIdKeyDictionary()
        """What the script has computed from those, or from the model's results."""
        self._targets, self._in_pass = 0, False
        self._factors: set[float] = set()
        """The Python numbers by which this sub-step has multiplied or divided results of the model."""

    def _exchange(self, stream: str, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def _scalar_met(self) -> None:
        """A single number of unknown origin has met a result of the model. It may be a count of the targets."""

    def _exchanged(self, stream: str, tensor: Tensor) -> None:
        new = self._exchange(stream, tensor)
        self._given[tensor] = None if new is tensor else new
        self._derived[new] = None

    def _replaced(self, tree: Any) -> Any:
        if not any(self._given.get(tensor) is not None for tensor in named_tensors(tree).values()):
            return tree
        return map_tensors(lambda tensor: tensor if (new := self._given.get(tensor)) is None else new, tree)

    def _unknown(self, tensors: list[Tensor]) -> list[Tensor]:
        known = self._given, self._derived, self._job.results
        return [each for each in tensors if _is_data(each) and not any(each in own for own in known)]

    def model_given(self, module: nn.Module, arguments: list[Any]) -> None:
        remove_function_mode(self._mode)
        self._in_pass = True
        tensors = named_tensors([arguments[0], sorted(arguments[1].items())]).values()
        for number, tensor in enumerate(each for each in tensors if each.dim()):
            if self._unknown([tensor]):
                self._exchanged(f"call{self._modules.setdefault(module, len(self._modules))}.{number}", tensor)
        arguments[:] = self._replaced(arguments)

    def run_model(self, forward: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is None:  # such as a loss
            return forward(module, *args, **kwargs)
        remove_function_mode(self._mode)
        output = forward(module, *args, **kwargs)
        if self._in_pass:
            self._mode.__enter__()
        return output

    def _function_called(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._job.busy or not self._in_pass or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        tensors = list(named_tensors((args, kwargs)).values())
        with without_torch_functions():
            from_model = any(each.grad_fn is not None for each in tensors)
            if from_model and not (name := getattr(function, "__name__", "")).endswith("backward"):
                self._job.guarded(self._targets_met, tensors)
                self._factors |= {each for each in args if isinstance(each, int | float) and _SCALING.search(name)}
        args, kwargs = self._replaced((args, kwargs))
        output = function(*args, **kwargs)
        if from_model or any(each in self._given or each in self._derived for each in tensors):
            self._derived.update(dict.fromkeys(named_tensors(output).values()))
        return output

    def _targets_met(self, tensors: list[Tensor]) -> None:
        for tensor in (each for each in self._unknown(tensors) if not each.requires_grad):
            if tensor.dim():
                self._exchanged(f"target{self._targets}", tensor)
                self._targets += 1
            elif self._job.substep.scaler is None:  # otherwise it is the loss scale
                self._scalar_met()

    def before_backward(self) -> None:
        self._given.clear()
        self._derived.clear()
        self._targets, self._in_pass = 0, False

    def before_reading(self) -> None:
        remove_function_mode(self._mode)

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        factors, self._factors = self._factors, set()
        return {"factors": sorted(map(float, factors))}


class StoreCalls(_Calls):
    def __init__(self, job: Observer, writer: TapeWriter) -> None:
        super().__init__(job)
        self._writer, self._counts = writer, Counter[str]()

    def _exchange(self, stream: str, tensor: Tensor) -> Tensor:
        self._writer.open()
        self._writer.files.batch(stream, self._counts[stream], {"rows": tensor.detach().cpu()})
        self._counts[stream] += 1
        return tensor


def _counts_up(tensor: Tensor) -> bool:
    """Such a tensor numbers the rows, as in `logits[arange(n), labels]`, and means something else once it is cut up."""
    return tensor.dim() == 1 and not tensor.is_floating_point() and tensor.tolist() == list(range(len(tensor)))


class _Stream:
    def __init__(self, leader: Tape, name: str) -> None:
        self._leader, self._name, self._number = leader, name, 0
        self._waiting: list[Tensor] = []
        self._last: list[Tensor] = []
        firsts = [path.read_bytes() for path in leader.batches(_FIRST_STREAM, 0)]
        self._shared = {rank for rank, first in enumerate(firsts) if first in firsts[:rank]}
        """Ranks that get another's rows, as under tensor parallelism."""

    def _next(self) -> list[Tensor]:
        found = [tensor_files.load(path)["rows"] for path in self._leader.batches(self._name, self._number)]
        self._number, self._last = self._number + 1, found or self._last
        return found

    def take(self, own: Tensor) -> Tensor | None:
        """This rank's share of the leader's next rows. None if they do not fit."""
        (rank, ranks), count = rank_and_size(), len(own)
        while sum(map(len, self._waiting)) < count * ranks and (found := self._next()):
            if not self._waiting and len(found) == ranks and len(found[rank]) == count:
                return found[rank]  # the same split, so its rows may have any length
            self._waiting += [each for at, each in enumerate(found) if at not in self._shared]
        chunks, needed = [], count * ranks
        while self._waiting and needed:
            chunks.append(self._waiting[0][:needed])
            self._waiting[:1] = [self._waiting[0][needed:]] * (len(self._waiting[0]) > needed)
            needed -= len(chunks[-1])
        if needed and self._last and all(torch.equal(each.to(own), own) for each in self._last):
            return own  # it is the same at every call, as a mask or class weights are
        if self._last and _counts_up(own) and all(map(_counts_up, self._last)):
            return own
        if needed or len({chunk.shape[1:] for chunk in chunks}) != 1:
            return None
        return torch.cat(chunks)[rank * count :][:count]


class ReplayCalls(_Calls):
    def __init__(self, job: Observer, follower: Follower, loaders: TakeBatches) -> None:
        super().__init__(job)
        self._follower, self._loaders, self._streams = follower, loaders, dict[str, _Stream]()
        self._replaces = False
        """Whether this pass has been given other inputs than its own. If not, its targets are its own too."""
        self._notes: dict[str, bool] = {}

    def _came_from_loader(self, tensor: Tensor) -> bool:
        taped = self._follower.taped if self._job.live else None
        if not self._loaders.has_replaced or taped is None:
            return self._loaders.has_replaced
        rows = {row for rank in taped.headers for entry in rank["inputs"] for row in entry["rows"]}
        return rows.issuperset(row_digests(tensor).get("batch", ()))

    def _exchange(self, stream: str, tensor: Tensor) -> Tensor:
        if stream not in self._streams:
            self._streams[stream] = _Stream(self._follower.leader, stream)
        taken, is_input = self._streams[stream].take(tensor.detach()), stream.startswith("call")
        if not self._replaces and (not is_input or self._came_from_loader(tensor)):
            return tensor
        if taken is None or (taken.dim(), taken.is_floating_point()) != (tensor.dim(), tensor.is_floating_point()):
            self._notes["not_replayed"] = self._replaces or self._notes.get("not_replayed", False)
            return tensor
        if torch.equal(taken.to(tensor), tensor) or torch.equal(taken, tensor.to(taken)):
            return tensor
        self._replaces = self._notes["replayed"] = True
        return taken.to(tensor, copy=True).requires_grad_(tensor.requires_grad)

    def _scalar_met(self) -> None:
        self._notes["own_counts"] = self._replaces or self._notes.get("own_counts", False)

    def before_backward(self) -> None:
        super().before_backward()
        self._replaces = False

    def header_fields(self, unscale: float, opening: bool) -> dict[str, Any]:
        notes, self._notes = self._notes, {}
        return super().header_fields(unscale, opening) | notes | {"from_loader": self._loaders.has_replaced}
