"""A ported candidate, seen through the user's `convert` under the reference's names and layouts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from paritylab._compare.side import Side, Start, parameter_shapes
from paritylab._core import GRADIENTS, Key, Kind, RecipeError, listed, on_every_rank
from paritylab._judge import Declared
from paritylab._launch.settings import Convert
from paritylab._measure import Facts, Holding, Snapshot
from paritylab._measure.assembly import Whole
from paritylab._measure.snapshot import layout_on_rank_0

_WEIGHTS = (Kind.PARAMETER, Kind.BUFFER)


@on_every_rank
def _on_rank_0(source: Snapshot, layout: dict[Key, list[Holding]], facts: Facts) -> Snapshot:
    """An empty snapshot with this layout, for rank 0 to fill."""
    snapshot = Snapshot(source.world, layout, {}, facts)
    snapshot.own_traces = source.own_traces
    return snapshot


class Converter:
    """Since `convert` only moves elements, marked tensors show where each one goes."""

    def __init__(self, convert: Convert, start: Start, reference: Start) -> None:
        self._convert, self._ties, state = convert, start.ties, start.state
        self._wanted = {key.name for key in reference.state.keys(*_WEIGHTS)}
        self.shapes = {key.name: state.shape(key) for key in state.keys(*_WEIGHTS)}
        self.parameters = {key.name for key in state.keys(Kind.PARAMETER)}
        # Each tensor is filled with a random mark, so that no sum or product of marks equals another mark.
        draws = torch.rand(len(self.shapes), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        names = dict(zip((draws + torch.arange(1, len(draws) + 1)).float().tolist(), self.shapes))
        self.sources: dict[str, list[str]] = {}
        """For each of the reference's names, the candidate's tensors that it is made from."""
        used = dict.fromkeys(self.shapes, 0)
        marks = {name: torch.full(self.shapes[name], mark) for mark, name in names.items()}
        for name, marked in self.apply(marks).items():
            values, counts = marked.float().unique(return_counts=True)
            found = {mark: count for mark, count in zip(values.tolist(), counts.tolist()) if mark}
            if found.keys() - names.keys():
                raise RecipeError(
                    f"`convert` changes the values of {name}. It may only rename, split, join, transpose, permute, pad "
                    "and trim tensors, since it also has to serve gradients and optimizer state."
                )
            self.sources[name] = [names[mark] for mark in found]
            for mark, count in found.items() if name not in reference.ties else ():
                used[names[mark]] += count
        drawn_on = {name for sources in self.sources.values() for name in sources}
        self.dropped = [name for name in used if name not in drawn_on and all(self.shapes[name])]
        self.trimmed = [name for name in used if 0 < used[name] < math.prod(self.shapes[name])]

    def apply(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Like a state dict, `tensors` get every name of a tied weight. Names that are missing get zeros."""
        template = next(iter(tensors.values()))
        given = {
            name: tensors[name] if name in tensors else template.new_zeros(()).expand(shape).contiguous()
            for name, shape in self.shapes.items()
        }
        given |= {alias: given[name] for alias, name in self._ties.items() if name in given}
        try:
            with torch.no_grad():
                converted = self._convert({name: tensor.clone() for name, tensor in given.items()})
        except Exception as error:
            takes = f"It is given a dict of the candidate's tensors: {listed(list(given))}."
            raise RecipeError(f"`convert` failed with {error!r}. {takes}") from error
        if not isinstance(converted, Mapping) or not all(isinstance(each, Tensor) for each in converted.values()):
            raise RecipeError(f"`convert` must return a dict of tensors, but returned a {type(converted).__name__}.")
        return {name: tensor for name, tensor in converted.items() if name in self._wanted or name not in self._ties}

    def made_from(self, names: Any) -> dict[str, str]:
        """The reference's names that draw on any of these, each with the first that it draws on."""
        drawn = {name: [source for source in sources if source in names] for name, sources in self.sources.items()}
        return {name: sources[0] for name, sources in drawn.items() if sources}


class ConvertedSide:
    """The candidate under the reference's names. Its tensors are whole, and lie on rank 0."""

    def __init__(self, inner: Side, convert: Convert, reference: Start) -> None:
        self._inner, self._start = inner, inner.start()
        self._reference = reference
        self._kinds = {key.name: key.kind for key in reference.state.keys(*_WEIGHTS)}
        self.converter = Converter(convert, self._start, reference)

    @property
    def declared(self) -> Declared:
        return self._inner.declared

    def start(self) -> Start:
        own, sources = self._start, self.converter.sources
        owners = {rank: list(self.converter.made_from(set(names))) for rank, names in own.owners.items()}
        # An alias that the converter fills from a tensor of its own is a tie that the candidate lacks.
        ties = {new: old for new, old in self._reference.ties.items() if sources.get(new) in (None, sources.get(old))}
        self._aliases = set(ties)
        state = self.converted(own.state)
        return Start(state, ties, owners, parameter_shapes(state), own.module_kinds)

    def resume(self, step: int, check: Callable[[Snapshot, Snapshot], None] | None = None) -> None:
        self._inner.resume(step, check)

    def backward(self, step: int) -> Snapshot:
        return self.converted(self._inner.backward(step))

    def update(self, step: int) -> Snapshot:
        return self.converted(self._inner.update(step))

    def unread(self) -> list[str]:
        trimmed = self.converter.trimmed
        return self._inner.unread() + [
            f"The padding or other elements of {listed(trimmed)} that `convert` leaves out."
        ] * bool(trimmed)

    def _group(self, snapshot: Snapshot, key: Key) -> tuple[Kind, str] | None:
        """Tensors of one group are converted together. A tensor without a group keeps its values."""
        like_its_parameter = snapshot.shape(key) == self.converter.shapes.get(key.name)
        if key.kind in _WEIGHTS:
            return Kind.PARAMETER, ""
        return (key.kind, key.entry) if key.kind in (*GRADIENTS, Kind.OPTIMIZER) and like_its_parameter else None

    def _moved(self, kind: Kind, entry: str, wholes: dict[str, Whole]) -> dict[Key, dict[int, Tensor]]:
        moved: dict[Key, dict[int, Tensor]] = {}
        names = [name for name in self.converter.made_from(wholes) if name not in self._aliases]
        for rank in sorted({rank for whole in wholes.values() for rank in whole.replicas} or {0}):
            converted = self.converter.apply({name: w.replicas.get(rank, w.values) for name, w in wholes.items()})
            for name in names:
                own = Kind.PARAMETER if self.converter.sources[name][0] in self.converter.parameters else Kind.BUFFER
                key = Key(self._kinds.get(name, own), name) if kind is Kind.PARAMETER else Key(kind, name, entry)
                moved.setdefault(key, {})[rank] = converted[name]
        return moved

    def converted(self, snapshot: Snapshot) -> Snapshot:
        groups: dict[tuple[Kind, str], dict[str, Whole]] = {}
        tensors: dict[Key, dict[int, Tensor]] = {}
        for key, whole in snapshot.fetch(list(snapshot.layout)).items():
            versions = whole.replicas or {0: whole.values}
            if group := self._group(snapshot, key):
                groups.setdefault(group, {})[key.name] = whole
            elif key.kind is not Kind.OPTIMIZER:
                tensors[key] = versions
            elif not whole.values.dim():  # a counter; factored state has no place in the other layout
                names = [name for name in self.converter.made_from({key.name}) if name not in self._aliases]
                tensors |= {key._replace(name=name): versions for name in names}
        for (kind, entry), wholes in groups.items():
            tensors |= self._moved(kind, entry, wholes)
        settings = {
            name: snapshot.facts.settings[own]
            for name, own in self.converter.made_from(snapshot.facts.settings).items()
        }
        converted = _on_rank_0(snapshot, layout_on_rank_0(tensors), replace(snapshot.facts, settings=settings))
        converted.values.update({(key, rank): each for key, own in tensors.items() for rank, each in own.items()})
        return converted
